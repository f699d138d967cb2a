"""How well a score finds bad rows. Higher scores mean less trust, and tied rows count in every order alike.

scikit-learn's AUROC spends most of its time on checks, which a bootstrap would repeat thousands of times.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

BINS = 10


class Undefined(Exception):
    """The message says why these rows give no such figure."""


def mean(values: np.ndarray) -> float:
    _require_rows(values)
    return float(values.mean())


def auroc(scores: np.ndarray, bad: np.ndarray) -> float:
    return Ranking(ranks(scores), bad).auroc


def risks_at(scores: np.ndarray, bad: np.ndarray, percentages: np.ndarray) -> np.ndarray:
    return Ranking(ranks(scores), bad).risks_at(percentages)


def ranks(scores: np.ndarray) -> np.ndarray:
    """From 0, and equal for equal scores. Any draw of the rows keeps their order, so one sort serves a bootstrap."""
    return np.unique(scores, return_inverse=True)[1]


@dataclass(frozen=True)
class Ranking:
    """The figures that depend only on the order in which a score puts the rows."""

    ranks: np.ndarray
    bad: np.ndarray

    @cached_property
    def auroc(self) -> float:
        _require_both(self.bad)
        counts, bads = self._by_rank
        goods = counts - bads
        return float(bads @ (goods.cumsum() - goods / 2) / (bads.sum() * goods.sum()))

    @cached_property
    def risks(self) -> np.ndarray:
        """The share of bad rows among the 1, 2, ... most trusted."""
        _require_rows(self.bad)
        counts, bads = self._by_rank
        return np.repeat(bads / np.maximum(counts, 1), counts).cumsum() / np.arange(1, len(self.bad) + 1)

    def risks_at(self, percentages: np.ndarray) -> np.ndarray:
        return self.risks[np.ceil(percentages * len(self.bad) / 100).astype(int) - 1]

    @cached_property
    def area_under_risks(self) -> float:
        return float(self.risks.mean())

    @property
    def prediction_rejection_ratio(self) -> float:
        """How much of the way from a random order (0) to the best one (1) the score lowers that area."""
        _require_both(self.bad)
        rows, bads = len(self.bad), np.count_nonzero(self.bad)
        last = np.arange(1, bads + 1)  # the best order has all the bad rows last
        random, best = bads / rows, (last / (rows - bads + last)).sum() / rows
        return float((random - self.area_under_risks) / (random - best))

    @cached_property
    def _by_rank(self) -> tuple[np.ndarray, np.ndarray]:
        """How many rows have each rank, and how many of them are bad."""
        return np.bincount(self.ranks), np.bincount(self.ranks, self.bad)


def reliability(probabilities: np.ndarray, bad: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of equal width that has rows: how many, their mean probability, and the share that is bad."""
    _require_rows(bad)
    bins = np.minimum((probabilities * BINS).astype(int), BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    predicted, observed = (np.bincount(bins, x)[used] / counts[used] for x in (probabilities, bad))
    return counts[used], predicted, observed


def calibration_error(probabilities: np.ndarray, bad: np.ndarray) -> float:
    counts, predicted, observed = reliability(probabilities, bad)
    return float(counts @ np.abs(predicted - observed) / counts.sum())


def _require_rows(values: np.ndarray) -> None:
    if not len(values):
        raise Undefined("no question was answered")


def _require_both(bad: np.ndarray) -> None:
    _require_rows(bad)
    if bad.all() or not bad.any():
        raise Undefined("the rows are all of one kind, so there is nothing to tell apart")
