"""One rank of a sweep, as the launcher starts it: `python -m` this module, with the file of its order.

Each task runs in a child process. Nothing of one then lingers in the next, and one that dies or hangs takes only
itself down.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path

from ...quiet import quiet_libraries
from .tasks import VISIBLE, Order, Task

_GRACE_SECONDS = 2
_LOOK_SECONDS = 0.5  # between looks at the shared folder, which every rank takes while it is timed


def work(path: Path) -> None:
    order = Order.read(path)
    path.with_suffix(f".{os.environ['RANK']}").touch()  # for the sweep's roll call
    if order.visible is not None:
        os.environ[VISIBLE] = order.visible
    if not order.on_gpus:  # the imports touch CUDA, which does not survive a fork
        with quiet_libraries():
            for name in (".rank", ".constants", ".measure"):
                import_module(name, __package__)
        gc.freeze()
    for task in order.tasks:
        if path.exists():
            _supervise(task, order, path)


def _supervise(task: Task, order: Order, path: Path) -> None:
    child = multiprocessing.get_context("fork").Process(target=_child, args=(task, order))
    child.start()
    try:
        _wait_for_child(child, task, order, path)
    finally:
        child.kill()
        child.join()


def _wait_for_child(child: BaseProcess, task: Task, order: Order, path: Path) -> None:
    deadline = time.monotonic() + order.seconds
    while child.exitcode is None and path.exists() and not task.failure() and time.monotonic() < deadline:
        child.join(_LOOK_SECONDS)
    rank = os.environ["RANK"]
    if child.exitcode == -signal.SIGKILL:
        task.fail(rank, "out of memory", f"rank {rank} was killed, most likely for lack of it")
    elif child.exitcode and not task.has_ended():
        task.fail(rank, "failed", f"rank {rank} ended with code {child.exitcode}: see the logs in {path.parent}")
    elif child.pid and child.exitcode is None and time.monotonic() >= deadline:
        os.kill(child.pid, signal.SIGUSR2)
        reason = f"not done in {order.seconds / 60:g} minutes: raise --minutes. The logs in {path.parent} show where"
        task.fail(rank, "timed out", reason)
        child.join(_GRACE_SECONDS)


def _child(task: Task, order: Order) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR2, chain=True)  # prints where it hangs, and ends it

    from .rank import do_task  # after the fork, so that the parent process cannot initialize CUDA

    do_task(task, order)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that `_supervise` kills its child
    work(Path(sys.argv[1]))
