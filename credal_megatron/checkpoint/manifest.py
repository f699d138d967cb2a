"""A checkpoint's manifest.json: the checksums of the other files, and of its own content."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .finding import MANIFEST

VERSION = 1
_REQUIRED_KEYS = {"progress": dict, "identity": dict, "parts": list}


class DamagedCheckpoint(CheckpointError):
    """Its files are not as they were written."""


def serialize_manifest(content: dict[str, Any]) -> str:
    manifest = json.loads(json.dumps({"format_version": VERSION} | content))  # the types that a reader gets
    return json.dumps(manifest | {"sha256": _hash_content(manifest)})


def read_manifest(checkpoint_directory: Path) -> dict[str, Any]:
    """Version 0.1.0 wrote neither `files` nor `sha256`."""
    path = checkpoint_directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} cannot be read ({error})") from error
    if version != VERSION:
        raise CheckpointError(
            f"{checkpoint_directory} has checkpoint format {version}, and this release reads {VERSION}: "
            "upgrade credal_megatron"
        )
    if "sha256" in manifest and manifest.pop("sha256") != _hash_content(manifest):
        raise DamagedCheckpoint(f"{path} is corrupt: its checksum has changed")
    for key, expected_type in _REQUIRED_KEYS.items():
        if not isinstance(manifest.get(key), expected_type):
            raise DamagedCheckpoint(f"{path} has no valid `{key}`")
    return manifest


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_content(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
