"""Deleting a checkpoint, unless a process is reading it, and without the files that users have put in it."""

import fcntl
import os
import re
import shutil
import threading
import time
import uuid
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from ..errors import CheckpointError
from .description import DESCRIPTION_FILES, TOKENIZER
from .finding import MANIFEST, STEP_PATTERN, UNFINISHED_SUFFIX
from .manifest import read_manifest

LEASE_RENEWAL_SECONDS = 30
LEASE_TIMEOUT_SECONDS = 300
_LEASE_PREFIX = ".reader-"
_FILE_PATTERN = "|".join(map(re.escape, (*DESCRIPTION_FILES, MANIFEST)))
# With the temporary files of `write_whole` and safetensors.
_WRITTEN_FILE = re.compile(
    rf"{_FILE_PATTERN}|rank-\d+\.safetensors|\.({_FILE_PATTERN})\.\w+\.partial|\.tmp\w{{6}}|\.reader-[0-9a-f]{{32}}"
)


class ReaderLease:
    """Protects a run's checkpoint from pruning until `release` is called or this object is garbage-collected.

    A shared flock needs no write permission, but may be node-local. A lease file is visible on every node.
    """

    def __init__(self, checkpoint_directory: Path) -> None:
        resources, directory = ExitStack(), checkpoint_directory.resolve()
        self.release = weakref.finalize(self, _close_in_process, resources, os.getpid())
        if not re.fullmatch(STEP_PATTERN, directory.name):
            return
        with suppress(OSError):  # the reader reports a missing manifest
            fcntl.flock(resources.enter_context((directory / MANIFEST).open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        with suppress(OSError):  # a read-only directory
            lease_path, released = directory / f"{_LEASE_PREFIX}{uuid.uuid4().hex}", threading.Event()
            lease_path.touch()
            resources.enter_context(suppress(OSError))
            resources.callback(lease_path.unlink)
            resources.callback(released.set)
            threading.Thread(target=_renew_lease, args=(lease_path, released), name="reader", daemon=True).start()


def prune_checkpoint(checkpoint_directory: Path) -> None:
    if not checkpoint_directory.is_symlink() and not _has_reader(checkpoint_directory):
        delete_unfinished(checkpoint_directory.rename(checkpoint_directory.with_suffix(UNFINISHED_SUFFIX)))


def delete_unfinished(directory: Path) -> None:
    """Delete what a save wrote in `step-N.partial`. Any other files remain, in `step-N`."""
    try:
        written_names = read_manifest(directory)["files"]
    except (CheckpointError, KeyError):
        shutil.rmtree(directory / TOKENIZER, ignore_errors=True)
    else:
        for path in list((directory / TOKENIZER).rglob("*")):
            if path.relative_to(directory).as_posix() in written_names:
                path.unlink()
        for path, _, _ in (directory / TOKENIZER).walk(top_down=False):
            with suppress(OSError):  # not empty
                path.rmdir()
    shutil.rmtree(directory / f".{TOKENIZER}", ignore_errors=True)
    for path in list(directory.iterdir()):
        if _WRITTEN_FILE.fullmatch(path.name):
            path.unlink(missing_ok=True)
    if not any(directory.iterdir()):
        directory.rmdir()
    elif not directory.with_suffix("").exists():
        directory.rename(directory.with_suffix(""))


def _has_reader(checkpoint_directory: Path) -> bool:
    for lease_path in checkpoint_directory.glob(f"{_LEASE_PREFIX}*"):
        with suppress(FileNotFoundError):
            if time.time() - lease_path.stat().st_mtime < LEASE_TIMEOUT_SECONDS:
                return True
    try:
        with (checkpoint_directory / MANIFEST).open("r+b") as manifest:  # NFS locks exclusively only for a writer
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _renew_lease(lease_path: Path, released: threading.Event) -> None:
    while not released.wait(LEASE_RENEWAL_SECONDS):
        with suppress(OSError):
            os.utime(lease_path)


def _close_in_process(resources: ExitStack, process_id: int) -> None:
    if os.getpid() == process_id:  # a forked child must not release its parent's lease
        resources.close()
