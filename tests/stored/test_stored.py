"""Files that earlier releases wrote still open, and give the numbers that those releases computed. See README.md.

These tests use only the `credal` command and documented Python names.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import credal_megatron.hf  # noqa: F401
from credal_megatron.checkpoint.format import Checkpoint
from credal_megatron.cli import main
from credal_megatron.inference import load
from tests.ranks import run_ranks
from tests.stored import transformers_outputs
from tests.stored.files import read_jsonl, summarize_weights


def read_expected(archive_path):
    with tarfile.open(archive_path) as archive:
        return json.load(archive.extractfile("expected.json"))


ARCHIVES = {path.name.partition(".")[0]: path for path in sorted(Path(__file__).parent.glob("releases/*.tar.xz"))}
EXPECTED = {release: read_expected(path) for release, path in ARCHIVES.items()}
RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-5
TIMEOUT_SECONDS = 300

ONE_RANK = (1, {"tensor": 1, "pipeline": 1, "context": 1, "zero": 1})
TWO_RANKS = (2, {"tensor": 2, "pipeline": 1, "context": 1, "zero": 2})


def list_cases(section):
    return [(release, name) for release, expected in EXPECTED.items() for name in expected[section]]


@pytest.fixture
def release_directory(release, tmp_path):
    shutil.unpack_archive(ARCHIVES[release], tmp_path / release, filter="data")
    return tmp_path / release


def assert_matches(actual, expected, location="result"):
    """Floats agree within the tolerances, and other values exactly. `actual` may have keys that were added later."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=RELATIVE_TOLERANCE, abs=ABSOLUTE_TOLERANCE), location
    else:
        assert actual == expected, location


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def run_command_on_rank(working_directory, arguments):
    os.chdir(working_directory)  # A stored config.yaml has relative paths.
    sys.exit(main(arguments))


def run_training(release_directory, case, rank_count=1, flags=()):
    """Run the command that `case` records, and return the rows of its metrics.jsonl."""
    run_ranks(rank_count, run_command_on_rank, release_directory, [*case["arguments"], *flags])
    return read_jsonl(release_directory / case["run_directory"] / "metrics.jsonl")


def run_score(release_directory, name, *flags):
    data_path, output_path = release_directory / f"rows/{name}.score.jsonl", release_directory / "scores.jsonl"
    export_directory = release_directory / "exports" / name
    run_command("score", export_directory, "--data", data_path, "--out", output_path, "--device", "cpu", *flags)
    return read_jsonl(output_path)


def test_the_released_formats_are_stored():
    """The other tests are parametrized by archive, and would be skipped if one were missing."""
    assert EXPECTED.keys() >= {"4636116", "f44ba32"}


@pytest.mark.parametrize("release", EXPECTED)
def test_stored_tokenizer_gives_the_stored_tokens(release_directory):
    stored_directory, output_directory = release_directory / "prepared", release_directory / "output"
    corpus_path = release_directory / "rows/corpus.jsonl"
    run_command("prepare", corpus_path, "--tokenizer", stored_directory, "--out", output_directory)
    for name in ("tokens.bin", "tokens.idx"):
        assert (output_directory / name).read_bytes() == (stored_directory / name).read_bytes()
    expected_manifest = json.loads((stored_directory / "prepared.json").read_text())
    del expected_manifest["sources"]  # Here it is an absolute path.
    assert_matches(json.loads((output_directory / "prepared.json").read_text()), expected_manifest)


@pytest.mark.parametrize(("release", "name"), list_cases("new_runs"))
def test_new_run_from_stored_weights_and_data_gives_the_same_metrics(release, name, release_directory):
    case = EXPECTED[release]["new_runs"][name]
    assert_matches(run_training(release_directory, case), case["metrics"])


@pytest.mark.parametrize(
    ("release", "name", "rank_count", "layout"),
    [(release, name, *ONE_RANK) for release, name in list_cases("continuations")]
    + [(release, "pretrain", *TWO_RANKS) for release in EXPECTED],
)
def test_resumed_run_gives_the_same_metrics(release, name, rank_count, layout, release_directory):
    """Several ranks wrote each `pretrain` checkpoint, in a layout other than these."""
    case = EXPECTED[release]["continuations"][name]
    stored_rows = read_jsonl(release_directory / case["run_directory"] / "metrics.jsonl")
    flags = [f"--parallel.{key}={value}" for key, value in layout.items()]
    rows = run_training(release_directory, case, rank_count, flags)
    # A run that restarted from step 1 would have rewritten these rows, with other timings.
    assert rows[: len(stored_rows)] == stored_rows
    assert_matches(rows[len(stored_rows) :], case["metrics"])


@pytest.mark.parametrize(("release", "name"), list_cases("weights"))
def test_checkpoint_reader_gives_the_same_weights(release, name, release_directory):
    actual = summarize_weights(Checkpoint(release_directory / name))
    assert_matches(actual, EXPECTED[release]["weights"][name])


