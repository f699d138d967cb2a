"""Properties of the language model that the parity test cannot see."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from credal_megatron.checkpoint.blocks import WEIGHT, Shard
from credal_megatron.checkpoint.initial import initialise
from credal_megatron.checkpoint.placements import placements
from credal_megatron.config import Config, ModelConfig, ParallelConfig, TrainConfig
from credal_megatron.mcore import Alpha0Statistics, observe
from credal_megatron.mcore.model import build_chunks, transformer_config
from tests.ranks import megatron, run_ranks

pytestmark = pytest.mark.gpu_check


def make_model(device, precision="fp32"):
    config = Config(model=ModelConfig(vocab_size=101, init_std=0.1), train=TrainConfig(precision=precision))
    (model,) = build_chunks(config)
    shards = [Shard(place, 0, {WEIGHT: x.data.zero_().view(-1)}) for x, place in placements([model])]
    initialise(shards, config.model, seed=0)
    bounds = torch.tensor([0, 45, 200])
    positions = torch.cat([torch.arange(45), torch.arange(155)]).to(device)
    return model.to(device), torch.randint(101, (200,), device=device), positions, bounds


def edit_the_first_document(precision):
    with megatron() as device, torch.no_grad():
        model, tokens, positions, bounds = make_model(device, precision)
        results = []
        for _ in range(2):
            with observe(model, tokens[None] >= 0, uncertainty=True) as seen:
                results.append((model(tokens, positions, bounds), seen.uncertainty[0]))
            tokens[:45] = (tokens[:45] + 1) % 101
        for before, after in zip(*results, strict=True):
            assert torch.equal(before[45:], after[45:])
            assert not torch.equal(before[:45], after[:45])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_editing_a_document_leaves_the_next_ones_logits_and_vacuity_unchanged(precision):
    run_ranks(1, edit_the_first_document, precision)


def pack_equal_documents():
    with megatron() as device:
        model, *_ = make_model(device)
        tokens, positions = torch.randint(101, (3, 130), device=device), torch.arange(130, device=device)

        def run(rows):
            ids = rows.flatten()
            with observe(model, ids[None] >= 0, uncertainty=True) as seen:
                losses = model(ids, positions.repeat(len(rows)), torch.arange(0, len(ids) + 1, 130), ids)
            both = losses * seen.uncertainty[0]
            return both, *torch.autograd.grad(both.sum(), list(model.parameters()))

        apart = list(zip(*map(run, tokens.split(1)), strict=True))
        torch.testing.assert_close(run(tokens), (torch.cat(apart[0]), *map(sum, apart[1:])), rtol=1e-3, atol=1e-3)


def test_equal_documents_give_together_what_they_give_apart():
    run_ranks(1, pack_equal_documents)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


def count_waits_and_collectives():
    with megatron() as device:
        model, tokens, positions, bounds = make_model(device, "bf16")
        statistics = Alpha0Statistics(model.config)

        def step():
            with observe(model, tokens[None] > 9, statistics, uncertainty=True) as seen:
                losses = model(tokens, positions, bounds, tokens)
            (losses + seen.uncertainty).sum().backward()

        step()  # the first one checks the kernel and compiles
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            step()
            torch.cuda.set_sync_debug_mode("default")
        else:
            with Operations() as operations:
                step()
            assert not {"_local_scalar_dense", "nonzero", "masked_select"} & set(operations.names)
        calls, all_reduce = [], dist.all_reduce
        dist.all_reduce = lambda *arguments: calls.append(all_reduce(*arguments))
        statistics.reduce()
        assert len(calls) == 2


def test_a_pass_never_waits_for_the_device_and_statistics_take_two_collectives():
    run_ranks(1, count_waits_and_collectives)


def test_thirty_layers_over_four_stages():
    config = Config(model=replace(ModelConfig(), layers=30), parallel=ParallelConfig(pipeline=4))
    stages = transformer_config(config).pipeline_model_parallel_layout.layout
    assert [sum(layer.name == "decoder" for layer in stage[0]) for stage in stages] == [7, 8, 8, 7]
