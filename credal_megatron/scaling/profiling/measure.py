"""The measurement of one point, on every rank."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ...config import Config, replace_settings
from ...sizes import GIB, flops_per_token
from ..planning.traffic import KINDS
from .live import LiveTensors
from .meter import Meter
from .steps import WARM_UP_STEPS, Step, median_ratio, softmax_twin, take_turns


def measure_point(config: Config, device: torch.device, steps: int) -> Iterator[dict[str, Any]]:
    """The figures, and then the same with the comparisons. Those need a second model, which may not fit."""
    with _memory(device) as peak:
        step = _warm(Step(config, device))
    seconds = statistics.median(step() for _ in range(steps))
    meter = Meter(device)
    with meter.on():
        metered = sum(step() for _ in range(steps))
    waits = {kind: waited / metered for kind, waited in meter.seconds.items()}
    sent = {kind: round(meter.sent[kind] / steps) for kind in KINDS}
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (peak(), sent, waits))
    peaks, all_sent, all_waits = zip(*ranks, strict=True)

    def share(*kinds: str) -> float:
        return statistics.fmean(sum(own.get(kind, 0.0) for kind in kinds) for own in all_waits)

    bubble, waiting = share("pipeline"), share(*KINDS, "other")
    is_credal = config.model.attention == "credal"
    figures = {
        "step_seconds": seconds,
        "tokens_per_second": step.tokens / seconds,
        "flops_per_second": step.tokens / seconds * flops_per_token(config.model, step.keys_seen),
        "peak_memory_gib": max(peaks) / GIB,
        "sent_bytes": max(all_sent, key=lambda kinds: sum(kinds.values())),
        "shares": {"compute": 1 - waiting, "communication": waiting - bubble, "bubble": bubble},
        "alpha0_share": share("alpha0") if is_credal else None,
        "over_softmax": None,
        "over_softmax_range": None,
        "over_no_losses": None,
    }
    yield figures
    if is_credal:
        yield figures | _comparisons(step, config, device, steps)


def _comparisons(step: Step, config: Config, device: torch.device, steps: int) -> dict[str, Any]:
    contenders = [step, _warm(Step(softmax_twin(config), device))]
    if config.objective.terms:
        contenders.insert(1, Step(replace_settings(config, {"objective.vacuity": "none"}), device, step.engine))
        contenders[1]()
    *with_losses, credal, softmax = take_turns(contenders, steps)
    rounds = [a / b for a, b in zip(credal, softmax, strict=True)]
    return {
        "over_softmax": median_ratio(credal, softmax),
        "over_softmax_range": [min(rounds), max(rounds)],
        "over_no_losses": median_ratio(with_losses[0], credal) if with_losses else None,
    }


def _warm(step: Step) -> Step:
    for _ in range(WARM_UP_STEPS):
        step()
    return step


@contextmanager
def _memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yields what reads the peak. Counting tensors is slow, so on a CPU it ends with the block."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
    else:
        with LiveTensors() as live:
            yield lambda: live.peak
