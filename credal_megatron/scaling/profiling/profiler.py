"""`credal profile`, from a request to the report."""

import json
import logging
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...config import CheckpointConfig, Config, DataConfig, Request, RunConfig
from ...disk import write_whole
from ...errors import ConfigError, RunError, writing
from ...training import hardware
from ..machines import MEASURED
from ..settings import settled
from .cluster import Cluster
from .folder import PAGE, PARTS, REPORT, only_sweep
from .page import render
from .report import Report
from .running import run_tasks
from .sweep import Sweep, sweep_points
from .tasks import Task, thin_config

log = logging.getLogger(__name__)


def run_profile(request: Request, sweep: Sweep, out: Path, hostfile: Path | None) -> dict[str, Any]:
    """`out` has been through `check_folder`. Points that it has are not measured again, unless they failed."""
    config, notes = settled(request, hardware.resolve_precision(request.config.train))
    run = RunConfig(seed=config.run.seed, peak_tflops=config.run.peak_tflops)
    config = replace(config, run=run, data=DataConfig(), checkpoint=CheckpointConfig())
    cluster = Cluster(hostfile)
    points = sweep_points(sweep, config, cluster.devices, cluster.check)
    counts = sorted({point.ranks for point in points if point.config})
    if not counts:
        raise ConfigError(f"no point of the sweep can run. With {points[-1].label}: {points[-1].refusal}")

    def task(kind: str, ranks: int, config: Config) -> Task:
        conditions = (cluster.nodes(ranks), cluster.gpus, sweep.steps, sweep.memory_gib, str(torch.__version__))
        return Task.of(kind, ranks, config, out / PARTS, conditions)

    # The device is measured on the fewest ranks, and the links on the most that have a device each in even nodes.
    linked = [n for n in counts if not cluster.is_oversubscribed(n) and len({*cluster.nodes(n).values()}) == 1]
    constants = [task("constants", n, thin_config(config, n)) for n in sorted({counts[0], *linked[-1:]})]
    tasks = [task("point", point.ranks, point.config) if point.config else None for point in points]
    report = Report(config, sweep, cluster, notes, list(zip(points, tasks, strict=True)), constants)
    with writing(out), only_sweep(out), _stopping_cleanly():
        try:
            _measure(report, out, [*constants, *filter(None, tasks)])
        finally:
            made = _save(report, out)
            write_whole(out / PAGE, render(made))
    if not any(point["status"] == "measured" for point in made["points"]):
        last = [point for point in made["points"] if point["status"] != "skipped"][-1]
        raise RunError(f"no point could be measured. With {last['label']}, {last['status']}: {last['reason']}")
    return made


def _measure(report: Report, out: Path, tasks: list[Task]) -> None:
    distinct = {task.stem: task for task in tasks}.values()
    left = [task for task in distinct if not task.read().get("finished")]
    for task in left:
        task.forget()
    for note in _save(report, out)["notes"]:
        log.warning("%s", note)
    (out / PARTS).mkdir(exist_ok=True)  # after the report, by which the folder is known to be a profile's
    labels = {task.stem: f"{point.series}, {point.label}" for point, task in reversed(report.points) if task}
    with closing(run_tasks(left, report.sweep, report.cluster)) as ended:
        for number, task in enumerate(ended, len(distinct) - len(left) + 1):
            label = labels.get(task.stem, f"the machine's constants on {task.ranks}")
            log.info("%d/%d %s: %s", number, len(distinct), label, task.failure().get("status", "done"))
            _save(report, out)


def _save(report: Report, out: Path) -> dict[str, Any]:
    if machine := report.machine():
        write_whole(out / MEASURED, json.dumps(asdict(machine), indent=2))
    made = report.as_json()
    write_whole(out / REPORT, json.dumps(made, indent=2))
    return made


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """The ranks have a session of their own, so no signal reaches them but through here."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    for number in (number for number, handler in before.items() if handler != signal.SIG_IGN):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        log.warning("Stopped. The finished points are in the report, and the same command carries on.")
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
