"""A signal saves at once, the clock saves without one, and a hung rank is named."""

import json
import os
import signal
import time
from contextlib import ExitStack
from functools import partial

from credal_megatron.checkpoint.format import Part
from credal_megatron.checkpoint.pruning import prune_checkpoint
from credal_megatron.training import run as training_run
from credal_megatron.training.loop import Trainer
from credal_megatron.training.zero import ZeroEngine
from tests.ranks import wait_until
from tests.runs import assert_identical, signal_after, signal_and_block

ONE_LAYER = {"model__layers": 1, "train__global_batch_size": 2, "train__steps": 3}


def signal_before_the_update_of_step_2():
    """Rank 0 is inside the update, in a collective, when rank 1 gets the signal just outside it."""
    step = Trainer._step

    def run_step(self, batches, progress):
        guard_update = self._monitor.guard_update

        def signal_then_guard(step_number):
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)
            return guard_update(step_number)

        if progress.step == 1 and os.environ["RANK"] == "1":
            self._monitor.guard_update = signal_then_guard
        elif progress.step == 2:
            time.sleep(600)
        step(self, batches, progress)

    Trainer._step = run_step


def signal_in_validation():
    Trainer._validate = lambda _: signal_and_block() if os.environ["RANK"] == "0" else time.sleep(600)


def test_an_update_is_finished_and_a_validation_is_repeated(new_run):
    uninterrupted, run = new_run("uninterrupted", **ONE_LAYER), new_run(**ONE_LAYER)
    uninterrupted.train(2)
    assert "Saved step 2 and stopped on SIGTERM" in run.train(2, signal_before_the_update_of_step_2).log
    assert "Saved step 3 and stopped on SIGTERM" in run.train(2, signal_in_validation).log
    assert run.checkpoints() == ["step-00000002", "step-00000003"]
    assert "validation_loss" not in run.metrics()[-1]
    assert "Finished" in run.train(2).log
    assert_identical(run, uninterrupted)
    assert run.metrics()[-1].keys() == uninterrupted.metrics()[-1].keys()
    assert run.metrics()[-1]["validation_loss"] == uninterrupted.metrics()[-1]["validation_loss"]


def prune_while_loading_data(checkpoint_directory):
    load_corpus = training_run.load_corpus

    def prune_and_load(*arguments, **options):
        prune_checkpoint(checkpoint_directory)
        return load_corpus(*arguments, **options)

    training_run.load_corpus = prune_and_load


def test_a_run_from_trained_weights_holds_them_and_validates_before_step_1(new_run):
    source = new_run("source", **ONE_LAYER)
    source.train()
    run = new_run(**ONE_LAYER, model__init_from=source.folder)
    log = run.train(patch=partial(signal_after, 0)).log
    assert "nothing to save" in log
    assert run.metrics() == run.checkpoints() == []
    run.train(patch=partial(prune_while_loading_data, source.folder / "checkpoints/step-00000003"))
    assert not list(source.folder.rglob(".reader-*"))
    assert run.metrics()[0]["initial_validation_loss"] == source.metrics()[-1]["validation_loss"]
    assert "initial_validation_loss" not in source.metrics()[0]


def delay_a_save_until_step_5():
    """Only rank 1's clock makes a save due."""
    write, step, monotonic, started_steps = Part.write, Trainer._step, time.monotonic, []

    def write_late(self, directory):
        wait_until(lambda: 5 in started_steps, 10**6)
        return write(self, directory)

    def run_step(self, batches, progress):
        started_steps.append(progress.step + 1)
        step(self, batches, progress)

    Part.write, Trainer._step = write_late, run_step
    if os.environ["RANK"] == "1":
        time.monotonic = lambda: monotonic() + 16 * 60 * len(started_steps)


def test_the_clock_saves_on_every_rank_without_stalling_training(new_run):
    run = new_run(**ONE_LAYER | {"train__steps": 5}, checkpoint__every=0, run__timeout_minutes=60)
    run.train(2, delay_a_save_until_step_5)
    assert run.checkpoints() == ["step-00000002", "step-00000005"]


def hang(rank, phase, is_frozen):
    def block_forever(*_):
        return os.kill(os.getpid(), signal.SIGSTOP) if is_frozen else time.sleep(600)

    if int(os.environ["RANK"]) != rank:
        return
    if phase == "connect":
        block_forever()
    elif phase == "data":
        training_run.load_corpus = block_forever
    else:
        ZeroEngine.step = block_forever


HANGS = {
    (1, "connect", False): "did not connect at start-up",
    (1, "data", False): "hung at start-up",
    (2, "update", False): "hung after step 0",
    (1, "update", True): "did not respond after step 0",
    (0, "update", True): "did not respond after step 0",
}


def test_a_hung_rank_is_named_in_one_line(new_run):
    """The jobs mostly wait, so they run at the same time."""
    settings = ONE_LAYER | {"train__global_batch_size": 6, "run__timeout_minutes": 0.1}
    with ExitStack() as stack:
        runs = {case: new_run(f"run_{index}", **settings) for index, case in enumerate(HANGS)}
        jobs = {
            case: stack.enter_context(run.start(max(2, case[0] + 1), partial(hang, *case)))
            for case, run in runs.items()
        }
        for case, ranks in jobs.items():
            hung_rank = case[0]
            for process in ranks.processes[:hung_rank] + ranks.processes[hung_rank + 1 :]:
                process.join(90)
                assert process.exitcode == 1, ranks.log
            (line,) = [line for line in ranks.log.splitlines() if "credal model" not in line and "tokens" not in line]
            assert line.startswith(f"error: rank {hung_rank} ")
            assert HANGS[case] in line


def compute_before_loading_data():
    load_corpus = training_run.load_corpus

    def load_slowly(*arguments, **options):
        deadline = time.monotonic() + 4 * (os.environ["RANK"] == "0")
        while time.monotonic() < deadline:
            json.dumps(list(range(999)))
            time.sleep(0.001)
        return load_corpus(*arguments, **options)

    training_run.load_corpus = load_slowly


def test_preparing_data_may_take_longer_than_the_timeout(new_run):
    run = new_run(**ONE_LAYER)
    run.train(2, compute_before_loading_data, run__timeout_minutes=0.03)
