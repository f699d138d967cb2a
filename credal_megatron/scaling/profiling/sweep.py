"""The points of a sweep. Each series varies one thing, and leaves the rest as the config has it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...config import Config, replace_settings
from ...errors import ConfigError
from ..settings import check_ranks

MOST_POINTS = 1000
MOST_STEPS = 10_000
MOST_MINUTES = 7 * 24 * 60
MOST_BATCH_TOKENS = 2**28  # every rank draws a whole batch of random tokens
_SPLITS = ("tensor", "pipeline", "context")
_UNSPLIT = dict.fromkeys((*_SPLITS, "interleave"), 1)


@dataclass
class Sweep:
    ranks: Sequence[int] | None = None
    layouts: Sequence[str] | None = None
    scaling: Sequence[str] = ("strong", "weak")
    zero: Sequence[int] = (1, 2, 3)
    lengths: Sequence[int] | None = None
    steps: int = 5
    minutes: float = 20.0
    memory_gib: float | None = None

    def __post_init__(self) -> None:
        for ranks in self.ranks or []:
            check_ranks("--ranks", ranks)
        for name in self.layouts or []:
            _layout(name, 1)
        limits = [("--steps", self.steps, MOST_STEPS), ("--minutes", self.minutes, MOST_MINUTES)]
        limits += [("--lengths", length, MOST_BATCH_TOKENS) for length in self.lengths or []]
        for option, value, most in [*limits, ("--memory-gib", self.memory_gib, 2**20)]:
            if value is not None and not 0 < value <= most:
                raise ConfigError(f"{option} is {value}: it must be above 0 and at most {most:,}")
        if not (self.scaling or self.zero or self.lengths is None or self.lengths):
            raise ConfigError("--scaling, --zero and --lengths are all empty, which leaves nothing to measure")


class Point(NamedTuple):
    series: str
    name: str  # of the layout
    label: str
    ranks: int
    config: Config | None  # or else a run would refuse it, for this reason:
    refusal: str = ""


def sweep_points(sweep: Sweep, config: Config, devices: int, check: Callable[[Config, int], None]) -> list[Point]:
    """`check` refuses what the machines cannot run."""
    counts = sorted({*sweep.ranks} if sweep.ranks else {*(2**n for n in range(int(math.log2(devices)) + 1)), devices})
    names = list(dict.fromkeys(sweep.layouts or ["config"] * (config.parallel.replica_size > 1) + ["data", *_SPLITS]))
    length = config.train.seq_length
    lengths = sorted({max(length // 2, 1), length, 2 * length} if sweep.lengths is None else {*sweep.lengths})
    if (
        size := len(counts) * len(names) * max(len({*sweep.scaling}), 1) + len(sweep.zero) + len(lengths)
    ) > MOST_POINTS:
        raise ConfigError(f"the sweep has {size:,} points, past the limit of {MOST_POINTS:,}: give fewer values")

    def point(series: str, name: str, ranks: int, changes: dict[str, Any], detail: str = "") -> Point:
        label = f"{name} on {ranks}{detail}"
        try:
            check(made := _checked(replace_settings(config, _layout(name, ranks) | changes), ranks), ranks)
        except ConfigError as error:
            return Point(series, name, label, ranks, None, str(error))
        return Point(series, name, label, ranks, made)

    def on_most_ranks(series: str, key: str, values: list[int], detail: str) -> list[Point]:
        def on(ranks: int) -> list[Point]:
            return [point(series, names[0], ranks, {key: x}, detail.format(x)) for x in values]

        return next((found for found in map(on, reversed(counts)) if any(x.config for x in found)), on(counts[-1]))

    strong = [point("strong", name, ranks, {}) for name in names for ranks in counts]
    fewest, batch = min((x.ranks for x in strong if x.config), default=counts[0]), config.train.global_batch_size
    weak = [point("weak", x.name, x.ranks, {"train.global_batch_size": -(-batch * x.ranks // fewest)}) for x in strong]
    return [
        *(x for x in strong + weak if x.series in sweep.scaling),
        *on_most_ranks("zero", "parallel.zero", sorted({*sweep.zero}), ", ZeRO-{}"),
        *on_most_ranks("length", "train.seq_length", lengths, ", {:,} tokens"),
    ]


def _checked(config: Config, ranks: int) -> Config:
    if (tokens := config.train.global_batch_size * config.train.seq_length) > MOST_BATCH_TOKENS:
        raise ConfigError(f"a batch of {tokens:,} tokens is past the limit of {MOST_BATCH_TOKENS:,}")
    return config.on_ranks(ranks)


def _layout(name: str, ranks: int) -> dict[str, Any]:
    if name == "config":
        return {}
    if name == "data" or name in _SPLITS:
        sizes = {name: ranks} if name in _SPLITS else {}
    else:
        parts = [re.fullmatch(rf"({'|'.join(_UNSPLIT)})=([1-9]\d{{0,6}})", part) for part in name.split(",")]
        if None in parts:
            raise ConfigError(
                f"--layouts has {name!r}: give config, data, tensor, pipeline or context, or sizes such as "
                "tensor=2,pipeline=2,interleave=2"
            )
        sizes = {part[1]: int(part[2]) for part in parts if part}
    return {f"parallel.{key}": size for key, size in (_UNSPLIT | sizes).items()}
