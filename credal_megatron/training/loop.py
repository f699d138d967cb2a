"""The one training loop."""

import logging
import math
import threading
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..checkpoint.finding import parse_step
from ..checkpoint.format import Progress
from ..checkpoint.store import CheckpointStore
from ..config import Config
from ..data.sampling import Samples, Span
from ..errors import DataError, RunError, UserError
from . import hardware
from .batches import Batches, MicroBatch
from .freezing import build_flop_counter
from .health import LossHistory, roll_back_to
from .job import Job
from .metrics import INITIAL_PREFIX, VALIDATION_PENDING, Metrics, read_metrics
from .passes import Outcome, Passes
from .preemption import PreemptionMonitor
from .schedule import Ramp, learning_rate
from .stopping import STOP_FILE_REASON, TIME_LIMIT_REASON, StopRequest
from .tracing import traced, warn_if_missed
from .zero import ZeroEngine

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        config: Config,
        engine: ZeroEngine,
        samples: Samples,
        store: CheckpointStore,
        job: Job,
        ramp: Ramp | None = None,
    ) -> None:
        self._config, self._engine, self._store, self._job, self._ramp = config, engine, store, job, ramp
        self._device, self._run_directory = job.device, Path(config.run.dir)
        self._batches = Batches(samples, config)
        self._passes = Passes(engine, config, self._batches.length, self._device)
        self._peak_flops = hardware.peak_flops(config, self._device) * dist.get_world_size()
        self._count_flops = build_flop_counter(config)
        # A few examples may all be corrupted ones, which have only verdicts. Text always has labels too.
        self._on_text = isinstance(samples.train[0], Span)
        self._skipped = 0
        self._metrics: Metrics | None = None  # only rank 0 has these, and a history with any rows
        self._history = LossHistory([])
        self._has_reported_divergence = False
        self._initial_metrics: dict[str, Any] = {}
        self._row: dict[str, Any] = {}  # of the last finished step
        self._unrecorded_outcome: Outcome | None = None
        self._output_lock = threading.Lock()  # for the above and the store, which the preemption thread uses too

    def train(self, progress: Progress, stop: StopRequest) -> dict[str, Any]:
        """Train from `progress.step` to `train.steps`, or until `stop` has a reason. Return the last step's metrics.

        After a signal, another thread saves and ends the process, and this does not return.
        """
        assert self._config.train.steps is not None
        warn_if_missed(self._config, progress.step)
        self._progress, self._job.watchdog.step = progress, progress.step
        if self._job.rank == 0:
            self._metrics = Metrics(self._run_directory, progress.step, self._config.train.steps)
            self._history = LossHistory(read_metrics(self._run_directory))
            self._store.is_healthy = self._history.is_healthy
        self._row = {"step": progress.step}
        if is_validation_pending(self._job, self._run_directory, progress.step):
            self._row[VALIDATION_PENDING] = True
        self._stop = stop
        stop.listen()
        self._monitor = PreemptionMonitor(self._job, stop, progress.step, self._save_and_exit)
        with closing(self._metrics) if self._metrics else nullcontext():
            try:
                self._validate_before_training()
                stop_reason = self._run_steps() if progress.step < self._config.train.steps else None
            except Exception as error:
                if not isinstance(error, UserError):
                    self._monitor.wait_if_saving()
                raise
            self._monitor.close()
            self._store.finish()
        self._check_final_health(stop_reason)
        return self._report_result(stop_reason)

    def _validate_before_training(self) -> None:
        if self._progress.step == 0 and self._config.model.init_from:
            validation_metrics = _replace_non_finite(self._validate())
            self._initial_metrics = {INITIAL_PREFIX + key: value for key, value in validation_metrics.items()}
        elif VALIDATION_PENDING in self._row:
            validation_metrics = _replace_non_finite(self._validate())
            with self._output_lock:
                self._row = {"step": self._progress.step} | validation_metrics
                if self._metrics:
                    self._metrics.complete_last_row(validation_metrics)
        else:
            return
        if validation_metrics.get("validation_loss") is not None:
            step, loss = self._progress.step, validation_metrics["validation_loss"]
            log.info("step %d/%d  validation %.4f", step, self._config.train.steps, loss)

    def _run_steps(self) -> str | None:
        """Return the reason for stopping before the last step, if there is one."""
        train, checkpoint, progress = self._config.train, self._config.checkpoint, self._progress
        last_save_time = time.monotonic()
        for batches in self._batches.training(progress.samples):
            with traced(self._config, progress.step + 1):
                self._step(batches, progress)
            has_stop_file, is_past_time_limit, unsaved_minutes, is_saving, memory_gib = self._all_reduce_max(
                self._stop.has_stop_file(),
                self._stop.is_past_time_limit(),
                (time.monotonic() - last_save_time) / 60,
                self._store.is_saving,
                hardware.peak_memory_gib(self._device),
            )
            stop_reason = STOP_FILE_REASON if has_stop_file else TIME_LIMIT_REASON if is_past_time_limit else None
            is_last = progress.step == train.steps
            is_validating = VALIDATION_PENDING in self._row and (is_last or not stop_reason)
            validation_metrics = _replace_non_finite(self._validate()) if is_validating else {}
            # A save by the clock is postponed while an earlier save is being written, so it never waits for one.
            is_clock_due = 0 < checkpoint.interval_minutes <= unsaved_minutes and not is_saving
            is_save_due = (is_clock_due or _is_due(progress.step, checkpoint.every)) and not self._skipped
            with self._output_lock:
                self._row |= {"memory_gib": memory_gib} | validation_metrics
                if is_validating:
                    del self._row[VALIDATION_PENDING]
                self._record_row()
                self._store.check()
                if self._skipped >= train.max_skipped_steps:
                    break
                if is_last or stop_reason or is_save_due:
                    self._sync_metrics()
                    self._store.save(self._engine.shards_to_save, progress)
                    last_save_time = time.monotonic()
            if is_last or stop_reason:
                break
        return None if is_last else stop_reason

    def _step(self, batches: list[MicroBatch], progress: Progress) -> None:
        started, step, train = time.perf_counter(), progress.step + 1, self._config.train
        outcome = self._passes.run(batches, training=True)
        if outcome is None or (self._on_text and not outcome.loss_tokens):
            raise DataError(f"no token in step {step} has a label: every document there is one token long")
        lr = learning_rate(step, train, self._ramp)
        with self._monitor.guard_update(step):
            grad_norm = self._engine.step(lr)
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            progress.step = self._job.watchdog.step = step
            progress.samples += train.global_batch_size
            if grad_norm is None:
                self._skipped += 1
                log.warning("Step %d was skipped: its loss or gradient is not finite", step)
            else:
                self._skipped = 0
                progress.updates += 1
            rate = outcome.tokens / (time.perf_counter() - started)
            row = {
                "step": step,
                **self._figures(outcome),
                "grad_norm": grad_norm,
                "lr": lr,
                "skipped": grad_norm is None,
                "tokens": outcome.tokens,
                "loss_tokens": outcome.loss_tokens,
                "tokens_per_second": rate,
                "mfu": rate * self._count_flops(outcome.keys_seen) / self._peak_flops,
                **(self._initial_metrics if step == 1 else {}),
            }
            if step == train.steps or _is_due(step, train.validate_every):
                row[VALIDATION_PENDING] = True
            self._row, self._unrecorded_outcome = _replace_non_finite(row), outcome

    def _validate(self) -> dict[str, Any]:
        batches = self._batches.validation()
        outcome = self._passes.run(batches, training=False) if batches else None
        return {f"validation_{key}": x for key, x in self._figures(outcome).items()} if outcome else {}

    def _figures(self, outcome: Outcome) -> dict[str, float | None]:
        figures: dict[str, float | None] = {"loss": outcome.loss, "vacuity": None, **outcome.figures}
        if alpha0 := outcome.alpha0:
            figures["vacuity"] = float(alpha0.vacuity.mean())
            figures["log_alpha0"] = float(alpha0.log_alpha0.mean())
            figures["log_alpha0_min"] = float(alpha0.log_alpha0_min.min())
            figures["log_alpha0_max"] = float(alpha0.log_alpha0_max.max())
        return figures

    def _all_reduce_max(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks, so that they all take the same branch."""
        tensor = torch.tensor(values, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def _record_row(self) -> None:
        outcome, self._unrecorded_outcome = self._unrecorded_outcome, None
        if outcome is None or self._metrics is None:
            return
        self._metrics.record(self._row, outcome.alpha0)
        self._history.add_row(self._row)
        if self._progress.step == self._store.saved_step + 1:  # this row tells whether that checkpoint is healthy
            self._store.prune()
        is_diverged = self._history.is_diverged
        if is_diverged and not self._has_reported_divergence:
            self._warn_of_divergence()
        self._has_reported_divergence = is_diverged

    def _sync_metrics(self) -> None:
        if self._metrics:
            self._metrics.sync()

    def _save_and_exit(self, reason: str) -> NoReturn:
        """Called in the preemption thread, once no rank can start another update."""
        self._output_lock.acquire()  # never released
        if self._progress.step:
            log.info("Stopping on %s: saving step %d", reason, self._progress.step)
            self._row.setdefault("memory_gib", hardware.peak_memory_gib(self._device))
            self._record_row()
            self._sync_metrics()
            # The default stream may be waiting for a collective that will never end.
            with torch.cuda.stream(torch.cuda.Stream(self._device)) if self._device.type == "cuda" else nullcontext():
                self._store.save_in_this_thread(self._engine.shards_to_save, self._progress)
        if self._metrics:
            self._metrics.close()
        self._job.exit_now(self._report_result(reason))

    def _check_final_health(self, stop_reason: str | None) -> None:
        """If training has failed, make the last healthy checkpoint the newest one, and raise on every rank."""
        error_message, history = "", self._history
        if self._job.rank == 0:
            self._store.prune().result()  # also waits for any earlier pruning
            healthy_checkpoint = history.find_last_healthy(self._run_directory)
            if self._skipped >= self._config.train.max_skipped_steps:
                error_message = (
                    f"the {self._skipped} steps up to {self._progress.step} all had a non-finite loss or gradient, "
                    "and none was applied"
                )
            elif history.is_diverged and not stop_reason:
                error_message = self._describe_divergence()
            elif history.is_diverged and not self._skipped:
                self._warn_of_divergence()
            if error_message and healthy_checkpoint:
                roll_back_to(parse_step(healthy_checkpoint), self._run_directory)
                error_message += (
                    f". The last healthy checkpoint is {healthy_checkpoint}: lower train.lr, or check the data after "
                    "that step, and resume"
                )
            elif error_message:
                if not self._skipped:  # a skipped step changes no weight, and may be the data's fault
                    roll_back_to(self._progress.step - history.abnormal_step_count - 1, self._run_directory)
                error_message += ". No checkpoint is healthy: lower train.lr, or check the data, and use a new run.dir"
        if error_message := self._job.share("final_health", error_message):
            raise RunError(error_message)

    def _describe_divergence(self) -> str:
        return (
            f"the loss has diverged: in the {self._history.abnormal_step_count} step(s) up to {self._progress.step} "
            f"it was above {self._history.max_loss:.4g} or the step was skipped"
        )

    def _warn_of_divergence(self) -> None:
        advice = "No checkpoint is healthy"
        if healthy_checkpoint := self._history.find_last_healthy(self._run_directory):
            advice = f"The last healthy checkpoint, {healthy_checkpoint}, is kept: a lower train.lr resumes from it"
        log.warning("Warning: %s. %s", self._describe_divergence(), advice)

    def _report_result(self, stop_reason: str | None) -> dict[str, Any]:
        step = self._progress.step
        if step == self._config.train.steps and VALIDATION_PENDING not in self._row:
            log.info("Finished: %s", self._run_directory)
            return {"finished": True} | self._row
        if self._stop.has_stop_file():  # with a signal too, the run must not be requeued
            stop_reason = STOP_FILE_REASON
        if step:
            log.info("Saved step %d and stopped on %s. The same command carries on.", step, stop_reason)
        else:
            log.info("Stopped on %s before step 1 had finished, so there was nothing to save.", stop_reason)
        return {"finished": False, "stop_reason": stop_reason} | self._row


def is_validation_pending(job: Job, run_directory: Path, step: int) -> bool:
    """Whether the run stopped before it had validated `step`. Every rank calls this, with one `step` in a job."""
    rows = read_metrics(run_directory) if job.rank == 0 else []
    is_pending = any(row["step"] == step and VALIDATION_PENDING in row for row in rows)
    return job.share(VALIDATION_PENDING, str(is_pending)) == "True"


def _replace_non_finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: value if value is None or math.isfinite(value) else None for key, value in row.items()}


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
