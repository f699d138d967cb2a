"""A multiple-choice question as one sequence of tokens, by one rule for training and for inference.

The stem comes first. Then each option has a branch, which sees the stem and no other branch, and begins with the
stem's cue so that its first token has a place to be predicted from:

    Question: Which is a gas?\\nAnswer  : iron  : steam

Listed options are in the stem, and their branches are letters. The published head has the list and no branches.

    Question: Which is a gas?\\nA. iron\\nB. steam\\nAnswer  : A  : B
"""

from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

type Encode = Callable[[list[str]], list[list[int]]]  # adds no special token


class Question(NamedTuple):
    ids: list[int]
    option_ids: list[int]  # k at the tokens at which option k, counted from 1, is read; 0 elsewhere
    text_ids: list[int]  # k at the tokens of option k's text, -1 at the question's, and 0 at the template's
    cut: int  # tokens that were left out at the start of the question


class Style(NamedTuple):
    listed: bool
    branched: bool

    @staticmethod
    def of(head: str, list_options: bool) -> "Style":
        return Style(list_options or head == "published", head != "published")


def encode_question(
    question: str, options: Sequence[str], encode: Encode, prefix: list[int], style: Style, limit: int
) -> Question:
    """Only the question is cut to fit `limit` tokens. If none of it would be left, the result is longer than that."""
    letters = ascii_uppercase[: len(options)]
    start, cue, asked, *texts = encode(["Question:", "\nAnswer:", *(f" {x.strip()}" for x in (question, *options))])
    texts = [text or cue for text in texts]  # a tokenizer may drop all of an option, which still needs a place
    pieces: list[tuple[list[int], int, int]] = []  # with the option that is read there, and the one whose text it is
    if style.listed:
        for number, (label, text) in enumerate(zip(encode([f"\n{x}." for x in letters]), texts, strict=True), 1):
            pieces += [(label, 0, 0), (text, 0 if style.branched else number, number)]
    pieces.append((cue[:-1] if style.branched else cue, 0, 0))
    if style.branched:
        for number, text in enumerate(encode([f" {x}" for x in letters]) if style.listed else texts, 1):
            pieces += [(cue[-1:], 0, 0), (text, number, 0 if style.listed else number)]
    room = limit - len(prefix) - len(start) - sum(len(ids) for ids, _, _ in pieces)
    cut = max(len(asked) - room, 0) if room > 0 else 0
    pieces = [(prefix + start, 0, 0), (asked[cut:], 0, -1), *pieces]
    return Question(
        [token for ids, _, _ in pieces for token in ids],
        [read for ids, read, _ in pieces for _ in ids],
        [owner for ids, _, owner in pieces for _ in ids],
        cut,
    )
