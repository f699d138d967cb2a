"""Multiple-choice rows. How a source writes its answers is found from all its rows, and never guessed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, override

from ..config import DataConfig
from ..core.rows import (
    CHATS,
    COMPLETIONS,
    INSTRUCTIONS,
    OPTION_COLUMNS,
    OPTIONS,
    PROMPT_PARTS,
    QUESTIONS,
    Fields,
    has_option_columns,
    read_choice_question,
)
from ..core.values import InvalidFieldError, convert_arrays, decode_cell
from ..errors import DataError
from .fields import ROW_WEIGHTS, Columns, read_row_id, report_location
from .formats import listed, plain
from .options import FORMS, HIDDEN, KEYS, PARTLY, read_options, readings
from .sources import Source
from .tasks import Labelled, Task, read_row_weight, rows_of

_QUESTIONS = (*INSTRUCTIONS, *QUESTIONS)
CHOICE_FIELDS = (
    *_QUESTIONS,
    *PROMPT_PARTS,
    *CHATS,
    "text",
    "premise",
    "hypothesis",
    "input",
    *KEYS,
    *ROW_WEIGHTS,
    "id",
)
_FIRST_ROWS = 100


class ChoiceColumns(Columns):
    """`options` may be mapped to several columns, with commas between them."""

    def __init__(self, mapping: Mapping[str, str] | None, others: Iterable[str] = ()) -> None:
        mapping = dict(mapping or {})
        several = mapping.pop("options").split(",") if "," in mapping.get("options", "") else []
        super().__init__(mapping, others=others, fields=CHOICE_FIELDS, unmappable_fields=OPTION_COLUMNS)
        self.options = [plain(name) for name in several]
        self.names |= set(self.options)
        self.named |= set(self.options)

    @override
    def read_fields(self, row: Mapping[str, Any]) -> Fields:
        fields = super().read_fields(row)
        cells = {plain(str(column)): value for column, value in row.items()}
        if missing := [name for name in self.options if name not in cells]:
            raise InvalidFieldError(f"no column '{missing[0]}' for an option. The columns are {listed(list(cells))}.")
        fields.values |= {name: cells[name] for name in self.options}  # even one that is also the answer
        question = decode_cell(fields.values.get("question"))
        if isinstance(question, dict) and "stem" in question:  # as ARC was first published
            values = fields.values | {"question": question["stem"], "choices": question.get("choices")}
            return Fields(values, fields.mapped, fields.is_csv)
        return fields


def read_choices(source: str | Source, columns: dict[str, str] | None = None, answers: bool = True) -> Iterator[Task]:
    """A task for each row. Without `answers`, none is read."""
    return (found.task for found in read_labelled_choices(source, columns, (), answers))


def read_labelled_choices(
    source: str | Source, columns: dict[str, str] | None, others: Iterable[str], answers: bool = True
) -> Iterator[Labelled]:
    mapping = ChoiceColumns(columns, others)
    forms = _Forms(source, mapping)
    for number, (where, row) in enumerate(rows_of(source, mapping)):
        found, meant = _read(row, number, where, mapping, answers)
        if meant and (choice := forms.decide(meant, where)) is not None:
            found = found._replace(task=replace(found.task, choice=choice), gold=[found.task.options[choice]])
        yield found


def choice_from_row(row: Mapping[str, Any] | str, number: int, columns: dict[str, str] | None = None) -> Task:
    """Its answer is not read."""
    return _read(convert_arrays(row), number, f"row {number}", ChoiceColumns(columns), answers=False)[0].task


def has_options(name: Source, data: DataConfig) -> bool:
    """Whether the source's first rows are all questions with options."""
    mapping, found = ChoiceColumns(data.columns), False
    try:
        rows = [row if isinstance(row, Mapping) else {} for _, row in islice(rows_of(name, mapping), _FIRST_ROWS)]
        first = [mapping.read_fields(row) for row in rows]
    except (InvalidFieldError, DataError):  # the rows may be of another kind, whose reader checks them
        return bool(mapping.options)
    for row, fields in zip(rows, first, strict=True):
        if not fields.has_any(*_QUESTIONS):
            return False
        # A row with a completion is a language model's, whatever else it has.
        replied = any(value for column, value in row.items() if plain(str(column)) in COMPLETIONS)
        found |= bool(mapping.options) or fields.get_first(OPTIONS) not in (None, [])
        found |= not replied and has_option_columns(fields, KEYS)
    return found


