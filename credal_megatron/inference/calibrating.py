"""`credal calibrate`: all that can be refused is refused before the model runs, and the export changes last."""

import logging
import os
import stat
import tempfile
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import torch
from transformers import PreTrainedModel

from ..core.features import width_and_surprise
from ..disk import write_whole
from ..errors import CheckpointError, ConfigError, writing
from ..hf.calibration import (
    CALIBRATION_FILE,
    Calibration,
    CalibrationError,
    Promise,
    QuestionCalibration,
    TextCalibration,
    system_digest,
    type_name,
)
from ..hf.fingerprint import fingerprint
from ..hf.remote import write_code
from .export import UNREADABLE_CALIBRATION_FIX, Export
from .fitting import Split, fit_errors, fit_flagging, fit_unanswerable, split
from .input_summary import InputSummary, describe_unused_input, list_local_files
from .labels import Row, inherit_labelling, read_rows, select_calibration
from .logistic import fit_evenly
from .network import load_network
from .novelty import fit_outlier_detector, learn_familiar
from .observations import grade, group_numbers, observe
from .options import Decoding, Labelling, Running, Target
from .paths import CONFIG_FILE
from .row_records import write_row_digests

log = logging.getLogger(__name__)

# The parts of a fingerprint that the read-out for plain text does not depend on.
_QUESTION_FINGERPRINT_KEYS = {"chat template", "stop tokens", "generation settings"}


@dataclass(frozen=True)
class Calibrated:
    out: str
    kind: str  # questions or text
    rows: int
    groups: int
    read_out: str  # what it looks at
    unanswerable: bool  # whether there is a read-out for that too
    promise: Promise | None
    skipped: int
    skipped_by_cause: dict[str, int]
    unused_columns: list[str]
    # On the threshold's rows: the share that is answered or not flagged, and the rate that the promise bounds.
    coverage: float | None = None
    observed_risk: float | None = None

    @override
    def __str__(self) -> str:
        lines = [f"{self.out}: a read-out of {self.read_out}, from {self.rows:,} rows in {self.groups:,} groups"]
        lines += describe_unused_input(vars(self))
        if self.promise is None:
            return "\n".join([*lines, "No threshold was set: --risk asks for one."])
        bounded = "such texts are flagged" if self.kind == "text" else "the answers given to such questions are wrong"
        lines.append(f"With {self.promise.confidence * 100:g}% confidence, at most {self.promise.risk * 100:g}% of ")
        lines[-1] += f"{bounded}. The threshold is {self.promise.threshold:.3f}."
        answered = "" if self.kind == "text" else f", with {self.coverage:.1%} of the questions answered"
        return "\n".join([*lines, f"On the rows that set it, the share was {self.observed_risk:.1%}{answered}."])


class _Findings(NamedTuple):
    """What the summary says and the calibration does not store."""

    read_out: str
    coverage: float | None = None
    observed_risk: float | None = None


def calibrate_export(
    folder: Path,
    data: str,
    target: Target | None,
    labelling: Labelling,
    running: Running,
    *,
    remove_threshold: bool = False,
) -> Calibrated:
    """Without `target` or `remove_threshold`, a stored risk guarantee is tested again, on the terms that it had."""
    export = Export(folder, calibrated=False)
    if not os.access(export.folder, os.W_OK):
        raise CheckpointError(f"{folder} is not writable, and the calibration is stored in it. Calibrate a copy.")
    export.answer_length(running.decoding)
    earlier = _read_stored_calibration(export)
    replaced = select_calibration(earlier, export, data, labelling)
    if target is None and not remove_threshold and replaced and replaced.promise:
        target = Target(replaced.promise.risk, replaced.promise.confidence)
        log.info(
            f"Using the stored --risk {target.risk:g} and --confidence {target.confidence:g}. "
            "To remove the threshold, pass --no-threshold."
        )
        labelling = inherit_labelling(labelling, replaced)
    input_summary = InputSummary()
    rows = read_rows(export, data, labelling, input_summary)
    parts = split(group_numbers(rows), target)
    if earlier and not labelling.correct_column:  # a column judges what `score --uncalibrated` answered
        length = running.decoding.max_new_tokens or (earlier.questions.max_new_tokens if earlier.questions else None)
        running = replace(running, decoding=Decoding(length), dtype=running.dtype or earlier.dtype)
    network = load_network(export, running.device, running.dtype)
    other = earlier and (earlier.questions if rows[0].is_text else earlier.text)
    if earlier and other and earlier.dtype != type_name(network.dtype):
        raise ConfigError(
            f"{folder} is calibrated for {'questions' if rows[0].is_text else 'text'} in {earlier.dtype}, and both "
            f"kinds run in one type. Use that --dtype, or delete {CALIBRATION_FILE} and calibrate both again."
        )

    calibration: TextCalibration | QuestionCalibration
    if rows[0].is_text:
        calibration, findings = _calibrate_text(network, export, rows, parts, target, labelling, running)
    else:
        calibration, findings = _calibrate_questions(network, export, rows, parts, target, labelling, running)
    _store_calibration(export, network, calibration, list_local_files(data))
    write_row_digests(calibration, {row_digest for row in rows for row_digest in row.marks})
    return Calibrated(
        out=str(export.folder / CALIBRATION_FILE),
        kind="text" if rows[0].is_text else "questions",
        rows=len(rows),
        groups=len(np.unique(parts.groups)),
        unanswerable=isinstance(calibration, QuestionCalibration) and calibration.unanswerable is not None,
        promise=calibration.promise,
        **input_summary.to_fields(),
        **findings._asdict(),
    )


