"""Which of a row's columns is which field, and which columns were not used."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ..core.messages import MASK_KEYS, WEIGHT_KEYS
from ..core.rows import FALLBACK_PASSAGES, FIELDS, INSTRUCTIONS, PASSAGES, PROMPT_PARTS, QUESTIONS, Fields
from ..core.values import InvalidFieldError, decode_cell, make_type_error, read_text
from ..errors import DataError
from .formats import listed, plain

# Raised when the same rows are read differently, since cache keys include it.
READING_VERSION = 3
IGNORE = "ignore"  # the key of a column mapping that lists the columns to leave out

ROW_WEIGHTS = (*WEIGHT_KEYS, *MASK_KEYS, "kto_tag")
LANGUAGE_FIELDS = (*FIELDS, *ROW_WEIGHTS, "label")
# A classifier's texts, in the order in which it reads them.
FIRST_TEXTS = ("premise", "sentence1", "text")
SECOND_TEXTS = ("text_pair", "hypothesis", "sentence2")
OTHER_TEXTS = (*INSTRUCTIONS, *QUESTIONS, "input")
UNSUPPORTED_CLASS_FIELDS = tuple(name for name in PROMPT_PARTS if name not in (*PASSAGES, *FALLBACK_PASSAGES))
LABELS = ("label", "gold_label")
CLASS_FIELDS = (*FIRST_TEXTS, *SECOND_TEXTS, *LABELS, "id", *OTHER_TEXTS, *PROMPT_PARTS, *ROW_WEIGHTS)

_MAIN_FIELDS = ("messages", "prompt", "question", "passages", "options", "answer", "text", "text_pair", "label", "id")
_INTEGRAL_FLOAT = re.compile(r"^(-?\d+)\.0+$")


class CsvRow(dict[str, Any]):
    """A row in which every list or object is written as a string."""


@contextmanager
def report_location(source_location: str) -> Iterator[None]:
    """Raise an `InvalidFieldError` as a `DataError` that has the row's file and line."""
    try:
        yield
    except InvalidFieldError as error:
        raise DataError(f"{source_location}: {error}") from error


class Columns:
    """Which of a row's columns is which field. Letter case and padding do not matter."""

    def __init__(
        self,
        mapping: Mapping[str, str] | None,
        text_column: str = "text",
        others: Iterable[str] = (),
        fields: tuple[str, ...] = LANGUAGE_FIELDS,
        unmappable_fields: Iterable[str] = (),
    ) -> None:
        """`others` are columns that are no field, and that the caller reads."""
        mapping = ({} if text_column == "text" else {"text": text_column}) | dict(mapping or {})
        ignored = {plain(name) for name in mapping.pop(IGNORE, "").split(",")}
        self.known = fields
        self._unknown = [field for field in mapping if field not in fields]
        self.mapped = {field: plain(column) for field, column in mapping.items()}
        self.others = tuple(others)
        named = [*self.mapped.values(), *map(plain, self.others)]
        self._paths = [name for name in named if "." in name]
        # The user named these, so they are never reported as unused.
        self.named = frozenset([*named, *(path.partition(".")[0] for path in self._paths)])
        self._field_columns = frozenset([*fields, *unmappable_fields]) - ignored - set(self.mapped.values())
        self.names = self._field_columns | self.named

    def read_fields(self, row: Mapping[str, Any]) -> Fields:
        if self._unknown:
            examples = [name for name in _MAIN_FIELDS if name in self.known]
            raise InvalidFieldError(
                f"cannot map the unknown field '{self._unknown[0]}' to the columns {listed(list(map(str, row)))}. "
                f"Write OURS: YOURS, as in '{{prompt: query}}', where ours is a field such as {', '.join(examples)}."
            )
        values: dict[str, Any] = {}
        for column, value in self._flatten(row).items():
            if (name := plain(str(column))) in self.names:
                if name in values:
                    raise InvalidFieldError(f"more than one column '{name}'. Rename one of them.")
                values[name] = value
        mapped = {field: values[name] for field, name in self.mapped.items() if name in values}
        usual = {name: value for name, value in values.items() if name in self._field_columns}
        return Fields(usual | mapped, frozenset(mapped), isinstance(row, CsvRow))

    def find_unused(self, columns: Iterable[str], fields: Fields) -> tuple[str, ...]:
        """The columns that are no field, the filled fields that were not used, and unused keys of messages."""
        unused = []
        for column in columns:
            name = plain(column)
            is_read = name in self._field_columns and name not in fields.mapped
            if name not in self.named and not (is_read and (name in fields.used or name not in fields.filled)):
                unused.append(column)
        return (*unused, *dict.fromkeys(fields.unused_keys))

    def read_other_values(self, row: Any) -> dict[str, Any]:
        values = _index_by_plain_name(self._flatten(row) if isinstance(row, Mapping) else {})
        for column in self.others:
            if plain(column) not in values:
                raise InvalidFieldError(f"no column '{column}'. Add it, or name one of {listed(list(values))}.")
        return {column: values[plain(column)] for column in self.others}

    def list_columns(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(map(str, self._flatten(row)))

    def _flatten(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """With a column for each dotted name, such as example.premise, that leads to a value inside an object."""
        for path in self._paths:
            value: Any = row
            with suppress(KeyError, AttributeError):
                for step in path.split("."):
                    value = _index_by_plain_name(decode_cell(value))[step]
                row = row if path in _index_by_plain_name(row) else {**row, path: value}
        return row


def _index_by_plain_name(row: Mapping[str, Any]) -> dict[str, Any]:
    return {plain(str(column)): value for column, value in row.items()}


def read_row_id(fields: Fields, row_number: int) -> Any:
    """The row's `id`, or else its number."""
    row_id = fields.use_value("id")
    return row_number if row_id in (None, "") else row_id


def read_label(value: Any) -> str | None:
    """One name for a class however a format writes it: 1, "1" and the 1.0 of a column with gaps are the same."""
    if (isinstance(value, float) and value == value and not value.is_integer()) or isinstance(value, list | dict):
        raise make_type_error(value, "label", "one class's name or number")
    text = read_text(value, "label").strip()
    return text.lower() if text.lower() in ("true", "false") else _INTEGRAL_FLOAT.sub(r"\1", text) or None
