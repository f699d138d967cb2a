"""Digests of a calibration's rows, with which `credal evaluate` detects them.

A digest confirms a guessed id or prompt, so they are stored in the user's private state directory, not in the export.
"""

import json
import logging
import os
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from ..disk import write_whole
from ..errors import summary
from ..hf.calibration import QuestionCalibration, TextCalibration
from ..hf.fingerprint import digest

log = logging.getLogger(__name__)


def write_row_digests(calibration: QuestionCalibration | TextCalibration, row_digests: Collection[str]) -> None:
    """The calibration is valid without its record, so a failure is only a warning."""
    path = _get_record_path(calibration)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # `write_whole` keeps this mode
        write_whole(path, json.dumps(sorted(row_digests)))
    except OSError as error:
        log.warning(f"Cannot write {path} ({summary(error)}), so `credal evaluate` will not detect these rows")


def read_row_digests(calibration: QuestionCalibration | TextCalibration) -> set[str] | None:
    """Return None if there is no record, as after another user or machine calibrated the export."""
    if calibration.seen:
        return set(calibration.seen)
    try:
        return set(json.loads(_get_record_path(calibration).read_bytes()))
    except (OSError, ValueError):
        return None


def _get_record_path(calibration: QuestionCalibration | TextCalibration) -> Path:
    """The name derives from the fitted read-out, so it is the same for every copy of the export."""
    readout = calibration.error if isinstance(calibration, QuestionCalibration) else calibration.novelty
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return state_directory / "credal_megatron" / "calibration_rows" / f"{digest(asdict(readout))[:32]}.json"
