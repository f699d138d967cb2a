"""SentencePiece and Hugging Face tokenizers behind one interface."""

import copy
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, override

import sentencepiece
import tokenizers

from ..errors import DataError, summary
from .sentencepiece_backend import convert, convert_exactly, parse_model
from .tokenizer_export import BACKEND_FILE, CONFIG_FILE, TEMPLATE_DIRECTORY, TEMPLATE_FILE, export_tokenizer
from .tokenizer_import import ImportedTokenizer
from .tokenizer_padding import find_pad_token, reserve_pad_token, restore_reserved_piece

SENTENCEPIECE_FILE = "tokenizer.model"

# With these settings transformers uses tokenizer.json as it stands, so we can load it without transformers.
_VERBATIM = {"tokenizer_class": "TokenizersBackend", "split_special_tokens": True}
# Our own entries in a saved config.
_PREFIX = "credal_prefix"
_HABITS = "credal_habits"  # the original's settings that we do not use, and that an export gives back
_NAMED_TEMPLATES = "credal_named_templates"
_COMMON_TEXT = "It's the 21st of May, 1984: she paid $12.50 (in cash) at the café.\n\nWasn't that well-known?"


class Tokenizer(ABC):
    vocab_size: int
    eos_id: int
    pad_id: int | None
    prefix: list[int]  # what the model expects before every text; pretraining here puts nothing there
    chat_template: str | None
    named_templates: dict[str, str]  # the chat templates other than the default, such as tool_use
    named_tokens: dict[str, str]  # eos_token, bos_token and so on, as templates know them
    loaded_from: Path | None = None
    export_settings: dict[str, Any]  # entries of the original's tokenizer_config.json that only transformers reads

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds no special token and finds none in the text. Uses one core, and releases the GIL."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def backend(self) -> tokenizers.Tokenizer:
        """A copy in the form that transformers uses. Unlike `encode`, it finds special tokens in the text."""

    def check_exportable(self) -> None:  # noqa: B027
        """Raise DataError if transformers cannot give this tokenizer's ids."""

    def export(self, output_directory: Path) -> None:
        """Write files for `AutoTokenizer.from_pretrained`, and check that it gives our ids."""
        export_tokenizer(self, output_directory, self.export_settings)

    def export_for_classifier(self, output_directory: Path, context_length: int) -> None:
        """The same, with an EOS after each text and no chat template."""
        settings = self.export_settings | {"split_special_tokens": True, "model_max_length": context_length}
        export_tokenizer(self.with_template(None), output_directory, settings, [self.eos_id])

    def get_templates(self) -> dict[str, str]:
        """All chat templates, by their names in transformers."""
        return ({"default": self.chat_template} if self.chat_template else {}) | self.named_templates

    def get_chat_template(self, has_tools: bool) -> str | None:
        """The template that transformers selects."""
        return self.named_templates.get("tool_use", self.chat_template) if has_tools else self.chat_template

    def with_template(self, template: str | None) -> "Tokenizer":
        """A copy with `template` as its default. Removing or replacing a default drops what described its format."""
        result = copy.copy(self)
        result.chat_template = template
        if template is None or self.chat_template not in (None, template):
            result.named_templates = {}
            result.export_settings = {key: x for key, x in self.export_settings.items() if key != "response_template"}
        return result

    def with_defaults_from(self, base: "Tokenizer") -> "Tokenizer":
        """A copy for weights that were trained with `base`: it has their prefix, and any setting that this lacks."""
        # Of two interchangeable tokenizers, only `base` can have a reserved pad token.
        result = copy.copy(base if base.is_interchangeable_with(self) else self)
        result.prefix = base.prefix
        template_source = self if self.get_templates() else base
        result.chat_template, result.named_templates = template_source.chat_template, template_source.named_templates
        if template_source is self:
            base = base.with_template(self.chat_template)
        result.export_settings = base.export_settings | self.export_settings
        result.named_tokens = base.named_tokens | self.named_tokens
        result.pad_id = base.pad_id if self.pad_id is None else self.pad_id
        return result

    def with_pad_token(self, stop_ids: Sequence[int], is_imported: bool) -> "Tokenizer":
        """A copy that pads with none of `stop_ids` if possible, because collators exclude padding from the labels.

        An imported model keeps the pad token that its source states, and its vocabulary.
        """
        if self.pad_id is not None and (is_imported or self.pad_id not in stop_ids):
            return self
        result, backend = copy.copy(self), self.backend()
        pad_token = find_pad_token(backend, [*stop_ids, *self.prefix], self.get_templates().values())
        if pad_token is None and not is_imported and (reserved := reserve_pad_token(backend)):
            backend, pad_token = reserved
            result = HuggingFaceTokenizer(backend.to_str(), self.named_tokens)
            result.chat_template, result.named_templates = self.chat_template, self.named_templates
            result.prefix, result.export_settings = self.prefix, self.export_settings
        pad_token = pad_token or self.named_tokens["eos_token"]
        result.named_tokens = self.named_tokens | {"pad_token": pad_token}
        result.pad_id = backend.token_to_id(pad_token)
        return result

    def is_interchangeable_with(self, other: "Tokenizer") -> bool:
        """Whether a model that was trained with one can be trained on the other's tokens.

        They may differ in how they split rare text, as a model's tokenizer.json and transformers' rebuilt version do.
        """
        if self.fingerprint == other.fingerprint:
            return True
        if not (isinstance(self, HuggingFaceTokenizer) and isinstance(other, HuggingFaceTokenizer)):
            return False
        first, second = (
            [x.eos_id, x.encode([_COMMON_TEXT]), x.get_rules(("added_tokens", "normalizer", "model"))]
            for x in (self, other)
        )
        return first == second

    def is_extended_by(self, other: "Tokenizer") -> bool:
        """Whether `other` keeps every piece, id and rule of this tokenizer. It may append pieces."""
        if self.is_interchangeable_with(other):
            return True
        if isinstance(other, SentencePieceTokenizer) and not isinstance(self, SentencePieceTokenizer):
            return False  # its file cannot hold a prefix
        base_parts, other_parts = (_parse_backend(tokenizer.backend()) for tokenizer in (self, other))
        vocabulary = _get_vocabulary(base_parts)
        if not vocabulary.items() <= _get_vocabulary(other_parts).items():
            return False
        return _get_rules_for_pieces(base_parts, vocabulary) == _get_rules_for_pieces(other_parts, vocabulary)

    @abstractmethod
    def _rules(self) -> object:
        """All that decides the ids and nothing else, as JSON values."""

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.eos_id, self._rules()], sort_keys=True).encode()).hexdigest()


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, chat_template: str | None = None) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model, num_threads=1)
        self.vocab_size = len(self._processor)
        self.eos_id = self._processor.eos_id()
        if self.eos_id < 0:
            raise ValueError("it has no end-of-text token")
        ids = {name: getattr(self._processor, f"{name}_id")() for name in ("unk", "bos", "eos", "pad")}
        self.named_tokens = {f"{name}_token": self._processor.id_to_piece(i) for name, i in ids.items() if i >= 0}
        self.pad_id = ids["pad"] if ids["pad"] >= 0 else None
        self.prefix, self.chat_template = [], chat_template
        self.named_templates, self.export_settings = {}, {}

    @override
    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode(texts)

    @override
    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(token) for token in ids])

    @override
    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SENTENCEPIECE_FILE).write_bytes(self._model)
        if self.chat_template:
            (folder / TEMPLATE_FILE).write_text(self.chat_template, encoding="utf-8")

    @override
    def backend(self) -> tokenizers.Tokenizer:
        return convert(parse_model(self._processor))

    @override
    def check_exportable(self) -> None:
        convert_exactly(self._processor)

    @override
    def _rules(self) -> object:
        model = parse_model(self._processor)
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        return [
            [(piece.piece, piece.score, piece.type) for piece in model.pieces],
            [trainer.model_type, trainer.byte_fallback, trainer.treat_whitespace_as_suffix],
            [normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces, normalizer.escape_whitespaces],
            normalizer.precompiled_charsmap.hex(),
        ]


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, backend: str, config: dict[str, Any]) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # callers bring their own threads
        self._backend = tokenizers.Tokenizer.from_str(backend)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        vocabulary = self._backend.get_vocab()
        if config.get("eos_token") not in vocabulary:
            raise ValueError("it has no end-of-text token")
        self.vocab_size = max(vocabulary.values()) + 1
        self.eos_id = vocabulary[config["eos_token"]]
        self.named_tokens = {key: x for key, x in config.items() if key.endswith("_token") and isinstance(x, str)}
        self.pad_id = vocabulary.get(self.named_tokens.get("pad_token", ""))
        self.prefix, self.export_settings = config.get(_PREFIX, []), config.get(_HABITS, {})
        self.chat_template, self.named_templates = config.get("chat_template"), config.get(_NAMED_TEMPLATES, {})

    @override
    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @override
    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids])

    @override
    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / BACKEND_FILE).write_text(self._backend.to_str(), encoding="utf-8")
        optional_entries = {
            "chat_template": self.chat_template,
            _NAMED_TEMPLATES: self.named_templates,
            _PREFIX: self.prefix,
            _HABITS: self.export_settings,
        }
        config = _VERBATIM | self.named_tokens | {key: x for key, x in optional_entries.items() if x}
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True))

    @override
    def backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    @override
    def _rules(self) -> object:
        return self.get_rules(("added_tokens", "normalizer", "pre_tokenizer", "model"))

    def get_rules(self, stage_names: Sequence[str]) -> object:
        """The vocabulary, and these stages of tokenizer.json."""
        backend = _parse_backend(self._backend)
        vocabulary = backend["model"].pop("vocab")
        return [vocabulary, _without_unset([backend[name] for name in stage_names])]


