"""Scoring and evaluating a file. The paths are checked before torch is imported, and the rows before the model runs."""

__lazy_modules__ = [
    "credal_megatron.inference.evaluating",
    "credal_megatron.inference.export",
    "credal_megatron.inference.network",
    "credal_megatron.inference.passes",
    "credal_megatron.inference.scoring",
]

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..staging import staged
from .evaluating import evaluate
from .export import Encoded, Export
from .input_summary import InputSummary, list_local_files
from .network import load_network
from .options import Labelling, Running
from .output import json_lines
from .passes import run_pass
from .paths import check_paths
from .scoring import score

REPORT = "report.json"


@dataclass
class Scored:
    out: str
    rows: int
    skipped: int
    skipped_by_cause: dict[str, int]
    unused_columns: list[str]
    abstained: int = 0
    out_of_distribution: int = 0
    cut_off: int = 0  # answers that the model had not ended
    tokens: int = 0
    seconds: float = 0.0


def score_file(
    folder: Path, data: str, out: Path, columns: dict[str, str] | None, running: Running, calibrated: bool
) -> Scored:
    started = time.perf_counter()
    with json_lines(out, inputs=list_local_files(data)) as write:
        check_paths(folder)

        export = Export(folder, calibrated)
        export.answer_length(running.decoding)

        def rows() -> Iterable[Encoded]:
            return map(export.encode, export.tasks(data, columns))

        input_summary = InputSummary()
        for encoded in rows():
            input_summary.add_row(encoded.task, encoded.skipped)
        made = Scored(str(out), input_summary.row_count, **input_summary.to_fields())
        if not made.rows:
            raise DataError(f"{data} has no rows. Check the file.")
        network = load_network(export, running.device, running.dtype)
        for row in run_pass(network, export, rows(), made.rows, running, partial(score, export)):
            write(row.as_row())
            made.out_of_distribution += bool(row.out_of_distribution)
            made.abstained += row.abstained
            made.cut_off += row.stop_reason not in (None, "end")
            made.tokens += row.scored_tokens
    made.seconds = time.perf_counter() - started
    return made


def evaluate_file(
    folder: Path,
    data: str,
    out: Path,
    labelling: Labelling,
    running: Running,
    *,
    foreign: Sequence[str],
    seed: int,
    calibrated: bool,
) -> dict[str, Any]:
    """`out` appears whole or not at all."""
    with staged(out.expanduser(), last=REPORT, sources=list_local_files(data, *foreign)) as unfinished:
        check_paths(folder, data, *foreign)
        report = evaluate(Export(folder, calibrated), data, foreign, labelling, running, seed, unfinished)
        (unfinished / REPORT).write_text(json.dumps(report, indent=1, allow_nan=False) + "\n")
    return report
