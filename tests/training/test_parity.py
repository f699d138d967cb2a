"""Every layout trains the same model as one process of plain torch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from credal_megatron.checkpoint.placements import placements
from credal_megatron.checkpoint.weight_map import EMBEDDING
from credal_megatron.training import zero
from credal_megatron.training.metrics import Metrics
from credal_megatron.training.zero import ZeroEngine
from tests.training import plain

WORDS = {
    "zero2": {"parallel__zero": 2},
    "zero3": {"parallel__zero": 3},
    "tp2": {"parallel__tensor": 2},
    "pp2": {"parallel__pipeline": 2},
    "pp4": {"parallel__pipeline": 4},
    "cp2": {"parallel__context": 2},
    "cp3": {"parallel__context": 3},
    "dp2": {},
    "dp4": {},
    "single": {},
    "large": {"train__validate_every": 2},
    "nosp": {"parallel__sequence": False},
    "interleave": {"parallel__interleave": 2},
    "offload": {"parallel__offload": True},
    "recompute": {"train__recompute": True},
    "micro2": {"train__micro_batch_size": 2},
    "micro8": {"train__micro_batch_size": 8},
    "bf16": {"train__precision": "bf16"},
    "untied": {"model__tie_embeddings": False},
    "uneven": {"model__layers": 7},
    "window": {"model__window": 5},
    "wide": {"model__hidden_size": 128},  # for oneDNN's products, on the processors that use them
    "mqa": {"model__kv_heads": 1},
    "mha": {"model__kv_heads": 4, "model__head_size": 16, "model__rope_theta": 50.0},
    "head": {"model__evidence_offset": "head"},
    "length": {"model__length_exponent": 0.5},
    "gated": {"model__head_gating": True},
    "paper": {"model__evidence_offset": "none", "objective__vacuity": "none"},
    "evidence": {"objective__vacuity": "evidence"},
    "qwen": {"model__qkv_bias": True, "model__qk_norm": True, "model__rope_scaling": "{rope_type: linear, factor: 3}"},
    "mixed": {"model__window": 5, "model__window_layers": "[0, 3]", "model__unrotated_layers": "[2]"},
    "lower": {"train__freeze": "[embedding.*, 'decoder.layers.{0..1}.*']"},
    "upper": {"train__freeze": "['*', '!decoder.layers.0.*']"},
    "offsets": {"train__freeze": "['*', '!*evidence_offset.bias']", "train__clip": 0.01, "train__offset_lr": 0.02},
    "vectors": {"train__freeze": "['*linear*.weight']"},
    "quick": {"train__offset_lr": 0.02},
    "contrast": {"objective__vacuity": "[wrong_token, contrast]", "objective__corrupted": 0.2},
    "all": {"objective__vacuity": "[contrast, error, evidence]", "objective__corrupted": 0.1},
    "softmax": {"model__attention": "softmax", "objective__vacuity": "none"},
}
# Parts of the names that each of those patterns should freeze.
FROZEN = {
    "lower": ["embedding", "layers.0", "layers.1"],
    "upper": ["embedding", "output_layer", "final", "layers.1", "layers.2", "layers.3"],
    "offsets": ["weight"],
    "vectors": ["qkv.weight", "proj", "fc"],
}
# The comments name what goes wrong there, with no error, unless it is seen to.
LAYOUTS = [
    "single",
    "single micro8 paper mqa",
    "single softmax untied",
    "single zero2 window length",
    "single zero3 recompute",
    "single offload",
    "single bf16 micro8",
    "single bf16 zero2 recompute",
    "single bf16 zero3 large",
    "single bf16 zero2 offload",
    "dp4 micro2",  # one micro-batch on each of four ranks, against eight on one, at every stage and precision
    "dp4 zero2 micro2 large",
    "dp4 zero3 micro2",
    "dp4 bf16 micro2",
    "dp4 bf16 zero2 micro2",
    "dp4 bf16 zero3 micro2 large length",
    "dp2 zero3 offload large",
    "tp2 nosp",  # split weights and per-head offsets, each counted once in the norm
    "tp2 head mha evidence",  # under sequence parallelism, norm weights need their gradients summed
    "tp2 dp2 zero3 recompute large",
    "tp2 dp2 zero3 untied bf16",
    "pp2 interleave",  # batched sends swap the two directions' tensors
    "pp2 untied recompute evidence",  # a side output loses its gradient under recomputation
    "pp4 uneven",  # stages that share a seed start with the same weights
    "pp2 dp2 offload quick",  # offload caches the norm before the tied gradient is whole
    "pp2 dp2 zero2 offload large",
    "pp2 dp2 bf16",  # this optimizer keeps fp32 sums of its own, which the tied gradient must reach
    "pp2 dp2 bf16 offload",
    "pp2 dp2 bf16 zero2 interleave uneven large",
    "cp2 zero3 micro2",  # context ranks are data ranks to ZeRO, and must not scale the loss
    "cp3 window recompute length",  # the length term counts the keys on every rank
    "cp2 pp2 softmax",
    "tp2 pp2 dp2 recompute",  # the tied embedding's two gradients are summed, and counted once
    "tp2 pp2 dp2 zero2 interleave nosp",
    "cp2 tp2 pp2 micro2 length",
    "cp2 tp2 pp2 bf16 zero2 interleave recompute",
    "tp2 nosp qwen",  # every rank has the head norms and sees other heads
    "tp2 pp2 interleave qwen mixed",  # a stage's layers must go by their numbers in the whole model
    "single lower recompute",  # a recomputed layer whose input needs no gradient gets none
    "single bf16 offsets",
    "single wide vectors qwen",
    "dp2 wide zero3 large",
    "tp2 qwen vectors",  # Megatron gives a frozen weight's bias no gradient
    "dp2 zero3 lower large qwen quick",
    "tp2 nosp upper untied",  # gradients pass through frozen split layers
    "pp2 dp2 bf16 lower",  # a stage with nothing to train
    "tp2 pp2 dp2 zero2 interleave upper",
    "cp2 pp2 offsets offload recompute",
    "single contrast head recompute",
    "dp2 zero3 contrast",  # each kind of token is counted over the global batch, and one rank may have none
    "cp2 tp2 contrast micro2",
    "tp2 pp2 interleave recompute all",  # the last layer's vacuity has two users
    "tp2 gated recompute all length",  # the vacuity's gradient comes through the gate as well as from the losses
]


def behave_as_a_large_model():
    """Gradients in many buckets, and ZeRO-3 weights that are released and fetched again."""
    settings = zero._deepspeed_config

    def shrunk(config):
        small = {"reduce_bucket_size": 2048, "allgather_bucket_size": 2048}
        if config.parallel.zero == 3:
            small |= {"stage3_param_persistence_threshold": 200, "stage3_max_reuse_distance": 3000}
            small |= {"stage3_max_live_parameters": 8000, "stage3_prefetch_bucket_size": 2000, "sub_group_size": 5000}
        return (made := settings(config)) | {"zero_optimization": made["zero_optimization"] | small}

    zero._deepspeed_config = shrunk


def watch(folder, large):
    """Keep each step's whole α₀ summary, and insist after each step that copies of a weight are bit-identical."""
    if large:
        behave_as_a_large_model()
    record, step = Metrics.record, ZeroEngine.step

    def recording(self, row, alpha0):
        torch.save(alpha0 and alpha0._asdict(), folder / f"alpha0-{row['step']}.pt")
        record(self, row, alpha0)

    def stepping(self, lr):
        norm = step(self, lr)
        for parameter, place in placements(self.chunks):
            values = getattr(parameter, "ds_tensor", parameter).detach()
            groups = [] if place.split else [parallel_state.get_tensor_model_parallel_group()]
            if place.name == EMBEDDING and self.chunks[0].share_embeddings_and_output_weights:
                groups.append(parallel_state.get_embedding_group())
            for group in groups:
                copies = [torch.empty_like(values) for _ in range(group.size())]
                dist.all_gather(copies, values.contiguous(), group=group)
                assert all(torch.equal(copy, values) for copy in copies), f"copies of {place.name} differ"
        return norm

    Metrics.record, ZeroEngine.step = recording, stepping


