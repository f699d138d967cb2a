"""Reasons to save and exit before the last step."""

import os
import selectors
import signal
import time
from pathlib import Path

import psutil

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_FILE = "STOP"
STOP_FILE_REASON = "the STOP file"  # launch/pretrain.slurm matches this
TIME_LIMIT_REASON = "the time limit"
SPAWNED = "CREDAL_SPAWNED"  # set for ranks that `credal` itself starts


class StopRequest:
    """The STOP file and the time limit let a step finish. After a preemption, the process may have only seconds."""

    def __init__(self, run: Path, time_limit_minutes: float | None) -> None:
        started = psutil.Process().create_time()
        self._deadline = None if time_limit_minutes is None else started + 60 * time_limit_minutes
        self._file = run / STOP_FILE
        self._launchers = _launchers()
        self._signal_number: int | None = None
        self._read_descriptor, self._write_descriptor = os.pipe()
        signal.signal(signal.SIGUSR1, self._remember)  # only ever a warning, so it can wait for `listen`

    def listen(self) -> None:
        """Until this is called there is nothing to save, and SIGTERM or SIGINT ends the process at once."""
        # Python's handlers wait for the main thread to return from C. This descriptor is written at once.
        os.set_blocking(self._write_descriptor, False)
        signal.set_wakeup_fd(self._write_descriptor, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        for number in SIGNALS:
            signal.signal(number, self._remember)

    def has_stop_file(self) -> bool:
        return self._file.exists()

    def is_past_time_limit(self) -> bool:
        return self._deadline is not None and time.time() > self._deadline

    def wait_for_preemption(self, timeout_seconds: float) -> str | None:
        """Return the reason, or None after `timeout_seconds` or `wake_waiter`. Any one thread may call this."""
        with selectors.PollSelector() as selector:
            selector.register(self._read_descriptor, selectors.EVENT_READ)
            if selector.select(0 if self._signal_number else timeout_seconds):
                for number in set(os.read(self._read_descriptor, 1024)).intersection(SIGNALS):
                    self._remember(number)
        if self._signal_number:
            return signal.Signals(self._signal_number).name
        # The `deepspeed` command dies of a signal without passing it on, and would leave its ranks running.
        return None if all(map(_alive, self._launchers)) else "the launcher's exit"

    def wake_waiter(self) -> None:
        os.write(self._write_descriptor, b"\0")

    def _remember(self, number: int, _frame: object = None) -> None:
        self._signal_number = number


def _launchers() -> list[psutil.Process]:
    """The processes above this one that exist only to run it."""
    found = []
    process = psutil.Process().parent()
    try:
        if process and (SPAWNED in os.environ or "deepspeed.launcher.launch" in process.cmdline()):
            found.append(process)
            process = process.parent()
            if process and any(Path(word).name in ("deepspeed", "ds") for word in process.cmdline()[:2]):
                found.append(process)
    except psutil.Error:  # another user's, or already gone
        pass
    return found


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
