"""A classifier's answers. A class is read as a reply of one token, so that a read-out takes it like any other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..core.features import Readings, log_probabilities, read
from .batching import batches
from .replies import Reply


@dataclass(frozen=True)
class Classification(Reply):
    """Its vacuity is each head's mean over all of the row's tokens."""

    fields: dict[str, Any]  # those that such a model adds to a row of `credal score`

    @property
    def doubt(self) -> float:
        """The `uncertainty` without a calibration."""
        return 1 - self.readings.max_probability

    @property
    @override
    def declined(self) -> bool:
        return False  # even if a class is called "unanswerable"


def classify(
    network: PreTrainedModel, texts: dict[int, list[int]], batch_size: int
) -> Iterator[tuple[int, Classification]]:
    for rows in batches({row: len(ids) for row, ids in texts.items()}, batch_size):
        yield from zip(rows, _classify_batch(network, [texts[row] for row in rows]), strict=True)


@torch.inference_mode()
def _classify_batch(network: PreTrainedModel, texts: list[list[int]]) -> list[Classification]:
    ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=-1).to(network.device)
    output = network(ids.clamp(min=0), ids >= 0, output_vacuity=network.config.has_vacuity)
    log_probs = log_probabilities(output.logits).cpu()
    classes = [network.config.id2label[i] for i in range(log_probs.size(1))]  # `config.classes` needs a saved model
    found = []
    answers = read_answers(log_probs, output.vacuity, ids >= 0)
    for text, readings, row in zip(texts, answers, log_probs.exp().tolist(), strict=True):
        fields = {"probabilities": dict(zip(classes, row, strict=True))}
        found.append(Classification([classes[int(readings.tokens)]], readings, "end", fields, prompt_length=len(text)))
    return found


def read_answers(log_probs: Tensor, vacuity: Tensor | None, real: Tensor) -> list[Readings]:
    """Each row's likeliest answer, from `log_probs` [B,answers], `vacuity` [B,layers,heads,S] and the mask [B,S]."""
    if vacuity is not None:
        real = real.to(vacuity.device, torch.bool)[:, None, None]
        vacuity = vacuity.where(real, 0).sum(-1) / real.sum(-1)
    return read(log_probs, log_probs.argmax(-1), vacuity).split([1] * len(log_probs))
