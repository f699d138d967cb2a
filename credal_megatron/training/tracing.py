"""A torch profiler trace of the step `run.trace_step`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from ..config import Config

log = logging.getLogger(__name__)
TRACES = "traces"


def warn_if_missed(config: Config, done: int) -> None:
    step, last = config.run.trace_step, config.train.steps
    if step is not None and last is not None and not done < step <= last:
        log.warning("run.trace_step is %d and this job runs steps %d to %d: it writes no trace", step, done + 1, last)


@contextmanager
def traced(config: Config, step: int) -> Iterator[None]:
    """The ranks of a pipeline stage all do the same work, so only the first of each writes a file."""
    stage, place = divmod(dist.get_rank(), dist.get_world_size() // config.parallel.pipeline)
    if step != config.run.trace_step or place:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    path = Path(config.run.dir) / TRACES / f"step_{step}_stage_{stage}.json.gz"
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except OSError as error:  # a trace can be gigabytes, and is not worth the run
        log.warning("Could not write %s: %s", path, error)
    else:
        log.info("Wrote %s", path)
