"""The planner's peak memory beside that of dry runs, for random shapes and layouts. It needs no GPU.

python tools/benchmarks/plan_memory.py SEED COUNT
"""

import random
import sys

from credal_megatron.config import Config, replace_settings
from credal_megatron.errors import ConfigError
from credal_megatron.quiet import quiet_libraries

with quiet_libraries():
    from credal_megatron.scaling.dry_run import dry_run

CHOICES = {
    "model.layers": [4, 5, 8],
    "model.hidden_size": [1024, 2048, 4096, 8192],
    "model.kv_heads": [4, 16],
    "model.vocab_size": [32000, 50257, 128256],
    "model.tie_embeddings": [True, False],
    "model.evidence_offset": ["none", "head", "query"],
    "train.seq_length": [1024, 2048, 4096],
    "train.micro_batch_size": [1, 2],
    "train.precision": ["bf16", "bf16", "fp32"],
    "train.recompute": [False, False, True],
    "parallel.tensor": [1, 2, 4],
    "parallel.pipeline": [1, 1, 2],
    "parallel.interleave": [1, 2],
    "parallel.context": [1, 1, 2],
    "parallel.zero": [1, 2, 3],
}
FIXED = {"model.heads": 16, "train.global_batch_size": 512, "objective.vacuity": "wrong_token"}


def draw(generator: random.Random) -> tuple[dict[str, object], Config]:
    while True:
        drawn = {name: generator.choice(values) for name, values in CHOICES.items()}
        try:
            return drawn, replace_settings(Config(), FIXED | drawn | {"model.ffn_size": 3 * drawn["model.hidden_size"]})
        except ConfigError:
            continue


if __name__ == "__main__":
    generator = random.Random(int(sys.argv[1]))
    print("error, GiB, stage, data ranks,", ", ".join(CHOICES))
    for _ in range(int(sys.argv[2])):
        drawn, config = draw(generator)
        data, stage = generator.choice([1, 4, 16]), generator.randrange(config.parallel.pipeline)
        found = dry_run(config, data * config.parallel.replica_size, [stage])["stages"][stage]
        error = found["planned_peak_gib"] / found["peak_gib"] - 1
        print(f"{error:+.1%}", f"{found['peak_gib']:.1f}", stage, data, *drawn.values(), sep=", ", flush=True)
