"""Waiting for the processes of one job, which receive signals and fail together."""

import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from .stopping import SIGNALS

GRACE_SECONDS = 10


def supervise_processes(processes: Sequence[subprocess.Popen], send_signal: Callable[[int], None]) -> list[int]:
    """Forward stop signals through `send_signal`, and return the exit codes. A process killed here has 1."""
    for signal_number in SIGNALS:
        signal.signal(signal_number, lambda signal_number, _frame: send_signal(signal_number))
    while None in (exit_codes := [process.poll() for process in processes]) and not any(exit_codes):
        time.sleep(0.1)
    # After a failure the other processes exit by themselves, unless they are blocked.
    has_exited = _wait_for_exit(processes)
    final_exit_codes = [1 if process.poll() is None else process.returncode for process in processes]
    if not has_exited:
        send_signal(signal.SIGKILL)
        _wait_for_exit(processes)
    for process in processes:
        process.kill()
        process.wait()
    return final_exit_codes


def _wait_for_exit(processes: Sequence[subprocess.Popen]) -> bool:
    deadline = time.monotonic() + GRACE_SECONDS
    while any(process.poll() is None for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
