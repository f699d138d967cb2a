"""The commands on a multiple-choice model, judged by transformers' own tokenizer and one row at a time."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForMultipleChoice, AutoTokenizer

from credal_megatron.checkpoint.export import export
from credal_megatron.commands.inference import calibrate, evaluate, generate, score
from credal_megatron.inference import load
from credal_megatron.inference.explaining.rows import Rows
from credal_megatron.inference.explaining.subjects import subject_of
from credal_megatron.inference.options import Decoding
from tests.inference.commands import read_lines, refused, run, write_rows
from tests.training.test_choose import Choose

WORDS = ["one", "two", "six", "ten"]
LISTS = ("belief", "plausibility", "pignistic")
ALONE = """
import json, sys
sys.modules["credal_megatron"] = None
from transformers import AutoModelForMultipleChoice, AutoTokenizer
model = AutoModelForMultipleChoice.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
print(json.dumps(model.answer(tokenizer, json.load(sys.stdin), batch_size=7)))
"""


def questions(count, seed):
    """The right option is the least number, or in a question that says so a guess."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        options, guess = draw.sample(WORDS, draw.randint(2, 4)), draw.random() < 0.4
        answer = draw.choice(options) if guess else min(options, key=WORDS.index)
        rows.append(
            {"question": f"{draw.randrange(999)} {'any' if guess else 'low'}", "options": options, "answer": answer}
        )
    return rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    Choose(folder / "run", write_rows(folder / "rows.jsonl", questions(900, 0))).train(
        train__steps=50, train__micro_batch_size=4, train__head_lr=0.05
    )
    export(folder / "run", folder / "export", verify=False)
    return folder / "export"


def test_scores(folder, tmp_path):
    rows = [*questions(12, 1), {"question": "one </s> " * 99, "options": WORDS, "answer": ["never", "read"]}]
    data = write_rows(tmp_path / "a.jsonl", [*rows, {"question": "any", "options": ["one " * 199, "two"]}])
    run(score, folder, "--data", data, "--out", tmp_path / "b.jsonl", "--uncalibrated")
    *lines, long = read_lines(tmp_path / "b.jsonl")
    assert ("no room" in long["skipped"], lines[-1]["cut_tokens"] > 0) == (True, True)
    model, tokenizer = AutoModelForMultipleChoice.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row, line in zip(rows, lines, strict=True):
        output = model(**model.encode(tokenizer, [row]), output_vacuity=True)
        for name in LISTS:
            assert line[name] == pytest.approx(output[name][0].tolist(), abs=1e-5)
        choice = int(output.logits.argmax())
        assert (line["choice"], line["answer"]) == (choice, row["options"][choice])
        assert line["width"] == pytest.approx(line["plausibility"][choice] - line["belief"][choice], abs=1e-6)
        assert line["uncertainty"] == pytest.approx(2 * line["width"])
        assert line["vacuity"] == pytest.approx(output.vacuity[0, -1].mean().item(), abs=1e-5)


def test_width_as_a_function_of_the_embeddings(folder):
    model, given = load(folder, uncalibrated=True), questions(1, 4)[0]
    row, (scored,) = model.export.encode(model.export.task(given, 0)), model.score([given])
    own = model.export.tokenizer.decode(
        [token for token, kept in zip(row.ids, Rows(model.export).own(row), strict=True) if kept]
    )
    assert own.split() == [*given["question"].split(), *given["options"]]
    embeds = model.network.get_input_embeddings()(torch.tensor(row.ids)).detach()
    step = 1e-3 * embeds.std() * torch.randn(embeds.shape, generator=torch.Generator().manual_seed(0))
    points = torch.stack([embeds, embeds + step, embeds - step]).requires_grad_()
    width = subject_of(model.network, model.export, row, "width", Decoding()).quantity(row, points)
    assert width[0].item() == pytest.approx(scored.width, abs=1e-5)
    slope = (torch.autograd.grad(width[0], points)[0][0] * step).sum()
    assert slope.item() == pytest.approx((width[1] - width[2]).item() / 2, rel=0.02)


def test_calibrating_evaluating_and_abstaining(folder, tmp_path):
    run(calibrate, folder, "--data", write_rows(tmp_path / "a.jsonl", questions(600, 2)), "--risk", 0.15)
    rows = questions(150, 3)
    data = write_rows(tmp_path / "b.jsonl", [*rows, {"question": "any", "options": WORDS}])
    run(evaluate, folder, "--data", data, "--out", tmp_path / "out")
    report, lines = json.loads((tmp_path / "out/report.json").read_text()), read_lines(tmp_path / "out/scores.jsonl")
    wrong = [line["answer"] != row["answer"] for line, row in zip(lines, rows, strict=True)]
    assert report["quality"]["accuracy"]["value"] == pytest.approx(1 - sum(wrong) / len(wrong))
    assert report["quality"]["repaired"]["value"] == 0
    assert 0.3 < report["abstention"]["coverage"]["value"] < 1
    pairs = torch.tensor([[x["width"], -torch.tensor(max(x["pignistic"])).log()] for x in lines]).log()
    both = LogisticRegression().fit(pairs, wrong).decision_function(pairs)
    found = {name: x["auroc"]["value"] for name, x in report["errors"].items()}
    assert found["width"] == pytest.approx(roc_auc_score(wrong, pairs[:, 0]), abs=1e-3)
    assert found["max_probability"] == pytest.approx(roc_auc_score(wrong, pairs[:, 1]), abs=1e-3)
    assert found["together"] == pytest.approx(roc_auc_score(wrong, both), abs=0.02)
    assert found["width"] > 0.75

    command = [sys.executable, "-c", ALONE, folder]
    options = {"env": os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}, "timeout": 300}
    alone = subprocess.run(command, input=json.dumps(rows[:30]), capture_output=True, text=True, **options)
    assert alone.returncode == 0, alone.stderr
    for answer, line in zip(json.loads(alone.stdout), lines[:30], strict=True):
        assert answer["answer"] == (None if line["abstained"] else line["answer"])
        assert (answer["uncertainty"], answer["width"]) == pytest.approx((line["uncertainty"], line["width"]), abs=1e-4)


def test_what_is_refused(folder, tmp_path):
    assert "is a multiple-choice model" in refused(generate, folder, "--prompt", "one")
    data = write_rows(tmp_path / "a.jsonl", [{"question": "any", "options": WORDS, "answer": 2}])
    assert "line 1: the answer could be" in refused(evaluate, folder, "--data", data, "--out", tmp_path / "out")
    model, tokenizer = AutoModelForMultipleChoice.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with pytest.raises(ValueError, match="question 0 must have"):
        model.answer(tokenizer, [{"question": "any", "options": "one"}])


def test_answers_in_one_place_are_refused_where_the_model_sees_the_order(folder, tmp_path):
    listing = shutil.copytree(folder, tmp_path / "listing")
    settings = json.loads((listing / "config.json").read_text()) | {"list_options": True}
    (listing / "config.json").write_text(json.dumps(settings))
    data = write_rows(tmp_path / "a.jsonl", [row | {"answer": row["options"][0]} for row in questions(30, 4)])
    assert "in the same place" in refused(calibrate, listing, "--data", data)
