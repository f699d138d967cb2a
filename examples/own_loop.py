"""Credal attention in a plain Megatron loop: α₀ statistics, and a loss on each token's uncertainty.

deepspeed --num_gpus 4 examples/own_loop.py --tensor 2 --pipeline 2
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from credal_megatron.mcore import Alpha0Statistics, observe, pipeline_seq_length, with_credal_attention

VOCABULARY, LENGTH, MICRO_BATCH = 64, 24, 2
type Batch = tuple[Tensor, Tensor, Tensor]  # tokens, labels and which of them are real, each [batch, length]


def make_config(tensor: int, pipeline: int, **options: object) -> TransformerConfig:
    return TransformerConfig(
        num_layers=4,
        hidden_size=32,
        num_attention_heads=4,
        attention_dropout=0.0,  # Megatron's default is 0.1, which credal attention refuses
        hidden_dropout=0.0,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        pipeline_dtype=torch.float32,
        **options,
    )


def make_model(config: TransformerConfig, spec: object) -> GPTModel:
    return GPTModel(
        config,
        spec,
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        position_embedding_type="rope",
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).cuda()


def forward_backward(model: GPTModel, batches: list[Batch], statistics: Alpha0Statistics) -> None:
    def forward_step(remaining: Iterator[Batch], model: GPTModel) -> tuple:
        tokens, labels, real = next(remaining)
        with observe(model, real, statistics, uncertainty=True) as seen:
            output = model(tokens, None, None, labels=labels)

        def loss_func(token_losses: Tensor) -> tuple[Tensor, dict]:  # only the last stage calls it
            return ((token_losses + 0.5 * seen.uncertainty) * real).mean(), {}

        return output, loss_func

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=pipeline_seq_length(model.config, LENGTH),
        micro_batch_size=MICRO_BATCH,
        forward_only=False,
    )


def random_batches(count: int) -> list[Batch]:
    shape = (count, MICRO_BATCH, LENGTH + 1)
    ids = torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).cuda()
    return [(x[:, :-1], x[:, 1:], x[:, 1:] > 8) for x in ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--pipeline", type=int, default=1)
    options, _ = parser.parse_known_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(options.tensor, options.pipeline)
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    config = make_config(options.tensor, options.pipeline)
    model = make_model(config, with_credal_attention(get_gpt_layer_local_spec(), evidence_offset="head"))
    statistics = Alpha0Statistics(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(5):
        optimizer.zero_grad()
        forward_backward(model, random_batches(4), statistics)
        optimizer.step()
        summary = statistics.reduce()  # on every rank
        if dist.get_rank() == 0:
            print(f"step {step}: vacuity {summary.vacuity.mean():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
