"""Detect edits to data files. A file is read in full only when its `stat` signature has changed."""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ..disk import write_whole
from ..errors import DataError, summary

logger = logging.getLogger(__name__)

CHECKSUMS = "data_checksums.json"
_BLOCK_BYTES = 1 << 24  # large, so that a background thread rarely takes the GIL
_FOREGROUND_SECONDS = 0.5
_VERIFICATION_THREADS = 8


class ChecksummedFile(Protocol):
    name: str
    paths: tuple[Path, ...]
    recorded_checksum: str | None


def get_signature(paths: Sequence[str | Path]) -> list[list[int]]:
    """Unlike mtime, ctime cannot be restored after an edit. The device number is omitted: it differs between nodes."""
    return [[status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino] for status in map(os.stat, paths)]


def compute_checksum(paths: Sequence[str | Path]) -> str:
    """SHA-256 of the files' SHA-256 digests, in order."""
    return hashlib.sha256(b"".join(map(_hash_file, paths))).hexdigest()


def _hash_file(path: str | Path) -> bytes:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise DataError(f"Cannot read {path} ({summary(error)}). Check that it is readable.") from error
    return digest.digest()


def record_checksums(run_directory: Path, files: Sequence[ChecksummedFile], resumed: bool) -> None:
    """Store each file's signature and checksum. A checksum that is not known yet is computed while the run trains."""
    records = _read_records(run_directory, len(files)) if resumed else [{} for _ in files]
    for file, record in zip(files, records, strict=True):
        record.update(signature=get_signature(file.paths), checksum=record.get("checksum") or file.recorded_checksum)
    write_whole(run_directory / CHECKSUMS, json.dumps(records))

    def compute_missing_checksums() -> None:
        for file, record in zip(files, records, strict=True):
            if record["checksum"] is None:
                with suppress(OSError, DataError):  # the next start tries again
                    record["checksum"] = compute_checksum(file.paths)
                    write_whole(run_directory / CHECKSUMS, json.dumps(records))

    thread = threading.Thread(target=compute_missing_checksums, name="checksums", daemon=True)
    thread.start()
    thread.join(_FOREGROUND_SECONDS)


def verify_checksums(run_directory: Path, files: Sequence[ChecksummedFile]) -> None:
    """Raise if a file's content differs from what `record_checksums` saw. A copied or moved file passes."""

    def verify_file(file: ChecksummedFile, record: dict[str, Any]) -> None:
        if not record or record["signature"] == get_signature(file.paths):
            return
        if record["checksum"] is None:
            logger.warning("%s was moved or modified before its checksum was stored: compared a sample only", file.name)
        elif compute_checksum(file.paths) != record["checksum"]:
            raise DataError(
                f"the run in {run_directory} has a different data.train: the content of {file.name} has changed. "
                "Restore it, or use a new run.dir (model.init_from can start that from this run's weights)"
            )

    with ThreadPoolExecutor(_VERIFICATION_THREADS) as pool:
        list(pool.map(verify_file, files, _read_records(run_directory, len(files))))


def _read_records(run_directory: Path, file_count: int) -> list[dict[str, Any]]:
    """Empty records if the run has none for this many files. Version 0.1.0 stored none."""
    path = run_directory / CHECKSUMS
    try:
        records = json.loads(path.read_bytes())
    except FileNotFoundError:
        records = []
    except ValueError as error:
        raise DataError(f"Cannot read {path} ({summary(error)}). Delete it to resume without this check.") from error
    return records if len(records) == file_count else [{} for _ in range(file_count)]
