"""What a run directory records for a resume. Argument parsing reads it, so this module imports nothing heavy."""

import glob
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoint.finding import saved_checkpoints
from ..checkpoint.manifest import DamagedCheckpoint, hash_file, read_manifest
from ..config import Settings, as_list
from ..disk import write_whole
from ..errors import RunError

VERSION = 2  # a reader of version 1 would ignore the checkpoints' data cursors and learning-rate ramp
RECORD = "run.json"
_CONFIG = "config.yaml"
# For a run whose files lack these settings, the values that give the behaviour of the release that wrote them.
LEGACY_VALUES = {
    "model.length_exponent": 0.0,
    "data.rendered_chats": False,
    "data.train_on_validation_rows": True,
    "data.add_bos": False,
    "data.legacy_files": True,
}
_PATH_SETTINGS = ("data.train", "data.validation", "data.foreign", "data.tokenizer", "data.cache_dir")


@dataclass
class RunRecord:
    identity: dict[str, Any] = field(default_factory=dict)
    init_from: str | None = None
    automatic: Settings | None = None  # see `Request.automatic`; None in version 1
    working_directory: str | None = None
    resolved_init_from: str | None = None  # `init_from` as a real path, at the first start

    @classmethod
    def read(cls, run: Path) -> "RunRecord | None":
        """None if `run` has no record of ours."""
        try:
            content = json.loads((run / RECORD).read_bytes())
            version = content.pop("credal_run_version")
            if version not in (1, VERSION):
                raise RunError(f"{run} has run format {version}: upgrade credal_megatron")
            return cls(**content)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            if saved_checkpoints(run):
                raise RunError(
                    f"{run / RECORD} is missing or damaged, but the run has checkpoints: restore that file to resume, "
                    f"or continue from the weights with --model.init_from {run} and a new run.dir"
                ) from error
            return None

    def write(self, run: Path) -> None:
        write_whole(run / RECORD, json.dumps({"credal_run_version": VERSION} | vars(self)))

    def has_init_from(self, name: str) -> bool:
        """Whether `name` is the run's model.init_from, in any spelling of the path."""
        if self.init_from is None:
            return False
        return resolve_real_path(name) in (resolve_real_path(self.init_from), self.resolved_init_from)

    def resolve_paths(self, settings: Settings) -> Settings:
        """Make relative paths absolute if the run was last started in another working directory."""
        if self.working_directory in (None, os.getcwd()):
            return settings

        def resolve_path(entry: str) -> str:
            path = os.path.join(str(self.working_directory), entry)
            exists = os.path.exists(path) or os.path.exists(f"{path}.idx") or any(glob.iglob(path, recursive=True))
            return path if exists else entry

        resolved = {key: [*map(resolve_path, as_list(settings[key]))] for key in _PATH_SETTINGS if settings.get(key)}
        return settings | {key: x[0] if isinstance(settings[key], str) else x for key, x in resolved.items()}


def has_progress(run: Path) -> bool:
    metrics_path = run / "metrics.jsonl"
    return bool(saved_checkpoints(run)) or (metrics_path.exists() and metrics_path.stat().st_size > 0)


def resolve_real_path(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


def find_config(run: Path) -> Path | None:
    """The run's config.yaml, or a checkpoint's if the run's is missing or is a truncated copy of that."""
    path, checkpoint_path = run / _CONFIG, find_checkpoint_config(run)
    if not path.is_file():
        return checkpoint_path
    content = path.read_bytes().rstrip(b"\0")  # a crash can leave unwritten blocks
    if checkpoint_path and checkpoint_path.read_bytes().startswith(content):
        return path if content == checkpoint_path.read_bytes() else checkpoint_path
    return path


def find_checkpoint_config(run: Path) -> Path | None:
    """The newest config.yaml that matches its checkpoint's manifest. Version 0.1.0 recorded no checksum of it."""
    for directory in reversed(saved_checkpoints(run)):
        with suppress(OSError, DamagedCheckpoint):
            checksum = hash_file(directory / _CONFIG)
            if read_manifest(directory).get("files", {}).get(_CONFIG, checksum) == checksum:
                return directory / _CONFIG
    return None
