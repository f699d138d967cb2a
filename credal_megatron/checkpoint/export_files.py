"""Checks that an export has every file that decides its behaviour. They import neither torch nor transformers.

transformers treats a missing template or config as an absent one, and the model then answers differently.
"""

from pathlib import Path
from typing import Any

from ..data.tokenizer_export import (
    BACKEND_FILE,
    TEMPLATE_DIRECTORY,
    TEMPLATE_FILE,
    TEMPLATE_NAMES_KEY,
    describe_missing_template,
)
from ..data.tokenizer_export import CONFIG_FILE as TOKENIZER_CONFIG_FILE
from ..errors import CheckpointError
from .finding import FOLDER as CHECKPOINTS_DIRECTORY
from .finding import MANIFEST, saved_checkpoints
from .tensor_files import TensorFiles, read_json

MODEL_TYPE = "credal"
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
CARD_FILE = "README.md"
_ADVICE = "Copy or export the model again."


def check_export_files(directory: Path) -> None:
    """Does nothing for a model of another type."""
    config = read_json(directory / CONFIG_FILE)
    if config.get("model_type") != MODEL_TYPE:
        return
    if "ForCausalLM" in str(config.get("architectures")):
        _read_required_json(directory / GENERATION_FILE)
    if (directory / BACKEND_FILE).exists() or (directory / TOKENIZER_CONFIG_FILE).exists():
        _require_content(directory / BACKEND_FILE)
        _check_templates(directory, _read_required_json(directory / TOKENIZER_CONFIG_FILE))
    open_weights(directory).refuse_stale_copies()


def open_weights(directory: Path) -> TensorFiles:
    def locate_file(name: str) -> Path | None:
        return directory / name if (directory / name).is_file() else None

    return TensorFiles(locate_file, str(directory), tied=False)


def check_output_directory(output_directory: Path) -> None:
    """Refuse a location that a run prunes or replaces."""
    path = output_directory.resolve()
    for directory in (path, *path.parents):
        is_checkpoint = (directory / MANIFEST).is_file() and any(directory.glob("rank-*.safetensors"))
        is_checkpoint_parent = directory.name == CHECKPOINTS_DIRECTORY and saved_checkpoints(directory.parent)
        if is_checkpoint_parent or (is_checkpoint and directory != path):
            raise CheckpointError(
                f"--out {output_directory} is inside {directory}, which holds checkpoints that a run may delete: "
                "choose a directory outside it"
            )


def _check_templates(directory: Path, tokenizer_config: dict[str, Any]) -> None:
    """Loading the tokenizer checks the templates that its config lists."""
    for path in [*directory.glob(TEMPLATE_FILE), *directory.glob(f"{TEMPLATE_DIRECTORY}/*.jinja")]:
        _require_content(path)
    # Format 1 has no such list, but its model card uses the template if there is one.
    card_path = directory / CARD_FILE
    has_template = (directory / TEMPLATE_FILE).exists() or "chat_template" in tokenizer_config
    if TEMPLATE_NAMES_KEY in tokenizer_config or has_template or not card_path.is_file():
        return
    if b"tokenizer.apply_chat_template(messages" in card_path.read_bytes():
        raise CheckpointError(describe_missing_template(directory, "default"))


def _require_content(path: Path) -> None:
    if not path.is_file() or not path.read_bytes().strip(b"\0 \t\r\n"):
        raise CheckpointError(f"{path} is missing or empty. {_ADVICE}")


def _read_required_json(path: Path) -> dict[str, Any]:
    _require_content(path)
    if content := read_json(path):
        return content
    raise CheckpointError(f"{path} has no settings. {_ADVICE}")
