"""What one pass of the model shows about labelled rows, reduced to a few numbers for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core.features import text_features
from ..core.readout import Logistic
from ..hf.calibration import Promise
from ..hf.replies import Reply
from .export import Encoded, Export
from .labels import Row
from .options import Labelling, Running
from .passes import run_pass
from .results import Score
from .scoring import Outcome, score


@dataclass(frozen=True)
class Observation:
    score: Score
    features: Tensor
    entropy: float  # the mean over the scored tokens
    surprise: float  # the same of their negative log-probability
    declined: bool = False
    ended_in_reasoning: bool = False
    decline_probability: float = 0.0  # of beginning to decline, at the answer's first token

    @property
    def has_answer(self) -> bool:
        return not (self.declined or self.ended_in_reasoning)

    @property
    def said(self) -> str:
        return self.score.answer or ""


@dataclass(frozen=True)
class Answers:
    """Answers as arrays, with an entry for each row."""

    features: Tensor
    declined: np.ndarray  # the model gave no answer: it declined, or its reply ended in a think block
    wrong: np.ndarray  # no right answer was given, which includes declining
    unanswerable: np.ndarray  # 1, 0, or NaN where the row does not say
    groups: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Answers":
        return Answers(*(x[rows] for x in vars(self).values()))

    def given(self, readout: Logistic, promise: Promise) -> np.ndarray:
        """A mask of the answers that would not be withheld."""
        return ~self.declined & (readout(self.features).numpy() <= promise.threshold)


def observe(network: PreTrainedModel, export: Export, rows: Sequence[Row], running: Running) -> list[Observation]:
    def keep(row: Encoded, outcome: Outcome) -> Observation:
        assert outcome is not None  # rows that would be skipped were left out
        readings = outcome.readings if isinstance(outcome, Reply) else outcome
        means = readings.entropy.mean().item(), -readings.log_probability.double().mean().item()
        if isinstance(outcome, Reply):
            return Observation(
                score(export, row, outcome),
                outcome.features,
                *means,
                declined=outcome.declined,
                ended_in_reasoning=outcome.ended_in_reasoning,
                decline_probability=readings.declining[0].item(),
            )
        return Observation(score(export, row, outcome), text_features(outcome), *means)

    return list(run_pass(network, export, (row.encoded for row in rows), len(rows), running, keep))


def grade(rows: Sequence[Row], seen: Sequence[Observation], labelling: Labelling) -> Answers:
    return Answers(
        torch.stack([x.features for x in seen]),
        np.array([not x.has_answer for x in seen]),
        np.array([not (x.has_answer and row.is_right(x.said, labelling)) for row, x in zip(rows, seen, strict=True)]),
        np.array([np.nan if row.gold is None else float(not row.gold) for row in rows]),
        group_numbers(rows),
    )


def group_numbers(rows: Sequence[Row]) -> np.ndarray:
    """From 0, and the same whatever the order of the rows."""
    return np.unique([row.group for row in rows], return_inverse=True)[1]
