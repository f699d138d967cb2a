"""The commands that run an export."""

__lazy_modules__ = [
    "yaml",
    "credal_megatron.inference.calibrating",
    "credal_megatron.inference.files",
    "credal_megatron.inference.tables",
]

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from ..errors import ConfigError
from ..inference import Generation, load, terminal
from ..inference.calibrating import calibrate_export
from ..inference.files import evaluate_file, score_file
from ..inference.input_summary import describe_unused_input
from ..inference.options import BATCH_SIZE, CONFIDENCE, Decoding, Labelling, Running, Target, require_seed
from ..inference.paths import check_paths
from ..inference.tables import show_report
from .parser import Parser


def generate(arguments: Sequence[str]) -> int:
    """Write an answer, with the uncertainty of each token."""
    parser = export_parser("credal generate", generate.__doc__)
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help="may be repeated")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="sample from the likeliest P of the mass (default: the export's, or else 1)",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="for sampling (default: a new one each time)")
    parser.add_argument("--color-by", choices=terminal.BANDS, default="uncertainty", help="default: uncertainty")
    parser.add_argument("--json", action="store_true", help="print each answer and its tokens as one line of JSON")
    add_uncalibrated(parser)
    given = parser.parse_args(arguments)
    running = running_options(given)
    options = asdict(Decoding(given.max_new_tokens, given.temperature, given.top_p, given.seed))
    options |= {"system": given.system, "raw": given.raw}

    model = load(given.export, running.device, running.dtype, uncalibrated=given.uncalibrated)
    if given.color_by == "vacuity" and not model.export.config.has_vacuity:
        raise ConfigError(f"{given.export} is a softmax model, which has no vacuity. Leave out --color-by.")
    try:
        if given.json:
            for made in model.generate_all(given.prompt, batch_size=running.batch_size, **options):
                print(json.dumps({"text": made.text} | asdict(made), allow_nan=False), flush=True)
        elif len(given.prompt) == 1 and not model.export.for_questions:
            terminal.show([model.stream(given.prompt[0], **options)], given.color_by)
        else:
            answers = model.generate_all(given.prompt, batch_size=running.batch_size, **options)
            terminal.show([made.tokens for made in answers], given.color_by)
            if model.export.for_questions:
                chances = ", ".join(map(_format_error_probability, answers))
                print(f"probability of error: {chances}", file=sys.stderr)
    except BrokenPipeError:
        # The reader has all that it wants. Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _format_error_probability(generation: Generation) -> str:
    if generation.out_of_distribution:
        return "unknown (the prompt is unlike the calibration's rows)"
    return f"{generation.uncertainty:.2f}"


def score(arguments: Sequence[str]) -> int:
    """Answer or read each row of a file, and write its uncertainty."""
    parser = export_parser("credal score", score.__doc__)
    add_data(parser, "rows of text, sentence pairs, questions with or without options, or messages")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.jsonl", help="replaced if it exists")
    add_uncalibrated(parser)
    given = parser.parse_args(arguments)
    running = running_options(given)

    made = score_file(given.export, given.data, given.out, given.columns, running, not given.uncalibrated)
    counts = f"{made.rows:,} rows, {made.skipped:,} skipped, {made.abstained:,} abstained"
    lines = [f"{made.out}: {counts}, {made.cut_off:,} answers cut off", *describe_unused_input(vars(made))]
    if made.out_of_distribution:
        lines.append(f"Rows unlike the calibration's, which are not calibrated: {made.out_of_distribution:,}")
    terminal.print_lines(*[json.dumps(asdict(made))] if given.json else lines)
    return 0


