"""Forward plus backward of `credal_attention`, beside fused softmax and other ways to get the same function.

    python tools/benchmarks/attention.py [--lengths 3000 4096] [--rivals reference plain compiled flex] [--json]

The contenders take turns in every round, so that drift in the machine's speed reaches them all.
"""

import argparse
import json
import platform
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from credal_megatron import credal_attention, reference_attention

type Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
GPU_REPEATS = 5
PLAIN_SCORES = 2**31 if CUDA else 2**27  # the plain formula is left out where it would hold more than this


def credal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return credal_attention(q, k, v).output


def softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if CUDA and q.dtype == torch.float32:  # with grouped heads, torch would fall back to its unfused path
        k, v = expand(q, k), expand(q, v)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.size(1) != q.size(1))


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The shortest correct formula, in the inputs' own precision: leaner than the reference."""
    future = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).triu(1)
    log_alpha = F.softplus(q * q.size(-1) ** -0.5 @ expand(q, k).mT).masked_fill(future, -torch.inf)
    return log_alpha.softmax(-1) @ expand(q, v)


def flex(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return compiled(flex_attention)(q, k, v, log_alpha, causal_blocks(q.size(2)), enable_gqa=True)


def log_alpha(score: Tensor, *_: Tensor) -> Tensor:
    return F.softplus(score)


@cache
def causal_blocks(length: int) -> object:
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, DEVICE)


@cache
def compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False)


def expand(q: Tensor, x: Tensor) -> Tensor:
    return x if x.size(1) == q.size(1) else x.repeat_interleave(q.size(1) // x.size(1), dim=1)


RIVALS: dict[str, Attention] = {
    "reference": lambda *x: reference_attention(*x).output,
    "plain": plain,
    "compiled": lambda *x: compiled(plain)(*x),
    "flex": flex,
}


def make_step(attention: Attention, inputs: list[Tensor], grad: Tensor) -> Callable[[], object]:
    return lambda: torch.autograd.grad(attention(*inputs), inputs, grad)


def seconds(step: Callable[[], object]) -> float:
    if not CUDA:
        return timeit.timeit(step, number=1)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # so that the GPU has work queued when the clock starts, as it has inside a model
    start.record()
    for _ in range(GPU_REPEATS):
        step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / GPU_REPEATS


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that the step holds at once, beyond its inputs."""
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def measure(options: argparse.Namespace, dtype: str, kv_heads: int, length: int) -> dict[str, object]:
    batch = max(1, options.tokens // length)
    q, k, v, grad = (
        torch.randn(batch, length, heads, options.head_size, dtype=DTYPES[dtype], device=DEVICE).transpose(1, 2)
        for heads in (options.heads, kv_heads, kv_heads, options.heads)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    fits = batch * options.heads * length**2 <= PLAIN_SCORES
    rivals = [name for name in options.rivals if name == "flex" or fits]
    contenders = {"credal": credal, "softmax": softmax} | {name: RIVALS[name] for name in rivals}
    steps = {name: make_step(attention, inputs, grad) for name, attention in contenders.items()}

    for step in steps.values():
        step()
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + options.seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        order = list(steps)[:: 1 if len(rounds) % 2 else -1]
        rounds.append({name: seconds(steps[name]) for name in order})

    def ratio(a: str, b: str) -> float:
        return round(statistics.median(times[a] / times[b] for times in rounds), 3)

    return {
        "dtype": dtype,
        "kv_heads": kv_heads,
        "batch": batch,
        "length": length,
        "credal_ms": round(1e3 * statistics.median(times["credal"] for times in rounds), 2),
        "over_softmax": ratio("credal", "softmax"),
        **{f"{name}_over_credal": ratio(name, "credal") if name in rivals else None for name in options.rivals},
        "bytes_per_token": peak_bytes(steps["credal"]) // (batch * length),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 3000, 4096, 8192, 32768])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bf16"] if CUDA else list(DTYPES))
    parser.add_argument("--heads", type=int, default=32 if CUDA else 4)
    parser.add_argument("--kv-heads", type=int, nargs="+", default=[8, 32] if CUDA else [4])
    parser.add_argument("--head-size", type=int, default=128 if CUDA else 64)
    parser.add_argument("--tokens", type=int, default=16384 if CUDA else 1, help="fill a batch up to this")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=["plain"])
    parser.add_argument("--seconds", type=float, default=1.5 if CUDA else 10.0, help="for each row")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if "flex" in options.rivals and not CUDA:
        parser.error("FlexAttention has no backward pass on a CPU")

    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 1000  # or later rows would quietly run uncompiled
    hardware = torch.cuda.get_device_name() if CUDA else f"{platform.machine()}, {torch.get_num_threads()} thread(s)"
    rows = [
        measure(options, dtype, kv_heads, length)
        for dtype in options.dtypes
        for kv_heads in options.kv_heads
        for length in options.lengths
    ]
    title = f"causal, {options.heads} heads of {options.head_size}; {hardware}; torch {torch.__version__}"
    if options.json:
        json.dump({"setup": title, "rows": rows}, sys.stdout)
        return
    table = Table(*(name.replace("_", " ") for name in rows[0]), title=title)
    for row in rows:
        table.add_row(*("" if value is None else str(value) for value in row.values()))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
