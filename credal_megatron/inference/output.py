"""A file of JSON lines that appears whole or not at all."""

import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..disk import restrict_access, sync
from ..errors import DataError, writing


@contextmanager
def json_lines(out: Path, inputs: Sequence[Path]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that writes a row. An `out` that cannot be written is refused on entry.

    No more users can read the result than can read `inputs` and the file that it replaces.
    """
    target = Path(os.path.realpath(out.expanduser()))  # a link keeps pointing to the result
    partial = target.with_name(f".credal-{secrets.token_hex(4)}.partial")
    with writing(out):
        _check(out, target, inputs)
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("x", encoding="utf-8")

    def write(row: dict[str, Any]) -> None:
        with writing(out):
            file.write(json.dumps(row, allow_nan=False) + "\n")

    try:
        with writing(out):
            restrict_access(partial, inputs, replaces=target)
        yield write
        with writing(out):
            file.close()
            sync(partial)
            partial.replace(target)
    finally:
        with suppress(OSError):  # a full disk fails again here
            file.close()
        partial.unlink(missing_ok=True)


def _check(out: Path, target: Path, inputs: Sequence[Path]) -> None:
    if target.exists():
        if any(os.path.exists(file) and target.samefile(file) for file in inputs):
            raise DataError(f"{out} is part of the input, and would be overwritten. Choose another --out.")
        if not target.is_file() or not os.access(target, os.W_OK):
            raise DataError(f"{out} is not a writable file. Choose another --out, such as scores.jsonl.")
    if out.suffix.lower() != ".jsonl":
        raise DataError(f"The scores are JSON lines, and {out} is not named so. End --out with .jsonl.")
