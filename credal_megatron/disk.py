"""Writing files that survive a power cut, and that no more users can read than could read their sources."""

import os
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path


def sync(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def write_whole(path: Path, text: str, sources: Iterable[Path] = ()) -> None:
    """A reader finds the old content or the new, never a part. It stays as private as `sources` and the old file."""
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")  # unique, for concurrent writers
    try:
        staging.touch()
        restrict_access(staging, sources, replaces=path)
        staging.write_text(text, encoding="utf-8")
        sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def restrict_access(path: Path, sources: Iterable[Path], replaces: Path | None = None) -> None:
    """Remove the group's and others' permissions on `path` unless they can read everything that it derives from.

    Args:
        path: A file or directory. Call this before private content is written to it.
        sources: Local files or directories. A private parent directory makes a source private.
        replaces: The file that `path` will be renamed to, if it exists.
    """
    status = path.stat()
    source_paths = {source.resolve() for source in sources}
    parent_paths = {parent for source in source_paths for parent in source.parents}
    # A private directory that holds both already protects `path`, and the two are usually published together.
    parent_paths -= set(path.resolve().parents)
    requirements = [(source, stat.S_IROTH) for source in source_paths]
    requirements += [(parent, stat.S_IXOTH) for parent in parent_paths]
    if replaces is not None and replaces.exists():
        requirements.append((replaces, stat.S_IROTH))

    mode = stat.S_IMODE(status.st_mode)
    for required_path, other_bit in requirements:
        required = required_path.stat()
        group_bit = other_bit << 3
        if not required.st_mode & other_bit:
            mode &= ~stat.S_IRWXO
        if not required.st_mode & (group_bit if required.st_gid == status.st_gid else other_bit):
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)
