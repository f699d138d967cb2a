"""What calibration.json discloses, what calibrating again keeps, and who can read each output."""

import hashlib
import json
import os
import re
import resource
import shutil
import stat
from itertools import compress
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from credal_megatron.commands.explain import explain
from credal_megatron.commands.inference import calibrate, evaluate, score
from credal_megatron.hf.calibration import Calibration, CalibrationError
from credal_megatron.inference import bootstrap, calibrating, load, novelty, plots
from credal_megatron.inference.fitting import split
from credal_megatron.inference.labels import read_rows
from credal_megatron.inference.observations import group_numbers
from credal_megatron.inference.options import Labelling, Target
from tests.inference.commands import refused, run, write_rows

RELEASE_ARCHIVE = Path(__file__).parents[1] / "stored/releases/f44ba32.tar.xz"


@pytest.fixture(autouse=True)
def skip_slow_report_steps(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 10)
    monkeypatch.setattr(plots.Figure, "savefig", lambda _, path, **__: path.touch())


@pytest.fixture
def released_export(tmp_path):
    shutil.unpack_archive(RELEASE_ARCHIVE, tmp_path / "release", filter="data")
    return tmp_path / "release/exports/chat"


def read_calibration(export_directory):
    return json.loads((export_directory / "calibration.json").read_text())


def list_digests(calibration):
    """Return the hexadecimal strings of 3 or more digits, outside the checksum and the model's fingerprint."""
    return re.findall(r'"([0-9a-f]{3,})"', json.dumps([calibration["questions"], calibration["text"]]))


def run_evaluate(export_directory, data_path, output_directory, *flags):
    run(evaluate, export_directory, "--data", data_path, "--out", output_directory, *flags)
    return json.loads((output_directory / "report.json").read_text())


def test_no_digest_of_a_row_or_a_system_message_is_exported(export, questions, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    directory = shutil.copytree(export, tmp_path / "export")
    rows = [row | {"system": "Ward 7", "patient": index % 12} for index, row in enumerate(questions[:24])]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run(calibrate, directory, "--data", data, "--group", "patient", "--max-new-tokens", 1)
    assert list_digests(read_calibration(directory)) == []
    assert set(os.listdir(directory)) == {*os.listdir(export), "calibration.json"}
    (record_path,) = (tmp_path / "state").rglob("*.json")
    assert stat.S_IMODE(record_path.stat().st_mode) == 0o600

    report = run_evaluate(directory, data, tmp_path / "inherited")
    assert (report["group"], report["groups"], report["calibration_overlap"]) == ("patient", 12, 24)
    record_path.unlink()
    report = run_evaluate(directory, data, tmp_path / "overridden", "--group", "")
    assert (report["group"], report["groups"], report["calibration_overlap"]) == (None, 24, None)
    assert "calibrated with --group patient" in report["warnings"][0]


def test_saving_a_released_model_drops_its_row_digests(released_export, tmp_path):
    (released_export / "calibration.json").chmod(0o600)
    model, tokenizer = (x.from_pretrained(released_export) for x in (AutoModelForCausalLM, AutoTokenizer))
    model.save_pretrained(tmp_path / "saved")
    assert len(list_digests(read_calibration(released_export))) > 100
    assert set(list_digests(read_calibration(tmp_path / "saved"))) == {hashlib.sha256(b"[]").hexdigest()}
    assert stat.S_IMODE((tmp_path / "saved/calibration.json").stat().st_mode) == 0o600

    expected = model.answer(tokenizer, ["hello"])
    assert expected[0]["calibrated"]
    saved_model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    saved_model.generation_config.repetition_penalty = 0.01  # the release did not apply it
    with pytest.warns(UserWarning, match="fitted without repetition_penalty"):
        assert saved_model.answer(tokenizer, ["hello"]) == expected
    model.config.length_exponent = 1.0
    with pytest.raises(CalibrationError, match="length_exponent changed"):
        model.answer(tokenizer, ["hello"])


def test_calibrating_a_released_export_updates_its_code(released_export, export, words, tmp_path):
    expected_readout = read_calibration(released_export)["questions"]["error"]
    data = write_rows(tmp_path / "rows.jsonl", map(words, range(3, 15)))
    run(calibrate, released_export, "--data", data, "--no-threshold")
    calibration = read_calibration(released_export)
    assert (calibration["questions"]["error"], len(list_digests(calibration))) == (expected_readout, 1)
    assert all((released_export / path.name).read_bytes() == path.read_bytes() for path in export.glob("*.py"))
    report = run_evaluate(released_export, tmp_path / "release/rows/chat.evaluate.jsonl", tmp_path / "report")
    assert report["calibration_overlap"] == 12


def test_a_threshold_is_removed_only_on_request(calibrated_copy, questions, tmp_path):
    original = read_calibration(calibrated_copy)
    small_data = write_rows(tmp_path / "small.jsonl", questions[:12])
    assert "risk of 0.2" in refused(calibrate, calibrated_copy, "--data", small_data)
    run(calibrate, calibrated_copy, "--data", write_rows(tmp_path / "rows.jsonl", questions[100:]))
    promise = read_calibration(calibrated_copy)["questions"]["promise"]
    assert (promise["risk"], promise["confidence"]) == (0.2, 0.9)
    assert promise["threshold"] != original["questions"]["promise"]["threshold"]

    path = calibrated_copy / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"suppress_tokens": [70]}))
    run(calibrate, calibrated_copy, "--data", small_data, "--no-threshold")
    calibration = read_calibration(calibrated_copy)
    assert (calibration["questions"]["promise"], calibration["text"]) == (None, original["text"])