@pytest.mark.parametrize("release", EXPECTED)
def test_exported_pretraining_run_gives_the_stored_validation_metrics(release_directory):
    """The reference is metrics.jsonl, because a release without `credal export` has no logits to store."""
    run_directory, export_directory = release_directory / "runs/pretrain", release_directory / "export"
    run_command("export", run_directory, "--out", export_directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(export_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
    [document] = read_jsonl(release_directory / "rows/validation.jsonl")
    token_ids = torch.tensor([*tokenizer(document["text"]).input_ids, tokenizer.eos_token_id])
    seq_length = yaml.safe_load((run_directory / "config.yaml").read_text())["train"]["seq_length"]

    with torch.no_grad():
        outputs = [model(window[None], output_vacuity=True) for window in token_ids[:-1].split(seq_length)]
    logits = torch.cat([output.logits[0] for output in outputs])
    actual = {
        "validation_loss": torch.nn.functional.cross_entropy(logits, token_ids[1:]).item(),
        "validation_vacuity": torch.cat([output.vacuity for output in outputs], -1).mean().item(),
        "validation_log_alpha0": torch.cat([output.log_alpha0 for output in outputs], -1).mean().item(),
    }
    last_row = read_jsonl(run_directory / "metrics.jsonl")[-1]
    assert_matches(actual, {key: last_row[key] for key in actual})


@pytest.mark.parametrize(("release", "name"), list_cases("exports"))
def test_exported_finetuning_run_gives_the_same_outputs(release, name, release_directory):
    export_directory = release_directory / "exports" / name
    shutil.rmtree(export_directory)
    run_command("export", release_directory / "runs" / name, "--out", export_directory)
    expected = EXPECTED[release]["exports"][name]
    outputs = transformers_outputs.compute_outputs(export_directory, trust_remote_code=False)
    assert_matches(outputs["forward"], expected["transformers"]["forward"])
    assert_matches(run_score(release_directory, name, *expected["uncalibrated_flags"]), expected["uncalibrated_scores"])


@pytest.mark.parametrize(("release", "name"), list_cases("exports"))
def test_score_command_gives_the_same_scores(release, name, release_directory):
    expected = EXPECTED[release]["exports"][name]
    assert_matches(run_score(release_directory, name), expected["calibrated_scores"])
    assert_matches(run_score(release_directory, name, *expected["uncalibrated_flags"]), expected["uncalibrated_scores"])


@pytest.mark.parametrize(("release", "name"), list_cases("exports"))
def test_inference_load_gives_the_same_scores(release, name, release_directory):
    model = load(release_directory / "exports" / name, device="cpu")
    scores = model.score(read_jsonl(release_directory / f"rows/{name}.score.jsonl"))
    expected_scores = EXPECTED[release]["exports"][name]["calibrated_scores"]
    actual_scores = [{field: getattr(score, field) for field in expected_scores[0]} for score in scores]
    assert_matches(actual_scores, expected_scores)


@pytest.mark.parametrize(("release", "name"), list_cases("exports"))
def test_installed_classes_give_the_same_outputs(release, name, release_directory):
    outputs = transformers_outputs.compute_outputs(release_directory / "exports" / name, trust_remote_code=False)
    assert_matches(outputs, EXPECTED[release]["exports"][name]["transformers"])


@pytest.mark.parametrize("release", [release for release, expected in EXPECTED.items() if expected["exports"]])
def test_remote_code_gives_the_same_outputs(release, release_directory):
    """One process runs all the exports, because importing transformers takes most of the time."""
    expected = {f"exports/{name}": case["transformers"] for name, case in EXPECTED[release]["exports"].items()}
    environment = os.environ | {"HF_MODULES_CACHE": str(release_directory / "modules"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, transformers_outputs.__file__, *expected]
    stdout = subprocess.check_output(command, cwd=release_directory, env=environment, timeout=TIMEOUT_SECONDS)
    assert_matches(json.loads(stdout), expected)


@pytest.mark.parametrize(("release", "name"), list_cases("exports"))
def test_evaluate_command_recognizes_the_calibration_rows(release, name, release_directory):
    """Only `credal evaluate` reads the keys `seen`, `correct` and `together` of calibration.json."""
    data_path, output_directory = release_directory / f"rows/{name}.evaluate.jsonl", release_directory / "report"
    export_directory = release_directory / "exports" / name
    run_command("evaluate", export_directory, "--data", data_path, "--out", output_directory, "--device", "cpu")
    expected = EXPECTED[release]["exports"][name]["evaluation"]
    warnings = json.loads((output_directory / "report.json").read_text())["warnings"]
    assert len(warnings) == expected["warning_count"] > 0
    assert_matches(read_jsonl(output_directory / "scores.jsonl"), expected["scores"])


def change_weights(model, tokenizer):
    model.get_input_embeddings().weight.data[5, 0] += 0.01


def change_config(model, tokenizer):
    model.config.rms_norm_eps *= 2


def change_tokenizer(model, tokenizer):
    tokenizer.add_tokens(["<new>"])


def change_chat_template(model, tokenizer):
    tokenizer.chat_template += " "


def change_stop_tokens(model, tokenizer):
    model.generation_config.eos_token_id = [5]


@pytest.mark.parametrize("release", [release for release, name in list_cases("exports") if name == "chat"])
@pytest.mark.parametrize(
    ("apply_change", "expected_message"),
    [
        (change_weights, "weights"),
        (change_config, "rms_norm_eps"),
        (change_tokenizer, "tokenizer"),
        (change_chat_template, "chat template"),
        (change_stop_tokens, "stop tokens"),
    ],
)
def test_stored_fingerprint_rejects_a_changed_model(apply_change, expected_message, release_directory):
    """A key that the stored fingerprint lacks is not compared, so renaming one would disable its check."""
    export_directory = release_directory / "exports/chat"
    model, tokenizer = transformers_outputs.load_export(export_directory, trust_remote_code=False)
    apply_change(model, tokenizer)
    with pytest.raises(ValueError, match=expected_message):
        model.answer(tokenizer, transformers_outputs.read_prompts(export_directory))
