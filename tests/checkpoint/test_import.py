"""Importing, judged by transformers' own classes."""

import json
import math

import pytest
import torch
from huggingface_hub import metadata_load
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from credal_megatron.checkpoint import calibration, families, passages
from credal_megatron.checkpoint.export import export
from credal_megatron.checkpoint.format import Checkpoint
from credal_megatron.checkpoint.importing import import_model
from credal_megatron.checkpoint.offsets import Readings, choose_offsets, fit_offsets
from credal_megatron.checkpoint.pretrained import Pretrained
from credal_megatron.checkpoint.streaming import streamed_model
from credal_megatron.devices import device_at_hand
from credal_megatron.errors import UserError
from credal_megatron.hf import CredalForCausalLM
from tests.models import FAMILIES, VOCABULARY, edit_config, save_stock


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(passages, "_TOKENS", 1536)


def tensors(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def round_trip(folder, verify=False, **options):
    imported = import_model(str(folder / "stock"), folder / "imported", **options)
    export(folder / "imported", folder / "export", verify=verify)
    return imported, AutoModelForCausalLM.from_pretrained(folder / "export", dtype=torch.float32)


@pytest.mark.parametrize("family", [pytest.param(x, marks=[pytest.mark.gpu_check] * (x == "qwen3")) for x in FAMILIES])
def test_with_no_vacuity_each_family_is_the_original(tmp_path, family):
    """The export's own check carries this over to the Megatron model."""
    stock = save_stock(tmp_path / "stock", family)
    _, model = round_trip(tmp_path, verify=True, vacuity=1e-9)
    tokens = torch.randint(VOCABULARY, (2, 250))
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen2", torch.bfloat16), ("qwen3", torch.float16), ("llama3", torch.float32)]
)
def test_every_weight_comes_back_bit_for_bit(tmp_path, family, dtype):
    save_stock(tmp_path / "stock", family, dtype, shard="30KB")
    round_trip(tmp_path, verify=dtype == torch.bfloat16)
    original, exported = tensors(tmp_path / "stock"), tensors(tmp_path / "export")
    assert len(exported) == len(original) + 4
    for name, weight in original.items():
        assert torch.equal(
            exported[name.replace("self_attn", "credal_attn")].view(torch.uint8), weight.view(torch.uint8)
        )

    # And once more, from our own export, whose offsets stay.
    with pytest.raises(UserError, match="credal already"):
        import_model(str(tmp_path / "export"), tmp_path / "again", vacuity=0.1)
    assert import_model(str(tmp_path / "export"), tmp_path / "again").perplexity_before is None
    export(tmp_path / "again", tmp_path / "second", verify=False)
    for name in ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json"):
        assert (tmp_path / "second" / name).read_bytes() == (tmp_path / "export" / name).read_bytes(), name


def test_calibration_on_the_users_text(tmp_path):
    stock = save_stock(tmp_path / "stock", "mistral")
    text = " ".join(str(i**3) for i in range(300))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"body": text}))
    imported, model = round_trip(tmp_path, data=str(tmp_path / "rows.jsonl"), column="body", vacuity=0.05)

    ids = AutoTokenizer.from_pretrained(tmp_path / "stock")(
        text, add_special_tokens=False, return_tensors="pt"
    ).input_ids
    rows = torch.nn.functional.pad(ids[0, : 6 * 255].view(6, 255), (1, 0))  # each begins with <s>
    fitted, held_out = rows[[0, 2, 3, 5]], rows[[1, 4]]
    assert model(fitted, output_vacuity=True).vacuity.mean().item() == pytest.approx(0.05, rel=0.05)
    after = model(held_out, labels=held_out, output_vacuity=True)
    assert imported.vacuity == pytest.approx(after.vacuity.mean().item(), rel=1e-4)
    assert imported.perplexity_after == pytest.approx(after.loss.exp().item(), rel=1e-4)
    assert imported.perplexity_before == pytest.approx(stock(held_out, labels=held_out).loss.exp().item(), rel=1e-4)


@torch.no_grad()
def test_an_import_keeps_its_vacuity_beyond_the_calibration_length(tmp_path):
    """Qwen2's key bias shifts a head's scores, and large queries make each head attend to few keys."""
    stock = save_stock(tmp_path / "stock", "qwen2", max_position_embeddings=2048, num_hidden_layers=1)
    attention = stock.model.layers[0].self_attn
    attention.k_proj.bias *= 10
    stock.save_pretrained(tmp_path / "stock")
    ids = torch.randint(VOCABULARY, (1, 2048), generator=torch.Generator().manual_seed(0))
    vacuity, logit_error = {}, {}
    for length_exponent in (None, 0.0):
        directory = tmp_path / str(length_exponent)
        import_model(str(tmp_path / "stock"), directory / "imported", seq_length=64, length_exponent=length_exponent)
        export(directory / "imported", directory / "export", verify=False)
        output = AutoModelForCausalLM.from_pretrained(directory / "export")(ids, output_vacuity=True)
        vacuity[length_exponent] = output.vacuity[..., -256:].mean()
        logit_error[length_exponent] = (output.logits - stock(ids).logits)[:, -256:].norm()
    assert vacuity[None] < 0.005
    assert vacuity[0.0] > 5 * vacuity[None]
    assert logit_error[0.0] > 5 * logit_error[None]


