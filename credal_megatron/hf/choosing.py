"""A multiple-choice model's answers. As a class is, the chosen option is read as a reply of one token."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any, override

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..core.features import answer_features, log_probabilities, with_width
from ..core.heads import WIDTH_PER_ERROR
from ..core.questions import Question
from ..core.sets import Intervals
from .batching import batches
from .classifying import Classification, read_answers

_SORTED_TOGETHER = 8  # batches
_IMPOSSIBLE = -1e4  # in place of an absent option's logit of −∞, which would make the entropy NaN


@dataclass(frozen=True)
class Chosen(Classification):
    head: str

    @property
    @override
    def doubt(self) -> float:
        return min(self.fields["width"] / WIDTH_PER_ERROR, 1.0) if self.head == "random_set" else super().doubt

    @cached_property
    @override
    def features(self) -> Tensor:
        return with_width(answer_features(self.readings, False), self.fields["width"], self.head == "random_set")


def as_batch(questions: Sequence[Question], device: torch.device) -> dict[str, Tensor]:
    """The arguments of `CredalForMultipleChoice.forward`, padded on the right."""
    columns = {
        "input_ids": [x.ids for x in questions],
        "attention_mask": [[1] * len(x.ids) for x in questions],
        "option_ids": [x.option_ids for x in questions],
    }
    return {name: pad_sequence(list(map(torch.tensor, rows)), True).to(device) for name, rows in columns.items()}


def choose(
    network: PreTrainedModel, questions: Mapping[int, tuple[Question, Sequence[str]]], batch_size: int
) -> Iterator[tuple[int, Chosen]]:
    """Each question comes with its options' texts."""
    # Branches and stems are padded apart, so rows should be alike in both.
    longest = {row: max(Counter(filter(None, x.option_ids)).values()) for row, (x, _) in questions.items()}
    order, step = sorted(longest, key=lambda row: -longest[row]), _SORTED_TOGETHER * batch_size
    for chunk in batched(order, step):
        for rows in batches({row: len(questions[row][0].ids) for row in chunk}, batch_size):
            yield from zip(rows, _choose_batch(network, [questions[row] for row in rows]), strict=True)


@torch.inference_mode()
def _choose_batch(network: PreTrainedModel, questions: list[tuple[Question, Sequence[str]]]) -> list[Chosen]:
    batch = as_batch([question for question, _ in questions], network.device)
    output = network(**batch, output_vacuity=network.config.has_vacuity)
    log_probs = log_probabilities(output.logits.clamp(min=_IMPOSSIBLE))
    answers = read_answers(log_probs, output.vacuity, batch["attention_mask"])
    made = {name: output[name].tolist() for name in (*Intervals._fields, "repaired", "rescaled")}
    found = []
    for row, ((question, options), readings) in enumerate(zip(questions, answers, strict=True)):
        fields: dict[str, Any] = {"choice": (choice := int(readings.tokens))}
        fields |= {name: made[name][row][: len(options)] for name in ("belief", "plausibility", "pignistic")}
        fields |= {"width": made["width"][row][choice], "cut_tokens": question.cut}
        fields |= {name: made[name][row] for name in ("repaired", "rescaled")}
        head = network.config.choice_head
        found.append(Chosen([options[choice]], readings, "end", fields, head, prompt_length=len(question.ids)))
    return found
