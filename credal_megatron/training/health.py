"""Which checkpoints are healthy, according to the losses in metrics.jsonl. Only rank 0 uses this."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ..checkpoint.description import Description
from ..checkpoint.finding import parse_step, saved_checkpoints
from ..checkpoint.store import find_last_healthy, set_aside
from ..errors import CheckpointError
from .metrics import INITIAL_PREFIX, read_metrics

log = logging.getLogger(__name__)
_DIVERGENCE_STEPS = 5  # consecutive abnormal steps
_WINDOW_STEPS = 20
_MIN_WINDOW_STEPS = 8
_MAX_NOISE_STEPS = 10


class LossHistory:
    """A step is abnormal if it was skipped, or if its loss exceeds `max_loss`.

    A step's loss measures the weights that the step before it left, so those are healthy if it is normal.
    """

    def __init__(self, rows: Iterable[dict[str, Any]]) -> None:
        self._losses: deque[float] = deque(maxlen=_WINDOW_STEPS)  # up to the last normal step
        self._abnormal_losses: deque[float] = deque(maxlen=_WINDOW_STEPS)  # since then
        self._min_mean_loss = self._min_validation_loss = math.inf
        self._healthy_steps: set[int] = set()
        self.max_loss = math.inf
        self.abnormal_step_count = 0  # consecutive, up to the last row
        for row in rows:
            self.add_row(row)

    def add_row(self, row: dict[str, Any]) -> None:
        step, loss, validation_loss = row["step"], row.get("loss"), row.get("validation_loss")
        is_best = self._is_best_validation_loss(row)
        is_high = loss is not None and loss > self.max_loss
        if row.get("skipped") or (is_high and not is_best):
            self.abnormal_step_count += 1
            self._healthy_steps.discard(step - 1)
            if loss is not None and is_high:
                self._abnormal_losses.append(loss)
        elif loss is not None:
            if is_high:  # the batches are harder than earlier ones, so those are no baseline
                self._min_mean_loss = math.inf
            # A short rise that has ended was noise. Without it, a few easy batches would keep the limit too low.
            if is_high or self.abnormal_step_count <= _MAX_NOISE_STEPS:
                self._losses.extend(self._abnormal_losses)
            self._losses.append(loss)
            self._abnormal_losses.clear()
            self.abnormal_step_count = 0
            self._healthy_steps.add(step - 1)
            self._update_max_loss()
            # The last step has no successor.
            if is_best or (validation_loss is not None and validation_loss <= self.max_loss):
                self._healthy_steps.add(step)

    @property
    def is_diverged(self) -> bool:
        return self.abnormal_step_count >= _DIVERGENCE_STEPS

    def is_healthy(self, step: int) -> bool:
        return step in self._healthy_steps

    def find_last_healthy(self, run_directory: Path) -> Path | None:
        return find_last_healthy(saved_checkpoints(run_directory), self.is_healthy)

    def _is_best_validation_loss(self, row: dict[str, Any]) -> bool:
        """Whether it is below every earlier one. Its samples are fixed, so it outweighs a batch's loss."""
        previous_min = row.get(f"{INITIAL_PREFIX}validation_loss") or self._min_validation_loss
        loss = row.get("validation_loss")
        self._min_validation_loss = previous_min if loss is None else min(previous_min, loss)
        return self._min_validation_loss < previous_min < math.inf

    def _update_max_loss(self) -> None:
        losses = self._losses
        if len(losses) < _MIN_WINDOW_STEPS:  # too few to estimate the noise
            self.max_loss = median(losses) + 2
            return
        # Against the minimum, so that a gradual rise is detected too.
        self._min_mean_loss = min(self._min_mean_loss, fmean(losses))
        noise = median([abs(loss - previous_loss) for previous_loss, loss in pairwise(losses)])
        self.max_loss = self._min_mean_loss + max(0.3 * self._min_mean_loss, 0.5, 6 * noise)


def roll_back_to(step: int, run_directory: Path) -> None:
    """Set aside every later checkpoint, so that neither a resume nor an export uses it."""
    for directory in saved_checkpoints(run_directory):
        if parse_step(directory) > step:
            log.warning("%s is not healthy, and is now %s", directory, set_aside(directory, "diverged").name)


def roll_back_if_lr_lowered(run_directory: Path, lr: float) -> None:
    """With the same `lr`, a run that was stopped during a loss spike must continue as if it had not been."""
    with suppress(CheckpointError):  # `CheckpointStore.latest` reports damage
        directories = saved_checkpoints(run_directory)
        if directories and lr < Description(directories[-1]).train.get("lr", lr):
            history = LossHistory(read_metrics(run_directory))
            if history.is_diverged and (healthy_checkpoint := history.find_last_healthy(run_directory)):
                roll_back_to(parse_step(healthy_checkpoint), run_directory)
