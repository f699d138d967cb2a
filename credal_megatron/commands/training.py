"""The commands that prepare data and train."""

__lazy_modules__ = ["credal_megatron.arguments", "credal_megatron.data", "credal_megatron.training.launch"]

import json
from collections.abc import Sequence
from dataclasses import asdict

from ..arguments import parse_request
from ..data import prepare as preparation
from ..training.launch import launch
from .parser import Parser, user_path


def prepare(arguments: Sequence[str]) -> int:
    """Tokenize text into Megatron's .bin and .idx files."""
    parser = Parser("credal prepare", description=prepare.__doc__, allow_abbrev=False)
    parser.add_argument("sources", nargs="+", metavar="FILE", help="files, folders, globs or hf://datasets/OWNER/NAME")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="default: train a SentencePiece model")
    parser.add_argument("--vocab-size", type=int, metavar="N", help="the most pieces in a new tokenizer")
    parser.add_argument("--column", default="text", help="the field that holds the text (default: text)")
    parser.add_argument("--workers", type=int, metavar="N", help="default: one for each core")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    options = vars(parser.parse_args(arguments))
    as_json = options.pop("json")

    made = preparation.prepare(**options)
    summary = f"{made.out}: {made.documents:,} documents, {made.tokens:,} tokens, {made.skipped:,} empty skipped"
    print(json.dumps(asdict(made)) if as_json else summary)
    return 0


def pretrain(arguments: Sequence[str]) -> int:
    """Pretrain a language model, or resume its run."""
    return _train("pretrain", arguments)


def finetune(arguments: Sequence[str]) -> int:
    """Fine-tune a checkpoint or a Hugging Face model, train a classifier, or resume that run."""
    return _train("finetune", arguments)


def _train(command: str, arguments: Sequence[str]) -> int:
    request = parse_request(f"credal {command}", arguments, finetune=command == "finetune", resume=True)
    return launch(request, [command, *arguments])
