"""The last healthy checkpoint survives a divergence, and the metrics survive damage."""

import json
import resource
import stat
from functools import partial

import numpy as np
import pytest

from credal_megatron.errors import CheckpointError
from credal_megatron.training.health import LossHistory
from credal_megatron.training.metrics import Metrics
from credal_megatron.training.zero import ZeroEngine
from tests.ranks import run_ranks
from tests.runs import assert_identical, signal_after

SETTINGS = {"model__layers": 1, "train__global_batch_size": 4, "train__micro_batch_size": 4, "train__steps": 12}
SETTINGS |= {"checkpoint__every": 1, "checkpoint__keep": 1, "train__max_skipped_steps": 3}


def count_abnormal_steps(losses):
    history, counts = LossHistory([]), []
    for step, loss in enumerate(losses, 1):
        history.add_row({"step": step, "loss": loss})
        counts.append(history.abnormal_step_count)
    return max(counts)


@pytest.mark.parametrize(("mean_loss", "noise"), [(3.0, 0.02), (3.0, 0.3), (1.0, 1.0), (0.01, 1.5)])
def test_noise_is_not_a_divergence(mean_loss, noise):
    losses = mean_loss * (1 + 3 / np.arange(1, 3001)) * np.random.default_rng(0).lognormal(0, noise, 3000)
    assert count_abnormal_steps(losses.tolist()) < 5


@pytest.mark.parametrize("later_losses", [[4.7] * 5, [1e9] * 5, np.linspace(3.3, 5, 300).tolist()])
def test_a_sudden_or_gradual_rise_is_a_divergence(later_losses):
    assert count_abnormal_steps([3.3, 3.4] * 20 + later_losses) >= 5


def test_a_long_rise_that_dips_once_does_not_raise_the_limit():
    losses = [5.4, *[30.0] * 20, 7.0, *[20.0] * 5]
    assert LossHistory({"step": step, "loss": loss} for step, loss in enumerate(losses, 1)).is_diverged


def test_sources_of_very_different_losses_are_not_a_divergence():
    losses = [0.01, *np.linspace(12, 10, 6)] * 10
    assert count_abnormal_steps(losses[:7]) >= 5  # until the easy source returns, it looks like one
    assert not LossHistory({"step": step, "loss": loss} for step, loss in enumerate(losses, 1)).abnormal_step_count


@pytest.mark.parametrize(("validation_loss", "is_diverged"), [(3.5, False), (9.0, True)])
def test_the_validation_loss_decides_whether_harder_batches_are_a_divergence(validation_loss, is_diverged):
    rows = [{"step": step, "loss": 0.1 if step < 20 else 6.0} for step in range(1, 31)]
    rows[0]["initial_validation_loss"], rows[-1]["validation_loss"] = 5.0, validation_loss
    history = LossHistory(rows)
    assert (history.is_diverged, history.is_healthy(30)) == (is_diverged, not is_diverged)


def scale_the_update_of_step_4(lr, stop_step=None):
    step, learning_rates = ZeroEngine.step, iter([None] * 3 + [lr])
    ZeroEngine.step = lambda self, scheduled_lr: step(self, next(learning_rates, None) or scheduled_lr)
    if stop_step:
        signal_after(stop_step)


def test_a_bad_update_leaves_the_last_healthy_checkpoint(new_run):
    reference = new_run("reference", **SETTINGS)
    reference.train()
    assert reference.checkpoints() == ["step-00000012"]
    for lr, expected_message in ((10.0, "has diverged"), (1e38, "non-finite")):
        run = new_run(f"lr_{lr}", **SETTINGS)
        patch = partial(scale_the_update_of_step_4, lr)
        run.refuses(expected_message, "last healthy checkpoint is", "step-00000003", patch=patch)
        assert "Resuming from step 3" in run.train().log
        assert_identical(run, reference)


def test_a_divergence_before_the_first_save_fails_and_leaves_nothing_to_export(new_run):
    run = new_run(**SETTINGS | {"checkpoint__every": 0})
    run.refuses("has diverged", "No checkpoint is healthy", patch=partial(scale_the_update_of_step_4, 10.0))
    assert [name.partition("-")[2][:17] for name in run.checkpoints()] == ["00000012.diverged"]
    run.train()
    assert [row["step"] for row in run.metrics()] == list(range(1, 13))


def test_a_lower_rate_resumes_a_stopped_divergence_from_the_last_healthy_checkpoint(new_run):
    run = new_run(**SETTINGS)
    assert "step-00000003, is kept" in run.train(patch=partial(scale_the_update_of_step_4, 10.0, 9)).log
    assert "Resuming from step 9" in run.train(patch=partial(signal_after, 10)).log
    assert run.checkpoints() == ["step-00000003", "step-00000010"]
    assert "Resuming from step 3" in run.train(train__lr=1e-4).log


@pytest.mark.parametrize("invalid_line", ['{"step": 2, "lo', "\0\0\0", "[2]", '{"step": "2"}', "null"])
def test_an_invalid_line_keeps_the_later_rows_and_the_permissions(tmp_path, invalid_line):
    lines = [json.dumps({"step": step, "loss": 1.0}) for step in range(1, 5)]
    (tmp_path / "metrics.jsonl").write_text("\n".join([lines[0], invalid_line, *lines[2:], ""]))
    (tmp_path / "metrics.jsonl").chmod(0o600)
    Metrics(tmp_path, 3, 9).close()
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == [lines[0], lines[2]]
    assert (tmp_path / "metrics.rolled_back.jsonl").read_text().splitlines() == [invalid_line, lines[3]]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.jsonl")} == {0o600}


def record_until_tensorboard_fails(run_directory):
    metrics = Metrics(run_directory, 0, 9)
    row = {"step": 1, "loss": 1.0, "vacuity": 0.1, "tokens_per_second": 1, "mfu": 0.1}
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # an event is longer than a row
    with pytest.raises(CheckpointError, match=r"cannot write .*tensorboard"):  # noqa: PT012
        for _ in range(1000):
            metrics.record(row, None)
        metrics.close()


def test_a_full_disk_under_tensorboard_prints_no_traceback(tmp_path):
    assert "Traceback" not in run_ranks(1, record_until_tensorboard_fails, tmp_path).log
