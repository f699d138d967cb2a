"""Decoding of a row's values, in the forms that JSON, CSV writers and data frames give them."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

_MAX_DEPTH = 100  # the limit for a row of a JSON file, too
# A substring with fewer words and fewer characters than these can occur in another text by chance.
_MIN_EMBEDDED_WORDS, _MIN_EMBEDDED_LENGTH = 4, 40
_CONTAINER_START = re.compile(r"\s*[\[{]")
_PYTHON_LITERAL_START = re.compile(r"""[\s\[{]+(['"]|array\(|list\(|-?\d[\d.]*\s+-?\d)""")
_NUMPY_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)
    |(?P<wrapper>\b(?:array|list)(?=\()|,\s*dtype=[^()]*+|,\s*shape=\([^()]*+\))
    |(?P<missing>\bnan\b)
    |(?P<separator>(?<=['"\]})\w.])\s++(?=['"\[{\w.-]))
    |(?P<whitespace>\s++)""",
    re.VERBOSE | re.DOTALL,
)


class InvalidFieldError(ValueError):
    """The cause and its fix. The caller adds the row's file and line."""


def make_type_error(value: Any, field: str | None, expected: str) -> InvalidFieldError:
    return InvalidFieldError(
        f"'{field}' holds {type(value).__name__} {value!r:.60} where {expected} should be. Fix the row."
    )


def is_filled(value: Any) -> bool:
    """False for None, NaN and blank text. An empty list is a value."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and value == value


def has_content(value: Any) -> bool:
    return is_filled(value) and value not in ([], {})


def read_text(value: Any, field: str | None) -> str:
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, int | float):  # a numeric answer
        return str(value)
    if not isinstance(value, str):
        raise make_type_error(value, field, "text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidFieldError("this is not valid UTF-8 text. Save the file as UTF-8.") from error
    return value


def normalize_text(text: str) -> str:
    return " ".join(text.split()).casefold()


def embeds_text(container: str, text: str) -> bool:
    """Whether `container` equals `text` or has a copy of it. A short substring counts only if it is a sentence."""
    container, text = normalize_text(container), normalize_text(text)
    if text not in container:
        return False
    if text == container or len(text.split()) >= _MIN_EMBEDDED_WORDS or len(text) >= _MIN_EMBEDDED_LENGTH:
        return True
    return text.endswith((".", "?", "!")) and any(f"{mark} {text} " in f". {container} " for mark in ".?!:")


def remove_contained_texts(texts: Iterable[str]) -> list[str]:
    """The texts in order, without those that are blank, repeated, or embedded in another."""
    unique = [text for text in dict.fromkeys(texts) if text.strip()]
    return [x for x in unique if not any(len(other) > len(x) and embeds_text(other, x) for other in unique)]


def decode_cell(value: Any) -> Any:
    """The list or object in a string written by JSON, Python or NumPy. Any other value is returned unchanged."""
    if not (isinstance(value, str) and _CONTAINER_START.match(value)):
        return value
    with suppress(ValueError, RecursionError):
        decoded = json.loads(value, strict=False)
        return value if _exceeds_max_depth(decoded) else decoded
    if _PYTHON_LITERAL_START.match(value):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_NUMPY_TOKEN.sub(_convert_numpy_token, value.strip()))
    return value


def _exceeds_max_depth(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def is_numpy_list(text: str) -> bool:
    """Whether `text` is a list of several items without commas, as `Dataset.to_csv` writes one."""
    if not text.startswith("[") or not isinstance(decode_cell(text), list):
        return False
    return any(token.lastgroup == "separator" for token in _NUMPY_TOKEN.finditer(text))


def _convert_numpy_token(token: re.Match[str]) -> str:
    """NumPy separates items by whitespace, and Python would concatenate such strings."""
    return {"wrapper": "", "missing": "None", "separator": ",", "whitespace": " "}.get(token.lastgroup or "", token[0])


def convert_arrays(value: Any) -> Any:
    """`value` with lists for the tuples and arrays of a data frame's row, and None for its NaN."""
    if isinstance(value, Mapping):
        return {key: convert_arrays(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [convert_arrays(item) for item in value]
    return None if value != value else value
