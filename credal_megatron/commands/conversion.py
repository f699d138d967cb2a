"""The commands that convert between checkpoints and Hugging Face models."""

__lazy_modules__ = ["credal_megatron.checkpoint"]

import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields

from ..checkpoint import export as exporting
from ..checkpoint import importing
from ..checkpoint.export_files import check_output_directory
from ..checkpoint.finding import find_checkpoint
from ..checkpoint.options import Calibrating
from ..staging import require_empty
from .parser import Parser, user_path


def import_model(arguments: Sequence[str]) -> int:
    """Turn a Hugging Face model into a credal checkpoint."""
    parser = Parser("credal import", description=import_model.__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--revision", metavar="COMMIT", help="of a Hub model (default: the newest)")
    parser.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="for a model that comes without one")
    parser.add_argument(
        "--evidence-offset",
        choices=["none", "head", "query"],
        help="default: head. `none` is a plain swap, with no calibration, which ruins most models",
    )
    parser.add_argument(
        "--length-exponent", type=float, metavar="X", help="the offset's multiple of log(visible keys) (default: 1)"
    )
    parser.add_argument("--data", metavar="FILE", help="text to calibrate on, of which the start is used")
    parser.add_argument("--column", help="the field of --data that holds the text (default: text)")
    parser.add_argument("--seq-length", type=int, metavar="N", help="tokens in a calibration passage (default: 1024)")
    parser.add_argument("--vacuity", type=float, metavar="U", help="the mean vacuity on that text (default: 0.005)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = {key: x for key, x in vars(parser.parse_args(arguments)).items() if x is not None}
    as_json = options.pop("json")
    # The function checks these too, but only after the seconds that its libraries take to load.
    Calibrating(**{x.name: options[x.name] for x in fields(Calibrating) if x.name in options})
    require_empty(options["out"])

    _clean_up_when_terminated()
    made = importing.import_model(**options)
    summary = f"{made.out}: {made.parameters:,} parameters"
    if made.perplexity_before:
        summary += f", perplexity {made.perplexity_before:.2f} before and {made.perplexity_after:.2f} after"
    print(json.dumps(asdict(made)) if as_json else summary)
    return 0


def export(arguments: Sequence[str]) -> int:
    """Turn a checkpoint into a Hugging Face folder."""
    parser = Parser("credal export", description=export.__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", type=user_path, metavar="RUN_OR_CHECKPOINT", help="of a run, its newest one")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], help="default: the run's precision, or an import's own type"
    )
    parser.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="for a run whose token files came without one")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="skip the comparison with Megatron")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = vars(parser.parse_args(arguments))
    as_json = options.pop("json")
    find_checkpoint(options["checkpoint"])  # as for an import, before the libraries load
    require_empty(options["out"])
    check_output_directory(options["out"])

    _clean_up_when_terminated()
    made = exporting.export(**options)
    verdict = f"within {max(made.errors.values()):.1e} of the Megatron model" if made.errors else "not verified"
    summary = f"{made.out}: step {made.step}, {made.parameters:,} parameters in {made.dtype}, {verdict}"
    print(json.dumps(asdict(made)) if as_json else summary)
    return 0


def _clean_up_when_terminated() -> None:
    """As an exception, the signal removes the unfinished files on its way out."""
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
