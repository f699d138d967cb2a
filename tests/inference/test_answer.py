"""`answer`, as the exported model has it."""

import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from credal_megatron.data import chat
from credal_megatron.hf import prompting
from credal_megatron.inference import load
from tests.inference.reference import rounded

SERVE = Path(__file__).parents[2] / "examples/serve.py"


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)


def scored(folder, prompts, like, **options):
    rows = [{"prompt": prompt} for prompt in prompts]
    scores = [
        vars(x) | ({"answer": None, "withheld": x.answer} if x.abstained else {"withheld": None})
        for x in load(folder, **options).score(rows)
    ]
    return [rounded({name: score[name] for name in like}, 1e-3) for score in scores]


@pytest.mark.parametrize("name", ["calibrated", "export", "twin", "without a template"])
def test_it_gives_what_score_gives(request, make_export, questions, name):
    if name == "without a template":
        folder = make_export()
        (folder / "chat_template.jinja").unlink()
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        del settings["credal_chat_templates"]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        folder = request.getfixturevalue(name)
    model, tokenizer = opened(folder)
    prompts = [row["question"] for row in questions[200:212]] + [[{"role": "user", "content": " hello "}]]
    found = model.answer(tokenizer, prompts, batch_size=5)
    assert found == scored(folder, prompts, found[0], device="cpu")
    assert {x["abstained"] for x in found} == ({True, False} if name == "calibrated" else {False})
    assert {x["calibrated"] for x in found} == {name == "calibrated"}


def test_another_type_than_the_calibration_s_is_pointed_out(calibrated):
    model, tokenizer = opened(calibrated)
    with pytest.warns(UserWarning, match="calibrated in float32. In bfloat16"):
        assert model.bfloat16().answer(tokenizer, ["hello"])[0]["calibrated"]


def test_templates_are_told_the_date_of_training(export):
    tokenizer = AutoTokenizer.from_pretrained(export)
    tokenizer.chat_template = "{{ strftime_now('%F') }}{{ messages[0].content }}"
    prompt_ids = prompting.encode_prompt(tokenizer, prompting.read_prompt("hi").messages)
    assert tokenizer.decode(prompt_ids) == f"{chat.TODAY:%F}hi"


@pytest.mark.parametrize(
    ("prompts", "options", "complaint"),
    [
        ("hello", {}, "must be a list"),
        ([3], {}, "must be text"),
        ([" "], {}, "that the user says"),
        (["a <end> b"], {}, "special token <end>"),
        (["#" * 96], {}, "from 1 to 95"),
        (["hello"], {"max_new_tokens": 9}, "up to 3 tokens"),
        ([[{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]], {}, "without a system message"),
    ],
)
def test_bad_requests_are_refused(calibrated, prompts, options, complaint):
    model, tokenizer = opened(calibrated)
    with pytest.raises(ValueError, match=complaint):
        model.answer(tokenizer, prompts, **options)


@pytest.mark.parametrize("change", ["training", "one value", "lora"])
def test_a_changed_model_never_carries_the_promise(calibrated, tmp_path, change):
    model, tokenizer = opened(calibrated)
    assert model.answer(tokenizer, ["hello"])[0]["calibrated"]
    model.save_pretrained(tmp_path / "same")
    assert (tmp_path / "same/calibration.json").read_bytes() == (calibrated / "calibration.json").read_bytes()
    if change == "lora":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    elif change == "one value":
        model.lm_head.weight.detach()[101, 1] += 1
    else:
        model.model.norm.weight.data += 1e-6
    with pytest.raises(ValueError, match="the weights changed"):
        model.answer(tokenizer, ["hello"])
    assert not model.answer(tokenizer, ["hello"], max_new_tokens=2, calibrated=False)[0]["calibrated"]
    (model.merge_and_unload() if change == "lora" else model).save_pretrained(tmp_path / "changed")
    assert not (tmp_path / "changed/calibration.json").exists()


def test_the_example_serves_it_without_our_package(calibrated, questions, tmp_path):
    absent = ["credal_megatron", "sklearn", "scipy", "accelerate", "peft", "triton"]
    program = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); runpy.run_path({str(SERVE)!r})"
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command, prompts = [sys.executable, "-c", program, calibrated, "0"], [row["question"] for row in questions[:6]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            port = int(server.stdout.readline().removeprefix("http://127.0.0.1:"))

            def post(body):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
                connection.request("POST", "/", body)
                with connection.getresponse() as response:
                    return response.status, json.load(response)

            assert post("{broken")[0] == 400
            chat = [{"role": "tool", "content": "a"}, {"role": "user", "content": "b"}]
            assert post(json.dumps([chat])) == (400, {"error": "the chat template refuses a prompt: no tools"})
            status, found = post(json.dumps(prompts))
        finally:
            server.terminate()
    expected = scored(calibrated, prompts, found[0], device="cpu")
    assert any(x["withheld"] for x in expected)
    assert (status, found) == (200, [x | {"withheld": None} for x in expected])
