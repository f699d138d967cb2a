"""The learning rate, as a function of the step, the settings and the last change to those settings."""

import math
from typing import NamedTuple

from ..config import TrainConfig

MIN_RAMP_STEPS = 20  # from 0 to train.lr, so that a ramp is gradual even if train.warmup_steps is 0


class Ramp(NamedTuple):
    """The step after which a resume changed the schedule, and the rate of that step."""

    step: int
    rate: float


def learning_rate(step: int, train: TrainConfig, ramp: Ramp | None = None) -> float:
    """The scheduled rate, or the ramp's until it meets the schedule. Steps count from 1."""
    assert train.steps is not None
    scheduled_rate = _compute_scheduled_rate(step, train)
    if ramp is None:
        return scheduled_rate
    elapsed_steps = step - ramp.step
    if ramp.rate < _compute_scheduled_rate(ramp.step, train):
        slope = train.lr / max(train.warmup_steps, MIN_RAMP_STEPS)
        return min(scheduled_rate, ramp.rate + slope * elapsed_steps)
    slope = (_compute_scheduled_rate(train.steps, train) - ramp.rate) / (train.steps - ramp.step)
    return max(scheduled_rate, ramp.rate + slope * elapsed_steps)


def plan_ramp(step: int, previous: TrainConfig, previous_ramp: Ramp | None, train: TrainConfig) -> Ramp | None:
    """The ramp for a resume with `train` from a checkpoint that was saved at `step` with `previous`."""
    if _get_schedule_settings(previous) == _get_schedule_settings(train):
        return previous_ramp
    if step == 0:
        return None
    current_rate = learning_rate(step, previous, previous_ramp)
    scheduled_rate = _compute_scheduled_rate(step, train)
    # A lower train.lr applies at once, because it is the remedy for divergence.
    if math.isclose(current_rate, scheduled_rate) or (train.lr < previous.lr and scheduled_rate < current_rate):
        return None
    return Ramp(step, current_rate)


def _get_schedule_settings(train: TrainConfig) -> tuple[object, ...]:
    return train.steps, train.lr, train.schedule, train.warmup_steps, train.decay_fraction, train.min_lr_ratio


def _compute_scheduled_rate(step: int, train: TrainConfig) -> float:
    """The rate peaks on the last step of the warm-up and is lowest on the last of all."""
    assert train.steps is not None
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    if train.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - train.warmup_steps) / (train.steps - train.warmup_steps))) / 2
    else:
        decay_steps = min(round(train.steps * train.decay_fraction), train.steps - train.warmup_steps)
        height = min(1.0, (train.steps - step) / decay_steps) if decay_steps else 1.0
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * height)
