"""One rank's part in one task of a sweep."""

import os
import resource
import time
import traceback

import psutil
import torch

from ...disk import write_whole
from ...quiet import quiet_libraries
from ...sizes import GIB
from ...training import hardware
from ...training.job import OUT_OF_MEMORY_FIX, Job
from ...training.launch import free_port
from .tasks import POLL_SECONDS, Order, Task

# NCCL, cuBLAS and the CPU's allocator raise plain errors.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "bad_alloc")


def do_task(task: Task, order: Order) -> None:
    try:
        _measure(task, order)
    except Exception as error:
        traceback.print_exc()
        status, reason = _describe(error)
        if status == "failed":  # it may only follow from the death of another rank, whose parent will soon say so
            time.sleep(10 * POLL_SECONDS)
        task.fail(os.environ["RANK"], status, reason)
        os._exit(1)  # a normal exit would wait for collectives that may never end


def _measure(task: Task, order: Order) -> None:
    config = task.config
    config.run.timeout_minutes = order.seconds / 60 + 1  # the task's own deadline comes first
    hardware.configure(config)
    _agree_on_port(task)
    job = Job(config)
    job.check_devices()
    if job.device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # or else one rank would already use every core
    with quiet_libraries():  # only now, since they start CUDA
        from ...mcore.model import start_megatron
        from .constants import measure_constants
        from .measure import measure_point
    job.start_process_group()
    start_megatron(config)
    _limit_memory(job, order.memory_gib)
    if task.kind == "constants":
        result = measure_constants(config, job)
    else:
        for number, result in enumerate(measure_point(config, job.device, order.steps)):
            if job.rank == 0:
                task.write(result, finished=False)
            job.meet(f"written/{number}")  # so that it is kept if a rank now fails
    job.finish()
    if job.rank == 0:
        task.write(result)


def _agree_on_port(task: Task) -> None:
    """On the launcher's own, a quick rank could meet what is left of the task before."""
    path = task.stem.with_suffix(".port")
    if os.environ["RANK"] == "0":
        write_whole(path, str(free_port()))
    while not path.exists():
        time.sleep(POLL_SECONDS)
    os.environ["MASTER_PORT"] = path.read_text()


def _limit_memory(job: Job, gib: float | None) -> None:
    """On a CPU too, it is then an allocation that fails, where the kernel would end some process of its choice."""
    if job.device.type == "cuda":
        if gib:
            total = torch.cuda.get_device_properties(job.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(gib * GIB / total, 1.0), job.device)
        return
    allowed = gib * GIB if gib else psutil.virtual_memory().available / job.local_size
    limit, (_, hard) = psutil.Process().memory_info().data + int(allowed), resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def _describe(error: Exception) -> tuple[str, str]:
    message = " ".join(str(error).split())
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in message for sign in _NO_MEMORY):
        return "out of memory", OUT_OF_MEMORY_FIX
    return "failed", message[:300] or type(error).__name__
