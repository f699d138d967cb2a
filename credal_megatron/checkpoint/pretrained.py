"""A Hugging Face model, on the Hub or in a folder, read a tensor at a time. None of its code or pickles is run."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import yaml
from huggingface_hub.errors import RemoteEntryNotFoundError
from torch import Tensor

from ..data.tokenizer import Tokenizer, is_hub_name, load_pretrained_tokenizer
from ..errors import CheckpointError, summary
from .description import Origin
from .export_files import CARD_FILE, CONFIG_FILE, GENERATION_FILE, check_export_files
from .families import OURS, read_config
from .finding import holds_checkpoint
from .generation import read_generation_settings
from .licenses import read_license_files
from .tensor_files import TensorFiles, read_json
from .weight_map import OUR_ATTENTION, STOCK_ATTENTION, weight_map


class Pretrained:
    """Opening one reads only its small files, and of a local model the headers of its weights."""

    def __init__(self, name: str, revision: str | None = None, tokenizer: str | None = None) -> None:
        self.name, self._revision = name, revision
        # `runs/typo` has the form of a Hub name too.
        self._on_hub = is_hub_name(name) and not ("/" in name and Path(name).parent.is_dir())
        config = self._file(CONFIG_FILE)
        if config is None:
            if holds_checkpoint(Path(name).expanduser()):
                raise CheckpointError(f"{name} is ours already: give it to model.init_from or `credal export`")
            raise CheckpointError(
                f"{name} is neither a checkpoint nor a run with one, nor a Hugging Face model with a config.json"
            )
        if self._on_hub:
            self._revision = config.parent.name  # the commit, so that every file comes from the same one
        elif revision:
            raise CheckpointError(f"{name} is a folder, which has no revisions: leave out --revision")
        self._config_path = config
        self.model, self.config = read_config(read_json(config), name)
        self._ours = self.config.model_type == OURS
        if not self._on_hub:
            check_export_files(config.parent)
            if self.model.tie_embeddings and TensorFiles(self._file, name, tied=True).has_distinct_output_layer():
                self.model = replace(self.model, tie_embeddings=False)  # transformers does not tie these either
        self.tokenizer: Tokenizer | None = None
        if tokenizer:
            self.tokenizer = load_pretrained_tokenizer(tokenizer)
        elif self._file("tokenizer_config.json") or self._file("tokenizer.json") or self._file("tokenizer.model"):
            self.tokenizer = load_pretrained_tokenizer(name, self._revision)
        if self.tokenizer and self.tokenizer.vocab_size > self.config.vocab_size:
            raise CheckpointError(
                f"the tokenizer has {self.tokenizer.vocab_size:,} pieces and {name} only {self.config.vocab_size:,} "
                "rows in its embedding: use the model's own tokenizer"
            )

    @cached_property
    def origin(self) -> Origin:
        generation = read_generation_settings(self._file(GENERATION_FILE), self._config_path, self.config)
        card = self._card()
        terms = {key: str(card[key]) for key in ("license", "license_name", "license_link") if card.get(key)}
        hub_name = self.name if self._on_hub else card.get("base_model") if self._ours else None
        revision, context_length = self._revision or self._stamp(), self.config.max_position_embeddings
        license_files = read_license_files(self._file, terms)
        return Origin(hub_name, revision, self.model.attention, terms, generation, context_length, license_files)

    @property
    def local_paths(self) -> list[Path]:
        """What the weights are read from, unless they come from the Hub."""
        directory = self._config_path.parent
        return [] if self._on_hub else [directory, *directory.glob("*.safetensors")]

    @cached_property
    def files(self) -> TensorFiles:
        """The weights, fetched if need be, and exactly those that the config describes."""
        files = TensorFiles(self._file, self.name, self.model.tie_embeddings)
        if self._on_hub and self.model.tie_embeddings and files.has_distinct_output_layer():
            raise CheckpointError(
                f"{self.name} has an lm_head.weight of its own despite tie_word_embeddings: "
                "download it with `hf download --local-dir`, and import that directory"
            )
        weights = weight_map(self.model, OUR_ATTENTION if self._ours else STOCK_ATTENTION)
        files.check({name: shape for weight in weights for name, shape in weight.parts.items()})
        files.verify_checksums()
        return files

    def read(self, name: str) -> Tensor:
        """A weight, by the name that our own class gives it."""
        return self.files.read(name if self._ours else name.replace(OUR_ATTENTION, STOCK_ATTENTION))

    def _file(self, name: str) -> Path | None:
        if not self._on_hub:
            path = Path(self.name).expanduser() / name
            return path if path.is_file() else None
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except Exception as error:  # the Hub's client and HTTP share no base class
            # Offline, a file that was never fetched cannot be told from one that does not exist.
            if isinstance(error, RemoteEntryNotFoundError) or (hub.constants.HF_HUB_OFFLINE and name != CONFIG_FILE):
                return None
            raise CheckpointError(
                f"{self.name} is not a folder, and its {name} cannot be fetched from the Hub ({summary(error)}): "
                "check the name, the network and `hf auth login`"
            ) from error

    def _card(self) -> dict[str, Any]:
        try:
            return ((path := self._file(CARD_FILE)) and hub.metadata_load(path)) or {}
        except (ValueError, yaml.YAMLError):  # a malformed card is no reason to refuse a model
            return {}

    def _stamp(self) -> str:
        """Changes when a folder's weights do."""
        stats = [(path.name, path.stat()) for path in sorted(Path(self.name).expanduser().glob("*.safetensors"))]
        return hashlib.sha256(repr([(name, x.st_size, x.st_mtime_ns) for name, x in stats]).encode()).hexdigest()