def _parse_backend(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    return restore_reserved_piece(json.loads(backend.to_str()))


def _get_vocabulary(parts: dict[str, Any]) -> dict[str, int]:
    """From a parsed tokenizer.json, added tokens included. A Unigram model lists (piece, score) pairs."""
    pieces = parts["model"]["vocab"]
    vocabulary = pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
    return vocabulary | {token["content"]: token["id"] for token in parts["added_tokens"]}


def _get_rules_for_pieces(parts: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    """The stages of a parsed tokenizer.json, without the entries that involve a piece outside `vocabulary`."""
    model = dict(parts["model"])
    pieces, merges = model.pop("vocab"), model.pop("merges", [])
    return [
        _without_unset([parts["normalizer"], parts["pre_tokenizer"], model]),
        [entry for entry in pieces if entry[0] in vocabulary] if isinstance(pieces, list) else None,
        [pair for pair in merges if all(piece in vocabulary for piece in (*pair, "".join(pair)))],
    ]


def _without_unset(value: Any) -> Any:
    """New releases of `tokenizers` add options that are off. They must not change a fingerprint."""
    if isinstance(value, dict):
        # The merges are many, and hold no options.
        return {key: item if key == "merges" else _without_unset(item) for key, item in value.items() if item}
    return [_without_unset(item) for item in value] if isinstance(value, list) else value


def is_hub_name(name: str | Path) -> bool:
    """NAME or OWNER/NAME that is neither on disk nor a mistyped file name."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None
        and not name.endswith((".model", ".json"))
        and not os.path.exists(name)
    )


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """From a SentencePiece model, a saved or prepared folder, or a Hugging Face name or folder."""
    with _loading(name_or_path):
        tokenizer = _load(name_or_path, None, pretrained=False)
    tokenizer.loaded_from = Path(name_or_path)
    return tokenizer


def load_pretrained_tokenizer(name_or_folder: str | Path, revision: str | None = None) -> Tokenizer:
    """For weights that were trained with it: a Hugging Face tokenizer keeps its `prefix`."""
    with _loading(name_or_folder):
        return _load(name_or_folder, revision, pretrained=True)


@contextmanager
def _loading(name_or_path: str | Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # `tokenizers` raises bare Exception
        _check_json_files(Path(name_or_path).expanduser())
        raise DataError(
            f"Cannot load the tokenizer '{name_or_path}' ({summary(error)}). Give a SentencePiece .model, "
            "a prepared folder, or a Hugging Face name or folder that needs no remote code."
        ) from error


def _check_json_files(directory: Path) -> None:
    """The libraries' parse errors do not name the file."""
    parsers: dict[str, Callable[[bytes], object]] = {
        CONFIG_FILE: json.loads,
        BACKEND_FILE: tokenizers.Tokenizer.from_buffer,
    }
    for name, parse in parsers.items():
        try:
            if os.path.isfile(directory / name):
                parse((directory / name).read_bytes())
        except Exception as error:
            raise DataError(f"Cannot read {directory / name} ({summary(error)}). Download or copy it again.") from error


def _load(name_or_path: str | Path, revision: str | None, pretrained: bool) -> Tokenizer:
    if is_hub_name(name_or_path):
        return _from_transformers(str(name_or_path), revision, pretrained)
    path = Path(name_or_path).expanduser()
    if path.name == BACKEND_FILE and path.is_file():
        path = path.parent
    if not path.is_dir():
        return SentencePieceTokenizer(_model_bytes(path))
    if (path / CONFIG_FILE).exists():
        config = json.loads((path / CONFIG_FILE).read_bytes())
        if _is_own_format(path, config):
            return HuggingFaceTokenizer((path / BACKEND_FILE).read_text(encoding="utf-8"), config)
    elif (path / SENTENCEPIECE_FILE).exists():
        template = (path / TEMPLATE_FILE).read_text(encoding="utf-8") if (path / TEMPLATE_FILE).exists() else None
        return SentencePieceTokenizer(_model_bytes(path / SENTENCEPIECE_FILE), template)
    elif not (path / BACKEND_FILE).exists() and not (path / "vocab.json").exists():
        raise ValueError(f"the folder has no {SENTENCEPIECE_FILE} or {BACKEND_FILE}")
    return _from_transformers(str(path), None, pretrained)


def _is_own_format(directory: Path, config: dict[str, Any]) -> bool:
    """Whether `Tokenizer.save` wrote it. transformers may save the same settings, but always adds model_max_length."""
    has_template_files = (directory / TEMPLATE_FILE).exists() or (directory / TEMPLATE_DIRECTORY).exists()
    has_single_template = isinstance(config.get("chat_template", ""), str) and not has_template_files
    return _VERBATIM.items() <= config.items() and "model_max_length" not in config and has_single_template


def _model_bytes(path: Path) -> bytes:
    if model := path.read_bytes():
        return model
    raise ValueError("the file is empty")


def _from_transformers(name: str, revision: str | None, pretrained: bool) -> Tokenizer:
    imported = ImportedTokenizer(name, revision)
    named_templates = dict(imported.templates)
    config = imported.named_tokens | {
        "chat_template": named_templates.pop("default", None),
        _NAMED_TEMPLATES: named_templates,
        _PREFIX: imported.get_prefix() if pretrained else [],
        _HABITS: imported.settings,
    }
    return HuggingFaceTokenizer(imported.backend.to_str(), config)
