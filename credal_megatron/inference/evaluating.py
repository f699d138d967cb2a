"""`credal evaluate`: one pass over the rows, then the report and its plots."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from ..data.sources import HUB
from ..errors import ConfigError
from . import plots, reports
from .bootstrap import LEVEL
from .export import Export
from .grading import exact_match, f1
from .input_summary import InputSummary
from .labels import Row, inherit_labelling, read_rows, select_calibration
from .network import load_network
from .observations import Observation, grade, group_numbers, observe
from .options import Labelling, Running
from .reports import Report
from .row_records import read_row_digests

log = logging.getLogger(__name__)

SCORES = "scores.jsonl"


def evaluate(
    export: Export, data: str, foreign: Sequence[str], labelling: Labelling, running: Running, seed: int, out: Path
) -> Report:
    """Also writes each row's scores, and the plots, in the folder `out`."""
    export.answer_length(running.decoding)
    if calibration := select_calibration(export.calibration, export, data, labelling):
        labelling = inherit_labelling(labelling, calibration)
    names = _name_files([data, *foreign])
    summaries = {name: InputSummary() for name in names}
    rows = read_rows(export, data, labelling, summaries[names[0]])
    others = {
        name: read_rows(export, source, Labelling(labelling.columns), summaries[name])
        for name, source in zip(names[1:], foreign, strict=True)
    }
    if others and not all(found[0].is_text for found in (rows, *others.values())):
        raise ConfigError("--foreign compares plain text with plain text. Leave it out, or give rows of text.")
    report = _describe(export, rows, labelling, seed) | summaries[names[0]].to_fields()

    network = load_network(export, running.device, running.dtype)
    if rows[0].is_text:
        figures, lines = _evaluate_text(network, export, names[0], rows, others, running, seed, out)
        for name in others:
            figures["foreign"][name] |= summaries[name].to_fields()
    else:
        figures, lines = _evaluate_questions(network, export, rows, labelling, running, seed)
        plots.plot_answers(report | figures, out)
    (out / SCORES).write_text("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines))
    return report | figures


def _name_files(sources: Sequence[str]) -> list[str]:
    """Return a distinct name for each source. A report is shared with others, so no name has a directory."""
    names: list[str] = []
    for source in sources:
        base_name = source if source.startswith(HUB) else os.path.basename(os.path.abspath(source))
        candidates = chain([base_name], (f"{base_name} ({number})" for number in count(2)))
        names.append(next(name for name in candidates if name not in names))
    return names


def _describe(export: Export, rows: list[Row], labelling: Labelling, seed: int) -> Report:
    is_text = rows[0].is_text
    calibration, warnings = export.for_text if is_text else export.for_questions, []
    row_digests = read_row_digests(calibration) if calibration else None
    overlap_count = None if row_digests is None else sum(not row_digests.isdisjoint(row.marks) for row in rows)
    if overlap_count:
        warnings.append(
            f"The model was calibrated on at least {overlap_count:,} of these rows or their groups, "
            "so the metrics are optimistic"
        )
    if not is_text and export.for_questions and labelling.correct != export.for_questions.correct:
        warnings.append(f"The model was calibrated with --correct {export.for_questions.correct}, not this rule")
    if calibration and calibration.group and (labelling.group or "").casefold() != calibration.group.casefold():
        warnings.append(f"The model was calibrated with --group {calibration.group}, not these groups")
    for warning in warnings:
        log.warning(warning)
    return {
        "kind": "text" if is_text else "questions",
        "rows": len(rows),
        "groups": len({row.group for row in rows}),
        "group": labelling.group or None,
        "correct": None if is_text else labelling.correct or "exact",
        "calibrated": calibration is not None,
        "calibration_overlap": overlap_count,
        "promise": asdict(calibration.promise) if calibration and calibration.promise else None,
        "interval": LEVEL,
        "seed": seed,
        "warnings": warnings,
    }


def _evaluate_questions(
    network: PreTrainedModel, export: Export, rows: list[Row], labelling: Labelling, running: Running, seed: int
) -> tuple[Report, list[dict[str, Any]]]:
    seen = observe(network, export, rows, running)
    answers, marks = grade(rows, seen, labelling), list(map(_marks, rows, seen))
    quality = {name: np.array([x[name] for x in marks], dtype=float) for name in marks[0]}
    lines = [
        _line(row, x)
        | mark
        | {"wrong": wrong}
        | ({} if export.picker else {"decline_probability": x.decline_probability})
        for row, x, mark, wrong in zip(rows, seen, marks, answers.wrong.tolist(), strict=True)
    ]
    together = export.for_questions.together if export.for_questions else None
    widths = reports.widths(answers, together) if export.has_width else {}
    return reports.on_questions(seen, answers, quality, seed, widths, export.for_questions is not None), lines


def _evaluate_text(
    network: PreTrainedModel,
    export: Export,
    data: str,
    own: list[Row],
    others: dict[str, list[Row]],
    running: Running,
    seed: int,
    folder: Path,
) -> tuple[Report, list[dict[str, Any]]]:
    files = {data: own} | others
    seen = {name: observe(network, export, rows, running) for name, rows in files.items()}
    grouped = {name: (seen[name], group_numbers(rows)) for name, rows in files.items()}
    promise = export.for_text.promise if export.for_text else None
    plots.plot_texts({name: reports.rivals(x) for name, x in seen.items()}, promise, folder)
    lines = [
        _line(row, x) | {"perplexity": float(np.exp(x.surprise)), "file": name}
        for name, rows in files.items()
        for row, x in zip(rows, seen[name], strict=True)
    ]
    return reports.on_text(*grouped[data], {name: grouped[name] for name in others}, seed), lines


def _marks(row: Row, seen: Observation) -> dict[str, float | None]:
    """As SQuAD 2.0 marks it, where declining a question with no answer is right. The threshold plays no part."""
    if row.encoded.task.texts:
        own = ("width", "repaired", "rescaled") if row.encoded.question else ()
        marks = {name: getattr(seen.score, name) for name in own}
        return {"accuracy": float([seen.said] == row.gold) if row.gold else None} | marks
    if row.gold is None:
        return {"exact_match": None, "f1": None}
    if not seen.has_answer or not row.gold:
        return dict.fromkeys(("exact_match", "f1"), float(seen.declined and not row.gold))
    return {"exact_match": float(exact_match(seen.said, row.gold)), "f1": f1(seen.said, row.gold)}


def _line(row: Row, seen: Observation) -> dict[str, Any]:
    return seen.score.as_row() | {"group": row.group, "entropy": seen.entropy}