@pytest.mark.parametrize(("offset", "names"), [("none", []), ("query", ["bias", "weight"])])
def test_other_offsets(tmp_path, offset, names):
    save_stock(tmp_path / "stock")
    imported, _ = round_trip(tmp_path, verify=True, evidence_offset=offset)
    found = [name for name in Checkpoint(tmp_path / "imported").names if "layers.0.self_attention.evidence" in name]
    assert [name.rpartition(".")[2] for name in found] == names
    assert imported.vacuity > 0.2 if offset == "none" else imported.vacuity < 0.02


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(-9000, 9000), st.floats(0, 300), st.floats(1e-4, 0.3))
def test_an_offset_survives_bf16_and_never_gives_too_little_evidence(level, spread, target):
    evidence = level + spread * torch.randn(2, 3, 500, generator=torch.Generator().manual_seed(0))
    offsets = fit_offsets(evidence, torch.tensor(target))
    assert torch.equal(offsets.bfloat16().float(), offsets)
    assert torch.sigmoid(-evidence - offsets[..., None]).mean() <= target * 1.01
    lower = offsets.bfloat16().nextafter(torch.tensor(-math.inf).bfloat16()).float()
    assert torch.sigmoid(-evidence - lower[..., None]).mean() >= target * 0.99


def test_a_head_that_does_more_harm_gets_less_vacuity():
    evidence = torch.randn(1, 1, 500, generator=torch.Generator().manual_seed(0)).expand(1, 5, -1)
    sensitivity = torch.tensor([0, 0.5, 1, 2, 100])[None, :, None].expand_as(evidence)
    offsets = choose_offsets(Readings(evidence, sensitivity), 0.01)
    vacuity, shares = torch.sigmoid(-evidence - offsets[..., None]).mean(-1)[0], torch.tensor([10, 2, 1, 1 / 2, 0.1])
    torch.testing.assert_close(vacuity, 0.01 * shares / shares.mean(), rtol=0.05, atol=0)


def test_sensitivity_is_what_a_head_without_evidence_would_change(tmp_path):
    stock = save_stock(tmp_path, "llama3", num_hidden_layers=1)
    source, ids = Pretrained(str(tmp_path)), torch.randint(VOCABULARY, (2, 30))
    with torch.no_grad():
        _, readings = calibration._read_heads(source, *ids.to(device_at_hand()).split(1), length_exponent=1.0)
        layer, outputs = stock.model.layers[0], []
        layer.self_attn.register_forward_hook(lambda *call: outputs.append(call[2][0][1]))
        layer.register_forward_hook(lambda *call: outputs.append(call[2][1]))
        stock(ids)
        layer.self_attn.q_proj.weight[16:24] = 0  # head 2 now attends evenly, as it would at U = 1
        stock(ids)
    attended, hidden, evenly, _ = outputs
    expected = (evenly - attended).square().sum(-1) / hidden.square().sum(-1)
    torch.testing.assert_close(readings.sensitivity[0, 2].cpu(), expected, rtol=1e-3, atol=1e-6)


def refused(tmp_path, *phrases, **options):
    with pytest.raises(UserError) as refusal:
        import_model(str(tmp_path / "stock"), tmp_path / "out", **options)
    message = str(refusal.value)
    assert all(phrase in message for phrase in phrases), message
    assert "\n" not in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"num_hidden_layers": 3}, "model.layers.3."),
        ({"num_hidden_layers": 5}, "model.layers.4."),
        ({"intermediate_size": 40}, "gate_proj.weight is [48, 32]"),
        ({"vocab_size": 300}, "380 pieces"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, change, name):
    save_stock(tmp_path / "stock")
    edit_config(tmp_path / "stock", **change)
    refused(tmp_path, name)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
UNUSED_KEYS = {"finetuned": True, "sliding_window": 8, "attn_logit_softcapping": 50.0, "attention_dropout": 0.1}
RUNTIME_KEYS = {"auto_map": {"AutoModelForCausalLM": "custom.Model"}, "return_dict": True, "output_hidden_states": True}


