"""Stopping and going on: bit for bit on one layout, and within rounding on any other."""

import shutil
from functools import partial

import pytest
import torch
import yaml

from tests.runs import assert_identical, signal_after, write_documents

# 31 samples make an epoch, so step 5 of 8 samples ends inside the second.
LONG = {"train__steps": 7, "objective__vacuity": "error"}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        pytest.param(2, {"train__precision": "bf16"}, marks=pytest.mark.gpu_check),
        (2, {"parallel__zero": 3, "train__precision": "bf16"}),
        (2, {"parallel__zero": 3, "parallel__offload": True, "checkpoint__overlap": False}),
        (4, {"parallel__pipeline": 2, "parallel__zero": 2, "parallel__offload": True, "train__precision": "bf16"}),
        (4, {"parallel__pipeline": 2, "parallel__tensor": 2}),
    ],
)
def test_sigterm_saves_and_the_same_command_continues_bit_for_bit(new_run, ranks, layout):
    settings = LONG | layout | {"model__layers": 2, "train__micro_batch_size": 2}
    whole, stopped = new_run("whole", **settings), new_run("stopped", **settings)
    whole.train(ranks)
    stopped.train(ranks, partial(signal_after, 5, ranks - 1))
    assert stopped.checkpoints() == ["step-00000005"]
    assert "Resuming from step 5" in stopped.train(ranks).log
    assert_identical(stopped, whole)


@pytest.mark.gpu_check
def test_bit_for_bit_at_a_length_where_gpu_kernels_split_their_sums(new_run, tmp_path):
    settings = {"data__train": write_documents(tmp_path / "long", [1500, 700] * 9), "train__seq_length": 2048}
    settings |= {"train__global_batch_size": 2, "train__precision": "native", "train__deterministic": True}
    whole, stopped = new_run("whole", **settings), new_run("stopped", **settings)
    whole.train()
    stopped.train(patch=partial(signal_after, 2))
    stopped.train()
    assert_identical(stopped, whole)


def test_every_step_on_a_different_layout(new_run):
    whole, moved = new_run("whole", **LONG), new_run("moved", **LONG)
    whole.train()
    layouts = [
        (4, {"parallel__tensor": 2, "parallel__pipeline": 2}),
        (4, {"parallel__zero": 3, "train__micro_batch_size": 2}),
        (3, {"parallel__context": 3, "parallel__zero": 2}),
        (4, {"parallel__pipeline": 2, "parallel__interleave": 2, "parallel__offload": True}),
        (4, {"parallel__tensor": 2, "parallel__zero": 3}),
        (3, {"parallel__pipeline": 3}),
        (1, {}),
    ]
    for step, (ranks, layout) in enumerate(layouts, 1):
        moved.train(ranks, partial(signal_after, step), **layout)
    assert moved.column("tokens") == whole.column("tokens")
    assert moved.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    found = moved.state()
    for key, expected in whole.state().items():
        assert (found[key] - expected).norm() <= 1e-4 * expected.norm(), key


def test_the_time_limit(new_run):
    run = new_run(run__time_limit_minutes=1e-6)
    assert "time limit" in run.train(2).log
    assert (run.column("step"), run.checkpoints()) == ([1], ["step-00000001"])


def test_a_finished_run_is_left_alone_until_it_is_given_more_steps(new_run):
    run = new_run(checkpoint__every=1, checkpoint__keep=2)
    run.train()
    before = {path: path.read_bytes() for path in run.folder.rglob("[!.]*") if path.is_file()}
    assert "already at step 4" in run.train(train__steps=3).log
    assert before == {path: path.read_bytes() for path in run.folder.rglob("[!.]*") if path.is_file()}
    assert "train.steps was 4 and is now 5" in run.train(train__steps=5).log
    assert run.column("step") == [1, 2, 3, 4, 5]
    assert run.checkpoints() == ["step-00000004", "step-00000005"]


def test_a_run_is_not_resumed_as_something_else(new_run, tmp_path):
    run = new_run()
    run.train()
    run.refuses("model.layers 4, not 2", model__layers=2)
    run.refuses("model.attention credal, not softmax", model__attention="softmax")
    run.refuses("model.init_from None, not", model__init_from=tmp_path)
    run.refuses("run.seed 0, not 1", run__seed=1)
    run.refuses("a different data.train", data__train=write_documents(tmp_path / "other", [999]))
    assert run.column("step") == [1, 2, 3, 4]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["layers"] == 4


def test_a_run_keeps_its_tokenizer(new_run, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(str(i**3) for i in range(3000)))
    settings = {"data__train": text, "model__vocab_size": None, "train__steps": 1}
    run, other = new_run(**settings), new_run("other", **settings | {"data__train": None})
    run.train()
    other.train()
    run.refuses("a different tokenizer", data__tokenizer=other.folder / "tokenizer")
    shutil.rmtree(tmp_path / ".credal_cache")
    log = run.train(train__steps=2).log
    assert "Resuming from step 1" in log
    assert "Trained a tokenizer" not in log


def test_a_new_run_from_anothers_weights(new_run):
    first = new_run("first")
    first.train()
    second = new_run("second", model__init_from=first.folder, train__steps=1, train__lr=1e-12, run__seed=5)
    second.refuses("model.layers 4, not 3", model__layers=3)
    second.train(2, parallel__tensor=2)
    assert second.column("step") == [1]
    torch.testing.assert_close(second.state(["weight"]), first.state(["weight"]), rtol=0, atol=1e-9)


def test_a_run_keeps_its_objective_unless_told_otherwise(new_run):
    def terms(run):
        return yaml.safe_load((run.folder / "config.yaml").read_text())["objective"]["vacuity"]

    default, plain = new_run("default", train__steps=1), new_run("plain", train__steps=1)
    default.train()
    plain.train(objective__vacuity="none")
    plain.train(train__steps=2)
    assert (terms(default), terms(plain)) == (["wrong_token", "contrast"], "none")
    assert ("vacuity_loss" in default.metrics()[-1], "vacuity_loss" in plain.metrics()[-1]) == (True, False)
