"""Saving on a signal, without waiting for the step or validation in progress.

Weights and moments change only in an optimizer update. So a thread can save them while the main thread computes or
is blocked in a collective, provided that all ranks stop at the same update. They agree on it through the job's store.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from .job import Job
from .stopping import StopRequest

_POLL_SECONDS = 0.2
_REASON_KEY = "preemption/reason"


class PreemptionMonitor:
    def __init__(self, job: Job, stop: StopRequest, step: int, save_and_exit: Callable[[str], NoReturn]) -> None:
        """`step` is the last finished one. `save_and_exit` is called on every rank, in a thread, with the reason."""
        self._job, self._stop, self._save_and_exit = job, stop, save_and_exit
        self._condition = threading.Condition()
        self._started_step: float = step  # infinite once the training loop has ended
        self._finished_step = step
        self._max_step = math.inf  # no later update may start
        self._is_requested = threading.Event()
        self._thread = threading.Thread(target=self._monitor, name="preemption", daemon=True)
        self._thread.start()

    @contextmanager
    def guard_update(self, step: int) -> Iterator[None]:
        """No save overlaps the block. If an earlier step is being saved, the block is never entered."""
        self._start_update(step)
        yield
        with self._condition:
            self._finished_step = step
            self._condition.notify_all()

    def close(self) -> None:
        """Every rank calls this after its last update. It does not return if a save has begun."""
        self._start_update(math.inf)
        self._stop.wake_waiter()
        self._thread.join()

    def wait_if_saving(self) -> None:
        """For a main thread that has failed, as it does in a collective when another rank has saved and exited."""
        if self._started_step == self._finished_step and self._is_requested.wait(5 * _POLL_SECONDS):
            self._thread.join()

    def _start_update(self, step: float) -> None:
        with self._condition:
            self._condition.wait_for(lambda: step <= self._max_step)
            self._started_step = step

    def _monitor(self) -> None:
        with self._job.abort_on_error():
            reason = None
            while reason is None and self._started_step < math.inf:
                reason = self._job.exchange_first(_REASON_KEY, self._stop.wait_for_preemption(_POLL_SECONDS))
            self._is_requested.set()
            with self._condition:
                self._max_step = self._started_step
            # An update has collectives, so every rank must finish any that one rank has started.
            # No rank starts one before all have finished that step's passes.
            started_steps = self._job.gather("preemption/started", str(self._max_step))
            max_step = float(self._job.share("preemption/step", max(started_steps, key=float, default="")))
            with self._condition:
                self._max_step = max_step
                self._condition.notify_all()
                if max_step == math.inf:  # the main thread saves
                    return
                self._condition.wait_for(lambda: self._finished_step == max_step)
            assert reason is not None
            self._save_and_exit(reason)
