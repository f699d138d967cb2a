"""The text on which an imported model's offsets are fitted and then checked."""

__lazy_modules__ = ["pydoc_data.topics"]

from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import ModelConfig
from ..data.readers import Documents
from ..data.sources import find_files
from ..data.tokenizer import Tokenizer
from ..errors import ConfigError, DataError
from .options import FEWEST_TOKENS, Calibrating

_TOKENS = 6144
_HELD_OUT_EVERY = 3


class Passages(NamedTuple):
    """Each is [passages, tokens]."""

    fitting: Tensor
    held_out: Tensor


def read_passages(options: Calibrating, tokenizer: Tokenizer | None, model: ModelConfig) -> Passages:
    """From the start of a source, or from the built-in text. Short text gives shorter passages."""
    if model.classes or model.choice_head:
        kind = "classifier" if model.classes else "multiple-choice model"
        raise ConfigError(f"a softmax {kind} cannot be made credal: start from it with model.attention softmax")
    if tokenizer is None:
        raise DataError("the model has no tokenizer, which calibration needs: give one to `credal import --tokenizer`")
    source, length = options.data, options.seq_length
    room = min(length, model.context_length or length) - len(tokenizer.prefix)
    wanted = max(_TOKENS // room, 2) * room
    ids: list[int] = []
    for text in Documents(find_files(source), options.column) if source else topics.values():
        ids += tokenizer.encode([text + "\n\n"])[0]
        if len(ids) >= wanted:
            break
    if len(ids) < 2 * FEWEST_TOKENS:
        raise DataError(f"{source} has {len(ids)} tokens, and calibration needs {2 * FEWEST_TOKENS} or more: add text")
    room = min(room, len(ids) // 2)
    rows = [tokenizer.prefix + ids[start : start + room] for start in range(0, min(len(ids), wanted) - room + 1, room)]
    held_out = torch.arange(len(rows)) % _HELD_OUT_EVERY == 1
    return Passages(torch.tensor(rows)[~held_out], torch.tensor(rows)[held_out])
