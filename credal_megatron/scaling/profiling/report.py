"""What a sweep has found so far, as one JSON object."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from ...config import Config
from ...errors import ConfigError
from ..machines import Machine
from ..planning.estimate import Estimate
from ..settings import layout_of
from .cluster import Cluster
from .folder import VERSION_KEY
from .sweep import Point, Sweep
from .tasks import Task

_MOST_SPREAD = 0.1
_SHARED = ("node_size", "memory_gib", "latency_us", "link_gb_s", "network_gb_s")  # what one rank alone cannot tell


@dataclass
class Report:
    config: Config
    sweep: Sweep
    cluster: Cluster
    notes: list[str]
    points: list[tuple[Point, Task | None]]
    constants: list[Task]  # by their ranks

    def machine(self) -> Machine | None:
        found = [result for task in self.constants if (result := task.read()).pop("finished", False)]
        if not found:
            return None
        machine = replace(Machine(**found[0]), **{name: found[-1][name] for name in _SHARED})
        # A rank knows only of the GPUs that the sweep has used.
        return replace(machine, node_size=max(self.cluster.slots.values())) if machine.is_gpu else machine

    def as_json(self) -> dict[str, Any]:
        machine = self.machine()
        points = [self._point(point, task, machine) for point, task in self.points]
        _add_efficiency(points)
        notes = list(self.notes)
        if any(point["oversubscribed"] for point in points):
            notes.append(
                f"* More ranks than a machine's {self.cluster.cores} core(s). They take turns, so these times say "
                "nothing of scaling, and waiting for a core counts as communication."
            )
        if machine and machine.peak_tflops == machine.product_tflops:
            notes.append(
                "MFU is against a timed product, which is below a data sheet's peak: run.peak_tflops sets one."
            )
        ranges = {tuple(x) for point in points if (x := point.get("over_softmax_range"))}  # points can be shared
        if noisy := sum(high - low > _MOST_SPREAD for low, high in ranges):
            notes.append(
                f"At {noisy} of {len(ranges)} points, the cost of credal attention moved by more than "
                f"{_MOST_SPREAD:.0%} of a step between rounds: the machine is busy, or the steps are too short."
            )
        notes += [
            f"{x['series']}, {x['label']}: {x['reason']}" for x in points if x["status"] == "measured" and x["reason"]
        ]
        notes += [
            f"The constants on {x.ranks} rank(s): {_in_words(x.failure())}" for x in self.constants if x.failure()
        ]
        return {
            VERSION_KEY: 1,
            "finished": all(task.has_ended() for _, task in self.points if task),
            "parameters": self.config.model.parameter_count(),
            "settings": {name: asdict(getattr(self.config, name)) for name in ("model", "train", "objective")},
            "steps": self.sweep.steps,
            "machine": machine and asdict(machine),
            "notes": notes,
            "points": points,
        }

    def _point(self, point: Point, task: Task | None, machine: Machine | None) -> dict[str, Any]:
        row: dict[str, Any] = {name: getattr(point, name) for name in ("series", "name", "label", "ranks")}
        if task is None:
            return row | {"oversubscribed": False, "status": "skipped", "reason": point.refusal}
        row |= {
            "oversubscribed": self.cluster.is_oversubscribed(point.ranks),
            "layout": layout_of(task.config, point.ranks),
            "seq_length": task.config.train.seq_length,
            "global_batch_size": task.config.train.global_batch_size,
        }
        figures, failure = task.read(), task.failure()
        finished = figures.pop("finished", False)
        if not figures:
            return row | (failure or {"status": "waiting", "reason": "the sweep has not come to it"})
        why = _in_words(failure) if failure else "the sweep has not come to it"
        reason = None if finished else f"no comparison with the softmax twin beside it ({why})"
        row |= {"status": "measured", "reason": reason, **figures, "mfu": None, "estimated_step_seconds": None}
        if machine:
            row["mfu"] = figures["flops_per_second"] / (point.ranks * machine.peak_tflops * 1e12)
            with suppress(ConfigError):  # for links that were not measured
                row["estimated_step_seconds"] = sum(Estimate.of(task.config, point.ranks, machine).seconds())
        return row


def _add_efficiency(points: list[dict[str, Any]]) -> None:
    """A rank's tokens a second, over the same for the layout's fewest ranks."""
    bases: dict[tuple[str, str], float] = {}
    for point in (point for point in points if point["status"] == "measured"):
        rate = point["tokens_per_second"] / point["ranks"]
        base = bases.setdefault((point["series"], point["name"]), rate)
        point["efficiency"] = rate / base if point["series"] in ("strong", "weak") else None


def _in_words(failure: dict[str, str]) -> str:
    return f"{failure['status']}: {failure['reason']}"
