"""Directories that are built once, by whichever process asks first."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ..disk import restrict_access, sync_tree
from ..errors import writing
from ..staging import create_staging_directory, remove_staging_directories
from .checksums import compute_checksum, get_signature
from .manifest import FORMAT_VERSION
from .sources import Source

FILE_SIZES = ".sizes.json"
_CHECKSUM = "checksum"


def cached(
    cache_dir: Path,
    kind: str,
    key: object,
    build: Callable[[Path], object],
    sources: Sequence[Source] = (),
    other_inputs: Sequence[Path] = (),
    validate: Callable[[], object] = lambda: None,
) -> Path:
    """The directory for `key` and the content of `sources`. One process calls `build` to fill it; the others wait.

    No more users can read it than can read `sources` and `other_inputs`. An entry with a truncated file is rebuilt.
    `validate` runs before any long work, including the sources' checksums, and not at all on a cache hit.
    """
    identities = [_identify_source(source, cache_dir, validate) for source in sources]
    input_paths = [*other_inputs, *(path for source in sources for path in source.local_paths)]
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, key, identities]).encode()).hexdigest()
    entry_directory = cache_dir / f"{kind}-{digest[:16]}"
    with writing(cache_dir):
        if entry_directory.exists() and not os.access(entry_directory, os.R_OK | os.X_OK):  # another user's
            entry_directory = cache_dir / f"{entry_directory.name}-{os.getuid()}"
        if not _is_complete(entry_directory):  # needs no lock, so a warm cache may be read-only
            cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(entry_directory.with_suffix(".lock")):
                if not _is_complete(entry_directory):
                    validate()
                    _build_entry(entry_directory, build, input_paths)
    with suppress(OSError):  # the cache may be read-only, or another user's
        restrict_access(entry_directory, input_paths)  # a source may have become private since the build
    return entry_directory


def _identify_source(source: Source, cache_dir: Path, validate: Callable[[], object]) -> object:
    """A Hub source is its name, so that a warm start is offline.

    Local files are read again only when their signature changes, and `chmod` or `touch` then costs no tokenizing.
    """
    if source.is_remote:
        return [source.location, source.legacy]
    real_paths = source.real_paths

    def build(directory: Path) -> None:
        (directory / _CHECKSUM).write_text(compute_checksum(real_paths))

    key = [real_paths, get_signature(real_paths)]
    directory = cached(cache_dir, _CHECKSUM, key, build, other_inputs=source.local_paths, validate=validate)
    return [real_paths, (directory / _CHECKSUM).read_text(), source.legacy]


def _is_complete(entry_directory: Path) -> bool:
    try:
        expected_sizes = json.loads((entry_directory / FILE_SIZES).read_bytes())
        return all((entry_directory / name).stat().st_size == size for name, size in expected_sizes.items())
    except (FileNotFoundError, ValueError):
        return False


def _build_entry(entry_directory: Path, build: Callable[[Path], object], input_paths: Sequence[Path]) -> None:
    """Where flock is node-local, several nodes may build at once. The first rename wins, and all use its result."""
    base_path = entry_directory.with_suffix(".partial")
    if entry_directory.exists() and not _is_complete(entry_directory):
        with create_staging_directory(base_path) as discarded_directory, suppress(FileNotFoundError):
            entry_directory.rename(discarded_directory)
    with create_staging_directory(base_path) as staging_directory:
        try:
            restrict_access(staging_directory, input_paths)
            build(staging_directory)
            sizes = {path.name: path.stat().st_size for path in staging_directory.iterdir()}
            (staging_directory / FILE_SIZES).write_text(json.dumps(sizes))
            sync_tree(staging_directory)
            staging_directory.rename(entry_directory)
        except Exception:
            # The listing bypasses a network file system's cached lookup.
            if entry_directory not in entry_directory.parent.iterdir():
                raise
    remove_staging_directories(base_path)
