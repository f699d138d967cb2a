import csv
import json
import shutil
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from credal_megatron.commands.inference import calibrate, generate, score
from credal_megatron.core.features import answer_features
from credal_megatron.core.rows import UNANSWERABLE
from credal_megatron.errors import UserError
from credal_megatron.hf.replies import DECLINE, Reply
from credal_megatron.hf.verdicts import on_reply
from credal_megatron.inference import answers, calibrating, load
from credal_megatron.inference.export import Export
from credal_megatron.inference.labels import read_rows
from credal_megatron.inference.options import Decoding, Labelling
from tests.inference.commands import read_lines, refused, run, write_rows
from tests.inference.reference import Reference


def stored(folder):
    return json.loads((folder / "calibration.json").read_text())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reply_to(model, prompt):
    ids = model.export.encode_prompt(prompt, None, False)
    return ids, next(answers.replies(model.network, model.export, {0: ids}, Decoding(3), 1))[1]


def test_score_withholds_what_is_beyond_the_threshold(calibrated, model, questions, tmp_path):
    rows, out = questions[200:], tmp_path / "scores.jsonl"
    run(score, calibrated, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", out)
    threshold, lines = stored(calibrated)["questions"]["promise"]["threshold"], read_lines(out)
    for line, plain in zip(lines, model.score(rows, max_new_tokens=3), strict=True):
        assert line["calibrated"]
        assert line["abstained"] == (line["uncertainty"] > threshold)
        assert line["answer"] == plain.answer
    right = [x["answer"] in row["answers"] for x, row in zip(lines, rows, strict=True) if not x["abstained"]]
    assert 0.4 * len(rows) < len(right) < 0.85 * len(rows)
    assert sum(right) > 0.75 * len(right)
    most_unanswerable = sorted(zip(lines, rows, strict=True), key=lambda pair: pair[0]["unanswerable"])[-8:]
    assert not any(row["answers"] for _, row in most_unanswerable)


def test_the_features_are_those_of_a_plain_pass(model, export):
    prompt, reply = reply_to(model, "hello")
    reference, said = Reference(export), reply.readings.tokens.tolist()
    with torch.no_grad():
        output = reference.network(torch.tensor([prompt + said[:-1]]), output_vacuity=True)
    chances = torch.distributions.Categorical(logits=output.logits[0, -len(said) :])
    vacuity = output.vacuity[0, ..., -len(said) :].flatten(0, 1)
    evidence = (1 / vacuity - 1).log()
    features = answer_features(reply.readings, False).float()
    torch.testing.assert_close(features[11:], torch.cat([evidence[:, 0], evidence.mean(1)]), atol=1e-3, rtol=0)
    expected = [-chances.logits.amax(1).mean().item(), chances.entropy().mean().item()]
    assert features[[0, 4]].exp().tolist() == pytest.approx(expected, rel=1e-3)
    starts = {reference.tokenizer.encode(x, add_special_tokens=False)[0] for x in (DECLINE, f" {DECLINE}")}
    starts = [token for token in starts if reference.tokenizer.decode([token]).strip()]
    assert features[9].sigmoid().item() == pytest.approx(max(chances.probs[0, starts].sum().item(), 1e-5), rel=1e-3)


def test_a_model_that_declines_has_abstained(calibrated, model):
    assert DECLINE == UNANSWERABLE
    reply = Reply([" Unanswerable", "."], reply_to(model, "hello")[1].readings, "end")
    for calibration in (None, Export(calibrated).for_questions):
        verdict = on_reply(reply, calibration)
        assert (verdict["answer"], verdict["abstained"], verdict["withheld"]) == (None, True, "Unanswerable.")
    assert verdict["uncertainty"] == 1


def test_generate_does_not_print_a_withheld_answer(calibrated, questions, capsys):
    model = load(calibrated)
    withheld = next(
        row["question"] for row, x in zip(questions, model.score(questions[:20]), strict=False) if x.abstained
    )
    run(generate, calibrated, "--prompt", withheld)
    assert capsys.readouterr().out == "[abstained]\n"
    made = model.generate(withheld)
    assert (made.text, made.tokens, made.abstained) == (None, [], True)
    with pytest.raises(UserError, match="cannot stream"):
        model.stream(withheld)


@pytest.mark.parametrize("flags", [["--system", "Be brief."], ["--raw"], ["--temperature", 1], ["--max-new-tokens", 4]])
def test_other_settings_never_carry_the_promise(calibrated, flags, capsys):
    assert "--uncalibrated" in refused(generate, calibrated, "--prompt", "hello", *flags)
    run(generate, calibrated, "--prompt", "hello", "--uncalibrated", "--json", *flags)
    assert json.loads(capsys.readouterr().out)["calibrated"] is False


def change_one_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][7, 3] += 0.01
    save_file(weights, folder / "model.safetensors")


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["#"], ids["$"] = ids["$"], ids["#"]
    edit(folder / "tokenizer.json", **tokenizer)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (change_one_weight, "the weights changed"),
        (swap_two_tokens, "the tokenizer changed"),
        (lambda x: edit(x / "config.json", rms_norm_eps=1e-3), "rms_norm_eps changed"),
        (lambda x: edit(x / "generation_config.json", eos_token_id=1), "stop tokens changed"),
        (lambda x: (x / "chat_template.jinja").write_text("{{ messages[-1].content }}"), "chat template changed"),
        (lambda x: edit(x / "calibration.json", text=None), "was edited"),
        (lambda x: edit(x / "calibration.json", version=3), "version 3"),
        (lambda x: (x / "calibration.json").write_text("{"), "damaged"),
    ],
)
def test_a_changed_export_is_refused(calibrated_copy, change, complaint):
    change(calibrated_copy)
    assert complaint in refused(generate, calibrated_copy, "--prompt", "hello")
    assert not load(calibrated_copy, uncalibrated=True).generate("hello").calibrated


