"""No failure loses work, or lets a bad number reach the weights."""

import os
import random
import resource
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from credal_megatron.checkpoint.format import Part
from credal_megatron.checkpoint.store import CheckpointStore
from credal_megatron.mcore.model import LanguageModel
from credal_megatron.training.loop import Trainer
from credal_megatron.training.metrics import Metrics
from tests.ranks import wait_until
from tests.runs import assert_identical, signal_after, write_documents


@pytest.fixture
def new_run(new_run):
    """Time is proportional to layers × micro-batches. Each of two data ranks still accumulates two micro-batches."""
    return partial(new_run, model__layers=2, train__micro_batch_size=2)


def test_twenty_kills_at_random_moments(new_run, tmp_path):
    settings = {"train__steps": 150, "train__global_batch_size": 2, "checkpoint__every": 2}
    settings |= {"checkpoint__keep": 1, "parallel__pipeline": 2}
    settings["data__train"] = write_documents(tmp_path / "documents", [90, 3, 20, 61] * 7)
    whole, killed = new_run("whole", **settings), new_run("killed", **settings)
    whole.train(2)
    step_seconds = sorted(row["tokens"] / row["tokens_per_second"] for row in whole.metrics())[75]
    chance, during_a_save = random.Random(0), 0
    for kill in range(20):
        with killed.start(2) as ranks:
            if kill % 5 == 0:  # while starting, reading the checkpoint or rolling the metrics back
                wait_until(lambda: "training tokens" in ranks.log)
                time.sleep(chance.uniform(0, 0.2))
            else:
                wait_until(lambda: "tokens/s" in ranks.log)
                time.sleep(chance.uniform(0, 4 * step_seconds))
                if kill % 5 == 1:
                    wait_until(lambda: any(name.endswith(".partial") for name in killed.checkpoints()))
            assert all(process.is_alive() for process in ranks.processes), ranks.log
        during_a_save += any(name.endswith(".partial") for name in killed.checkpoints())
    assert during_a_save > 0
    assert "Resuming" in killed.train(2).log
    assert_identical(killed, whole)
    assert killed.checkpoints() == ["step-00000150"]


def hold_the_first_save_for_two_steps():
    write, step, later = Part.write, Trainer._step, threading.Event()

    def writing(self, folder):
        assert later.wait(60), "training waited for the save"
        return write(self, folder)

    def stepping(self, batches, progress):
        result = step(self, batches, progress)
        if progress.step == 5:
            later.set()
        return result

    Part.write, Trainer._step = writing, stepping


def test_a_save_overlaps_training_and_holds_its_own_step(new_run):
    settings = {"train__steps": 6, "checkpoint__every": 3}
    overlapped, blocking = new_run("overlapped", **settings), new_run("blocking", **settings, checkpoint__overlap=False)
    overlapped.train(patch=hold_the_first_save_for_two_steps)
    blocking.train()
    files = [run.folder / "checkpoints/step-00000003/rank-00000.safetensors" for run in (overlapped, blocking)]
    assert files[0].read_bytes() == files[1].read_bytes()


def hang_in_step_3():
    step = Trainer._step
    Trainer._step = lambda self, batches, progress: (
        time.sleep(600) if progress.step == 2 else step(self, batches, progress)
    )


def test_a_save_counts_even_if_the_next_step_never_ends(new_run):
    run = new_run(checkpoint__every=2)
    with run.start(2, hang_in_step_3):
        wait_until(lambda: run.checkpoints() == ["step-00000002"], 60)
    assert "Resuming from step 2" in run.train().log


def fill_the_disk_for_metrics():
    record = Metrics.record

    def recording(self, *arguments):
        self._path = Path("/dev/full")
        record(self, *arguments)

    Metrics.record = recording


def test_a_full_disk_under_the_metrics_is_named(new_run):
    new_run().refuses("cannot write /dev/full", "No space left", patch=fill_the_disk_for_metrics)


def refuse_large_files_from_step_4():
    save = CheckpointStore.save

    def saving(self, shards, progress):
        if progress.step == 4 and os.environ["RANK"] == "1":
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        save(self, shards, progress)

    CheckpointStore.save = saving


@pytest.mark.parametrize("overlap", [True, False])
def test_a_disk_that_fills_is_named_and_the_earlier_checkpoint_works(new_run, overlap):
    settings = {"train__steps": 6, "checkpoint__every": 2, "checkpoint__keep": 1, "checkpoint__overlap": overlap}
    whole, run = new_run("whole", **settings), new_run(**settings)
    whole.train(2)
    run.refuses("cannot write", "rank-00001.safetensors", ranks=2, patch=refuse_large_files_from_step_4)
    assert run.checkpoints() == ["step-00000002", "step-00000004.partial"]
    run.train(2)
    assert_identical(run, whole)


