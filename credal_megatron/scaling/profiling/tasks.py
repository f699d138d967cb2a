"""The files through which the sweep tells the ranks what to measure, and they answer."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...config import Config, ModelConfig, RunConfig, TrainConfig
from ...disk import write_whole

POLL_SECONDS = 0.1
VISIBLE = "CUDA_VISIBLE_DEVICES"
_THIN = ModelConfig(layers=8, hidden_size=64, ffn_size=64, heads=1, kv_heads=1, vocab_size=64)


class Task(NamedTuple):
    kind: str  # a point, or the machine's constants
    ranks: int
    config: Config
    stem: Path  # of its files

    @staticmethod
    def of(kind: str, ranks: int, config: Config, folder: Path, conditions: object) -> "Task":
        """Tasks that would measure the same thing have the same files."""
        digest = hashlib.sha256(repr((ranks, config, conditions)).encode()).hexdigest()
        return Task(kind, ranks, config, folder.absolute() / f"{kind}_{ranks}_{digest[:12]}")

    def write(self, result: dict[str, Any], finished: bool = True) -> None:
        write_whole(self.stem.with_suffix(".json"), json.dumps(result | {"finished": finished}))

    def read(self) -> dict[str, Any]:
        return _read(self.stem.with_suffix(".json"))

    def fail(self, who: str, status: str, reason: str) -> None:
        """The first rank to fail has the cause, and the others follow from it."""
        if not (path := self.stem.with_suffix(".failure")).exists():
            own = self.stem.with_suffix(f".{who}")
            own.write_text(json.dumps({"status": status, "reason": reason}))
            own.replace(path)

    def failure(self) -> dict[str, Any]:
        return _read(self.stem.with_suffix(".failure"))

    def has_ended(self) -> bool:
        return bool(self.read().get("finished") or self.failure())

    def forget(self) -> None:
        """Before another try. Figures that lack only their comparisons stay until it replaces them."""
        for suffix in (".failure", ".port"):
            self.stem.with_suffix(suffix).unlink(missing_ok=True)


@dataclass
class Order:
    """What one launch is to do. The ranks leave when its file is gone."""

    tasks: list[Task]
    steps: int
    seconds: float  # for each task
    memory_gib: float | None
    on_gpus: bool
    visible: str | None  # the user's choice of GPUs, which the launcher overwrites

    def write(self, path: Path) -> None:
        tasks = [[task.kind, task.ranks, asdict(task.config), str(task.stem)] for task in self.tasks]
        write_whole(path, json.dumps(vars(self) | {"tasks": tasks}))

    @staticmethod
    def read(path: Path) -> "Order":
        order = json.loads(path.read_bytes())
        tasks = [Task(kind, ranks, _config(settings), Path(stem)) for kind, ranks, settings, stem in order["tasks"]]
        return Order(**order | {"tasks": tasks})


def thin_config(config: Config, ranks: int) -> Config:
    """So little arithmetic that its step is all Python's time."""
    train = TrainConfig(seq_length=64, global_batch_size=ranks, micro_batch_size=1, precision=config.train.precision)
    return Config(run=RunConfig(peak_tflops=config.run.peak_tflops), model=_THIN, train=train)


def _config(settings: dict[str, dict[str, Any]]) -> Config:
    return Config(**{name: type(section)(**settings[name]) for name, section in vars(Config()).items()})


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