def relative(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, new_run, tmp_path):
    settings = {"objective__vacuity": "error", "objective__weight": 1.0, "train__steps": 3}
    if not {"pp2", "pp4", "large", *FROZEN} & set(layout.split()):  # the others need no more layers, and take less time
        settings["model__layers"] = 2
    for word in layout.split():
        settings |= WORDS[word]
    run = new_run(**settings)
    config = run.config()
    data_ranks = 4 if "dp4" in layout else 2 if "dp2" in layout else 1
    run.train(data_ranks * config.parallel.replica_size, partial(watch, tmp_path, "large" in layout))

    steps, validation_loss, weights, moments = plain.train(
        config, [text for word in layout.split() for text in FROZEN.get(word, [])]
    )
    tolerance = 1e-2 if "bf16" in layout else 1e-5
    rows = run.metrics()
    for row, expected in zip(rows, steps, strict=True):
        assert row["tokens"] == expected["tokens"]
        assert expected["grad_norm"] > config.train.clip
        for key in ("loss", "grad_norm", "vacuity_loss"):
            assert row.get(key, 0.0) == pytest.approx(expected[key], rel=tolerance), f"{key}, step {row['step']}"
        if config.model.attention == "credal":
            assert row["vacuity"] == pytest.approx(expected["vacuities"].mean().item(), rel=tolerance)
            check_alpha0(torch.load(tmp_path / f"alpha0-{row['step']}.pt"), expected, tolerance)
    assert rows[-1]["validation_loss"] == pytest.approx(validation_loss, rel=tolerance)

    state = run.state()
    assert {name for name, _ in state} == set(weights)
    assert sum(x.numel() for x in weights.values()) == config.model.parameter_count()
    for name, expected in weights.items():
        assert (state[name, "weight"] - expected).abs().max() <= tolerance, name
        if name not in moments:
            assert torch.equal(state[name, "weight"], expected.bfloat16().float() if "bf16" in layout else expected)
        else:  # Adam hides a gradient's scale from the weights, but not from its own moment
            assert relative(state[name, "exp_avg"], moments[name]) <= 10 * tolerance, name


def check_alpha0(summary, expected, tolerance):
    vacuity, log_alpha0 = expected["vacuities"], expected["log_alpha0s"]
    assert (summary["tokens"] == vacuity.size(-1)).all()
    assert relative(summary["vacuity"], vacuity.mean(-1)) <= tolerance
    assert relative(summary["log_alpha0"], log_alpha0.mean(-1)) <= tolerance
    extremes = torch.stack([summary["log_alpha0_min"], summary["log_alpha0_max"]])
    assert relative(extremes, torch.stack(log_alpha0.aminmax(dim=-1))) <= tolerance
    # A value within rounding of a bin's edge may fall on either side.
    edges, below = torch.arange(1, 33), summary["histogram"].cumsum(-1)
    assert ((log_alpha0[..., None] < edges - 20 * tolerance).sum(2) <= below).all()
    assert ((log_alpha0[..., None] < edges + 20 * tolerance).sum(2) >= below).all()
