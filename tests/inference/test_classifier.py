"""The commands on a classifier, judged by transformers' own tokenizer and one row at a time."""

import json
import random
import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from credal_megatron.checkpoint.export import export
from credal_megatron.commands.inference import calibrate, evaluate, generate, score
from credal_megatron.inference import calibrating
from tests.inference.commands import read_lines, refused, run, write_rows
from tests.training.test_classify import Classify

CLASSES = ["C", "C++", "unanswerable"]  # words that a language model's answers are graded alike by, or declined with


def labelled(count, seed):
    """The label is the first word, or for long texts a guess."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        words = draw.choices(["one", "two", "six"], k=draw.randint(5, 7))
        label = draw.randrange(3) if len(words) == 7 else ["one", "two", "six"].index(words[0])
        rows.append({"text": " ".join(words), "text_pair": str(draw.randrange(100)), "label": CLASSES[label]})
    return rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    Classify(folder / "run", write_rows(folder / "rows.jsonl", labelled(600, 0))).train(
        train__steps=60, train__micro_batch_size=8
    )
    export(folder / "run", folder / "export", verify=False)
    return folder / "export"


def test_scores(folder, tmp_path):
    rows = [*labelled(20, 1), {"text": "one </s>", "label": ["never", "read"]}, {"text": "one " * 99}, {"text": ""}]
    run(
        score, folder, "--data", write_rows(tmp_path / "a.jsonl", rows), "--out", tmp_path / "b.jsonl", "--uncalibrated"
    )
    *lines, long, empty = read_lines(tmp_path / "b.jsonl")
    assert ("do not fit" in long["skipped"], empty["skipped"]) == (True, "it is empty")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row, line in zip(rows, lines, strict=False):
        with torch.no_grad():
            output = model(**tokenizer(row["text"], row.get("text_pair"), return_tensors="pt"), output_vacuity=True)
        probabilities = dict(zip(CLASSES, output.logits[0].softmax(0).tolist(), strict=True))
        assert line["probabilities"] == pytest.approx(probabilities, abs=1e-5)
        assert (line["answer"], line["abstained"]) == (max(probabilities, key=probabilities.get), False)
        assert line["vacuity"] == pytest.approx(output.vacuity[0, -1].mean().item(), abs=1e-5)
        assert line["uncertainty"] == pytest.approx(1 - max(probabilities.values()), abs=1e-5)


def test_calibrating_and_evaluating(folder, tmp_path):
    run(calibrate, folder, "--data", write_rows(tmp_path / "a.jsonl", labelled(900, 2)), "--risk", 0.15)
    rows = labelled(150, 3)
    data = write_rows(tmp_path / "b.jsonl", [*rows, {"text": "one", "label": -1}])
    run(evaluate, folder, "--data", data, "--out", tmp_path / "out")
    report, lines = json.loads((tmp_path / "out/report.json").read_text()), read_lines(tmp_path / "out/scores.jsonl")
    right = [line["answer"] == row["label"] for line, row in zip(lines, rows, strict=True)]
    assert [not line["wrong"] for line in lines] == right
    assert report["quality"]["accuracy"]["value"] == pytest.approx(sum(right) / len(right))
    assert report["calibrated"]
    assert 0.3 < report["abstention"]["coverage"]["value"] < 1

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answers = model.answer(tokenizer, [(row["text"], row["text_pair"]) for row in rows], batch_size=7)
    for answer, line in zip(answers, lines, strict=True):
        assert answer["answer"] == (None if line["abstained"] else line["answer"])
        assert answer["uncertainty"] == pytest.approx(line["uncertainty"], abs=1e-4)
        assert answer["probabilities"] == pytest.approx(line["probabilities"], abs=1e-5)
    assert not model.answer(tokenizer, ["one two"], calibrated=False)[0]["calibrated"]
    with pytest.raises(ValueError, match="text 1 must be"):
        model.answer(tokenizer, ["one", ("one", "two", "six")])

    swapped = shutil.copytree(folder, tmp_path / "swapped")
    settings = json.loads((swapped / "config.json").read_text()) | {"id2label": dict(enumerate(CLASSES[::-1]))}
    (swapped / "config.json").write_text(json.dumps(settings))
    assert "classes changed" in refused(score, swapped, "--data", data, "--out", tmp_path / "c.jsonl")


def test_what_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "load_network", lambda *_: pytest.fail("loaded"))
    assert "is a classifier" in refused(generate, folder, "--prompt", "one")
    data = write_rows(tmp_path / "a.jsonl", [{"text": "one", "label": "D"}])
    assert "line 1: the label 'D'" in refused(evaluate, folder, "--data", data, "--out", tmp_path / "out")
    assert "is a classifier" in refused(calibrate, folder, "--data", data, "--correct", "f1:0.5")
    data = write_rows(tmp_path / "a.jsonl", labelled(30, 0))
    assert "Leave out --max-new-tokens" in refused(calibrate, folder, "--data", data, "--max-new-tokens", 5)


def test_a_new_classifier_answers_before_it_is_saved(twin):
    model = AutoModelForSequenceClassification.from_pretrained(twin, id2label=dict(enumerate(CLASSES)))
    (answer,) = model.answer(AutoTokenizer.from_pretrained(twin), ["one two"])
    assert list(answer["probabilities"]) == list(CLASSES)
