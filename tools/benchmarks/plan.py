"""The planner's step times beside measured ones. It needs no GPU.

python tools/benchmarks/plan.py
"""

from pathlib import Path

from credal_megatron.arguments import parse_request
from credal_megatron.config import Config, replace_settings
from credal_megatron.scaling.machines import find_machine
from credal_megatron.scaling.planning.estimate import Estimate
from credal_megatron.scaling.settings import settled

CONFIGS = Path(__file__).parents[2] / "configs"
LENGTH, VOCABULARY = 2048, 51200
# Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM" (2021), on A100s:
# Table 1, with the micro-batches and interleaving of Megatron-LM's script for it, and the ZeRO-3 rows of Table 2.
# Layers, width, heads, GPUs, tensor, pipeline, interleave, ZeRO, batch, micro-batch, and TFLOP/s on each GPU.
PUBLISHED = {
    "1.7B": (24, 2304, 24, 32, 1, 1, 1, 1, 512, 16, 137),
    "3.6B": (30, 3072, 32, 64, 2, 1, 1, 1, 512, 16, 138),
    "7.5B": (36, 4096, 32, 128, 4, 1, 1, 1, 512, 16, 142),
    "18B": (40, 6144, 48, 256, 8, 1, 1, 1, 1024, 8, 135),
    "39B": (48, 8192, 64, 512, 8, 2, 1, 1, 1536, 4, 138),
    "76B": (60, 10240, 80, 1024, 8, 4, 3, 1, 1792, 2, 140),
    "146B": (80, 12288, 96, 1536, 8, 8, 2, 1, 2304, 2, 148),
    "310B": (96, 16384, 128, 1920, 8, 16, 2, 1, 2160, 1, 155),
    "530B": (105, 20480, 128, 2520, 8, 35, 3, 1, 2520, 1, 163),
    "1T": (128, 25600, 160, 3072, 8, 64, 1, 1, 3072, 1, 163),
    "175B, ZeRO-3, 384 GPUs": (96, 12288, 96, 384, 1, 1, 1, 3, 1536, 4, 144),
    "175B, ZeRO-3, 1,536 GPUs": (96, 12288, 96, 1536, 1, 1, 1, 3, 1536, 1, 44),
}
# From docs/results.md: the config, batch, micro-batch and tokens a second.
ONE_H100 = {"1.2B": ("1b", 16, 2, 53_300), "135M": ("135m", 64, 32, 263_000), "135M, small": ("135m", 32, 16, 196_000)}


def published(name: str) -> tuple[float, float]:
    """Measured and estimated seconds. The model is a Llama with as many weights as that GPT."""
    layers, width, heads, gpus, *layout, batch, micro, tflops = PUBLISHED[name]
    model = {"layers": layers, "hidden_size": width, "heads": heads, "kv_heads": heads, "vocab_size": VOCABULARY}
    model |= {"ffn_size": 8 * round(width / 3), "attention": "softmax"}
    train = {"seq_length": LENGTH, "global_batch_size": batch, "micro_batch_size": micro}
    train |= {"recompute": True, "precision": "bf16"}
    parallel = dict(zip(("tensor", "pipeline", "interleave", "zero"), layout, strict=True), sequence=False)
    sections = {"model": model, "train": train, "parallel": parallel}
    config = replace_settings(
        Config(), {f"{name}.{key}": x for name, values in sections.items() for key, x in values.items()}
    )
    # The paper's count, which includes recomputation and the masked half of attention.
    flops = 96 * batch * LENGTH * layers * width**2 * (1 + LENGTH / (6 * width) + VOCABULARY / (16 * layers * width))
    return flops / (gpus * tflops * 1e12), sum(Estimate.of(config.on_ranks(gpus), gpus, find_machine("a100")).seconds())


def one_h100(name: str) -> tuple[float, float]:
    file, batch, micro, rate = ONE_H100[name]
    flags = [
        f"--config={CONFIGS / file}.yaml",
        f"--train.global_batch_size={batch}",
        f"--train.micro_batch_size={micro}",
    ]
    config, _ = settled(parse_request("plan.py", flags), "bf16")
    return batch * config.train.seq_length / rate, sum(Estimate.of(config, 1, find_machine("h100")).seconds())


if __name__ == "__main__":
    print("| run | measured, s | estimated, s | error |\n|---|---|---|---|")
    for compare, names in ((one_h100, ONE_H100), (published, PUBLISHED)):
        for name in names:
            measured, estimated = compare(name)
            print(f"| {name} | {measured:.3g} | {estimated:.3g} | {estimated / measured - 1:+.0%} |")
