import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from credal_megatron.errors import UserError
from credal_megatron.inference import load


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export, tmp_path / "export")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(*arguments, **options):
    with pytest.raises(UserError) as caught:
        load(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_folder_s_code_is_never_run(copy):
    scripts = list(copy.glob("*.py"))
    assert scripts
    for script in scripts:
        script.write_text("raise SystemExit")
    assert load(str(copy)).generate("hello").tokens


def test_the_end_of_turn_stops_an_answer_even_if_the_generation_config_omits_it(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": 1}')
    assert load(copy).export.stop_ids == {1, 2}


def test_types(model, export):
    assert (model.network.dtype, model.network.training) == (torch.float32, False)
    for dtype in ("bf16", torch.bfloat16):
        narrow = load(export, dtype=dtype)
        assert narrow.network.dtype == torch.bfloat16
    assert narrow.score(["hello"])[0].vacuity == pytest.approx(model.score(["hello"])[0].vacuity, rel=0.2)
    assert "--dtype" in refusal(export, dtype="int8")
    assert "--device" in refusal(export, device="cuda:99")


def test_other_folders_are_told_which_command_to_run(tmp_path, copy):
    checkpoint = tmp_path / "run/checkpoints/step-00000010"
    checkpoint.mkdir(parents=True)
    (checkpoint / "manifest.json").write_text("{}")
    for folder in (tmp_path / "run", checkpoint):
        assert f"credal export {folder} --out" in refusal(folder)
    assert "no config.json" in refusal(tmp_path)
    assert "not a folder" in refusal(tmp_path / "typo")
    change_config(copy, model_type="llama")
    assert f"credal import {copy} --out" in refusal(copy)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_hidden_layers": 3, "layer_types": None}, "model.layers.2"),
        ({"evidence_offset": "none"}, "evidence_offset"),
        ({"intermediate_size": 64}, "mlp"),
        ({"vocab_size": 100}, "more pieces"),
        ({"credal_format_version": 99}, "upgrade"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, changes, complaint):
    change_config(copy, **changes)
    assert complaint in refusal(copy)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_refused(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    assert str(copy) in refusal(copy)
    (copy / name).unlink()
    assert name in refusal(copy)


def test_output_that_is_not_finite_is_an_error(copy):
    weights = load_file(copy / "model.safetensors")
    weights["lm_head.weight"][5, 0] = torch.nan
    save_file(weights, copy / "model.safetensors")
    for row in ("hello", {"prompt": "hello"}):
        with pytest.raises(UserError, match="not finite"):
            load(copy).score([row])
