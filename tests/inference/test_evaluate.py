import json
import math
import shutil

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from credal_megatron.commands.explain import explain
from credal_megatron.commands.inference import calibrate, evaluate, score
from credal_megatron.hf.replies import Reply
from credal_megatron.inference import bootstrap, metrics, plots
from credal_megatron.inference.grading import exact_match, f1
from tests.inference.commands import read_lines, refused, run, write_rows


@pytest.fixture
def evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 40)

    def report(folder, rows, *flags):
        run(evaluate, folder, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "out", *flags)
        found = json.loads((tmp_path / "out/report.json").read_text(), parse_constant=pytest.fail)
        return found, read_lines(tmp_path / "out/scores.jsonl")

    return report


def test_auroc_and_reliability_equal_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.integers(40, size=300) / 41 + 0.001  # with ties
    bad = rng.random(300) < scores**2
    assert metrics.auroc(scores, bad) == pytest.approx(roc_auc_score(bad, scores))
    observed, predicted = calibration_curve(bad, scores, n_bins=10)
    np.testing.assert_allclose(metrics.reliability(scores, bad)[1:], [predicted, observed])


def test_the_other_metrics_by_hand():
    scores, bad = np.array([1.0, 0.0, 0.5, 0.5]), np.array([True, False, True, False])
    ranking = metrics.Ranking(3 * metrics.ranks(scores), bad)  # a draw of rows leaves gaps in the ranks
    assert ranking.risks == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])
    assert metrics.risks_at(scores, bad, np.array([5, 50, 55, 100])) == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])
    assert ranking.prediction_rejection_ratio == pytest.approx((24 - 13) / (24 - 10))
    assert metrics.Ranking(np.zeros(4, int), bad).prediction_rejection_ratio == 0
    assert metrics.calibration_error(np.array([1.0, 0.9, 0.2, 0.25]), bad) == pytest.approx((0.9 + 0.55) / 4)


def test_answers_are_compared_as_in_squad():
    assert exact_match(" The  U.S. army", ["navy", "us Army"])
    assert not exact_match("the", ["A"])
    assert f1("a cat cat sat", ["dog", "the cat sat down there"]) == pytest.approx(4 / 7)
    assert f1("", ["dog"]) == 0
    assert exact_match("$1,000.", ["1000"])
    assert exact_match("No.5, well-known", ["no5 wellknown"])
    different = ["5", "-5", ".5", "-.5", "15", "1.5", "1/5", "1:5", "C", "C++", "C#"]
    assert all(exact_match(a, [b]) == (a == b) for a in different for b in different)


@pytest.mark.parametrize(
    "answers",
    [
        ["x < 5", "x > 5", "x ≤ 5", "x = 5", "x != 5", "x 5"],
        ["5", "5%", "-$5", "1e-3", "1e3", "3,5", "35", "3*5", "3 - 5", "3 + 5", "3⁵", "1½", "11/2"],
        ["B", "B-", "B+", "-B", "B*", "A, B", "A and B", "and B", "vitamin A", "vitamin", "m/s", "ms"],
        ["(1+2)*3", "1+2*3", "[0, 1)", "(0, 1)", "f'(x)", "f(x)", "x-y", "xy"],
        [r"\frac{1}{23}", r"\frac{12}{3}", r"\sqrt{2}+1", r"\sqrt{2+1}", r"(0,\infty)", r"[0,\infty)"],
        ["sin(x)+1", "sin(x+1)", "pi/2", "pi*2", "5!", "5", "5.01", "50"],
    ],
)
def test_marks_that_carry_meaning_distinguish_answers(answers):
    assert [(a, b) for a in answers for b in answers if a != b and exact_match(a, [b])] == []


@pytest.mark.parametrize(
    "answers",
    [
        ["D'Arc", "d\u2019Arc", "«D\u00b4Arc»", "**D'Arc**", "- D'Arc"],
        ["Zoë", "Zoe\u0308", "ZOË。", "Zo\u200bë"],
        ["-7 - 2", "\u22127\u20132", "-\uff17-\uff12"],
        ["18", "18.0", "$18.00."],
        ["1+2", "**1+2**", "$1 + 2$"],
        ["x² ≥ 4", "x^2>=4"],
        ["a U.S. T-shirt", "the US Tshirt"],
    ],
)
def test_typography_does_not_distinguish_answers(answers):
    assert [answer for answer in answers if not exact_match(answer, answers[:1])] == []


