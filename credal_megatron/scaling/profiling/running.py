"""Launches until every task has an answer, whatever becomes of the ranks."""

import subprocess
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from .cluster import Cluster
from .sweep import Sweep
from .tasks import POLL_SECONDS, Order, Task

_WORKER = f"{__package__}.worker"
_START_SECONDS = 300  # for the launcher's imports on a cold shared disk, and again for the ranks'


def run_tasks(tasks: list[Task], sweep: Sweep, cluster: Cluster) -> Generator[Task, None, None]:
    """Yields each task when it has ended, with a result or a failure. One launch serves each number of ranks."""
    while left := [task for task in tasks if not task.has_ended()]:
        fewest = min(task.ranks for task in left)
        batch = [task for task in left if task.ranks == fewest]
        order = Order(batch, sweep.steps, 60 * sweep.minutes, sweep.memory_gib, cluster.gpus > 0, cluster.visible)
        yield from _launch(order, cluster)


def _launch(order: Order, cluster: Cluster) -> Iterator[Task]:
    """All the tasks, unless the launcher itself fails midway."""
    first = order.tasks[0]
    path, log = first.stem.with_name(f"order_{uuid.uuid4().hex}.json"), first.stem.with_suffix(".log")

    def started() -> list[Path]:
        return list(path.parent.glob(f"{path.stem}.[0-9]*"))

    order.write(path)
    try:
        with cluster.launched(first.ranks, [_WORKER, str(path)], log) as launchers:
            _wait(lambda: len(started()) == first.ranks, launchers, _START_SECONDS)
            if (present := len(started())) < first.ranks:  # the others would wait out every task's deadline
                reason = f"{present} of {first.ranks} ranks started. Each needs the package and --out: see {log}"
                for task in order.tasks:
                    task.fail("sweep", "failed", reason)
            for task in order.tasks:
                _wait(task.has_ended, launchers, order.seconds + _START_SECONDS)
                if not task.has_ended():
                    task.fail("sweep", "failed", f"the launcher ended early, or does not answer: see {log}")
                    yield task
                    return
                yield task
    finally:
        for file in (path, *started()):
            file.unlink()


def _wait(done: Callable[[], bool], launchers: list[subprocess.Popen], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        codes = [launcher.poll() for launcher in launchers]
        if any(codes) or None not in codes:
            return
        time.sleep(POLL_SECONDS)
