"""Detecting a hung rank. Each rank samples its main thread, and publishes the result in the job's store."""

import json
import linecache
import re
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Literal, NamedTuple

import psutil
import torch.distributed as dist

_RESPONSE_TICKS = 4  # calls of `check`, during which every live rank publishes
_MAX_TICK_SECONDS = 5.0
_MIN_CPU_FRACTION = 0.02  # the job's polling threads use less
_MAX_NAMED_RANKS = 8
_COMMUNICATION_MODULES = ("torch.distributed.distributed_c10d", "deepspeed.comm")
# With NCCL, a collective blocks at the next synchronization, and backward passes run in another thread.
_BLOCKING_CALL = re.compile(r"\.(wait|synchronize|tolist|item|run_backward)\(")


class RankStatus(NamedTuple):
    tick: int
    hostname: str
    location: str
    state: Literal["store_wait", "collective", "idle", "active"]


class Stopwatch:
    """Does not count the time for which the process was suspended."""

    def __init__(self) -> None:
        self._last_time, self._seconds = time.monotonic(), 0.0

    def advance(self, reset: bool) -> float:
        """Return the seconds since the last call with `reset`."""
        now = time.monotonic()
        self._seconds = 0.0 if reset else self._seconds + min(now - self._last_time, _MAX_TICK_SECONDS)
        self._last_time = now
        return self._seconds


class Watchdog:
    """Work may take any time. These are limited to `timeout_seconds`: a collective, a rank that publishes no status,
    and a period in which no rank uses the CPU.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout_seconds: float) -> None:
        self._store, self._rank, self._world_size, self._timeout_seconds = store, rank, world_size, timeout_seconds
        self._blocked_time, self._idle_time, self._neighbor_time = Stopwatch(), Stopwatch(), Stopwatch()
        self._tick = self._diagnosis_tick = 0
        self._earlier_statuses: list[RankStatus | None] = []
        self._position: object = None
        self._neighbor_status: RankStatus | None = None
        self._sample_time = self._cpu_seconds = self._child_cpu_seconds = 0.0
        self.step: int | None = None  # set by the training loop
        self.is_waiting_for_store = False  # the main thread is

    def check(self) -> str | None:
        """Publish this rank's status. Return an error message if the job hangs. Call this twice a second."""
        is_blocked, idle_seconds = self._publish_status()
        neighbor_status = self._read_status((self._rank + 1) % self._world_size)
        silent_seconds = self._neighbor_time.advance(reset=neighbor_status != self._neighbor_status)
        self._neighbor_status = neighbor_status
        if self._world_size == 1 and self.step is None:  # it may be waiting for another job's cache
            return None
        if self._tick == self._diagnosis_tick:
            return self._diagnose(is_blocked)
        has_timed_out = is_blocked or max(silent_seconds, idle_seconds) > self._timeout_seconds
        if has_timed_out and self._tick > self._diagnosis_tick:
            self._earlier_statuses = [self._read_status(rank) for rank in range(self._world_size)]
            self._diagnosis_tick = self._tick + _RESPONSE_TICKS
        return None

    def describe_timeout(self, ranks: str, symptom: str) -> str:
        phase = "at start-up" if self.step is None else f"after step {self.step}"
        return (
            f"{ranks} {symptom} {phase}, for longer than run.timeout_minutes ({self._timeout_seconds / 60:g}): "
            "check that node and its log, or raise the timeout"
        )

    def _publish_status(self) -> tuple[bool, float]:
        """Return whether a collective has exceeded the timeout, and the seconds without CPU use."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        in_collective, is_waiting = _is_in_collective(frame), self.is_waiting_for_store
        position = (self.step, id(frame), frame.f_code, frame.f_lasti) if in_collective and not is_waiting else None
        blocked_seconds = self._blocked_time.advance(reset=position is None or position != self._position)
        idle_seconds = self._idle_time.advance(reset=self._has_used_cpu() or in_collective or is_waiting)
        self._position = position
        self._tick += 1
        state: Literal["idle", "active"] = "idle" if idle_seconds > self._timeout_seconds / 2 else "active"
        status = RankStatus(
            self._tick,
            socket.gethostname(),
            f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})",
            "store_wait" if is_waiting else "collective" if in_collective else state,
        )
        self._store.set(f"status/{self._rank}", json.dumps(status))
        return self._world_size > 1 and blocked_seconds > self._timeout_seconds, idle_seconds

    def _has_used_cpu(self) -> bool:
        now, cpu_seconds = time.monotonic(), time.process_time() - time.thread_time()
        min_seconds = _MIN_CPU_FRACTION * (now - self._sample_time)
        used_seconds = cpu_seconds - self._cpu_seconds
        self._sample_time, self._cpu_seconds = now, cpu_seconds
        if used_seconds > min_seconds:
            return True
        previous_seconds, self._child_cpu_seconds = self._child_cpu_seconds, 0.0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                self._child_cpu_seconds += sum(child.cpu_times()[:2])
        return abs(self._child_cpu_seconds - previous_seconds) > min_seconds

    def _diagnose(self, is_blocked: bool) -> str | None:
        ranks = range(self._world_size)
        statuses = {rank: status for rank in ranks if (status := self._read_status(rank))}
        if missing_ranks := [f"rank {rank}" for rank in ranks if rank not in statuses]:
            return self.describe_timeout(_join_names(missing_ranks), "did not connect")

        names = {rank: f"rank {rank} on {status.hostname}" for rank, status in statuses.items()}
        if silent_ranks := [names[rank] for rank in ranks if statuses[rank] == self._earlier_statuses[rank]]:
            return self.describe_timeout(_join_names(silent_ranks), "did not respond")
        states = {status.state for status in statuses.values()}
        if not is_blocked and ("active" in states or "idle" not in states):
            self._idle_time.advance(reset=True)  # it may be waiting for an active rank's file lock
            return None
        for state in ("idle", "active", "store_wait"):
            if suspects := [f"{names[rank]} in {x.location}" for rank, x in statuses.items() if x.state == state]:
                return self.describe_timeout(_join_names(suspects), "hung")
        return self.describe_timeout(f"every rank, including {names[self._rank]},", "waited for the network or a GPU")

    def _read_status(self, rank: int) -> RankStatus | None:
        key = f"status/{rank}"
        return RankStatus(*json.loads(self._store.get(key))) if self._store.check([key]) else None


def _is_in_collective(frame: FrameType) -> bool:
    module_names = [caller.f_globals.get("__name__") or "" for caller, _ in walk_stack(frame)]
    source_line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    if module_names[0] == "threading":  # `Event.wait` and `Future.result` wait for this process
        return False
    return any(name.startswith(_COMMUNICATION_MODULES) for name in module_names) or bool(
        _BLOCKING_CALL.search(source_line)
    )


def _join_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_NAMED_RANKS
    return ", ".join(names[:_MAX_NAMED_RANKS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
