"""A training step and its peak memory, beside the softmax models that users would otherwise train.

    python tools/benchmarks/rivals.py RIVAL --config configs/135m.yaml --train.global_batch_size 32 [--json]

RIVAL is `transformers` (its Llama with SDPA) or `megatron` (a stock GPTModel with the local spec). It has the
same shape, batch and precision, and runs under DeepSpeed at the same ZeRO stage, with fused AdamW and otherwise
DeepSpeed's defaults, and is not compiled. The two take turns on one device, `train.steps` times.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from engine import report, start
from torch import Tensor, nn

from credal_megatron.config import Config
from credal_megatron.quiet import quiet_libraries
from credal_megatron.scaling.profiling.live import LiveTensors
from credal_megatron.sizes import GIB

with quiet_libraries():
    import deepspeed
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from transformers import LlamaConfig, LlamaForCausalLM

    from credal_megatron.mcore.model import transformer_config
    from credal_megatron.scaling.profiling.steps import WARM_UP_STEPS, Step, median_ratio, take_turns, wait_for

type Rival = tuple[nn.Module, Callable[[nn.Module, Tensor], Tensor]]  # a model, and its loss on [B,S] tokens


def transformers_llama(config: Config) -> Rival:
    model = config.model
    settings = LlamaConfig(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.ffn_size,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_dim,
        max_position_embeddings=config.train.seq_length,
        tie_word_embeddings=model.tied,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return LlamaForCausalLM(settings), lambda network, tokens: network(tokens, labels=tokens).loss


def stock_megatron(config: Config) -> Rival:
    network = GPTModel(
        replace(transformer_config(config), perform_initialization=True),
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        config.model.vocab_size,
        config.train.seq_length,
        share_embeddings_and_output_weights=config.model.tied,
        position_embedding_type="rope",
    )
    return network, lambda network, tokens: network(tokens, None, None, labels=tokens.roll(-1, 1)).mean()


RIVALS = {"transformers": transformers_llama, "megatron": stock_megatron}


def rival_step(name: str, config: Config, device: torch.device) -> Callable[[], float]:
    train, (network, loss) = config.train, RIVALS[name](config)
    settings = {
        "train_batch_size": train.global_batch_size,
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "gradient_clipping": train.clip,
        "bf16": {"enabled": train.precision == "bf16"},
        "zero_optimization": {"stage": config.parallel.zero},
    }
    adam = torch.optim.AdamW(network.to(device).parameters(), 1e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=network, optimizer=adam, config=settings)
    tokens = torch.randint(config.model.vocab_size, (train.global_batch_size, train.seq_length), device=device)

    def step() -> float:
        began = time.perf_counter()
        for batch in tokens.split(train.micro_batch_size):
            engine.backward(loss(engine, batch))
            engine.step()
        wait_for(device)
        return time.perf_counter() - began

    return step


def warmed_up(build: Callable[[], Callable[[], float]], device: torch.device) -> tuple[Callable[[], float], int]:
    """The step, and the most bytes of tensors that it holds at once, weights and optimizer included."""
    if device.type == "cuda":
        before, step = torch.cuda.memory_allocated(), build()
        torch.cuda.reset_peak_memory_stats()
        take_turns([step], WARM_UP_STEPS)
        return step, torch.cuda.max_memory_allocated() - before
    with LiveTensors() as live:
        step = build()
        live.peak = live.now
        take_turns([step], WARM_UP_STEPS)
    return step, live.peak


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in RIVALS:
        sys.exit(__doc__)
    request, config, job = start("rivals.py", sys.argv[2:])
    if config.train.recompute or config.parallel.offload or config.model.window:
        sys.exit("error: the rivals are built without train.recompute, parallel.offload and model.window")
    builders = partial(Step, config, job.device), partial(rival_step, sys.argv[1], config, job.device)
    steps, (our_bytes, their_bytes) = zip(*(warmed_up(build, job.device) for build in builders), strict=True)
    ours, theirs = take_turns(steps, config.train.steps)
    tokens = config.train.global_batch_size * config.train.seq_length
    job.finish()
    figures = {
        "tokens_per_second": round(tokens / statistics.median(ours)),
        "speed_over_rival": round(median_ratio(theirs, ours), 3),
        "peak_gib": round(our_bytes / GIB, 2),
        "peak_over_rival": round(our_bytes / their_bytes, 3),
    }
    report(request, figures)


if __name__ == "__main__":
    main()
