"""Saving and loading, with and without our package, and the loaders that must fail."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from credal_megatron.hf import CredalConfig, CredalForCausalLM, CredalModel, write_code
from tests.hf.cases import assert_close, plain, readings, tiny, tokens

# Run inside a model folder, where its files come first on the path.
WITHOUT_OUR_PACKAGE = """
import sys
sys.modules.update(dict.fromkeys(["credal_megatron", "triton", "accelerate", "peft", "deepspeed", "megatron"]))
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

ids, results = torch.load("../ids.pt"), []
def load(name, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(name, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules"), type(model)
    results.append(model(ids, output_vacuity=True).vacuity)
    return model

load("someone/model").save_pretrained("../again")
load(".", AutoModel)
AutoConfig.from_pretrained(".", trust_remote_code=True).save_pretrained("../config")
model = load("../again")
generated = model.generate(ids, max_new_tokens=4, output_vacuity=True, return_dict_in_generate=True)
torch.save((results, generated.sequences, generated.vacuity), "../results.pt")
"""


@pytest.fixture
def folder(tmp_path):
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def code_in(folder):
    return {path.name: path.read_text() for path in folder.glob("*.py")}


def test_remote_code_needs_only_torch_and_transformers(folder, tmp_path):
    # A Hub model's files are all checked for their imports, and a local one's are not.
    repository, commit = tmp_path / "home/hub/models--someone--model", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    model, ids = tiny(tie_word_embeddings=True), tokens(1, 9)
    torch.save(ids, tmp_path / "ids.pt")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", WITHOUT_OUR_PACKAGE], cwd=folder, env=environment, check=True, timeout=300)

    results, sequences, vacuity = torch.load(tmp_path / "results.pt")
    assert_close(results, [plain(model, ids[0])[1][None]] * 3)
    assert torch.equal(sequences, model.generate(ids, max_new_tokens=4))
    assert_close(vacuity[0], plain(model, sequences[0])[1])
    assert code_in(tmp_path / "again") == code_in(tmp_path / "config") == code_in(folder)
    assert (tmp_path / "again/config.json").read_text() == (folder / "config.json").read_text()


def test_the_code_has_the_gpu_kernels_and_shadows_no_module(tmp_path):
    write_code(tmp_path)
    assert "correction_triton_credal.py" in code_in(tmp_path)
    assert all(path.stem.endswith("_credal") and not find_spec(path.stem) for path in tmp_path.iterdir())


@pytest.mark.parametrize("trust", [False, True])
def test_our_package_loads_it_without_its_code(folder, trust):
    for path in folder.glob("*.py"):
        path.unlink()
    model, ids = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust), tokens(1, 9)
    assert type(model) is CredalForCausalLM
    assert type(AutoModel.from_pretrained(folder)) is CredalModel
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(readings(model(ids, output_vacuity=True)), plain(tiny(tie_word_embeddings=True), ids[0]))


def test_layers_offloaded_by_a_device_map(folder, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "disk", "model.layers.1": "cpu"}
    places |= {"model.norm": "disk", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert model.model.layers[0].credal_attn.evidence_offset.bias.is_meta
    options = {"max_new_tokens": 4, "output_vacuity": True, "return_dict_in_generate": True}
    found, expected = (m.generate(tokens(2, 6), **options) for m in (model, tiny(tie_word_embeddings=True)))
    assert_close((found.sequences, found.vacuity), (expected.sequences, expected.vacuity))


def test_a_missing_offset_is_zero_and_reported(folder):
    weights, name = load_file(folder / "model.safetensors"), "model.layers.1.credal_attn.evidence_offset"
    save_file({key: x for key, x in weights.items() if key != f"{name}.weight"}, folder / "model.safetensors")
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN
    try:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert set(report["missing_keys"]) == {f"{name}.weight"}
    assert not model.get_submodule(name).weight.any()
    assert torch.equal(model.get_submodule(name).bias, weights[f"{name}.bias"])


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "sdpa", "ignore_mismatched_sizes": True}])
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3"])
def test_stock_classes_raise(folder, family, options):
    with pytest.raises(KeyError, match="credal attention"):
        getattr(transformers, f"{family}ForCausalLM").from_pretrained(folder, **options)


@pytest.mark.parametrize("name", ["eager", "sdpa", "flash_attention_2", "flex_attention", "paged|eager"])
def test_foreign_attention_is_refused(folder, name):
    with pytest.raises(ValueError, match="has credal attention"):
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation=name)
    for request in (name, {"": name}):
        with pytest.raises(ValueError, match="has credal attention"):
            tiny().set_attn_implementation(request)


def test_serving_engines_are_told_not_to_swap_the_attention():
    for kind in (CredalModel, CredalForCausalLM):
        assert not kind.is_backend_compatible()
        assert not kind._can_set_attn_implementation()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"credal_format_version": 3}, "upgrade"),
        ({"length_exponent": 1.5}, "length_exponent"),
        ({"attention": "Credal"}, "attention must be"),
        ({"evidence_offset": "token"}, "evidence_offset"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"head_dim": 3}, "even"),
        ({"num_key_value_heads": 4}, "divisor"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"unrotated_layers": [2]}, "unrotated_layers"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 1.0}}, "cannot have mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, settings, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(ValueError, match=message):
        CredalConfig.from_pretrained(folder)


def test_overrides_are_checked_too(folder):
    with pytest.raises(ValueError, match="attention must be"):
        AutoModelForCausalLM.from_pretrained(folder, attention="sofmax")
