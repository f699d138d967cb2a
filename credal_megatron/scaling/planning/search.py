"""The layouts that a run would accept, and the best of them."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ...config import Config, replace_settings
from ...errors import ConfigError
from ...sizes import GIB
from ..machines import Machine
from ..settings import setting
from .estimate import Estimate, usable_gib
from .stages import LayerWeights

_INTERLEAVES = [1, 2, 3, 4]
_MOST_MICRO_BATCH_TOKENS = 2**17  # a larger micro-batch is no faster
_FEWEST_CONTEXT_TOKENS = 1024  # for each rank; with fewer, splitting the sequence is never the way to fit
_RISEN = 1.02  # by more than padding can explain


class _Tried(NamedTuple):
    seconds: float  # infinite if it does not fit
    estimate: Estimate

    def cost(self) -> tuple[float, int, float]:
        return self.seconds, self.estimate.stages[0].config.parallel.zero, sum(self.estimate.memory)


def search(config: Config, ranks: int, machine: Machine, fixed: Collection[str]) -> list[Estimate]:
    """Each way to split the ranks that fits, with its best choice of the other settings; the fastest first.

    Settings in `fixed` stay as they are.
    """
    layer, best, leanest = LayerWeights.of(config.model), [], math.inf
    for split in _splits(config, ranks, fixed):
        tried = list(_variants(split, ranks, machine, fixed, layer))
        leanest = min([leanest, *(sum(x.estimate.memory) for x in tried)])
        best += sorted((x for x in tried if x.estimate.fits), key=_Tried.cost)[:1]
    freeing = ", or leave out a layout flag" if fixed else ""
    if leanest == math.inf:
        raise ConfigError(
            f"no layout on {ranks:,} GPU(s) divides the heads, the layers and train.global_batch_size "
            f"({config.train.global_batch_size:,}): change --gpus or the batch size{freeing}"
        )
    if not best:
        offload = "" if config.parallel.offload or not machine.is_gpu else ", try --parallel.offload true"
        raise ConfigError(
            f"no layout of {config.model.parameter_count():,} parameters fits on {ranks:,} × {machine.name}: the "
            f"leanest needs {leanest / GIB:,.1f} GiB on each, and {usable_gib(machine):,.1f} can be used. "
            f"Raise --gpus, lower train.seq_length{offload}{freeing}"
        )
    return [x.estimate for x in sorted(best, key=_Tried.cost)]


def _splits(config: Config, ranks: int, fixed: Collection[str]) -> Iterator[Config]:
    """The bounds here only save time: it is the config's own checks that decide."""
    options: dict[str, list] = {
        "parallel.tensor": _divisors(math.gcd(ranks, config.model.kv_heads), config.model.kv_heads),
        "parallel.pipeline": _divisors(ranks, config.model.layers),
        "parallel.context": _divisors(ranks, max(config.train.seq_length // _FEWEST_CONTEXT_TOKENS, 1)),
        "parallel.zero": [1, 2, 3],
        "parallel.interleave": [1],
        "train.micro_batch_size": [1],
    }
    for values in product(*(_open(config, name, fixed, values) for name, values in options.items())):
        replicas, spare = divmod(ranks, math.prod(values[:3]))
        if not spare and config.train.global_batch_size % replicas == 0:
            with suppress(ConfigError):
                yield replace_settings(config, dict(zip(options, values, strict=True))).on_ranks(ranks)


def _variants(
    split: Config, ranks: int, machine: Machine, fixed: Collection[str], layer: LayerWeights
) -> Iterator[_Tried]:
    """Larger and larger micro-batches, recomputed from the first that needs it, until they do not fit or slow down."""
    train, parallel = split.train, split.parallel
    samples = train.global_batch_size * parallel.replica_size // ranks
    sizes = _divisors(samples, max(_MOST_MICRO_BATCH_TOKENS // train.seq_length, 1))
    for interleave in _open(split, "parallel.interleave", fixed, _INTERLEAVES if parallel.pipeline > 1 else [1]):
        left = list(_open(split, "train.micro_batch_size", fixed, sizes))
        for recompute in _open(split, "train.recompute", fixed, [False, True]):
            fastest = math.inf
            while left:
                try:
                    estimate = Estimate.of(
                        _variant(split, interleave, left[0], recompute, ranks), ranks, machine, layer
                    )
                except ConfigError:
                    left.pop(0)
                    continue
                seconds = sum(estimate.seconds()) if estimate.fits else math.inf
                yield _Tried(seconds, estimate)
                if not estimate.fits:
                    break
                # With the micro-batch, overheads fall and the bubble grows, so a time that has risen goes on rising.
                fastest = min(fastest, seconds)
                left = left[1:] if seconds < _RISEN * fastest else []


def _variant(split: Config, interleave: int, micro_batch_size: int, recompute: bool, ranks: int) -> Config:
    """As `changed`, with only the checks that these settings can fail: the others would double the search's time."""
    config = copy(split)
    config.parallel = replace(split.parallel, interleave=interleave)
    config.train = replace(split.train, micro_batch_size=micro_batch_size, recompute=recompute)
    config.check_model()
    return config.on_ranks(ranks)


def _open(config: Config, name: str, fixed: Collection[str], values: list) -> list:
    return [setting(config, name)] if name in fixed else values


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]