@pytest.mark.parametrize(
    ("changes", "expected_message"), [({"version": 99}, "version 99"), ({"dtype": "x"}, "edited"), (None, "damaged")]
)
def test_an_unreadable_calibration_is_not_overwritten(
    calibrated_copy, tmp_path, monkeypatch, changes, expected_message
):
    monkeypatch.setattr(calibrating, "load_network", lambda *_: pytest.fail("loaded"))
    content = json.dumps(read_calibration(calibrated_copy) | changes) if changes else "{"
    (calibrated_copy / "calibration.json").write_text(content)
    data = write_rows(tmp_path / "rows.jsonl", [f"text {index}" for index in range(12)])
    assert expected_message in refused(calibrate, calibrated_copy, "--data", data)
    assert (calibrated_copy / "calibration.json").read_text() == content


def test_a_later_config_field_must_have_its_default():
    calibration = Calibration({}, "float32")
    assert calibration.changes({"config's length_exponent": 0, "config's qk_norm": True}) == ["config's qk_norm"]


def test_prompts_unlike_the_calibration_s_are_marked_and_withheld(calibrated, questions):
    outliers = ["#" * 60, "Q" * 30]
    prompts = [*outliers, *(row["question"] for row in questions[200:])]
    model, tokenizer = (x.from_pretrained(calibrated) for x in (AutoModelForCausalLM, AutoTokenizer))
    scores = list(map(vars, load(calibrated).score({"prompt": prompt} for prompt in prompts)))
    for result in (*scores[:2], *model.float().answer(tokenizer, outliers)):
        assert (result["out_of_distribution"], result["calibrated"], result["abstained"]) == (True, False, True)
    assert sum(result["out_of_distribution"] for result in scores[2:]) <= 2


def test_the_threshold_is_tested_on_the_answers_that_score_gives(export, questions, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(novelty, "_OUTLIER_RATE", 0.2)  # so that many of the threshold's rows are outliers
    directory, rows = shutil.copytree(export, tmp_path / "export"), questions[:80]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run(calibrate, directory, "--data", data, "--risk", 0.6, "--max-new-tokens", 3, "--json")
    summary, model = json.loads(capsys.readouterr().out), load(directory)
    is_held_out = ~split(group_numbers(read_rows(model.export, str(data), Labelling())), Target(0.6)).fitting
    held_out_rows = list(compress(rows, is_held_out))
    scores = model.score(held_out_rows)
    assert any(x.out_of_distribution for x in scores)
    is_error = [x.answer not in row["answers"] for x, row in zip(scores, held_out_rows, strict=True) if not x.abstained]
    assert [summary["coverage"], summary["observed_risk"]] == pytest.approx(
        [len(is_error) / len(scores), fmean(is_error)]
    )


def test_outputs_are_as_private_as_the_input_and_the_replaced_file(export, tmp_path):
    directory = shutil.copytree(export, tmp_path / "export")
    data = write_rows(tmp_path / "rows.jsonl", [f"text {index}" for index in range(10)])
    for mode in (0o600, 0o644):  # the second pass replaces the private files of the first
        data.chmod(mode)
        run(score, directory, "--data", data, "--out", tmp_path / "scores.jsonl")
        run(calibrate, directory, "--data", data)
    data.chmod(0o600)
    run(evaluate, directory, "--data", data, "--out", tmp_path / "report")
    run(explain, directory, "--data", data, "--out", tmp_path / "explanations", "--budget", 8)
    paths = [tmp_path / "scores.jsonl", directory / "calibration.json"]
    paths += [*(tmp_path / "report").iterdir(), *(tmp_path / "explanations").iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600] * 8


def test_a_failed_write_in_explain_gives_a_one_line_error(export, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ["some text"] * 5)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        message = refused(explain, export, "--data", data, "--out", tmp_path / "out", "--budget", 8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message
