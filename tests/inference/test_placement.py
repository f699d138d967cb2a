"""An export whose layers are on several devices gives the results that it gives on one."""

import shutil
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate import dispatch_model
from torch.utils._pytree import tree_leaves

from credal_megatron.errors import ConfigError
from credal_megatron.hf import CredalConfig
from credal_megatron.hf.calibration import Calibration
from credal_megatron.hf.fingerprint import fingerprint, network_fingerprint
from credal_megatron.hf.modeling import model_class
from credal_megatron.inference import load, placement
from credal_megatron.sizes import GIB
from tests.hf.cases import randomise
from tests.inference.mock_devices import MockDevices

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "tie_word_embeddings": False}
MODELS = {
    "language model": {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    "classifier": {"id2label": {0: "no", 1: "yes"}, "architectures": ["CredalForSequenceClassification"]},
    "random set": {"choice_head": "random_set"},
    "published": {"choice_head": "published"},
}


def save_export(source, directory, **settings):
    """A random model with the tokenizer of `source`."""
    shutil.copytree(source, directory)
    config = CredalConfig.from_dict(CredalConfig.from_pretrained(source).to_dict() | settings)
    randomise(model_class(config)(config)).save_pretrained(directory)
    shutil.copy(source / "generation_config.json", directory)
    return directory


def build_rows(kind, words):
    texts = [f"{words(20)} {words(count)}" for count in range(1, 7)]  # a shared prefix, and padding
    if kind == "classifier":
        return texts
    if kind == "language model":
        return [*({"prompt": text} for text in texts), *texts[:2]]
    return [{"question": text, "options": ["one", "two or so", "six"][: 2 + i % 2]} for i, text in enumerate(texts)]


def assert_same_results(actual, expected):
    actual, expected = (tree_leaves(list(map(asdict, results))) for results in (actual, expected))
    assert actual == [pytest.approx(x, abs=1e-3) if isinstance(x, float) else x for x in expected]


def mock_free_memory(monkeypatch, gpu_gib, host_gib):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpu_gib))
    monkeypatch.setattr(placement, "get_free_gpu_bytes", lambda index: gpu_gib[index] * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host_gib * GIB))


@pytest.mark.parametrize(
    ("gpu_gib", "expected_devices"),
    [([180, 180], {0}), ([79, 79], {0, 1}), ([79] * 4, {0, 1, 2, 3}), ([79, 79, 4], {0, 1}), ([79], {0, "cpu"})],
)
def test_the_devices_of_a_70b_model(monkeypatch, gpu_gib, expected_devices):
    mock_free_memory(monkeypatch, gpu_gib, 200)
    entry_counts = Counter(placement.compute_device_map(CredalConfig(**LLAMA_70B), torch.bfloat16).values())
    assert entry_counts.keys() == expected_devices
    assert max(entry_counts.values()) - min(entry_counts.values()) <= 10


@pytest.mark.parametrize(("gpu_gib", "host_gib"), [([79], 20), ([1], 200)])
def test_a_model_that_fits_nowhere_is_refused(monkeypatch, gpu_gib, host_gib):
    mock_free_memory(monkeypatch, gpu_gib, host_gib)
    with pytest.raises(ConfigError, match=r"need 131\.4 GiB"):
        placement.compute_device_map(CredalConfig(**LLAMA_70B), torch.bfloat16)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("devices", [("cpu:0", "cpu:1"), pytest.param(("cpu", 0), marks=pytest.mark.gpu)], ids=str)
def test_layers_that_run_on_different_devices(export, tmp_path, words, kind, devices):
    model, rows = load(save_export(export, tmp_path / "export", **MODELS[kind]), "cpu"), build_rows(kind, words)
    options = {"max_new_tokens": 12} if kind == "language model" else {}
    expected_scores, (expected,) = model.score(rows, **options), model.explain(rows[:1], budget=17, **options)
    first, second = devices
    device_map = {name: second for name, _ in model.network.named_children() if name != "model"}
    device_map |= {"model.embed_tokens": first, "model.layers.0": first, "model.layers.1": second, "model.norm": second}
    with MockDevices() if second == "cpu:1" else nullcontext():
        if second == "cpu:1":
            for name, device in device_map.items():
                for weight in model.network.get_submodule(name).parameters():
                    weight.untyped_storage().mock_device_index = torch.device(device).index
        skip_keys = list(model.network._skip_keys_device_placement)
        dispatch_model(model.network, device_map, main_device=first, skip_keys=skip_keys)
        assert len({weight.device for weight in model.network.parameters()}) == 2
        actual_scores, (actual,) = model.score(rows, **options), model.explain(rows[:1], budget=17, **options)
    assert_same_results(actual_scores, expected_scores)
    assert actual.attributions == pytest.approx(expected.attributions, abs=1e-3)


@pytest.mark.parametrize("tied", [True, False])
def test_offloading_keeps_the_fingerprint(export, tmp_path, tied):
    model = load(save_export(export, tmp_path / "export", tie_word_embeddings=tied), "cpu")
    expected = network_fingerprint(model.network)
    device_map = {"model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk"}
    dispatch_model(model.network, device_map | {"model.norm": "cpu", "lm_head": "disk"}, offload_dir=tmp_path / "disk")
    assert network_fingerprint(model.network) == expected
    model.network(torch.tensor([[1, 2]]))  # this replaces the offloaded parameters, and so unties them
    assert network_fingerprint(model.network) == expected
    with pytest.raises(ConfigError, match="offloaded"):
        model.explain(["some text"])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
def test_a_calibrated_export_that_exceeds_the_gpu_is_split(export, tmp_path, words, monkeypatch, kind):
    settings = MODELS[kind] | {"num_hidden_layers": 8, "intermediate_size": 256, "layer_types": None}
    directory, rows = save_export(export, tmp_path / "export", **settings), build_rows(kind, words)
    options = {"max_new_tokens": 12} if kind == "language model" else {}
    reference = load(directory)
    assert {weight.device.type for weight in reference.network.parameters()} == {"cuda"}
    calibration = Calibration(fingerprint(reference.network, reference.export.transformers_tokenizer), "float32")
    (directory / "calibration.json").write_text(calibration.to_json())
    free_bytes = 0.6 * reference.network.get_memory_footprint()
    monkeypatch.setattr(placement, "get_free_gpu_bytes", lambda index: free_bytes if index == 0 else 0)
    model = load(directory)
    assert set(model.network.hf_device_map.values()) == {0, "cpu"}
    assert_same_results(model.score(rows, **options), reference.score(rows, **options))