def assert_matches_transformers(directory):
    """Imports with softmax attention, so that the logits must be equal."""
    source, ids = Pretrained(str(directory)), torch.randint(VOCABULARY, (1, 200))
    reference = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=False)
    calibration.check_softmax_import(source)
    model = streamed_model(CredalForCausalLM, families.credal_config(source.model), source.read)
    actual = model(ids.to(device_at_hand())).logits.cpu()
    torch.testing.assert_close(actual, reference(ids, use_cache=False).logits, rtol=0, atol=1e-4)
    return source


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama3", UNUSED_KEYS | RUNTIME_KEYS | {"architectures": ["FSDPLlamaForCausalLM"], "hidden_act": "swish"}),
        ("llama3", {"rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.5}}),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 90.0, "factor": 2.0}}),
        ("llama3", {"tie_word_embeddings": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2}),
        ("qwen2", {"attention_bias": True, "rope_parameters": YARN | {"attn_factor": 0.8, "finetuned": True}}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 2.0, "truncate": False}}),
    ],
    ids=["unused keys", "partial", "dynamic", "untied", "layer_types", "unused yarn keys", "mscale"],
)
def test_a_config_means_what_it_does_in_transformers(tmp_path, family, change):
    save_stock(tmp_path, family)
    edit_config(tmp_path, **change)
    assert_matches_transformers(tmp_path)


def test_weights_saved_without_a_head_are_read(tmp_path):
    save_stock(tmp_path, "smollm2").model.save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path)


def test_yarn_extends_the_context(tmp_path):
    save_stock(tmp_path, "qwen2", max_position_embeddings=40)
    assert Pretrained(str(tmp_path)).model.context_length == 8 * 32


def test_the_index_selects_the_shard(tmp_path):
    stock = save_stock(tmp_path, shard="30KB")
    name, shard_paths = "model.layers.1.mlp.down_proj.weight", sorted(tmp_path.glob("*.safetensors"))
    for path in (shard_paths[0], shard_paths[-1]):
        save_file(load_file(path) | {name: torch.zeros(3), "obsolete": torch.zeros(3)}, path)
    assert torch.equal(Pretrained(str(tmp_path)).read(name), stock.state_dict()[name])
    save_file({"obsolete": torch.zeros(3)}, shard_paths[0])
    with pytest.raises(UserError, match=f"{shard_paths[0].name}, which lacks it"):
        Pretrained(str(tmp_path)).read(name)


def test_a_config_from_transformers_4(tmp_path):
    stock = save_stock(
        tmp_path / "stock", "llama2", rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 77.0}
    )
    older = {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 77}
    older |= {"torch_dtype": "float32", "is_llama_config": True, "_name_or_path": "x", "pretraining_tp": 2}
    edit_config(tmp_path / "stock", **older)
    weights = tmp_path / "stock/model.safetensors"
    save_file(load_file(weights) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, weights)
    _, model = round_trip(tmp_path, vacuity=1e-9)
    tokens = torch.randint(VOCABULARY, (1, 200))
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits, rtol=0, atol=1e-4)


def test_a_misread_config_is_caught_by_the_original_model(tmp_path, monkeypatch):
    save_stock(tmp_path / "stock", "qwen2")
    read = families._settings
    monkeypatch.setattr(families, "_settings", lambda config: (x := read(config), setattr(x, "rope_scaling", None))[0])
    refused(tmp_path, "computes something else")
    with pytest.raises(UserError, match="RoPE frequencies differ"):
        calibration.check_softmax_import(Pretrained(str(tmp_path / "stock")))


def test_bad_files_and_options(tmp_path):
    refused(tmp_path, "config.json")
    save_stock(tmp_path / "stock")
    (tmp_path / "short.txt").write_text("Too short.")
    refused(tmp_path, "add text", data=str(tmp_path / "short.txt"))
    refused(tmp_path, "--vacuity", vacuity=1.0)
    refused(tmp_path, "no revisions", revision="main")
    import_model(str(tmp_path / "stock"), tmp_path / "ours")
    with pytest.raises(UserError, match="ours already"):
        import_model(str(tmp_path / "ours"), tmp_path / "out")
    weights = tmp_path / "stock/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(tmp_path, "cannot read", "model.safetensors")
    weights.rename(tmp_path / "stock/pytorch_model.bin")
    refused(tmp_path, "Pickled weights are never loaded")
    for file in (tmp_path / "stock").glob("tokenizer*"):
        file.unlink()
    refused(tmp_path, "--tokenizer")


@pytest.mark.parametrize(
    ("link", "expected_link"),
    [("LICENSE", "LICENSE"), ("./legal/terms.md", "terms.md"), ("../private.txt", None), ("config.json", None)],
)
def test_license_files_reach_the_export(tmp_path, link, expected_link):
    save_stock(tmp_path / "stock", "llama3")
    (tmp_path / "stock/legal").mkdir()
    license_text = b"Copyright \xa9\r\n"
    for name in ("stock/LICENSE", "stock/NOTICE", "stock/legal/terms.md", "private.txt"):
        (tmp_path / name).write_bytes(license_text)
    (tmp_path / "stock/README.md").write_text(f"---\nlicense: other\nlicense_link: {link}\n---\n")
    round_trip(tmp_path, evidence_offset="none")
    carried_names = {path.name for path in (tmp_path / "export").iterdir() if path.read_bytes() == license_text}
    assert carried_names == {"LICENSE", "NOTICE", expected_link} - {None}
    assert metadata_load(tmp_path / "export/README.md").get("license_link") == expected_link