def test_each_score_has_its_own_auroc_for_unanswerable_questions(export, questions, evaluated, monkeypatch):
    monkeypatch.setattr(plots.Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr(Reply, "declined", property(lambda reply: reply.prompt_length % 2 == 0))
    report, lines = evaluated(export, questions[:40], "--max-new-tokens", 3)
    labels = [not row["answers"] for row in questions[:40]]
    baseline_auroc = roc_auc_score(labels, [line["decline_probability"] for line in lines])
    assert report["unanswerable_baseline"] == "decline_probability"
    for name, sign in {"decline_probability": 1, "max_probability": -1, "entropy": 1, "vacuity": 1}.items():
        expected = roc_auc_score(labels, [sign * line[name] for line in lines])
        actual = [report["unanswerable"][name][metric]["value"] for metric in ("auroc", "auroc_gain")]
        assert actual == pytest.approx([expected, expected - baseline_auroc])


def test_every_command_reports_skipped_rows_and_unused_columns(export, questions, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 10)
    monkeypatch.setattr(plots.Figure, "savefig", lambda *_, **__: None)
    rows = [*questions[:10], *({"question": "#" * length, "answer": "a"} for length in (100, 200))]
    data = write_rows(tmp_path / "rows.jsonl", [row | {"annotator": "x"} for row in rows])
    directory = shutil.copytree(export, tmp_path / "export")
    cause = "its tokens leave no room to answer in a context of 96"
    flags_by_command = {score: ["--out", "s.jsonl"], evaluate: ["--out", "e"], explain: ["--out", "x", "--budget", 8]}
    monkeypatch.chdir(tmp_path)
    for command, flags in (flags_by_command | {calibrate: []}).items():
        run(command, directory, "--data", data, "--max-new-tokens", 1, "--json", *flags)
        result = json.loads(capsys.readouterr().out)
        assert (result["skipped"], result["skipped_by_cause"]) == (2, {cause: 2})
        assert result["unused_columns"] == ["annotator"]
        shutil.rmtree("e", ignore_errors=True)
        run(command, directory, "--data", data, "--max-new-tokens", 1, *flags)
        output = capsys.readouterr().out
        assert f"Skipped rows: 2 ({cause})" in output
        assert "Unused columns: 'annotator'" in output


def test_file_names_stay_distinct_and_stay_text(export, tmp_path, evaluated, monkeypatch, capsys):
    monkeypatch.setattr(plots.Figure, "savefig", lambda *_, **__: None)
    (tmp_path / "other").mkdir()
    names = ["rows.jsonl", "[red]\x1b[2J.jsonl"]
    flags = [f"--foreign={write_rows(tmp_path / 'other' / name, ['more text', ''])}" for name in names]
    report, _ = evaluated(export, ["some text"], *flags)
    assert {name: x["skipped"] for name, x in report["foreign"].items()} == {"rows.jsonl (2)": 1, names[1]: 1}
    output = capsys.readouterr().out
    assert "Finding [red]\\x1b[2J.jsonl" in output
    assert "\x1b" not in output


def test_other_questions_from_the_calibration_s_groups_are_pointed_out(
    calibrated_copy, questions, evaluated, tmp_path, monkeypatch
):
    monkeypatch.setattr(plots.Figure, "savefig", lambda *_, **__: None)
    rows = [row | {"topic": number % 12} for number, row in enumerate(questions[:30])]
    run(
        calibrate,
        calibrated_copy,
        "--data",
        write_rows(tmp_path / "own.jsonl", rows[:24]),
        "--group",
        "topic",
        "--no-threshold",
    )
    assert "at least 6 of these rows" in evaluated(calibrated_copy, rows[24:])[0]["warnings"][0]


@pytest.mark.parametrize("copies", [1, 5])
def test_an_interval_is_as_wide_as_its_groups_are_few(copies):
    values = np.random.default_rng(0).normal(size=200)
    estimate = bootstrap.Bootstrap(np.arange(200).repeat(copies), seed=1)
    found = estimate(metrics.mean, values.repeat(copies))
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.1)
    assert found == estimate(metrics.mean, values.repeat(copies))