def _read(row: Any, number: int, where: str, mapping: ChoiceColumns, answers: bool) -> tuple[Labelled, dict[str, int]]:
    row = row if isinstance(row, Mapping) else {}
    with report_location(where):
        fields, columns = mapping.read_fields(row), mapping.list_columns(row)
        options = read_options(fields, mapping.options)
        question, context = read_choice_question(fields)
        if not fields.has_any(*_QUESTIONS) or (question.strip() and not options.texts):
            raise InvalidFieldError(
                f"no question with options among the columns {listed(columns)}. Give it a question and options, or "
                "map your names to ours, as in '{question: stem, options: \"first,second,third\", answer: key}'."
            )
        meant = readings(fields, options) if answers and question else {}
        fields.used.update(() if answers and question else KEYS)
        row_id, weight = read_row_id(fields, number), read_row_weight(fields)
        unused = mapping.find_unused(columns, fields)
        task = Task(
            row_id, where, columns, texts=(question,), options=options.texts, weight=weight, unused_columns=unused
        )
        return Labelled(task, None, context, mapping.read_other_values(row)), meant


class _Forms:
    """The ways in which a source writes its answers, as the rows that can be read in only one way show."""

    def __init__(self, source: str | Source, mapping: ChoiceColumns) -> None:
        self._source, self._mapping = source, mapping

    def decide(self, meant: dict[str, int], where: str) -> int | None:
        """The option's index, or None if the answer is hidden."""
        if HIDDEN in meant:
            if "answer_text" in self._shown:
                return meant["answer_text"]
            if self._shown:
                return None
            raise DataError(
                f"{where}: the answer could be the text of option {meant['answer_text'] + 1} or mark a hidden answer, "
                "and no other row shows which. Map answer_text or answer_from_0 to its column, as in --columns "
                "(or data.columns) '{answer_text: NAME}'."
            )
        if PARTLY in meant:
            meant = {form: option for form, option in meant.items() if form != PARTLY}
            if place := self._shown.get("answer_text"):
                raise DataError(
                    f"{where}: the answer could be {FORMS[min(meant)]} or a part of an option, as {place} has an "
                    "option's text. Write the whole text."
                )
        if len(set(meant.values())) == 1:
            return next(iter(meant.values()))
        shown = {form: place for form, place in self._shown.items() if form in meant}
        if len(left := {meant[form] for form in shown}) == 1:
            return left.pop()
        if not shown and "answer_letter" in meant and meant.keys() & {"answer_from_0", "answer_from_1"}:
            return meant["answer_letter"]  # the row's own labels are numbers, as some of ARC's are
        ways = " or ".join(f"option {meant[form] + 1} as {FORMS[form]}" for form in shown or meant)
        others = " and ".join(f"{place} has {FORMS[form]}" for form, place in shown.items())
        raise DataError(
            f"{where}: the answer could be {ways}, and {others or 'no other row shows which'}. Say which, by mapping "
            f"one of {', '.join(meant)} to its column, as in --columns (or data.columns) '{{{min(meant)}: NAME}}'."
        )

    @cached_property
    def _shown(self) -> dict[str, str]:
        shown: dict[str, str] = {}
        for number, (where, row) in enumerate(rows_of(self._source, self._mapping)):
            if len(forms := _read(row, number, where, self._mapping, answers=True)[1].keys() - {PARTLY}) == 1:
                shown.setdefault(min(forms), where)
        return shown
