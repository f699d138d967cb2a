"""The real model and engine of a job of any size, built and stepped in one process on fake tensors."""

import math
from typing import Any

import torch

from ..checkpoint.blocks import WEIGHT
from ..checkpoint.placements import placements
from ..config import Config, replace_settings
from ..errors import ConfigError
from ..sizes import GIB
from ..training.zero import ZeroEngine
from .fakes import fake_rank
from .planning.memory import peak_memory
from .planning.stages import Stage
from .planning.traffic import KINDS, bytes_per_step
from .profiling.live import LiveTensors
from .profiling.meter import Meter
from .profiling.steps import Step

_CPU = torch.device("cpu")


def dry_run(config: Config, ranks: int, stepped: list[int]) -> dict[str, Any]:
    """Builds the first rank of every stage, and takes a step on those of the stages `stepped`."""
    if torch.cuda.is_available():
        raise ConfigError("a dry run follows the CPU's kernels: set CUDA_VISIBLE_DEVICES to ''")
    config = config.on_ranks(ranks)
    # Two micro-batches for each stage fill any pipeline, and more would only repeat them.
    count, parallel = Stage(config, ranks, 0).micro_batches, config.parallel
    batch = config.train.global_batch_size // count * min(count, 2 * parallel.pipeline)
    config = replace_settings(config, {"train.global_batch_size": batch})
    shapes: dict[str, tuple[int, ...]] = {}
    stages = [_stage(Stage(config, ranks, n), n in stepped, shapes) for n in range(parallel.pipeline)]
    return {"parameters": sum(map(math.prod, shapes.values())), "global_batch_size": batch, "stages": stages}


def _stage(stage: Stage, stepped: bool, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """What was counted, beside what was planned. Adds the whole shapes of the stage's weights to `shapes`."""
    config = stage.config
    with fake_rank(config, stage.number * stage.ranks // config.parallel.pipeline, stage.ranks), LiveTensors() as live:
        engine = ZeroEngine(config)
        engine.restore(0)
        held = dict(placements(engine.chunks))
        shapes |= {place.name: place.shape for place in held.values()}
        found: dict[str, Any] = {
            "weights": sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in held),
            "planned_weights": stage.parameters,
            "optimized_weights": sum(len(shard.state[WEIGHT]) for shard in engine.shards),
        }
        if not stepped:
            return found
        step, meter = Step(config, _CPU, engine), Meter(_CPU)
        if config.parallel.zero == 3:  # it learns the order of the weights in its first step
            step()
        with meter.on():
            step()
    return found | {
        "peak_gib": live.peak / GIB,
        "planned_peak_gib": sum(peak_memory(stage, on_gpu=False)) / GIB,
        "sent_bytes": {kind: round(meter.sent[kind]) for kind in KINDS},
        "planned_sent_bytes": {kind: round(size) for kind, size in bytes_per_step(stage).items()},
    }
