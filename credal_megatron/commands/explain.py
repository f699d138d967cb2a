"""The command that explains an export's uncertainty."""

__lazy_modules__ = ["credal_megatron.inference.explaining.files", "credal_megatron.inference.explaining.folder"]

import json
import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..inference.explaining.files import explain_file
from ..inference.explaining.folder import PAGE
from ..inference.explaining.settings import METHODS, QUANTITIES, REFERENCES, TRAINING_REFERENCES, Settings
from ..inference.input_summary import describe_unused_input
from ..inference.terminal import print_lines
from .inference import add_data, add_uncalibrated, export_parser, running_options
from .parser import Parser

log = logging.getLogger(__name__)


def explain(arguments: Sequence[str]) -> int:
    """Find the tokens that an answer's width, or the vacuity, comes from."""
    given = _parser().parse_args(arguments)
    settings, running = Settings(**{x.name: getattr(given, x.name) for x in fields(Settings)}), running_options(given)

    options = {"reference_data": given.reference_data, "columns": given.columns, "calibrated": not given.uncalibrated}
    made = explain_file(given.export, given.data, given.out, settings, running, **options)
    if unsound := made["rows"] - made["skipped"] - made["converged"]:
        fix = "Raise --budget" if settings.method == "integrated" else "Leave out --method"
        log.warning(f"Rows that did not converge, and are not to be relied on: {unsound:,}. {fix}, with a new --out.")
    print_lines(json.dumps(made, allow_nan=False) if given.json else _in_words(made, given.out / PAGE))
    return 0


def _parser() -> Parser:
    parser = export_parser("credal explain", explain.__doc__, batch="points", dtype="fp32")  # others seldom converge
    parser.set_defaults(**vars(Settings()))
    add_data(parser, "rows as for `credal score`")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or an unfinished run's"
    )
    parser.add_argument("--quantity", choices=QUANTITIES, help="default: width if the model has one")
    parser.add_argument("--masking-test", action="store_true", help="zero the top token, and others to compare")
    parser.add_argument("--seed", type=int, metavar="N", help="for all that is drawn (default: %(default)s)")

    add = parser.add_argument_group("what the row is compared with").add_argument
    add("--reference", choices=REFERENCES, help="default: %(default)s, which needs no other rows")
    add("--reference-data", metavar="FILE", help="training rows, or for pairs one row for each of --data")
    add("--references", type=int, metavar="N", help=f"how many training rows (default: {TRAINING_REFERENCES})")

    add = parser.add_argument_group("integration").add_argument
    add("--method", choices=METHODS, help="refine the path (the default), or spend the budget on random points")
    add("--tolerance", type=float, metavar="E", help="for a path's errors, unsigned (default: %(default)s)")
    add("--budget", type=int, metavar="N", help="the most evaluations for each reference (default: %(default)s)")
    add_uncalibrated(parser)
    return parser


def _in_words(made: dict[str, Any], page: Path) -> str:
    text = f"{page}: {made['rows']:,} rows, {made['skipped']:,} skipped, {made['converged']:,} converged"
    if made["max_residual"] is not None:
        text += f"\nresidual: median {made['median_residual']:.2g}, maximum {made['max_residual']:.2g}"
    if masking := made["masking"]:
        interval = masking["reason"] or f"95% interval {masking['low']:.3g} to {masking['high']:.3g}"
        text += f"\nmasking advantage over {masking['rows']:,} rows: {masking['value']:.3g} ({interval})"
    return "\n".join([text, *describe_unused_input(made)])