def test_the_report_on_questions_follows_from_its_rows(calibrated, questions, evaluated, tmp_path, capsys):
    rows = questions[190:]
    report, lines = evaluated(calibrated, rows, "--json")
    assert json.loads(capsys.readouterr().out) == report
    assert "at least 10 of these rows" in report["warnings"][0]
    wrong = [x["answer"] not in row["answers"] for x, row in zip(lines, rows, strict=True)]
    assert [x["wrong"] for x in lines] == wrong
    assert report["quality"]["exact_match"]["value"] == pytest.approx(1 - np.mean(wrong))
    given = [x["wrong"] for x in lines if not x["abstained"]]
    found = [report["abstention"][name]["value"] for name in ("risk", "coverage")]
    assert found == pytest.approx([np.mean(given), len(given) / len(rows)])
    for name, sign in {"uncertainty": 1, "max_probability": -1, "entropy": 1, "vacuity": 1}.items():
        auroc = report["errors"][name]["auroc"]
        assert auroc["value"] == pytest.approx(roc_auc_score(wrong, [sign * x[name] for x in lines]))
        assert auroc["low"] <= auroc["value"] <= auroc["high"]
        assert (report["errors"][name]["calibration_error"]["value"] is None) == (name in ("entropy", "vacuity"))
    expected = roc_auc_score([not row["answers"] for row in rows], [x["unanswerable"] for x in lines])
    assert report["unanswerable"]["unanswerable"]["auroc"]["value"] == pytest.approx(expected)
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"risk_coverage.png", "reliability.png"}


def test_the_report_on_text_follows_from_its_rows(calibrated, model, words, evaluated, tmp_path, capsys):
    own = [words(count) for count in (3, 5, 80, 90)]
    other = write_rows(tmp_path / "other.jsonl", ["#" * 30, words(4), "HELLO"])
    report, lines = evaluated(calibrated, own, "--foreign", other)
    plain = model.score(own)
    surprise = -sum(x.scored_tokens * math.log(1 - x.uncertainty) for x in plain) / sum(x.scored_tokens for x in plain)
    assert report["quality"]["perplexity"]["value"] == pytest.approx(math.exp(surprise), rel=1e-4)
    for name in ("uncertainty", "entropy", "perplexity"):
        expected = roc_auc_score([0] * 4 + [1] * 3, [x[name] for x in lines])
        assert report["foreign"]["other.jsonl"]["scores"][name]["auroc"]["value"] == pytest.approx(expected)
    assert report["warnings"] == []
    assert str(tmp_path) not in json.dumps([report, lines])
    assert "max probability" in capsys.readouterr().out


@pytest.mark.parametrize(("count", "right"), [(1, True), (5, True), (5, False)])
def test_degenerate_rows_give_nulls_with_a_reason(twin, questions, evaluated, monkeypatch, count, right):
    monkeypatch.setattr(plots.Figure, "savefig", lambda *_, **__: None)
    rows = [{"question": row["question"], "ok": right} for row in questions[:count]]
    report, _ = evaluated(twin, rows, "--correct", "column:ok", "--max-new-tokens", 2)
    assert list(report["errors"]) == ["uncertainty", "max_probability", "entropy"]
    figures = report["errors"]["uncertainty"]
    for found in (figures["auroc"], figures["prediction_rejection_ratio"], figures["calibration_error"]):
        assert found["value"] is None
        assert found["reason"]
    risk = report["abstention"]["risk"]
    assert (risk["value"], risk["low"] is None) == (1 - right, count == 1)


def test_declining_is_right_for_quality_and_no_answer_for_risk(export, questions, evaluated, monkeypatch):
    monkeypatch.setattr(Reply, "declined", True)
    rows = [row | {"answers": gold} for row, gold in zip(questions, [[], ["a"], [], []], strict=False)]
    report, _ = evaluated(export, rows, "--max-new-tokens", 1)
    assert report["quality"]["exact_match"]["value"] == report["quality"]["f1"]["value"] == 0.75
    assert (report["abstention"]["coverage"]["value"], report["abstention"]["risk"]["value"]) == (0, None)


def test_a_refusal_leaves_no_folder(export, questions, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", questions[:3])
    assert "--foreign" in refused(evaluate, export, "--data", data, "--out", tmp_path / "out", "--foreign", data)
    assert "not an empty folder" in refused(evaluate, export, "--data", data, "--out", tmp_path)
    assert list(tmp_path.iterdir()) == [data]
