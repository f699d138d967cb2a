"""A heartbeat that keeps jobs on other nodes out of a run directory, even where flock is node-local."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from ..disk import write_whole
from ..errors import RunError

HEARTBEAT_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0
_OWNER_FILE = ".job"
_HEARTBEAT_FILE = ".heartbeat"


def acquire_lease(run_directory: Path, on_lost: Callable[[str], None]) -> str:
    """Return this job's ID. The caller holds the directory's flock, which excludes the jobs of this node.

    If two jobs start at once, or one stalls past the timeout, the later one owns the directory.
    The other then calls `on_lost` with an error message, from a thread.
    """
    heartbeat = _read_file(run_directory / _HEARTBEAT_FILE)
    hostname = heartbeat.partition(" ")[0]
    if heartbeat and hostname != socket.gethostname():
        time.sleep(TIMEOUT_SECONDS)  # comparing contents needs no synchronized clocks
        if _read_file(run_directory / _HEARTBEAT_FILE) != heartbeat:
            raise RunError(f"another job is using {run_directory}, on {hostname}: stop it, or use a different run.dir")
    job_id = uuid.uuid4().hex
    write_whole(run_directory / _OWNER_FILE, job_id)
    threading.Thread(target=_renew_lease, args=(run_directory, job_id, on_lost), name="lease", daemon=True).start()
    return job_id


def read_owner(run_directory: Path) -> str:
    """The ID of the job that owns the directory, or "" if this node sees none."""
    with suppress(OSError):
        os.listdir(run_directory)  # invalidates a network file system's directory cache
    return _read_file(run_directory / _OWNER_FILE)


def _renew_lease(run_directory: Path, job_id: str, on_lost: Callable[[str], None]) -> None:
    for beat_index in count():
        if read_owner(run_directory) not in (job_id, ""):
            return on_lost(f"another job has taken over {run_directory}: give each job its own run.dir")
        with suppress(OSError):  # the next metrics or checkpoint write reports a full disk
            _overwrite_file(run_directory / _HEARTBEAT_FILE, f"{socket.gethostname()} {job_id} {beat_index}")
        time.sleep(HEARTBEAT_SECONDS)


def _overwrite_file(path: Path, text: str) -> None:
    """No truncation, so a reader never sees an empty file, and no fsync, which would wait behind a checkpoint."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        file.write(text)


def _read_file(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
