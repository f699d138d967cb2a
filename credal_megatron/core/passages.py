"""Retrieved passages: the forms that data sets store, their text in a prompt, and their token spans."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .messages import Message, dump_json
from .values import (
    InvalidFieldError,
    decode_cell,
    has_content,
    is_filled,
    make_type_error,
    read_text,
    remove_contained_texts,
)

_TITLE_KEYS = ("title", "titles", "heading", "name")
_TEXT_KEYS = (
    *("text", "texts", "content", "contents", "page_content", "body", "snippet", "chunk", "sentences"),
    *("passage", "passages", "passage_text", "paragraph", "paragraph_text", "document", "documents"),
    *("context", "contexts", "search_context", "wiki_context"),
)
_EXTRA_TEXT_KEYS = ("description", "summary", "abstract", "table")  # they follow the text
_EXPECTED = "a string, a list of strings, or a list of objects with `text` and optionally `title`"
_BOUNDARY = re.compile("\ufdd3(\\d+)\ufdd4")  # Unicode noncharacters, reserved for a program's internal use


class PassageSpan(NamedTuple):
    """A passage with its title is `messages[message_index]["content"][start:stop]`."""

    message_index: int
    start: int
    stop: int


def read_passages(value: Any, field: str, unused_keys: list[str]) -> list[str]:
    """The text of each non-blank passage, with its title as the first line. See `read_messages` for `unused_keys`."""
    if not isinstance(value, str):
        return [text for text in _read_collection(value, field, unused_keys) if text.strip()]
    decoded = decode_cell(value)
    if isinstance(decoded, list) and Ellipsis in decoded:
        raise InvalidFieldError(f"'{field}' is a list that NumPy abbreviated with '...'. Write the file as JSONL.")
    if decoded is not value:
        try:
            return read_passages(decoded, field, unused_keys)
        except InvalidFieldError:  # any other JSON is the passage's own text
            pass
    return [read_text(value, field)]


def _read_collection(value: Any, field: str, unused_keys: list[str]) -> list[str]:
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], list) and all(isinstance(text, str) for text in value[0]):
            value = value[0]  # a retriever's results for a batch of one query, as Chroma returns them
        return [_read_passage(item, field, unused_keys) for item in value]
    if not isinstance(value, dict):
        return [read_text(value, field)]
    columns = {key: value[key] for key in (*_TITLE_KEYS, *_TEXT_KEYS) if value.get(key) is not None}
    if not columns or not all(isinstance(column, list) for column in columns.values()):
        return [_read_passage(value, field, unused_keys)]
    # `datasets` stores a list of objects as an object of lists.
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        raise make_type_error(value, field, "lists of equal length")
    columns = {key: column for key, column in value.items() if isinstance(column, list) and len(column) in lengths}
    unused_keys += [f"{field}.{key}" for key in value if key not in columns and has_content(value[key])]
    rows = zip(*columns.values(), strict=True)
    return [_read_passage(dict(zip(columns, row, strict=True)), field, unused_keys) for row in rows]


def _read_passage(item: Any, field: str, unused_keys: list[str]) -> str:
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], str | list):
        item = {"title": item[0], "text": item[1]}  # HotpotQA's [title, sentences]
    if item is None or isinstance(item, str):
        return read_text(item, field)
    if not isinstance(item, dict) or item.keys().isdisjoint(_TEXT_KEYS):
        raise make_type_error(item, field, _EXPECTED)
    if isinstance(metadata := item.get("metadata"), dict):  # as in LangChain's documents
        item = item | {"metadata": None} | {f"metadata.{key}": value for key, value in metadata.items()}
    title_keys = [key for key in (*_TITLE_KEYS, "metadata.title") if is_filled(item.get(key))][:1]
    extras = [item[key] for key in _EXTRA_TEXT_KEYS if has_content(item.get(key))]
    texts = [_join_sentences(item[key], field) for key in _TEXT_KEYS if key in item]
    texts += [read_text(extra if isinstance(extra, str) else dump_json(extra), field) for extra in extras]
    used_keys = {*title_keys, *_TEXT_KEYS, *_EXTRA_TEXT_KEYS}
    unused_keys += [f"{field}.{key}" for key, value in item.items() if key not in used_keys and has_content(value)]
    return "\n".join([*(read_text(item[key], field).strip() for key in title_keys), *remove_contained_texts(texts)])


def _join_sentences(value: Any, field: str) -> str:
    if isinstance(value, list):
        return " ".join(read_text(sentence, field).strip() for sentence in value)
    return read_text(value, field)


def format_passages(passages: Sequence[str]) -> str:
    """A single passage is unchanged. Several are numbered, so that an answer can cite them."""
    if len(passages) == 1:
        return passages[0]
    return "\n\n".join(f"[{number}] {text.strip()}" for number, text in enumerate(passages, 1))


def locate_passages(passages: Sequence[str], message_index: int, offset: int) -> list[PassageSpan]:
    """The spans of `format_passages(passages)`, which starts at `offset` in that message."""
    spans = []
    for number, text in enumerate(passages, 1):
        offset += len(f"[{number}] ") if len(passages) > 1 else len(text) - len(text.lstrip())
        spans.append(PassageSpan(message_index, offset, offset + len(text.strip())))
        offset = spans[-1].stop + len("\n\n")
    return spans


def find_token_spans(
    messages: Sequence[Message],
    spans: Sequence[PassageSpan],
    render: Callable[[list[Message]], str],
    get_offsets: Callable[[str], Sequence[tuple[int, int]]],
) -> list[tuple[int, int]]:
    """For each passage, the `(start, stop)` indices of the prompt's tokens that overlap it.

    Args:
        render: Gives the prompt's text for some messages.
        get_offsets: Gives the character range of each token of that text.
    """
    # The boundaries are marked before rendering, because a passage's text may also occur elsewhere in the prompt.
    boundaries = [(span.message_index, offset) for span in spans for offset in (span.start, span.stop)]
    marked_messages = [dict(message) for message in messages]
    for number, (index, offset) in sorted(enumerate(boundaries), key=lambda pair: pair[1], reverse=True):
        content = marked_messages[index]["content"]
        marked_messages[index]["content"] = f"{content[:offset]}\ufdd3{number}\ufdd4{content[offset:]}"
    marked_prompt, prompt = render(marked_messages), render(list(messages))
    positions, marker_length = {}, 0
    for marker in _BOUNDARY.finditer(marked_prompt):
        positions[int(marker[1])] = marker.start() - marker_length
        marker_length += len(marker[0])
    if _BOUNDARY.sub("", marked_prompt) != prompt or len(positions) != len(boundaries):
        raise InvalidFieldError("the chat template rewrites the passages, so their tokens cannot be located.")
    offsets = get_offsets(prompt)
    token_spans = []
    for number in range(0, len(boundaries), 2):
        start, stop = positions[number], positions[number + 1]
        indices = [index for index, (first, last) in enumerate(offsets) if first < stop and last > start]
        token_spans.append((indices[0], indices[-1] + 1) if indices else (0, 0))
    return token_spans
