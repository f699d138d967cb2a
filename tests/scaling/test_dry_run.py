"""Real configs at up to 1,024 ranks, on fake tensors."""

import gc
import json
from pathlib import Path

import pytest
import torch

from credal_megatron.arguments import parse_request
from credal_megatron.scaling.dry_run import dry_run
from credal_megatron.scaling.settings import settled
from tests.ranks import run_ranks

CONFIGS = Path(__file__).parents[2] / "configs"
ZERO_3 = ["--model.layers=3", "--parallel.pipeline=1", "--parallel.interleave=1", "--parallel.zero=3"]
# Flags, the rank count, and the stages that take a step. A fake ZeRO-3 gather takes time for each rank.
RUNS = {"whole": ([], 1024, []), "zero3": ([*ZERO_3, "--parallel.tensor=2", "--train.global_batch_size=32"], 64, [0])}
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a dry run follows the CPU's kernels")


def run_all(path):
    gc.freeze()
    found = {}
    for name, (flags, rank_count, stepped) in RUNS.items():
        config, _ = settled(parse_request("test", [f"--config={CONFIGS / '70b.yaml'}", *flags]), "bf16")
        found[name] = dry_run(config, rank_count, stepped)
    path.write_text(json.dumps(found))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    run_ranks(1, run_all, path := tmp_path_factory.mktemp("dry") / "found.json")
    return json.loads(path.read_text())


def test_70b_builds_and_shards(found):
    assert found["whole"]["parameters"] == 70_553_706_496 + 80 * 64  # Llama 3's, and an offset for each head
    stages = found["whole"]["stages"]
    assert 8 * sum(stage["weights"] for stage in stages) == pytest.approx(70.55e9, rel=1e-3)
    for stage in stages:
        assert stage["weights"] == stage["planned_weights"] == 16 * stage["optimized_weights"]


def test_zero_3_past_the_size_at_which_it_keeps_every_weight_gathered(found):
    (stage,) = found["zero3"]["stages"]
    assert stage["weights"] > 2e9
    assert stage["planned_peak_gib"] == pytest.approx(stage["peak_gib"], rel=0.1)
    assert stage["planned_sent_bytes"] == pytest.approx(stage["sent_bytes"], rel=0.03)
