"""The planner's weights, bytes and memory, beside those counted in real steps on four ranks."""

import gc
import json
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.utils._python_dispatch import TorchDispatchMode

from credal_megatron.config import Config, replace_settings
from credal_megatron.mcore.model import start_megatron
from credal_megatron.scaling.planning.memory import peak_memory
from credal_megatron.scaling.planning.stages import Stage, busiest_stages
from credal_megatron.scaling.planning.traffic import KINDS, bytes_per_step
from credal_megatron.scaling.profiling.live import LiveTensors
from credal_megatron.scaling.profiling.meter import Meter
from credal_megatron.scaling.profiling.steps import Step
from credal_megatron.training.job import Job
from tests.ranks import run_ranks

RANKS = 4
BASE = {
    "model.layers": 2,
    "model.hidden_size": 96,
    "model.ffn_size": 224,
    "model.vocab_size": 1100,  # padded, and a table that ZeRO-3 does not keep gathered
    "train.seq_length": 131,
    "train.global_batch_size": 8,
    "train.micro_batch_size": 1,
    "train.precision": "fp32",
    "objective.vacuity": "wrong_token",
}
WORDS = {
    "dp4": {},
    "tp2": {"parallel.tensor": 2, "train.global_batch_size": 4},
    "nosp": {"parallel.sequence": False},
    "pp2": {"parallel.pipeline": 2},
    "pp4": {"parallel.pipeline": 4, "model.layers": 5, "train.global_batch_size": 5},
    "interleave": {"parallel.interleave": 2, "model.layers": 4, "train.global_batch_size": 4},
    "cp2": {"parallel.context": 2, "train.global_batch_size": 2},
    "zero2": {"parallel.zero": 2},
    "zero3": {"parallel.zero": 3},
    "bf16": {"train.precision": "bf16"},
    "recompute": {"train.recompute": True},
    "micro2": {"train.micro_batch_size": 2},
    "untied": {"model.tie_embeddings": False},
    "query": {"model.evidence_offset": "query", "model.qk_norm": True, "model.qkv_bias": True},
    "evidence": {"objective.vacuity": ["evidence", "wrong_token"]},
    "softmax": {"model.attention": "softmax", "objective.vacuity": "none"},
}
LAYOUTS = [
    "dp4 micro2",
    "dp4 zero2 bf16",
    "dp4 zero3 untied",
    "tp2 bf16 query recompute",
    "tp2 nosp query zero2",
    "tp2 cp2 zero3 bf16 recompute",
    "cp2 pp2 softmax zero2",
    "pp4 bf16 untied",
    "pp2 interleave bf16 zero2",
    "tp2 pp2 interleave evidence",
    "tp2 pp2 nosp bf16 recompute",
]
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="a GPU's allocator has overheads far above this model"
)


class Collectives(TorchDispatchMode):
    """Counts at torch's dispatcher, which every way of sending goes through."""

    calls = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        self.calls += operation.namespace == "c10d" and "recv" not in str(operation)
        return operation(*args, **kwargs or {})


def config_of(layout):
    changes = dict(BASE)
    for word in layout.split():
        changes |= WORDS[word]
    return replace_settings(Config(), changes).on_ranks(RANKS)


def count_one(config, device):
    with LiveTensors() as live:
        step = Step(config, device)
        step()
    with (meter := Meter(device)).on(), Collectives() as seen:
        step()
    weights = [getattr(x, "ds_numel", x.numel()) for chunk in step.engine.chunks for x in chunk.parameters()]
    return {"weights": sum(weights), "peak": live.peak, "sent": meter.sent, "missed": seen.calls - meter.calls.total()}


def reuse_groups():
    """Each of gloo's groups polls in a thread that never ends. Only those that the meter tells apart stay apart."""
    make, made = dist.new_group, {}

    def new_group(ranks, group_desc=None, **options):
        is_metered = (group_desc or "").startswith(("TENSOR_MODEL", "CONTEXT", "DATA_PARALLEL_GROUP_WITH", "EMBEDDING"))
        key = (tuple(ranks), is_metered and group_desc)
        if key not in made:
            made[key] = make(ranks, **options)
        return made[key]

    dist.new_group = new_group


def count(folder):
    gc.freeze()
    reuse_groups()
    job = Job(Config())
    job.start_process_group()
    found = {}
    for layout in LAYOUTS:
        start_megatron(config := config_of(layout))
        found[layout] = count_one(config, job.device)
        with patch.object(dist, "destroy_process_group"):  # newer versions of Megatron would end the reused groups
            parallel_state.destroy_model_parallel()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    job.finish()


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    run_ranks(RANKS, count, folder := tmp_path_factory.mktemp("counted"))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_bytes_are_those_of_every_rank(counted, layout):
    config = config_of(layout)
    per_stage = RANKS // config.parallel.pipeline
    for rank, found in enumerate(own[layout] for own in counted):
        stage = Stage(config, RANKS, rank // per_stage)
        planned = bytes_per_step(stage)
        if rank % per_stage >= config.parallel.tensor:  # only the first data rank exchanges a tied weight
            planned["embedding"] = 0
        assert found["weights"] == stage.parameters
        assert found["missed"] == 0
        assert found["sent"].get("other", 0) < 300
        # ZeRO pads what it divides, by a few elements.
        assert found["sent"].get("data", 0) == pytest.approx(planned.pop("data"), rel=2e-4)
        assert {kind: found["sent"].get(kind, 0) for kind in KINDS if kind != "data"} == planned


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_is_within_a_tenth(counted, layout):
    planned = max(sum(peak_memory(stage, on_gpu=False)) for stage in busiest_stages(config_of(layout), RANKS))
    assert planned == pytest.approx(max(own[layout]["peak"] for own in counted), rel=0.1)


def test_live_tensors_counts_a_storage_once_and_until_it_is_freed():
    with LiveTensors() as live:
        first = torch.zeros(1000)
        view, _shape_only = first[10:].add_(1), torch.zeros(10**6, device="meta")
        second = first.double()
        del first, second
        assert (live.now, live.peak) == (4000, 12000)
        del view
    assert live.now == 0
