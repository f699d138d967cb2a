"""Where a step's figures go: metrics.jsonl, TensorBoard and the terminal. Rank 0 alone does this."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from ..checkpoint.format import write_failure
from ..disk import restrict_access, sync, write_whole
from ..mcore import Alpha0Summary

log = logging.getLogger(__name__)
METRICS = "metrics.jsonl"
INITIAL_PREFIX = "initial_"  # in step 1's row, of the validation before that step
VALIDATION_PENDING = "validation_pending"  # in the row of a step whose validation the next job must run
_LOSSES = ("loss", "validation_loss")
_ROLLED_BACK = "metrics.rolled_back.jsonl"
_DETAIL_EVERY = 50  # steps between pictures and histograms
_LINE_EVERY_SECONDS = 10  # where there is no terminal to draw a bar on
_CELL_PIXELS = 16


class Metrics:
    def __init__(self, run: Path, step: int, steps: int) -> None:
        """`step` is the last one that the run keeps. Any later ones will be done again."""
        self._path, self._board_directory = run / METRICS, run / "tensorboard"
        with _report_write_failure(self._path):
            _roll_back(run, step)
        threading.excepthook = partial(_ignore_tensorboard_error, threading.excepthook)
        with _report_write_failure(self._board_directory):
            self._board = SummaryWriter(str(self._board_directory), purge_step=step + 1, flush_secs=10)
        self._steps, self._last_line = steps, -math.inf
        console = Console(stderr=True)
        columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, transient=True)
        self._task = self._bar.add_task("", total=steps, completed=step)
        self._bar.start()

    def record(self, row: dict[str, Any], alpha0: Alpha0Summary | None) -> None:
        with _report_write_failure(self._path), self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        step = row["step"]
        with _report_write_failure(self._board_directory):
            self._add_scalars(row, step)
            if alpha0 is not None and not row["skipped"] and (step % _DETAIL_EVERY == 0 or step in (1, self._steps)):
                self._draw(alpha0, step)

        summary = _summary(row)
        self._bar.update(self._task, completed=step, description=summary)
        if row.get("validation_loss") is not None:
            summary += f"  validation {row['validation_loss']:.4f}"
            summary += f", accuracy {row['validation_accuracy']:.3f}" if "validation_accuracy" in row else ""
        elif not self._bar.disable or time.monotonic() - self._last_line < _LINE_EVERY_SECONDS:
            return
        self._last_line = time.monotonic()
        log.info("step %d/%d  %s", step, self._steps, summary)

    def complete_last_row(self, validation_metrics: dict[str, Any]) -> None:
        *earlier_lines, last_line = self._path.read_text(encoding="utf-8").splitlines(keepends=True)
        row = json.loads(last_line) | validation_metrics
        row.pop(VALIDATION_PENDING, None)
        with _report_write_failure(self._path):
            write_whole(self._path, "".join([*earlier_lines, json.dumps(row), "\n"]))
        with _report_write_failure(self._board_directory):
            self._add_scalars(validation_metrics, row["step"])

    def sync(self) -> None:
        """Call before a checkpoint, so that it never outlives the lines that lead up to it."""
        with _report_write_failure(self._path):
            sync(self._path)
        with suppress(OSError):  # it must not prevent the save; `record` or `close` reports it
            self._board.flush()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        with _report_write_failure(self._board_directory):
            self._board.close()

    def _add_scalars(self, row: dict[str, Any], step: int) -> None:
        for key, value in row.items():
            if key not in ("step", VALIDATION_PENDING) and value is not None:
                self._board.add_scalar(key.removeprefix(INITIAL_PREFIX), value, step - key.startswith(INITIAL_PREFIX))

    def _draw(self, alpha0: Alpha0Summary, step: int) -> None:
        # A row for each layer and a column for each head, from dark blue at U = 0 to yellow at U = 1.
        cells = alpha0.vacuity.float().repeat_interleave(_CELL_PIXELS, 0).repeat_interleave(_CELL_PIXELS, 1)
        low, high = torch.tensor([[0.05, 0.05, 0.35], [1.0, 0.9, 0.1]])[:, :, None, None]
        self._board.add_image("vacuity_by_layer_and_head", low.lerp(high, cells.sqrt()), step)
        for layer, histogram in enumerate(alpha0.histogram.sum(1)):
            tokens, middles = int(histogram.sum()), torch.arange(len(histogram)) + 0.5
            self._board.add_scalar(f"vacuity_by_layer/{layer}", alpha0.vacuity[layer].mean(), step)
            self._board.add_histogram_raw(
                f"log_alpha0/{layer}",
                min=float(alpha0.log_alpha0_min[layer].min()),
                max=float(alpha0.log_alpha0_max[layer].max()),
                num=tokens,
                sum=float(alpha0.log_alpha0[layer].mean()) * tokens,
                sum_squares=float((histogram * middles**2).sum()),
                bucket_limits=(middles + 0.5).tolist(),
                bucket_counts=histogram.tolist(),
                global_step=step,
            )


def _summary(row: dict[str, Any]) -> str:
    forms = {
        "loss": "loss {:.4f}",
        "vacuity": "vacuity {:.3f}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "mfu": "MFU {:.0%}",
    }
    return "  ".join(form.format(row[key]) for key, form in forms.items() if row[key] is not None)


def read_metrics(run_directory: Path) -> Iterator[dict[str, Any]]:
    """The valid rows of metrics.jsonl."""
    with suppress(FileNotFoundError), (run_directory / METRICS).open("rb") as file:
        yield from filter(None, map(_parse_row, file))


def _parse_row(line: bytes) -> dict[str, Any] | None:
    """None unless the line is a complete row."""
    try:
        row = json.loads(line)
        is_valid = isinstance(row["step"], int) and all(isinstance(row.get(key) or 0, int | float) for key in _LOSSES)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return row if is_valid and line.endswith(b"\n") else None


def _roll_back(run: Path, step: int) -> None:
    """Move the rows after `step`, and any invalid lines, to a file of their own."""
    path, kept_lines, removed_lines = run / METRICS, [], []
    with path.open("a+b") as file:
        file.seek(0)
        for line in filter(bytes.strip, file):
            if (row := _parse_row(line)) and row["step"] <= step:
                kept_lines.append(line)
            else:
                removed_lines.append(line.rstrip(b"\n") + b"\n")
    if removed_lines:
        with (run / _ROLLED_BACK).open("ab") as rolled_back_file:
            restrict_access(run / _ROLLED_BACK, [path])
            rolled_back_file.writelines(removed_lines)
        write_whole(path, b"".join(kept_lines).decode(errors="replace"))
        log.info(
            "Moved %d line(s) of %s, invalid or after step %d, to %s", len(removed_lines), METRICS, step, _ROLLED_BACK
        )


@contextmanager
def _report_write_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_failure(path, error) from error


def _ignore_tensorboard_error(default_hook: Callable[[Any], object], arguments: Any) -> None:
    """TensorBoard's writer thread stores its error, and the next call to the writer raises it again."""
    if not (isinstance(arguments.exc_value, OSError) and type(arguments.thread).__module__.startswith("tensorboard")):
        default_hook(arguments)
