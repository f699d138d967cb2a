"""Prefill and cached decoding of the transformers model, beside the stock softmax model with SDPA.

    python tools/benchmarks/inference.py [EXPORT STOCK] [--lengths 32 2048] [--batches 1 4] [--json]

STOCK is the model that EXPORT was imported from. Without the two, both have SmolLM2-135M's shape and random
weights. A batch of more than one is padded on the left. The models take turns, and each one's best time counts.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, PreTrainedModel

from credal_megatron.hf import CredalConfig

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def load(folders: list[str], dtype: torch.dtype) -> list[PreTrainedModel]:
    """The credal model, then the stock one."""
    sources = folders or [CredalConfig(**SMOLLM2), LlamaConfig(**SMOLLM2)]
    build = AutoModelForCausalLM.from_pretrained if folders else AutoModelForCausalLM.from_config
    models = [build(sources[0], dtype=dtype), build(sources[1], dtype=dtype, attn_implementation="sdpa")]
    return [model.to(DEVICE).eval() for model in models]


def timed_phases(model: PreTrainedModel, tokens: Tensor, mask: Tensor) -> dict[str, Callable[[], float]]:
    """The calls that `generate` makes: on all tokens but the last, and then on that one."""
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), None

    def run(start: int, stop: int) -> float:
        padding = mask[:, :stop] if len(mask) > 1 else None
        began = time.perf_counter()
        model(tokens[:, start:stop], padding, positions[:, start:stop], logits_to_keep=1, cache=cache)
        if CUDA:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def prefill() -> float:
        nonlocal cache
        cache = DynamicCache()
        return run(0, tokens.size(1) - 1)

    def decode() -> float:
        seconds = run(tokens.size(1) - 1, tokens.size(1))
        cache.crop(-1)
        return seconds

    return {"prefill": prefill, "decode": decode}


@torch.no_grad()
def measure(models: list[PreTrainedModel], batch: int, length: int, seconds: float) -> dict[str, float]:
    tokens = torch.randint(models[0].config.vocab_size, (batch, length + 1), device=DEVICE)
    pads = torch.arange(batch, device=DEVICE) * length // (2 * batch)
    mask = (torch.arange(length + 1, device=DEVICE) >= pads[:, None]).long()
    credal, stock = (timed_phases(model, tokens, mask) for model in models)
    figures = {}
    for phase in credal:
        times: dict[Callable, list[float]] = {credal[phase]: [], stock[phase]: []}
        rounds, deadline = 0, time.perf_counter() + seconds
        while rounds < 2 or time.perf_counter() < deadline:
            for step in list(times)[:: 1 if rounds % 2 else -1]:
                times[step].append(step())
            rounds += 1
        ours, theirs = map(min, times.values())
        figures |= {f"{phase}_ms": round(1e3 * ours, 2), f"{phase}_over_stock": round(ours / theirs, 3)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", metavar="EXPORT STOCK")
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 256, 2048])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--seconds", type=float, default=1.5 if CUDA else 5.0, help="for each phase of each row")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if len(options.folders) not in (0, 2):
        parser.error("give both an export and its stock model, or neither")

    torch.manual_seed(0)
    rows = []
    for dtype in options.dtypes:
        models = load(options.folders, DTYPES[dtype])
        rows += [
            {"dtype": dtype, "batch": batch, "length": length, **measure(models, batch, length, options.seconds)}
            for batch in options.batches
            for length in options.lengths
        ]
    hardware = torch.cuda.get_device_name() if CUDA else f"{platform.machine()}, {torch.get_num_threads()} thread(s)"
    name = options.folders[1] if options.folders else "SmolLM2-135M's shape"
    title = f"{name}; {hardware}; torch {torch.__version__}; transformers {transformers.__version__}"
    if options.json:
        json.dump({"setup": title, "rows": rows}, sys.stdout)
        return
    table = Table(*(column.replace("_", " ") for column in rows[0]), title=title)
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
