"""The `credal` command: dispatches, and puts each failure that the user can fix in one line."""

__lazy_modules__ = ["importlib.metadata"]

import argparse
import importlib.metadata
import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, override

from .commands import conversion, explain, inference, scaling, training
from .commands.parser import Parser
from .errors import UserError, escape_control_characters, print_error

COMMANDS = {
    "prepare": training.prepare,
    "pretrain": training.pretrain,
    "import": conversion.import_model,
    "finetune": training.finetune,
    "export": conversion.export,
    "generate": inference.generate,
    "score": inference.score,
    "calibrate": inference.calibrate,
    "evaluate": inference.evaluate,
    "explain": explain.explain,
    "plan": scaling.plan,
    "profile": scaling.profile,
}


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces it in order to keep messages above itself.
        print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


class _PrintVersion(argparse.Action):
    """argparse's own action needs the version up front, which would slow every command's start."""

    @override
    def __call__(self, parser: argparse.ArgumentParser, *_arguments: Any, **_options: Any) -> None:
        print(f"credal {importlib.metadata.version('credal_megatron')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    log = logging.getLogger("credal_megatron")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    parser = Parser("credal", description="Language models that know when they don't know.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    try:
        return COMMANDS[parser.parse_args(arguments[:1]).command](arguments[1:])
    except UserError as error:
        # Every rank has the same mistake. The launcher ends the others once the first has reported it.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)
        print_error(error)
        return 1
    except OSError as error:  # a full disk, a quota or a missing permission
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
