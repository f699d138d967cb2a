"""Fill a folder so that it never looks finished before it is."""

import os
import re
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .disk import restrict_access, sync_tree
from .errors import DataError, writing

_PARTIAL = ".partial"
_LOCK = ".partial.lock"


@contextmanager
def staged(out: Path, last: str, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a folder whose files and folders move into the new or empty `out` on success.

    The one named `last` moves last, and so marks `out` as finished. The folder lies inside `out`, which may be
    a mount point and so cannot be the target of a rename. No more users can read the result than can read `sources`.
    """
    with writing(out):
        created = not out.exists()
        require_empty(out)
        out.mkdir(parents=True, exist_ok=True)
        try:
            with _only_writer(out), create_staging_directory(out / _PARTIAL) as partial:
                require_empty(out)  # another process may have finished just before we took the lock
                try:
                    restrict_access(partial, sources)
                    yield partial
                    sync_tree(partial)
                    # A writer on another node can move no more files after this, and any that it has moved are visible.
                    remove_staging_directories(out / _PARTIAL, lambda path: path != partial)
                finally:
                    require_empty(out)  # also replaces the error of a writer whose staging directory was removed
                for file in sorted(partial.iterdir(), key=lambda file: file.name == last):
                    restrict_access(file, sources)
                    file.rename(out / file.name)
        except BaseException:
            if created:
                with suppress(OSError):
                    out.rmdir()
            raise


@contextmanager
def create_staging_directory(base_path: Path) -> Iterator[Path]:
    """Yield an empty directory with a unique name next to `base_path`, and remove it on exit.

    The caller holds a flock for `base_path`, so this node's other staging directories belong to killed processes.
    Another node's may be in use, because flock is node-local on some file systems.
    """
    remove_staging_directories(base_path, lambda path: path.name.endswith(f"@{socket.gethostname()}"))
    directory = _generate_staging_path(base_path)
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_staging_directories(base_path: Path, should_remove: Callable[[Path], bool] = lambda _: True) -> None:
    for path in list(base_path.parent.iterdir()):
        if _is_staging_name(path.name, base_path.name) and should_remove(path):
            # Renamed first, so that a live writer cannot publish a half-deleted directory.
            with suppress(FileNotFoundError, PermissionError):
                shutil.rmtree(path.rename(_generate_staging_path(base_path)), ignore_errors=True)


def _generate_staging_path(base_path: Path) -> Path:
    return base_path.with_name(f"{base_path.name}-{uuid.uuid4().hex}@{socket.gethostname()}")


def _is_staging_name(name: str, base_name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(base_name)}-[0-9a-f]{{32}}@.*", name))


@contextmanager
def _only_writer(out: Path) -> Iterator[None]:
    try:
        held = FileLock(out / _LOCK).acquire(blocking=False)
    except Timeout as error:
        raise DataError(f"Another process is writing {out}. Wait for it, or choose another --out.") from error
    with held:
        try:
            yield
        finally:
            (out / _LOCK).unlink(missing_ok=True)


def require_empty(out: Path) -> None:
    with writing(out):
        names = set(os.listdir(out)) - {_LOCK, "lost+found"} if out.is_dir() else set()
        if out.is_file() or not all(_is_staging_name(name, _PARTIAL) for name in names):
            raise DataError(f"{out} exists and is not an empty folder. Choose another --out, or delete it.")
