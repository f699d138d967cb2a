"""Failures that the user can fix. The command line prints each as one line, with no traceback."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# C0 and C1 controls other than tab and newline, and the Unicode controls that reorder text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UserError(Exception):
    """The message names the cause and the fix."""


class ConfigError(UserError):
    """A setting, or a combination of settings, cannot work."""


class DataError(UserError):
    """A data file or tokenizer is missing, malformed or does not fit the model."""


class RunError(UserError):
    """The run directory, or the state of the run, does not allow training to go on."""


class CheckpointError(UserError):
    """A checkpoint cannot be written or read."""


def escape_control_characters(text: str) -> str:
    """File names, config keys and rows come from other people, and must not control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_error(message: object) -> None:
    print(f"error: {escape_control_characters(str(message))}", file=sys.stderr, flush=True)


def summary(error: Exception) -> str:
    """Another library's exception, as one line for the user."""
    reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return reason.splitlines()[0].rstrip(". ")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a full disk or an unwritable folder."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder} ({summary(error)}). Choose a writable folder with enough free space."
        ) from error