def _calibrate_questions(
    network: PreTrainedModel,
    export: Export,
    rows: list[Row],
    parts: Split,
    target: Target | None,
    labelling: Labelling,
    running: Running,
) -> tuple[QuestionCalibration, _Findings]:
    seen = observe(network, export, rows, running)
    if cut_off := sum(x.score.stop_reason == "length" for x in seen):
        log.warning(f"{cut_off:,} of {len(rows):,} answers were cut off by --max-new-tokens")
    answers = grade(rows, seen, labelling)
    lengths = torch.tensor([len(row.encoded.ids) for row in rows])
    detector_mask = parts.fitting & np.array([not x.ended_in_reasoning for x in seen])
    detector = None
    if len(np.unique(parts.groups[detector_mask])) > 1:  # otherwise `fit_errors` refuses the rows
        detector_rows = answers.features[detector_mask], lengths[detector_mask], parts.groups[detector_mask]
        detector = fit_outlier_detector(*detector_rows)
        # Outliers are withheld in use, so the threshold is tested without them, on rows that fitted nothing.
        is_withheld = detector(answers.features, lengths).numpy() & ~parts.fitting
        answers = replace(answers, declined=answers.declined | is_withheld)
    fit, promise = fit_errors(answers, parts, target)
    systems = {system_digest(row.encoded.task.messages or []) for row in rows}
    calibration = QuestionCalibration(
        error=fit.readout,
        unanswerable=fit_unanswerable(answers),
        promise=promise,
        correct=labelling.correct or "exact",
        max_new_tokens=export.answer_length(running.decoding),
        system=systems.pop() if len(systems) == 1 else None,
        group=labelling.group or None,
        outlier_detector=detector,
        together=fit_evenly(width_and_surprise(answers.features), answers.wrong) if export.choice_head else None,
    )
    uses = fit.uses
    if export.choice_head == "random_set":  # its width has the first place among the features
        uses = uses.replace("max probability", "the width").replace("the output", "the width, the output")
    if promise is None:
        return calibration, _Findings(uses)
    held = answers[~parts.fitting]
    given = held.given(fit.readout, promise)
    return calibration, _Findings(uses, given.mean(), held.wrong[given].mean())


def _calibrate_text(
    network: PreTrainedModel,
    export: Export,
    rows: list[Row],
    parts: Split,
    target: Target | None,
    labelling: Labelling,
    running: Running,
) -> tuple[TextCalibration, _Findings]:
    uses = "the tokens' probabilities" + (" and every head's evidence" if export.config.has_vacuity else "")
    own, held, scores = parts.fitting, ~parts.fitting, np.empty(len(rows))
    novelty, scores[own] = learn_familiar(network, export, list(compress(rows, own)), parts.groups[own], running)
    if target is None:
        return TextCalibration(novelty, None, labelling.group or None), _Findings(uses)
    seen = observe(network, export, list(compress(rows, held)), running)
    lengths = torch.tensor([x.score.scored_tokens for x in seen])
    scores[held] = novelty(torch.stack([x.features for x in seen]), lengths).numpy()
    promise = fit_flagging(scores, parts, target)
    flagged = (scores[held] > promise.threshold).mean()
    return TextCalibration(novelty, promise, labelling.group or None), _Findings(uses, 1 - flagged, flagged)


def _read_stored_calibration(export: Export) -> Calibration | None:
    try:
        return export.read_calibration()
    except CalibrationError as error:
        raise CheckpointError(
            f"Cannot calibrate {export.folder} without losing its calibration: {error}. {UNREADABLE_CALIBRATION_FIX}."
        ) from error


def _store_calibration(
    export: Export, network: PreTrainedModel, section: QuestionCalibration | TextCalibration, sources: list[Path]
) -> None:
    """The other kind's read-out stays, if it was made for this model."""
    kind, other_kind = ("text", "questions") if isinstance(section, TextCalibration) else ("questions", "text")
    current, stored = fingerprint(network, export.transformers_tokenizer), _read_stored_calibration(export)
    other_section = getattr(stored, other_kind) if stored else None
    if stored and other_section:
        irrelevant_keys = _QUESTION_FINGERPRINT_KEYS if other_kind == "text" else set()
        if changes := [key for key in stored.changes(current) if key not in irrelevant_keys]:
            log.warning(f"Dropping the calibration for {other_kind}, since the {' and the '.join(changes)} changed")
            other_section = None
        elif other_section.seen:
            write_row_digests(other_section, other_section.seen)
    sections: dict[str, Any] = {kind: section, other_kind: other_section}
    calibration = Calibration(current, type_name(network.dtype), **sections)
    path = export.folder / CALIBRATION_FILE
    with writing(export.folder):
        _update_remote_code(export.folder)
        write_whole(path, calibration.to_json(), sources)
    if export.folder.joinpath(CONFIG_FILE).stat().st_mode & ~path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        log.info(f"{path} is as private as the rows and the file that it replaces. To share the export, chmod it.")


def _update_remote_code(export_directory: Path) -> None:
    """The export's `answer` must read this calibration's format, and decode as the code that fitted it did."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_code(temporary_directory)
        for new_path in Path(temporary_directory).iterdir():
            path = export_directory / new_path.name
            if not path.is_file() or path.read_bytes() != new_path.read_bytes():
                write_whole(path, new_path.read_text(encoding="utf-8"))
