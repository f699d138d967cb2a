"""The rows that calibration and evaluation read: each with its group, and with what judges its answer."""

import logging
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from ..data.classes import class_of
from ..data.formats import plain
from ..data.tasks import Labelled
from ..errors import ConfigError, DataError
from ..hf.calibration import Calibration, QuestionCalibration, TextCalibration
from ..hf.fingerprint import digest
from .export import Encoded, Export
from .grading import exact_match, f1
from .input_summary import InputSummary
from .options import Labelling

log = logging.getLogger(__name__)

_FEWEST_TO_TELL = 20  # rows, before answers in one place are more than chance
_VERDICTS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "correct", "right"], True)
_VERDICTS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"], False)


@dataclass(frozen=True)
class Row:
    encoded: Encoded
    key: str  # a digest of what the model is given
    group: str
    gold: list[str] | None  # empty if the question has no answer
    verdict: bool | None  # the user's own

    @property
    def is_text(self) -> bool:
        return self.encoded.task.is_text

    @property
    def marks(self) -> set[str]:
        """Digests by which it is recognised as one of a calibration's rows, or as related to one."""
        return {self.key, digest(self.group)[:12]}

    def is_right(self, answer: str, labelling: Labelling) -> bool:
        """No answer is right where none exists."""
        if self.gold == []:
            return False
        if self.verdict is not None:
            return self.verdict
        if self.encoded.task.texts:  # classes may differ only in case or punctuation, as 1 and -1 do
            return [answer] == self.gold
        if labelling.least_f1 is None:
            return exact_match(answer, self.gold or [])
        return f1(answer, self.gold or []) >= labelling.least_f1


def select_calibration(
    calibration: Calibration | None, export: Export, data: str, labelling: Labelling
) -> QuestionCalibration | TextCalibration | None:
    """Return the part of `calibration` for the kind of rows in `data`."""
    if calibration is None:
        return None
    is_text = next((task.is_text for task in export.tasks(data, labelling.columns) if not task.is_empty), False)
    return calibration.text if is_text else calibration.questions


def inherit_labelling(labelling: Labelling, calibration: QuestionCalibration | TextCalibration) -> Labelling:
    """Take `correct` and `group` from `calibration` where the command leaves them out."""
    if labelling.correct is None and isinstance(calibration, QuestionCalibration):
        labelling = replace(labelling, correct=calibration.correct)
    if labelling.group is None and calibration.group:
        log.info(f"Using the calibration's --group {calibration.group}. For the default groups, pass --group ''.")
        labelling = replace(labelling, group=calibration.group)
    return labelling


def read_rows(export: Export, data: str, labelling: Labelling, input_summary: InputSummary | None = None) -> list[Row]:
    """All are text, or all questions. Rows that the model cannot take are left out, and counted in `input_summary`."""
    if export.picker and labelling.least_f1:
        raise ConfigError(f"{export.folder} is {export.picker}, whose answer is right or wrong. Leave out --correct.")
    others = [name for name in (labelling.group, labelling.correct_column) if name]
    rows: list[Row] = []
    input_summary = input_summary or InputSummary()
    for found in export.labelled(data, labelling.columns, others):
        encoded = export.encode(found.task)
        if export.classes and not labelling.correct_column:
            if (class_index := class_of(found.task, export.classes)) is None:
                encoded = encoded._replace(skipped="it has no label")
            else:  # in the model's spelling, since a label matches its class in any case
                found = found._replace(gold=[export.classes[class_index]])
        elif found.task.options and not labelling.correct_column and found.gold is None:
            encoded = encoded._replace(skipped="it has no answer")
        elif found.task.messages and found.task.weight == 0 and not labelling.correct_column and found.gold is None:
            encoded = encoded._replace(skipped="its reply is marked as not to be learned")
        input_summary.add_row(found.task, encoded.skipped)
        if encoded.skipped:
            continue
        if rows and rows[0].is_text != found.task.is_text:
            raise DataError(f"{found.task.where}: plain text and questions are mixed. Put each in a file of its own.")
        rows.append(_row(found, encoded, labelling))
    if not rows:
        cause = f" that can be used ({input_summary.first_skipped})" if input_summary.first_skipped else ""
        raise DataError(f"{data} has no rows{cause}. Check the file.")
    if rows[0].is_text and labelling.correct:
        raise ConfigError(f"{data} is plain text, which has no right answers. Leave out --correct.")
    places = {row.encoded.task.choice for row in rows}
    sees_order = export.choice_head == "published" or export.config.list_options
    if sees_order and len(rows) >= _FEWEST_TO_TELL and len(places - {None}) == 1:
        raise DataError(
            f"Every right answer in {data} is in the same place, and this model sees the options' order, so the "
            "figures would measure its liking for that place. Shuffle each row's options."
        )
    if skipped_count := input_summary.skipped_counts.total():
        row_count = input_summary.row_count
        log.warning(f"Skipping {skipped_count:,} of {row_count:,} rows, such as {input_summary.first_skipped}")
    return rows


def _row(found: Labelled, encoded: Encoded, labelling: Labelling) -> Row:
    task, verdict = found.task, None
    key = digest([task.text, task.messages, *task.texts, *task.options, *task.tools])[:12]
    group = digest(found.passage)[:12] if found.passage else key
    if labelling.group and not (group := _cell(found.others[labelling.group])):
        raise DataError(
            f"{task.where}: '{labelling.group}' is empty. Fill it in, or pass --group '' for the default groups."
        )
    if column := labelling.correct_column:
        verdict = _VERDICTS.get(_cell(found.others[column]))
        if verdict is None:
            raise DataError(f"{task.where}: '{column}' holds {found.others[column]!r:.40}. Write true or false.")
    elif task.messages and found.gold is None:
        raise DataError(
            f"{task.where}: there is no answer in words to compare with. Give one ('unanswerable' if none exists), "
            "map its column as in --columns '{answer: gold}', or judge the answers yourself with --correct column:NAME."
        )
    return Row(encoded, key, group, found.gold, verdict)


def _cell(value: Any) -> str:
    """One value however it is spelled, since splitting a group would overstate the evidence."""
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    return plain(unicodedata.normalize("NFKC", str(value)))