def test_a_truncated_shard_is_named_and_the_earlier_checkpoint_works(new_run):
    run = new_run(checkpoint__every=2)
    run.train(2)
    losses, state = run.column("loss"), run.state()
    os.truncate(run.folder / "checkpoints/step-00000004/rank-00001.safetensors", 1000)
    log = run.train(2).log
    assert "step-00000004/rank-00001.safetensors is truncated" in log
    assert "Resuming from step 2" in log
    assert run.column("loss") == losses
    torch.testing.assert_close(run.state(), state, rtol=0, atol=0)

    for step in (2, 4):
        (run.folder / f"checkpoints/step-0000000{step}/rank-00000.safetensors").unlink()
    run.refuses("is missing", "no earlier checkpoint")
    assert run.column("loss") == losses


def poison(what, steps):
    """On the last rank only."""
    step, summed_loss, armed = Trainer._step, LanguageModel.summed_loss, []

    def stepping(self, batches, progress):
        armed[:] = [1] * (progress.step + 1 in steps and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1)
        return step(self, batches, progress)

    def poisoned(*arguments):
        total, each = summed_loss(*arguments)
        if armed:
            if what == "loss":
                return total + torch.inf, each
            total.register_hook(lambda grad: grad * torch.nan)
        return total, each

    Trainer._step, LanguageModel.summed_loss = stepping, poisoned


@pytest.mark.parametrize(
    ("what", "ranks", "layout"),
    [
        ("loss", 1, {}),
        pytest.param("gradient", 1, {"train__precision": "bf16"}, marks=pytest.mark.gpu_check),
        ("gradient", 2, {"train__precision": "bf16", "parallel__zero": 2}),
        ("loss", 2, {"train__precision": "bf16", "parallel__zero": 3}),
        ("gradient", 2, {"parallel__zero": 3, "parallel__offload": True}),
        ("gradient", 2, {"train__precision": "bf16", "parallel__offload": True}),
        ("gradient", 4, {"parallel__pipeline": 2, "parallel__zero": 2, "parallel__offload": True}),
        ("loss", 4, {"parallel__pipeline": 2}),
    ],
)
def test_a_non_finite_step_leaves_no_trace(new_run, what, ranks, layout):
    run = new_run(checkpoint__every=1, train__steps=3, **layout)
    assert "Step 2 was skipped" in run.train(ranks, partial(poison, what, [2])).log
    assert run.column("skipped") == [False, True, False]
    assert run.checkpoints() == ["step-00000001", "step-00000003"]

    # A run that stops on the bad step saves what it had before, and a new process takes the same next step.
    other = new_run("other", checkpoint__every=1, train__steps=3, **layout)
    other.train(ranks, partial(poison_and_stop, what))
    first, second = (sorted(other.folder.glob(f"checkpoints/step-0000000{step}/rank-*")) for step in (1, 2))
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]
    other.train(ranks)
    torch.testing.assert_close(run.state(), other.state(), rtol=0, atol=0)


def poison_and_stop(what):
    poison(what, [2])
    signal_after(2)


def test_non_finite_steps_in_a_row_end_the_run(new_run):
    run = new_run(train__steps=9, train__max_skipped_steps=3, checkpoint__every=1, checkpoint__keep=1)
    run.refuses("3 steps up to 4", "non-finite", patch=partial(poison, "gradient", range(2, 9)))
    assert run.checkpoints() == ["step-00000001"]


def fail_while_the_others_hang():
    def stepping(self, batches, progress):
        if os.environ["RANK"] == "2":
            raise ZeroDivisionError("the cause")
        time.sleep(600)  # as in an NCCL collective, where a lost peer raises nothing

    Trainer._step = stepping


def fail_in_a_pipeline():
    if os.environ["RANK"] == "2":
        LanguageModel.summed_loss = lambda *_: 1 / 0


@pytest.mark.parametrize("patch", [fail_while_the_others_hang, fail_in_a_pipeline])
def test_one_ranks_error_ends_the_job_with_that_error(new_run, patch):
    with new_run(parallel__pipeline=2).start(4, patch) as ranks:
        wait_until(lambda: "error:" in ranks.log)
        ended = ranks.wait(20)
    assert ended.codes == [1] * 4
    assert len(ended.errors) == ended.log.count("Traceback") == 1
    assert "rank 2" in ended.errors[0]
    assert "ZeroDivisionError" in ended.log


def test_two_jobs_cannot_share_a_run_directory(new_run):
    run = new_run(train__steps=10**6)
    with run.start() as first:
        wait_until(run.metrics)
        run.refuses("another job is using")
        (run.folder / "STOP").touch()
        assert first.wait().codes == [0]
        assert "stopped on the STOP file" in first.log
    assert run.column("step") == list(range(1, len(run.metrics()) + 1))
    assert "Finished" in run.train(train__steps=len(run.metrics()) + 2).log  # the STOP file has had its effect


def test_data_with_no_labels_is_an_error_and_not_a_loss_of_zero(new_run, tmp_path):
    run = new_run(data__train=write_documents(tmp_path / "ones", [1] * 999))
    run.refuses("no token in step 1 has a label")
    assert run.metrics() == []
