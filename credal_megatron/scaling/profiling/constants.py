"""The machine's constants for the planner, measured on every rank at once."""

import platform
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ...config import Config, ModelConfig
from ...core import credal_attention
from ...devices import DTYPES
from ...sizes import GIB, PEAK_TFLOPS, attention_flops
from ...training import hardware
from ...training.job import Job
from ..machines import Machine
from ..planning.traffic import ring_share
from .steps import Step, wait_for

_REPEATS = 5
_ATTENTION = ModelConfig(heads=4, kv_heads=1, head_size=128)


def measure_constants(thin: Config, job: Job) -> dict[str, Any]:
    """`thin` is from `tasks.thin_config`."""
    device, is_gpu, precision = job.device, job.device.type == "cuda", hardware.resolve_precision(thin.train)
    elements = 2**26 if is_gpu else 2**22  # enough to leave the caches, and to hide a call's latency
    source, target = torch.zeros(2, elements, device=device)
    peak = hardware.peak_flops(thin, device) / 1e12
    is_timed = thin.run.peak_tflops is None and peak not in PEAK_TFLOPS.values()
    is_timed &= precision == hardware.get_native_precision()  # the peak is then this precision's matmul rate
    memory = torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total
    machine = Machine(
        name=torch.cuda.get_device_name(device) if is_gpu else f"{platform.machine()} core",
        is_gpu=is_gpu,
        precision=precision,
        node_size=job.local_size,
        memory_gib=memory / GIB / (1 if is_gpu else job.local_size),
        peak_tflops=peak,
        product_tflops=peak if is_timed else hardware.product_flops(DTYPES[precision], device) / 1e12,
        attention_tflops=_attention_flops(DTYPES[precision], device) / 1e12,
        memory_gb_s=2 * source.nbytes / _seconds(lambda: target.copy_(source), device) / 1e9,
        layer_ms=1e3 * _seconds(Step(thin, device), device) / thin.model.layers,
        **_links(source, job),
    )
    return asdict(machine)


def _attention_flops(dtype: torch.dtype, device: torch.device) -> float:
    length, batch = (8192, 8) if device.type == "cuda" else (512, 1)
    shapes = [(batch, heads, length, _ATTENTION.head_dim) for heads in (_ATTENTION.heads, 1, 1)]
    q, k, v = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)
    seconds = _seconds(lambda: credal_attention(q, k, v).output.backward(q.detach()), device)
    return batch * length * attention_flops(_ATTENTION, (length + 1) / 2) / seconds


def _links(message: torch.Tensor, job: Job) -> dict[str, Any]:
    """All-reduces within each node, and between the ranks that have the same place in theirs."""
    sizes: list[Any] = [None] * job.size
    dist.all_gather_object(sizes, job.local_size)
    node = sizes[0]
    found: dict[str, Any] = dict.fromkeys(("latency_us", "link_gb_s", "network_gb_s"))
    if job.size == 1 or len({*sizes}) > 1:
        return found
    found["latency_us"] = 1e6 * _seconds(lambda: dist.all_reduce(message[:1]), job.device) / (job.size - 1)
    within = [list(range(first, first + node)) for first in range(0, job.size, node)]
    for name, members in (("link_gb_s", within), ("network_gb_s", [list(x) for x in zip(*within, strict=True)])):
        if len(members[0]) > 1:
            group, _ = dist.new_subgroups_by_enumeration(members)
            seconds = _seconds(lambda group=group: dist.all_reduce(message, group=group), job.device)  # type: ignore[misc]
            found[name] = 2 * ring_share(len(members[0])) * message.nbytes / seconds / 1e9
    return found


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of a few times."""
    times = []
    for _ in range(_REPEATS):
        wait_for(device)
        start = time.perf_counter()
        work()
        wait_for(device)
        times.append(time.perf_counter() - start)
    return min(times)
