"""Read a tokenizer with transformers, and correct it where transformers departs from the tokenizer's own file.

transformers' model-specific classes take only the vocabulary from that file, and hard-code the other stages.
"""

__lazy_modules__ = ["transformers"]

from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import transformers

from ..errors import DataError
from .sentencepiece_backend import convert_exactly
from .tokenizer_export import (
    BACKEND_FILE,
    TEMPLATE_NAMES_KEY,
    describe_missing_template,
    get_template_path,
    open_in_transformers,
)
from .tokenizer_probes import create_random_probes, create_symbol_probes, encode_probes

# The entries of tokenizer_config.json that affect transformers' behaviour, other than tokens and chat templates.
_CARRIED_SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
    "response_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
)


class ImportedTokenizer:
    def __init__(self, name: str, revision: str | None) -> None:
        loaded = open_in_transformers(name, revision)
        if not hasattr(loaded, "backend_tokenizer"):
            raise ValueError(f"{type(loaded).__name__} has no {BACKEND_FILE} form")
        self.backend = _select_backend(loaded, name, revision)

        # A class has default tokens, which the tokenizer's own file may lack.
        vocabulary = self.backend.get_vocab()
        named_tokens = loaded.special_tokens_map | {"eos_token": loaded.eos_token or loaded.sep_token}
        self.named_tokens = {key: token for key, token in named_tokens.items() if token in vocabulary}
        self.settings = {key: x for key in _CARRIED_SETTINGS if (x := loaded.init_kwargs.get(key)) is not None}
        if extra_tokens := [token for token in map(str, loaded.extra_special_tokens) if token in vocabulary]:
            self.settings["extra_special_tokens"] = extra_tokens

        templates = loaded.chat_template
        templates = templates if isinstance(templates, dict) else {"default": templates}
        self.templates: dict[str, str] = {key: source for key, source in templates.items() if source}
        for template_name in self.templates:
            get_template_path(template_name)  # raises for a name that cannot be exported
        for template_name in loaded.init_kwargs.get(TEMPLATE_NAMES_KEY, []):
            if not self.templates.get(template_name, "").strip():
                raise DataError(describe_missing_template(name, template_name))

    def get_prefix(self) -> list[int]:
        """The ids that the post-processor puts before a text."""
        encoding = self.backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)]


def _select_backend(loaded: Any, name: str, revision: str | None) -> tokenizers.Tokenizer:
    """transformers' backend wherever it is equivalent, since prepared datasets record its fingerprint."""
    rebuilt = _disable_batch_options(loaded.backend_tokenizer)
    vocab_file = str(getattr(loaded, "vocab_file", None) or "")
    if type(loaded) is transformers.TokenizersBackend and not vocab_file:
        return rebuilt
    if transformers.utils.cached_file(
        name, BACKEND_FILE, revision=revision, _raise_exceptions_for_missing_entries=False
    ):
        original = transformers.TokenizersBackend.from_pretrained(name, revision=revision)
        vocabulary = original.get_vocab()
        original.add_special_tokens({key: x for key, x in loaded.special_tokens_map.items() if x in vocabulary})
        backend = _disable_batch_options(original.backend_tokenizer)
        rebuilt.decoder = backend.decoder or rebuilt.decoder
        return rebuilt if _are_equivalent(rebuilt, backend) else backend
    if vocab_file.endswith(".model"):
        return _select_sentencepiece_backend(rebuilt, Path(vocab_file))
    return rebuilt


def _select_sentencepiece_backend(rebuilt: tokenizers.Tokenizer, model_path: Path) -> tokenizers.Tokenizer:
    processor = sentencepiece.SentencePieceProcessor(str(model_path), num_threads=1)
    middle_id = len(processor) // 2
    if rebuilt.id_to_token(middle_id) != processor.id_to_piece(middle_id):
        return rebuilt  # the class renumbers the pieces, as XLM-RoBERTa's does
    texts = create_random_probes(rebuilt)
    if encode_probes(rebuilt, texts) == processor.encode(texts):
        return rebuilt
    backend = convert_exactly(processor)
    backend.post_processor = rebuilt.post_processor
    for token_id, token in sorted(rebuilt.get_added_tokens_decoder().items()):
        if token_id >= len(processor) or (token.special and "▁" not in token.content):
            # A normalized token would match only after the dummy prefix.
            options: dict[str, Any] = token.__getstate__() | {"normalized": False}
            backend.add_tokens([tokenizers.AddedToken(**options)])
        if backend.token_to_id(token.content) != token_id:
            raise ValueError(f"its config gives {token.content} the id {token_id}, and {model_path.name} does not")
    return backend


def _are_equivalent(rebuilt: tokenizers.Tokenizer, original: tokenizers.Tokenizer) -> bool:
    if rebuilt.get_vocab() != original.get_vocab():
        return False
    # It affects only the few pieces that no merge produces, which a sample would miss.
    if getattr(rebuilt.model, "ignore_merges", False) != getattr(original.model, "ignore_merges", False):
        return False
    added_tokens = [token.content for token in original.get_added_tokens_decoder().values()]
    texts = create_random_probes(original) + create_symbol_probes(added_tokens)
    return encode_probes(rebuilt, texts) == encode_probes(original, texts)


def _disable_batch_options(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    backend.no_truncation()
    backend.no_padding()
    return backend
