"""Separating a reply's leading think block from the answer that follows it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ..core.messages import THINK_TAGS


class ReplyParts(NamedTuple):
    reasoning: str | None  # the text inside the think block; None if there is no block
    answer_pieces: list[str]  # a suffix of the reply's pieces; empty if the reply ended before its answer
    is_final: bool  # whether further tokens can no longer move the start of the answer


def find_opening_tag(prompt_text: str) -> str:
    """Return the tag with which a chat template opened the think block, or "" if it did not."""
    return next((tag for tag in THINK_TAGS if prompt_text.rstrip().endswith(tag)), "")


def split_reply(opening_tag: str, pieces: Sequence[str]) -> ReplyParts:
    """Split `pieces`, the text of each generated token. `opening_tag` is the result of `find_opening_tag`."""
    text = (opening_tag + "".join(pieces)).lstrip()
    tag = next((tag for tag in THINK_TAGS if text.startswith(tag)), None)
    if tag is None:
        return ReplyParts(None, list(pieces), is_final=not any(tag.startswith(text) for tag in THINK_TAGS))

    reasoning, closing_tag, answer = text.removeprefix(tag).partition(THINK_TAGS[tag])
    if not closing_tag:
        return ReplyParts(reasoning.strip(), [], is_final=False)
    piece_offsets = [0, *accumulate(map(len, pieces))]
    answer_offset = piece_offsets[-1] - len(answer.lstrip())
    # An empty piece is an incomplete character or the stop token, so those at `answer_offset` are in the answer.
    start_index = bisect_left(piece_offsets, answer_offset)
    answer_pieces = list(pieces[start_index:])
    if overlap := piece_offsets[start_index] - answer_offset:  # the preceding token ends inside the answer
        answer_pieces.insert(0, pieces[start_index - 1][-overlap:])
    return ReplyParts(reasoning.strip(), answer_pieces, is_final=bool(answer.strip()))