def test_a_type_counts_only_if_it_rounds_the_weights(calibrated, model, words, tmp_path):
    assert load(calibrated, dtype="bf16").generate("hello").calibrated
    wide = shutil.copytree(calibrated, tmp_path / "wide")
    weights = load_file(wide / "model.safetensors")
    save_file({name: x.float() * 1.001 for name, x in weights.items()}, wide / "model.safetensors")
    run(calibrate, wide, "--data", write_rows(tmp_path / "rows.jsonl", map(words, range(10, 22))), "--no-threshold")
    assert stored(wide)["questions"] is None  # it was made for other weights
    assert "made in float32" in refused(generate, wide, "--prompt", "hello", "--dtype", "bf16")


def test_one_kind_never_changes_the_other_s_type(calibrated_copy, words, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", map(words, range(10, 22)))
    assert "for questions in float32" in refused(
        calibrate, calibrated_copy, "--data", data, "--dtype", "bf16", "--no-threshold"
    )


def test_a_column_judges_the_uncalibrated_answers(calibrated_copy, questions, tmp_path, monkeypatch):
    monkeypatch.setattr("credal_megatron.inference.export.MAX_NEW_TOKENS", 5)
    data = write_rows(tmp_path / "rows.jsonl", [row | {"ok": i % 2} for i, row in enumerate(questions[:20])])
    run(calibrate, calibrated_copy, "--data", data, "--correct", "column:ok", "--no-threshold")
    assert stored(calibrated_copy)["questions"]["max_new_tokens"] == 5


def test_text_unlike_the_rows_is_flagged(calibrated, words):
    *familiar, odd = load(calibrated).score([*map(words, range(70, 90)), "#" * 60])
    assert odd.calibrated
    assert odd.abstained
    assert odd.uncertainty > max(x.uncertainty for x in familiar)
    assert sum(x.abstained for x in familiar) <= 5


def test_a_failed_run_keeps_the_earlier_calibration(calibrated_copy, questions, tmp_path):
    before = {path.name: path.read_bytes() for path in calibrated_copy.iterdir()}
    data = write_rows(tmp_path / "rows.jsonl", [row | {"answers": ["never"]} for row in questions[:40]])
    assert "nothing was stored" in refused(calibrate, calibrated_copy, "--data", data, "--risk", 0.2)
    assert {path.name: path.read_bytes() for path in calibrated_copy.iterdir()} == before


def test_a_twin_with_a_system_message_and_no_risk(twin, questions, tmp_path, capsys):
    folder = shutil.copytree(twin, tmp_path / "twin")
    rows = [row | {"system": "Be brief.", "answers": ["never"]} for row in questions[:20]]
    run(calibrate, folder, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--max-new-tokens", 2, "--json")
    assert {"rows": 20, "promise": None, "unanswerable": False}.items() <= json.loads(capsys.readouterr().out).items()
    made = asdict(load(folder).generate("hello", system="Be brief."))
    assert (made["calibrated"], made["abstained"], made["unanswerable"]) == (True, False, None)
    assert made["uncertainty"] > 0.8
    assert "another system message" in refused(generate, folder, "--prompt", "hello")


ASKED = {"question": "Who?", "answer": "Ann"}


@pytest.mark.parametrize(
    ("rows", "flags", "complaint"),
    [
        ([ASKED | {"question": f"{i}?"} for i in range(30)], ["--risk", 0.1], "at least 32 independent rows"),
        ([ASKED | {"question": f"{i}?", "context": str(i % 3)} for i in range(40)], [], "40 rows in 3 groups"),
        (
            [ASKED | {"question": f"{i}?", "Topic": ["a", "A ", "b"][i % 3]} for i in range(40)],
            ["--group", "topic"],
            "in 2 groups",
        ),
        ([ASKED], ["--group", "topic"], "line 1: no column 'topic'"),
        ([ASKED | {"topic": None}], ["--group", "topic"], "'topic' is empty"),
        ([ASKED, {"question": "Why?"}], [], "line 2: there is no answer"),
        ([{"question": "Who?", "options": ["Ann", "Bo"], "answer": 0}], [], "--correct column:NAME"),
        ([ASKED | {"ok": "maybe"}], ["--correct", "column:ok"], "'ok' holds 'maybe'"),
        ([ASKED, "plain text"], [], "line 2: plain text and questions are mixed"),
        (["plain text"], ["--correct", "exact"], "Leave out --correct"),
        ([""], [], "no rows that can be used"),
        ([], ["--risk", 10], "such as 0.1 for 10%"),
        ([], ["--risk", 0.1, "--confidence", 95], "--confidence"),
        ([], ["--confidence", 0.9], "Set --risk too"),
        *(([], ["--correct", rule], "--correct is") for rule in ("f1", "f1:x", "f1:2", "column:", "exact:1")),
    ],
)
def test_mistakes_are_named_before_the_model_runs(export, tmp_path, monkeypatch, rows, flags, complaint):
    monkeypatch.setattr(calibrating, "load_network", lambda *_: pytest.fail("loaded"))
    assert complaint in refused(calibrate, export, "--data", write_rows(tmp_path / "rows.jsonl", rows), *flags)


def test_verdicts_in_a_spreadsheet(model, tmp_path):
    cells = ["true", "TRUE", " Yes", "1", "1.0", "False", "no", "0"]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["question", "Is OK"], *(["Who?", cell] for cell in cells)])
    labelling = Labelling(correct="column:is ok")
    rows = read_rows(model.export, str(tmp_path / "rows.csv"), labelling)
    assert [row.is_right("anything", labelling) for row in rows] == [True] * 5 + [False] * 3


def test_what_counts_as_right(model, tmp_path):
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Jane Austen"}]
    given = [
        {"question": "Who?", "answers": {"text": ["Austen", "the Jane Austen!"]}},
        {"messages": chat},
        {"question": "Who?", "answer": "Miss Jane Austen"},
        {"question": "Who?", "answers": []},
        {"prompt": "Who?", "completion": "Unanswerable"},
    ]
    data = str(write_rows(tmp_path / "rows.jsonl", [row | {"ok": True} for row in given]))
    for rule, right in {"exact": 2, "f1:0.8": 3, "f1:0.81": 2, "column:ok": 3}.items():
        rows = read_rows(model.export, data, labelling := Labelling(correct=rule))
        assert [row.is_right("jane  austen", labelling) for row in rows] == [True] * right + [False] * (5 - right)
    assert len({tuple(row.encoded.ids) for row in rows}) == 1  # no gold answer reaches the model


def test_a_row_whose_reply_is_rejected_is_skipped(model, tmp_path):
    rows = [{"prompt": "Q", "completion": text, "label": text == "good"} for text in ("bad", "good")]
    [row] = read_rows(model.export, str(write_rows(tmp_path / "rows.jsonl", rows)), Labelling())
    assert row.gold == ["good"]
