"""The time of a step: arithmetic and memory traffic at the machine's rates, messages at its links' rates."""

import math
from collections import Counter
from typing import NamedTuple

from ...config import Config
from ...errors import ConfigError
from ...sizes import attention_flops
from ..machines import Machine
from .stages import Stage
from .traffic import Flow, flows

# How often a forward and a backward pass read or write each element, between them. For the residual stream that is
# in norms, sums and products; for queries, keys and values in products, RoPE and the credal correction.
_RESIDUAL_PASSES, _HEAD_PASSES, _INNER_PASSES, _LOGIT_PASSES = 34, 28, 17, 6
_GRADIENT_BYTES = {1: 12, 2: 28, 3: 28}  # by ZeRO stage, for each weight and micro-batch: summing its gradient
_UPDATE_BYTES = 50  # for each weight of a rank's partition: the norm, clipping and Adam
_OFFLOADED_WEIGHTS_PER_SECOND = 3e8  # assumed, for each rank: the bus both ways and Adam on the host


class Seconds(NamedTuple):
    compute: float
    communication: float  # that compute does not hide
    bubble: float


def step_seconds(stages: list[Stage], machine: Machine) -> Seconds:
    """The slowest stage sets the pace, and the others fill and drain the pipeline."""
    parallel, count = stages[0].config.parallel, stages[0].micro_batches
    keys = keys_seen(stages[0].config)
    passes, ends = zip(*(_stage_seconds(stage, keys, machine) for stage in stages), strict=True)
    pace, end = max(passes, key=sum), max(ends, key=sum)
    # The second stage stands for all those between the ends, which may have fewer layers.
    times = [sum(seconds) for seconds in passes]
    if parallel.pipeline > 2:
        times[1] *= (stages[0].config.model.layers - stages[0].layers - stages[2].layers) / stages[1].layers
    bubble = (sum(times) - sum(pace)) / parallel.interleave
    return Seconds(count * pace.compute + end.compute, count * pace.communication + end.communication, bubble)


def keys_seen(config: Config) -> float:
    """By the average token in the average layer, if every sample is one document."""
    length = config.train.seq_length
    spans = Counter(min(window or length, length) for window in config.model.windows)
    return sum(layers * (span - span * (span - 1) / (2 * length)) for span, layers in spans.items()) / spans.total()


def _stage_seconds(stage: Stage, keys: float, machine: Machine) -> tuple[Seconds, Seconds]:
    """For one micro-batch, and for what happens once a step."""
    device = _device_seconds(stage, keys, machine)
    python = stage.layers * _repeats(stage) * machine.layer_ms / 1e3
    waited = overlapped = once = 0.0
    for flow in flows(stage):
        seconds = _flow_seconds(flow, stage, machine)
        if not flow.each_micro_batch:
            once += seconds
        elif flow.overlaps and machine.is_gpu:
            overlapped += seconds
        else:
            waited += seconds
    # Python runs ahead of a GPU, so the slower of the two counts.
    compute = max(device, python - waited) if machine.is_gpu else device + python
    share = stage.parameters / stage.data_ranks
    update = share * _UPDATE_BYTES / (machine.memory_gb_s * 1e9)
    if stage.config.parallel.offload and machine.is_gpu:
        update = share / _OFFLOADED_WEIGHTS_PER_SECOND
    return Seconds(compute, waited + max(overlapped - compute, 0), 0), Seconds(update, once, 0)


def _repeats(stage: Stage) -> float:
    """A forward pass is a third of a layer's work."""
    return 1 + stage.config.train.recompute / 3


def _device_seconds(stage: Stage, keys: float, machine: Machine) -> float:
    config, layers = stage.config, stage.layers * _repeats(stage)
    products = 6 * stage.tokens * (layers * sum(stage.layer_weights) + stage.last * stage.embedding)
    attention = layers * stage.tokens * attention_flops(config.model, keys) / config.parallel.tensor
    layer = _RESIDUAL_PASSES * stage.residual + _INNER_PASSES * stage.inner
    layer += _HEAD_PASSES * (stage.queries + stage.keys_and_values * config.parallel.context // 2)
    moved = stage.width * (layers * layer + _LOGIT_PASSES * stage.logits)
    moved += _GRADIENT_BYTES[config.parallel.zero] * stage.parameters
    teraflops = products / machine.product_tflops + attention / machine.attention_tflops
    return teraflops / 1e12 + moved / (machine.memory_gb_s * 1e9)


def _flow_seconds(flow: Flow, stage: Stage, machine: Machine) -> float:
    # Ranks are numbered by tensor first, then context, data and pipeline. A group takes every `stride`th of `span`.
    parallel, node = stage.config.parallel, machine.node_size
    per_stage = stage.ranks // parallel.pipeline
    stride, span = {
        "tensor": (1, parallel.tensor),
        "context": (parallel.tensor, parallel.tensor * parallel.context),
        "data": (parallel.tensor, per_stage),
        "alpha0": (1, stage.ranks),
    }.get(flow.kind, (node, stage.ranks))  # between stages, each rank has only its own network card
    rate = _measured(machine, "link_gb_s") if node > 1 else math.inf
    if stage.ranks > node and node % span:
        # A ring can use the card of each of its ranks on a node, and the node with the fewest holds it back.
        rate = min(rate, _measured(machine, "network_gb_s") * max(math.gcd(node, span) // stride, 1))
    hops = 1 if flow.kind in ("pipeline", "embedding") else span // stride - 1
    return flow.bytes / (rate * 1e9) + flow.calls * hops * _measured(machine, "latency_us") / 1e6


def _measured(machine: Machine, name: str) -> float:
    if (value := getattr(machine, name)) is None:
        raise ConfigError(
            f"this many ranks need {name}, which was not measured for {machine.name}: profile on more ranks or "
            "nodes, or write it into the file"
        )
    return value
