"""Exporting, judged by the plain-torch model."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from transformers import AutoModelForCausalLM

from credal_megatron.checkpoint import export as exporting
from credal_megatron.checkpoint import tensor_files
from credal_megatron.checkpoint.blocks import Shard
from credal_megatron.checkpoint.description import describe
from credal_megatron.checkpoint.export import export
from credal_megatron.checkpoint.format import Checkpoint, Part, Progress, write_manifest
from credal_megatron.checkpoint.weight_map import Weight, weight_map
from credal_megatron.config import Config, ModelConfig, TrainConfig
from credal_megatron.errors import UserError
from tests.runs import VOCABULARY, Run, uneven_documents
from tests.training import plain

SMALL = {"hidden_size": 32, "ffn_size": 48, "vocab_size": VOCABULARY}


def random_checkpoint(folder, precision="fp32", **settings):
    config = Config(model=ModelConfig(**SMALL | settings), train=TrainConfig(precision=precision, seq_length=4096))
    folder.mkdir()
    torch.manual_seed(0)
    shards = [
        Shard.whole(x.name, x.join(lambda name, x=x: torch.randn(x.parts[name]) * 0.2 + ("norm" in name)), x.rows)
        for x in weight_map(config.model)
    ]
    describe(folder, asdict(config), None, None)
    write_manifest(folder, Progress(1, 8, 1), {}, [Part.of(shards, 0, copy=False).write(folder)])
    return folder


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"model__kv_heads": 1, "model__evidence_offset": "none", "model__window": 5}),
        (2, {"parallel__tensor": 2, "model__kv_heads": 4, "model__rope_theta": 50.0, "model__head_gating": True}),
        (4, {"parallel__tensor": 2, "parallel__pipeline": 2}),
        (4, {"parallel__pipeline": 2, "model__tie_embeddings": False, "model__evidence_offset": "head"}),
        (2, {"parallel__zero": 3, "model__attention": "softmax"}),
    ],
    ids=["mqa", "mha tp2 gated", "gqa tp2 pp2 tied", "pp2 dp2 untied", "zero3 softmax"],
)
def test_a_run_of_any_layout(tmp_path, ranks, settings):
    run = Run(tmp_path / "run", uneven_documents(tmp_path / "data"), train__steps=2, train__lr=0.03, **settings)
    run.train(ranks)
    assert max(export(run.folder, tmp_path / "out").errors.values()) < 1e-5
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())

    tokens, shape = torch.randint(VOCABULARY, (300,)), run.config().model
    logits, vacuity, _ = plain.forward({name: x for (name, _), x in run.state(["weight"]).items()}, shape, tokens)
    found = model(tokens[None], output_vacuity=shape.attention == "credal")
    torch.testing.assert_close(found.logits[0], logits, rtol=0, atol=1e-4)  # no padded rows, either
    if shape.attention == "credal":
        torch.testing.assert_close(found.vacuity[0], vacuity, rtol=0, atol=1e-5)


def test_the_type_is_the_runs_unless_one_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 30_000)
    checkpoint = random_checkpoint(tmp_path / "checkpoint", "bf16")
    export(checkpoint, tmp_path / "own")
    export(checkpoint, tmp_path / "wide", dtype="fp32")
    assert len(list((tmp_path / "wide").glob("*.safetensors"))) > 3
    own, wide = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("own", "wide"))
    assert (own.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(own.state_dict(), wide.bfloat16().state_dict(), rtol=0, atol=0)


def wrong_order(monkeypatch):
    split = Weight.split
    monkeypatch.setattr(Weight, "split", lambda self, whole: split(self._replace(groups=1), whole))


def wrong_setting(**changes):
    def put_in(monkeypatch):
        make = exporting.credal_config

        def changed(*args, **kwargs):
            config = make(*args, **kwargs)
            config.update(changes)
            return config

        monkeypatch.setattr(exporting, "credal_config", changed)

    return put_in


def wrong_weight(ending):
    def put_in(monkeypatch):
        split = Weight.split
        monkeypatch.setattr(Weight, "split", lambda self, x: split(self, x * 1.01 if self.name.endswith(ending) else x))

    return put_in


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (wrong_order, "layer 0"),
        (wrong_weight("3.self_attention.evidence_offset.bias"), "layer 3"),
        (wrong_weight("final_layernorm.weight"), "the logits"),
        (wrong_setting(rope_parameters={"rope_type": "default", "rope_theta": 10000.0}), "layer 0"),
        (wrong_setting(layer_types=["sliding_attention"] * 4), "layer 0"),
        (wrong_setting(sliding_window=999), "window"),
    ],
)
def test_a_wrong_export_is_caught_and_leaves_nothing(tmp_path, monkeypatch, fault, place):
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024, "attention_factor": 1}
    checkpoint = random_checkpoint(tmp_path / "checkpoint", rope_scaling=scaling, window=1000, window_layers=[2])
    fault(monkeypatch)
    with pytest.raises(UserError, match=place):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_weight_that_overflows_the_type_is_refused(tmp_path, monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, name: read(self, name).index_fill(0, torch.tensor(1), -1e5))
    with pytest.raises(UserError, match=r"not finite in torch\.float16"):
        export(random_checkpoint(tmp_path / "checkpoint"), tmp_path / "out", dtype="fp16")


def test_bad_input(tmp_path):
    checkpoint = random_checkpoint(tmp_path / "checkpoint")
    with pytest.raises(UserError, match="not an empty folder"):
        export(checkpoint, checkpoint)
    with pytest.raises(UserError, match="neither a checkpoint nor a run"):
        export(tmp_path, tmp_path / "out")
    file = checkpoint / "rank-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\0\0")
    with pytest.raises(UserError, match="corrupt"):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_truncated_import_is_named(tmp_path):
    """It has no precision, so its types are read from its files."""
    checkpoint = random_checkpoint(tmp_path / "checkpoint", precision=None)
    os.truncate(checkpoint / "rank-00000.safetensors", 100)
    with pytest.raises(UserError, match="truncated"):
        export(checkpoint, tmp_path / "out")


def test_a_checkpoint_that_names_fewer_settings_opens(tmp_path):
    """As version 0.1.0 wrote them."""
    checkpoint = random_checkpoint(tmp_path / "checkpoint")
    text = (checkpoint / "config.yaml").read_text()
    newer = "window_layers|rope_scaling|unrotated_layers|context_length|qkv_bias|qk_norm|columns|epochs|freeze"
    newer += "|head_gating|classes|causal"
    (checkpoint / "config.yaml").write_text(re.sub(rf"  ({newer}):.*\n", "", text))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["files"], manifest["sha256"]  # that version had no checksums of its settings
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    export(checkpoint, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 4096


def test_memory_does_not_grow_with_the_layers(tmp_path):
    wide = {"hidden_size": 512, "ffn_size": 2048}  # 15 MB a layer
    folders = [random_checkpoint(tmp_path / str(layers), layers=layers, **wide) for layers in (2, 22)]
    code = """
import pathlib, re, sys
from credal_megatron.checkpoint.export import export
for folder in map(pathlib.Path, sys.argv[1:]):
    export(folder, folder.with_suffix(".out"))
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    done = subprocess.run([sys.executable, "-c", code, *folders], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    shallow, deep = map(int, done.stdout.split())
    assert deep - shallow < 100_000  # kB, where the twenty layers take 300,000
