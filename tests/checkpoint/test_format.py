"""Any sharding can be read back as any other."""

import json
import math
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from credal_megatron.checkpoint.blocks import WEIGHT, Placement, Shard
from credal_megatron.checkpoint.finding import MANIFEST
from credal_megatron.checkpoint.format import Checkpoint, Part, Progress, write_manifest
from credal_megatron.checkpoint.initial import initialise
from credal_megatron.checkpoint.manifest import DamagedCheckpoint
from credal_megatron.config import ModelConfig
from credal_megatron.errors import CheckpointError

# A number of tensor-parallel ranks, and where ZeRO cuts each one's flattened part.
layouts = st.tuples(st.integers(1, 4), st.lists(st.floats(0, 1), max_size=4))


def shard(whole, layout, name="w"):
    ranks, cuts = layout
    padded = F.pad(whole, (0, -whole.size(1) % ranks))
    shards = []
    for rank, part in enumerate(padded.chunk(ranks, 1)):
        place = Placement(name, tuple(whole.shape), len(whole), rank * part.size(1), part.size(1), True, False)
        edges = sorted({0, part.numel(), *(int(cut * part.numel()) for cut in cuts)})
        shards += [Shard(place, a, {WEIGHT: part.flatten()[a:b].clone()}) for a, b in pairwise(edges)]
    return shards


def save(folder, shards):
    parts = [Part.of([one], rank, copy=False).write(folder) for rank, one in enumerate(shards)]
    write_manifest(folder, Progress(3, 24, 2), {}, parts)


def values(shards):
    return [one.state[WEIGHT] for one in shards]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 5), st.integers(1, 13), layouts, layouts)
def test_resharding(rows, columns, written, read):
    whole = torch.arange(1.0, rows * columns + 1).view(rows, columns)
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), shard(whole, written))
        checkpoint, shards = Checkpoint(Path(folder)), shard(torch.zeros_like(whole), read)
        checkpoint.verify()
        checkpoint.fill(shards, [WEIGHT])
        assert torch.equal(checkpoint.read("w"), whole)
    torch.testing.assert_close(values(shards), values(shard(whole, read)), rtol=0, atol=0)


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(st.sampled_from([(1, 600_001), (2, 300_000), (600, 2101)]), layouts)
def test_initial_weights_do_not_depend_on_the_layout(shape, layout):
    (whole,), shards = shard(torch.zeros(shape), (1, [])), shard(torch.zeros(shape), layout)
    initialise([whole, *shards], ModelConfig(), seed=1)
    drawn = whole.state[WEIGHT]
    torch.testing.assert_close(values(shards), values(shard(drawn.view(shape), layout)), rtol=0, atol=0)
    assert drawn.std().item() == pytest.approx(0.02, rel=0.01)
    assert len(drawn.unique()) > 0.95 * math.prod(shape)  # no tile repeats another


def test_initial_weights_differ_by_seed_and_by_layer():
    drawn = []
    for seed, name in [(0, "layers.0.w"), (0, "layers.1.w"), (1, "layers.0.w")]:
        shards = shard(torch.zeros(4, 4), (1, []), name)
        initialise(shards, ModelConfig(), seed)
        drawn += values(shards)
    assert len(torch.cat(drawn).unique()) == 48


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "corrupt"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    save(tmp_path, shard(torch.ones(2, 4), (2, [])))
    damage(tmp_path / "rank-00001.safetensors")
    with pytest.raises(DamagedCheckpoint, match=f"rank-00001.safetensors is {message}"):
        Checkpoint(tmp_path).verify()


def test_another_model_or_a_newer_format_is_refused(tmp_path):
    save(tmp_path, shard(torch.ones(2, 4), (1, [])))
    with pytest.raises(CheckpointError, match=r"w is \[2, 4\]"):
        Checkpoint(tmp_path).fill(shard(torch.ones(2, 3), (1, [])), [WEIGHT])
    with pytest.raises(CheckpointError, match="lacks v"):
        Checkpoint(tmp_path).fill(shard(torch.ones(2, 4), (1, []), "v"), [WEIGHT])
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(CheckpointError, match="format 2") as refusal:
        Checkpoint(tmp_path)
    assert not isinstance(refusal.value, DamagedCheckpoint)  # or a resume would set it aside
