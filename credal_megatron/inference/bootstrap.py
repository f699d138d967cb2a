"""A figure with its interval, by drawing whole groups of rows with replacement."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .metrics import Undefined

RESAMPLES = 1000
LEVEL = 0.95

type Estimate = dict[str, Any]  # value, low and high; and the reason, if any of them is None
type Figure = float | np.ndarray


def missing(reason: str) -> Estimate:
    return {"value": None, "low": None, "high": None, "reason": reason}


@dataclass(frozen=True)
class Bootstrap:
    """Every figure is taken on the same draws."""

    groups: np.ndarray
    seed: int

    def __call__(self, statistic: Callable[..., Figure], *columns: np.ndarray) -> Estimate:
        def of_rows(rows: np.ndarray) -> Figure:
            return statistic(*(column[rows] for column in columns))

        return self.several({None: of_rows}, lambda rows: rows)[None]

    def several[Key, Sample](
        self, statistics: Mapping[Key, Callable[[Sample], Figure]], sample: Callable[[np.ndarray], Sample]
    ) -> dict[Key, Estimate]:
        """`sample` takes the numbers of the drawn rows, and does the work that the statistics share."""
        found: dict[Key, Estimate] = {}
        values: dict[Key, list[Figure]] = {}
        whole = sample(np.arange(len(self.groups)))
        for key, statistic in statistics.items():
            try:
                found[key], values[key] = {"value": np.asarray(statistic(whole)).tolist()}, []
            except Undefined as error:
                found[key] = missing(str(error))
        for drawn in map(sample, self._draws() if values else ()):
            for key, own in values.items():
                with suppress(Undefined):
                    own.append(statistics[key](drawn))
        for key, own in values.items():
            found[key] |= self._interval(own)
        return found

    def among(self, rows: np.ndarray) -> "Bootstrap":
        return Bootstrap(self.groups[rows], self.seed)

    def _draws(self) -> Iterator[np.ndarray]:
        names, numbers = np.unique(self.groups, return_inverse=True)
        rng, rows = np.random.default_rng(self.seed), np.arange(len(numbers))
        for _ in range(RESAMPLES):
            times = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
            yield rows.repeat(times[numbers])

    def _interval(self, values: list[Figure]) -> Estimate:
        if (self.groups == self.groups[0]).all():
            return {"low": None, "high": None, "reason": "an interval takes more than one group of rows"}
        if len(values) < LEVEL * RESAMPLES:
            return {"low": None, "high": None, "reason": "it rests on too few rows for an interval"}
        low, high = np.quantile(np.array(values), [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0).tolist()
        return {"low": low, "high": high, "reason": None}
