"""`credal explain`: from a file of rows to a folder of explanations."""

# These load torch, so `explain_file` validates its paths before it uses them.
__lazy_modules__ = [
    "credal_megatron.hf.fingerprint",
    "credal_megatron.inference.explaining.cases",
    "credal_megatron.inference.explaining.explainer",
    "credal_megatron.inference.explaining.page",
    "credal_megatron.inference.explaining.rows",
    "credal_megatron.inference.explaining.summary",
    "credal_megatron.inference.export",
    "credal_megatron.inference.network",
]

import logging
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...data.tasks import Task
from ...errors import DataError
from ...hf.fingerprint import digest, network_fingerprint
from ..export import Export
from ..input_summary import InputSummary, list_local_files
from ..network import load_network
from ..options import Running
from ..paths import check_paths
from .cases import make_cases, settle
from .explainer import Explainer
from .folder import opened
from .page import render
from .results import Explanation
from .rows import Rows
from .settings import Settings
from .summary import summarise

log = logging.getLogger(__name__)


def explain_file(
    folder: Path,
    data: str,
    out: Path,
    settings: Settings,
    running: Running,
    *,
    reference_data: str | None = None,
    columns: dict[str, str] | None = None,
    calibrated: bool = True,
) -> dict[str, Any]:
    """Returns the summary, which counts the rows that an earlier run finished too."""
    started = time.perf_counter()
    settings.check_rows(reference_data is not None)
    with opened(out.expanduser(), list_local_files(data, reference_data or data)) as output:
        check_paths(folder, data, reference_data or data)

        export = Export(folder, calibrated)
        settings, rows, length = settle(settings, export), Rows(export), export.answer_length(running.decoding)

        def tasks(source: str | None) -> Iterable[Task]:
            return export.tasks(source, columns) if source else ()

        cases = make_cases(rows, tasks(data), tasks(reference_data), settings)
        if not cases:
            raise DataError(f"{data} has no rows. Check the file.")
        network = load_network(export, running.device, running.dtype)
        output.resume(
            asdict(settings)
            | {"model": digest(network_fingerprint(network)), "dtype": str(network.dtype), "max_new_tokens": length}
            | {"rows": digest([[str(x.row.task.id), x.row.ids, [y.ids for y in x.references]] for x in cases])}
        )
        if output.finished:
            log.info(f"{out} already has {len(output.finished):,} of the {len(cases):,} rows.")
        explain = Explainer(network, rows, settings, running)
        try:
            for case in cases[len(output.finished) :]:
                output.add(explain(case))
                log.info(f"{len(output.finished):,}/{len(cases):,}: {_verdict(output.finished[-1])}")
        finally:
            summary = summarise(output.finished, settings.seed)
            if output.finished:
                output.write_page(render(output.finished, settings, summary))
    input_summary = InputSummary()
    for case, explanation in zip(cases, output.finished, strict=True):
        input_summary.add_row(case.row.task, explanation.skipped)
    summary |= input_summary.to_fields()
    return {"out": str(out), "quantity": settings.quantity} | summary | {"seconds": time.perf_counter() - started}


def _verdict(x: Explanation) -> str:
    if x.skipped:
        return f"skipped, as {x.skipped}"
    verdict = "converged" if x.converged else "DID NOT CONVERGE"
    caution = f". Caution: {x.caution}" if x.caution else ""
    return f"{verdict} in {x.evaluations:,} evaluations, with a residual of {x.residual:.2g}{caution}"
