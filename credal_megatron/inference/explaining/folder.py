"""The output folder. Each row is on disk once it is finished, and the same command goes on from there."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from ...disk import restrict_access, write_whole
from ...errors import DataError, writing
from .results import Explanation

LINES, PAGE, RECORD = "explanations.jsonl", "explanations.html", "explanations.settings.json"


class Folder:
    def __init__(self, path: Path, lines: BinaryIO, sources: Sequence[Path]) -> None:
        self.path, self._lines, self._sources = path, lines, sources
        self.finished: list[Explanation] = []

    def resume(self, record: dict[str, Any]) -> None:
        """Take up the finished rows, if they were made as `record` says that the rest will be."""
        self._lines.seek(0)
        whole = [line for line in self._lines if line.endswith(b"\n")]  # a kill can leave half of the last
        if whole:
            try:
                earlier = dict(json.loads((self.path / RECORD).read_bytes()))
                self.finished = [Explanation.from_row(json.loads(line)) for line in whole]
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise DataError(f"The files in {self.path} were changed. Choose another --out.") from error
            if changed := [name for name in record if earlier.get(name) != record[name]]:
                raise DataError(
                    f"{self.path} holds explanations that differ in their {changed[0]}. Choose another --out."
                )
        with writing(self.path):
            write_whole(self.path / RECORD, json.dumps(record, indent=2) + "\n", self._sources)
            restrict_access(self.path / LINES, self._sources)
            self._lines.truncate(sum(map(len, whole)))

    def add(self, explanation: Explanation) -> None:
        row = {"id": explanation.id} | asdict(explanation)
        with writing(self.path):
            self._lines.write(json.dumps(row, allow_nan=False).encode() + b"\n")
            self._lines.flush()
            os.fsync(self._lines.fileno())
        self.finished.append(explanation)

    def write_page(self, page: str) -> None:
        with writing(self.path):
            # An id need not be valid Unicode.
            write_whole(self.path / PAGE, page.encode(errors="replace").decode(), self._sources)


@contextmanager
def opened(out: Path, sources: Sequence[Path] = ()) -> Iterator[Folder]:
    """A new or empty folder, or one of ours. If no row is finished in it, it is left empty or not at all.

    No more users can read its files than can read `sources`.
    """
    with writing(out):
        created = not out.exists()
        if not created and not _is_usable(out):
            raise DataError(f"{out} exists and is not an empty folder. Choose another --out, or delete it.")
        out.mkdir(parents=True, exist_ok=True)
        lines = (out / LINES).open("a+b")
    with ExitStack() as stack:
        stack.callback(_close_file, lines)
        _lock(lines, out)
        try:
            yield Folder(out, lines, sources)
        finally:
            if not os.fstat(lines.fileno()).st_size:
                with suppress(OSError):
                    (out / LINES).unlink()
                    (out / RECORD).unlink(missing_ok=True)
                    if created:
                        out.rmdir()


def _close_file(lines: BinaryIO) -> None:
    """`add` flushes every row, so `close` fails only by retrying a write whose failure is already being reported."""
    with suppress(OSError):
        lines.close()


def _lock(lines: BinaryIO, out: Path) -> None:
    with writing(out):
        try:
            fcntl.flock(lines, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise DataError(f"Another process is writing {out}. Wait for it, or choose another --out.") from error


def _is_usable(out: Path) -> bool:
    if not out.is_dir():
        return False
    # An empty file of lines is what a run leaves if it is killed while the model loads.
    held = [x.name for x in out.iterdir() if x.name != "lost+found" and (x.name != LINES or x.stat().st_size)]
    return not held or RECORD in held
