"""A pad token for a tokenizer that has none, without a new row in the embedding."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers

# In order of preference. Other special tokens may be given a role later, by a chat template.
_PAD_CANDIDATE_PATTERNS = (r"(?<![a-z_])pad|pad_id", r"\bunk\b", r"reserved|unused")
_UNREACHABLE_PIECE = "ÿ"  # a byte-level tokenizer's piece for 0xFF, which UTF-8 never contains
_RESERVED_PAD_TOKEN = "<|pad_0xff|>"


def find_pad_token(backend: tokenizers.Tokenizer, used_ids: Collection[int], templates: Iterable[str]) -> str | None:
    """A special token that is a placeholder by its name, and is in neither `used_ids` nor `templates`."""
    template_text = "".join(templates)
    unused_tokens = [
        token.content
        for token_id, token in sorted(backend.get_added_tokens_decoder().items())
        if token.special and token_id not in used_ids and token.content not in template_text
    ]
    matches = (x for pattern in _PAD_CANDIDATE_PATTERNS for x in unused_tokens if re.search(pattern, x.lower()))
    return next(matches, None)


def reserve_pad_token(backend: tokenizers.Tokenizer) -> tuple[tokenizers.Tokenizer, str] | None:
    """Rename a piece that no text can produce, and make it special. None unless the tokenizer is byte-level."""
    parts = json.loads(backend.to_str())
    model = parts["model"]
    if model["type"] != "BPE" or '"ByteLevel"' not in json.dumps(parts["pre_tokenizer"]):
        return None
    if _UNREACHABLE_PIECE not in model["vocab"] or any(_UNREACHABLE_PIECE in pair for pair in model["merges"]):
        return None
    model["vocab"][_RESERVED_PAD_TOKEN] = model["vocab"].pop(_UNREACHABLE_PIECE)
    renamed = tokenizers.Tokenizer.from_str(json.dumps(parts))
    renamed.add_special_tokens([_RESERVED_PAD_TOKEN])
    return renamed, _RESERVED_PAD_TOKEN


def restore_reserved_piece(parts: dict[str, Any]) -> dict[str, Any]:
    """Undo `reserve_pad_token` in a parsed tokenizer.json. It changes no text's ids, and so no fingerprint."""
    vocabulary = parts["model"]["vocab"]
    if _RESERVED_PAD_TOKEN in vocabulary:
        vocabulary[_UNREACHABLE_PIECE] = vocabulary.pop(_RESERVED_PAD_TOKEN)
        parts["added_tokens"] = [token for token in parts["added_tokens"] if token["content"] != _RESERVED_PAD_TOKEN]
    return parts
