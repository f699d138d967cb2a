"""Telling checkpoints and runs by their file names. It needs no torch, so a wrong path is refused at once."""

import os
import re
from pathlib import Path

from ..errors import CheckpointError

FOLDER = "checkpoints"
MANIFEST = "manifest.json"
STEP_PATTERN = r"step-\d+"
UNFINISHED_SUFFIX = ".partial"


def saved_checkpoints(run: Path) -> list[Path]:
    """Oldest first. A pruned directory that holds only a user's files is no checkpoint."""
    directories = [
        path
        for path in (run / FOLDER).glob("step-*")
        if re.fullmatch(STEP_PATTERN, path.name)
        and (os.path.exists(path / MANIFEST) or any(path.glob("rank-*.safetensors")))
    ]
    return sorted(directories, key=parse_step)


def parse_step(checkpoint_directory: Path) -> int:
    return int(checkpoint_directory.name.removeprefix("step-"))


def holds_checkpoint(path: Path) -> bool:
    """Whether this is a checkpoint, or a run with one."""
    return os.path.isfile(path / MANIFEST) or bool(saved_checkpoints(path))


def find_checkpoint(path: Path) -> Path:
    """A checkpoint, given its folder or its run's."""
    if (path / MANIFEST).exists():
        return path
    if folders := saved_checkpoints(path):
        return folders[-1]
    raise CheckpointError(f"{path} is neither a checkpoint nor a run with one: name a folder with a {MANIFEST}")
