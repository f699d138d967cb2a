"""What lies beside the weights in a checkpoint, and in a run directory: settings, tokenizer and origin."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..config import ModelConfig
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..disk import write_whole
from ..errors import CheckpointError, DataError
from .finding import MANIFEST, saved_checkpoints
from .manifest import DamagedCheckpoint, hash_file, read_manifest

CONFIG = "config.yaml"
TOKENIZER = "tokenizer"
ORIGIN = "origin.json"
CONTINUATION = "continuation.json"  # only in a checkpoint that a run saved
DESCRIPTION_FILES = (CONFIG, ORIGIN, CONTINUATION)
_RUN_CHECKSUMS = ".checksums.json"


@dataclass
class Origin:
    """The Hugging Face model that the weights descend from."""

    hub_name: str | None  # None for a folder, whose path should not travel with the weights
    revision: str
    attention: str  # softmax, or credal for one of our exports
    license: dict[str, str] = field(default_factory=dict)  # those fields of its model card
    generation: dict[str, Any] = field(default_factory=dict)  # its generation_config.json
    context_length: int | None = None  # max_position_embeddings in its config.json
    license_files: dict[str, str] = field(default_factory=dict)  # their text, by file name


def describe(folder: Path, settings: dict[str, Any], tokenizer: Tokenizer | None, origin: Origin | None) -> None:
    if origin is not None:
        write_whole(folder / ORIGIN, json.dumps(asdict(origin)))
    write_whole(folder / CONFIG, yaml.safe_dump(settings, sort_keys=False))
    if tokenizer is not None and not (folder / TOKENIZER).exists():
        staging = folder / f".{TOKENIZER}"
        staging.mkdir(exist_ok=True)
        tokenizer.save(staging)
        staging.rename(folder / TOKENIZER)


def hash_description(directory: Path) -> dict[str, str]:
    """The SHA-256 of each file but the weights and the manifest, by relative path."""
    paths = [*(directory / name for name in DESCRIPTION_FILES), *sorted((directory / TOKENIZER).rglob("[!.]*"))]
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths if path.is_file()}


def verify_checksums(directory: Path, expected: dict[str, str]) -> None:
    if problem := _find_changed_file(directory, hash_description(directory), expected):
        raise DamagedCheckpoint(problem)


def write_run_checksums(run_directory: Path) -> None:
    """A resumed run reads the run directory's tokenizer and origin, which no manifest covers."""
    write_whole(run_directory / _RUN_CHECKSUMS, json.dumps(_hash_run_description(run_directory)))


def _hash_run_description(run_directory: Path) -> dict[str, str]:
    """Users may edit a run's config.yaml. run.json has the settings that must not change."""
    checksums = hash_description(run_directory)
    return {name: checksum for name, checksum in checksums.items() if name.startswith((ORIGIN, TOKENIZER))}


def _verify_run_description(run_directory: Path, checkpoint_directory: Path) -> None:
    actual = _hash_run_description(run_directory)
    try:
        expected = dict(json.loads((run_directory / _RUN_CHECKSUMS).read_bytes()))
    except (OSError, ValueError, TypeError):  # version 0.1.0 wrote none
        expected = ({ORIGIN: ""} if (checkpoint_directory / ORIGIN).exists() else {}) | actual
    if problem := _find_changed_file(run_directory, actual, expected):
        raise CheckpointError(f"{problem}: restore the run's {ORIGIN} and {TOKENIZER}/ from {checkpoint_directory}")


def _find_changed_file(directory: Path, actual: dict[str, str], expected: dict[str, str]) -> str | None:
    for name in sorted(actual.keys() | expected.keys()):
        if name not in actual:
            return f"{directory / name} is missing"
        if name not in expected:
            return f"{directory / name} was added after the checkpoint was saved"
        if actual[name] != expected[name]:
            return f"{directory / name} was edited or is corrupt: its checksum has changed"
    return None


class Description:
    """Raises an error that names the file, if any differs from what was saved."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._identity: dict[str, Any] = {}  # all that a checkpoint of version 0.1.0 records about these files
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            if "files" in manifest:
                verify_checksums(folder, manifest["files"])
            else:
                self._identity = manifest["identity"]
        elif checkpoint_directories := saved_checkpoints(folder):
            _verify_run_description(folder, checkpoint_directories[-1])
        path = folder / CONFIG
        try:
            settings = yaml.safe_load(path.read_bytes())
            self.model = ModelConfig(**{"length_exponent": 0.0} | settings["model"])  # released models lack the key
            self.model.length_exponent = self.model.effective_length_exponent
            self.train: dict[str, Any] = settings.get("train", {})  # an import has none
            self.objective: dict[str, Any] = settings.get("objective", {})
            self.model.context_length = self.model.context_length or self.train["seq_length"]
            if self._identity:
                self._verify_identity()
            path = folder / ORIGIN
            is_import = self._identity and "train.seq_length" not in self._identity
            self.origin = Origin(**json.loads(path.read_bytes())) if is_import or path.exists() else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
            raise CheckpointError(
                f"{path} cannot be read ({' '.join(str(error).split())}): restore it, or "
                "upgrade credal_megatron if a later release wrote it"
            ) from error

    def tokenizer(self) -> Tokenizer | None:
        """None if the model was trained on token files that came without one."""
        directory = self.folder / TOKENIZER
        try:
            tokenizer = load_tokenizer(directory) if directory.exists() else None
        except DataError as error:
            if not self._identity:
                raise
            raise DamagedCheckpoint(str(error)) from error
        fingerprint = tokenizer and tokenizer.fingerprint
        if self._identity.get("tokenizer", fingerprint) != fingerprint:
            file_names = ", ".join(sorted(path.name for path in directory.glob("*"))) or "no files"
            raise DamagedCheckpoint(f"{directory} ({file_names}) is not the tokenizer that {MANIFEST} records")
        return tokenizer

    def _verify_identity(self) -> None:
        # A setting that is newer than the checkpoint had its default.
        expected = model_identity(ModelConfig(length_exponent=0.0)) | self._identity
        actual = model_identity(self.model) | {"train.seq_length": self.train.get("seq_length")}
        for key, value in json.loads(json.dumps(actual)).items():
            if expected.get(key) != value:
                raise DamagedCheckpoint(
                    f"{self.folder / CONFIG} has {key} {value}, but {MANIFEST} records {expected.get(key)}"
                )


def model_identity(model: ModelConfig) -> dict[str, Any]:
    """The settings that decide what a model computes."""
    settings = asdict(model) | {"head_size": model.head_dim, "evidence_offset": model.offset}
    settings["length_exponent"] = model.effective_length_exponent
    settings["classes"] = model.class_names or None
    del settings["init_from"], settings["init_std"], settings["context_length"]
    if settings["vocab_size"] is None:
        del settings["vocab_size"]
    return {f"model.{key}": value for key, value in settings.items()}
