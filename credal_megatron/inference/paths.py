"""Refusing a mistyped path or an incomplete export at once. Importing torch and transformers takes seconds."""

import os
from pathlib import Path

from ..checkpoint.export_files import CONFIG_FILE, check_export_files
from ..checkpoint.finding import holds_checkpoint
from ..data.sources import find_files
from ..errors import CheckpointError


def check_paths(export: str | os.PathLike, *sources: str) -> None:
    folder = Path(export).expanduser()
    if not os.path.isdir(folder):
        raise CheckpointError(
            f"{folder} is not a folder. Name one that `credal export` wrote; a Hub model needs `credal import` first."
        )
    if not os.path.isfile(folder / CONFIG_FILE):
        if holds_checkpoint(folder):
            raise CheckpointError(f"{folder} is a run or a checkpoint. First run `credal export {folder} --out DIR`.")
        raise CheckpointError(f"{folder} has no {CONFIG_FILE}. Name a folder that `credal export` wrote.")
    check_export_files(folder)
    for source in sources:
        find_files(source)