def calibrate(arguments: Sequence[str]) -> int:
    """Fit the uncertainty to your rows, and a threshold at which to abstain."""
    parser = export_parser("credal calibrate", calibrate.__doc__)
    add_data(parser, "questions with answers, texts with labels, or plain text like the model's training data")
    threshold_options = parser.add_mutually_exclusive_group()
    threshold_options.add_argument(
        "--risk",
        type=float,
        metavar="R",
        help="the largest share of answers that may be wrong, or of such text that may be flagged "
        "(default: as calibrated before, or else no threshold)",
    )
    threshold_options.add_argument("--no-threshold", action="store_true", help="remove a stored threshold")
    parser.add_argument("--confidence", type=float, metavar="C", help=f"that the risk holds (default: {CONFIDENCE})")
    _add_labelling(parser, "without --risk, as for the stored threshold")
    given = parser.parse_args(arguments)
    running, labelling = running_options(given), Labelling(given.columns, given.correct, given.group)
    if given.risk is None and given.confidence is not None:
        raise ConfigError("--confidence does nothing without a promise to keep. Set --risk too, such as 0.1.")
    confidence = CONFIDENCE if given.confidence is None else given.confidence
    target = None if given.risk is None else Target(given.risk, confidence)
    check_paths(given.export, given.data)

    made = calibrate_export(given.export, given.data, target, labelling, running, remove_threshold=given.no_threshold)
    terminal.print_lines(json.dumps(asdict(made), allow_nan=False) if given.json else str(made))
    return 0


def evaluate(arguments: Sequence[str]) -> int:
    """Measure the answers and the uncertainty, beside max probability and entropy."""
    parser = export_parser("credal evaluate", evaluate.__doc__)
    add_data(parser, "questions with answers, texts with labels, or plain text")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--foreign", action="append", default=[], metavar="FILE", help="text to tell from --data; may be repeated"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the bootstrap (default: 0)")
    _add_labelling(parser, "as calibrated")
    add_uncalibrated(parser)
    given = parser.parse_args(arguments)
    running, labelling = running_options(given), Labelling(given.columns, given.correct, given.group)
    require_seed(given.seed)

    options = {"foreign": given.foreign, "seed": given.seed, "calibrated": not given.uncalibrated}
    report = evaluate_file(given.export, given.data, given.out, labelling, running, **options)
    if given.json:
        print(json.dumps(report, allow_nan=False))
    else:
        show_report(report, given.out)
    return 0


def export_parser(program: str, description: str | None, batch: str = "rows", dtype: str | None = None) -> Parser:
    """With the options that every such command has. `batch` is what a batch holds, and `dtype` a fixed default."""
    parser = Parser(program, description=description, allow_abbrev=False)
    parser.add_argument("export", type=Path, metavar="EXPORT", help="a folder that `credal export` wrote")
    add = parser.add_argument_group("running the model").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="default: as calibrated, or else the export's, or else 256")
    add("--batch-size", type=int, default=BATCH_SIZE, metavar="N", help=f"{batch} at once (default: %(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    usual = "as calibrated, or else as stored on a GPU and fp32 on a CPU"
    add("--dtype", choices=["fp32", "bf16", "fp16"], default=dtype, help=f"default: {dtype or usual}")
    return parser


def add_data(parser: Parser, rows: str) -> None:
    parser.add_argument("--data", required=True, metavar="FILE", help=rows)
    parser.add_argument("--columns", type=_columns, metavar="MAP", help="our names to yours, as '{prompt: query}'")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_labelling(parser: Parser, default: str) -> None:
    parser.add_argument(
        "--correct",
        metavar="RULE",
        help="what is right: exact, f1:0.8 or the like, or column:NAME for your verdicts "
        f"(default: {default}, or else exact)",
    )
    parser.add_argument(
        "--group",
        metavar="COLUMN",
        help="rows with one value are related; with '', those with one context or prompt "
        f"(default: {default}, or else '')",
    )


def add_uncalibrated(parser: Parser) -> None:
    parser.add_argument("--uncalibrated", action="store_true", help="ignore the export's calibration")


def running_options(given: argparse.Namespace) -> Running:
    return Running(Decoding(given.max_new_tokens), given.batch_size, given.device, given.dtype)


def _columns(text: str) -> dict[str, str]:
    """Written as data.columns is for fine-tuning."""
    try:
        columns = yaml.load(text, yaml.BaseLoader)  # every name stays text, even `no` or `1`
    except yaml.YAMLError:
        columns = None
    if not isinstance(columns, dict) or not all(name and isinstance(name, str) for name in columns.values()):
        raise argparse.ArgumentTypeError("write OURS: YOURS pairs, as in '{prompt: query, context: passage}'")
    return columns
