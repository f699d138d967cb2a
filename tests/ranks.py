"""Runs a function on several ranks, over gloo or, where there are GPUs, NCCL: on loopback, under a deadline."""

import contextlib
import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

DEADLINE_SECONDS = 180
# Forking from a process that has done the imports saves each rank several seconds.
_CONTEXT = multiprocessing.get_context("forkserver")
if torch.cuda.is_available():
    # CUDA does not survive a fork, and importing Megatron or DeepSpeed initializes it.
    _CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx", "pytest"])
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or every rank starts a pool of compiler processes
else:
    _CONTEXT.set_forkserver_preload(["tests.preload"])
# NCCL allows two ranks on one GPU only if their host ids differ. They then communicate over loopback sockets.
_SHARED_GPU_ENVIRONMENT = {
    "LOCAL_SIZE": 1,
    "LOCAL_RANK": 0,
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": 1,
    "NCCL_NVLS_ENABLE": 0,
    "NCCL_MNNVL_ENABLE": 0,
    "NCCL_RAS_ENABLE": 0,
    "NCCL_MAX_CTAS": 2,
}


class Ended(NamedTuple):
    codes: list[int]
    log: str

    @property
    def errors(self):
        return [line for line in self.log.splitlines() if line.startswith("error:")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def need_ranks(size):
    """For a test whose ranks a launcher starts, each on a GPU of its own."""
    if 0 < torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")


def build_rank_environment(rank, world_size, port):
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": world_size, "RANK": rank}
    if 0 < torch.cuda.device_count() < world_size:
        return environment | _SHARED_GPU_ENVIRONMENT | {"NCCL_HOSTID": f"rank{rank}"}
    return environment | {"LOCAL_SIZE": world_size, "LOCAL_RANK": rank}


class Ranks:
    """Started processes, which do not outlive the `with` block."""

    def __init__(self, size, function, *arguments):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        port = free_port()
        self.processes = [
            _CONTEXT.Process(
                target=_enter, args=(build_rank_environment(i, size, port), self._log.name, function, arguments)
            )
            for i in range(size)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def wait(self, seconds=DEADLINE_SECONDS):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        assert None not in codes, f"still running after {seconds} s: {codes}\n{self.log}"
        return Ended(codes, self.log)


def run_ranks(size, function, *arguments, succeed=True):
    with Ranks(size, function, *arguments) as ranks:
        ended = ranks.wait()
    assert all(code == (0 if succeed else 1) for code in ended.codes), f"{ended.codes}\n{ended.log}"
    return ended


def wait_until(condition, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


@contextlib.contextmanager
def megatron(**layout):
    """Process groups as people with their own Megatron loop make them. Yields the device."""
    from megatron.core import parallel_state, tensor_parallel

    import credal_megatron.mcore  # noqa: F401

    cuda = torch.cuda.is_available()
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if cuda else "gloo")
    parallel_state.initialize_model_parallel(**layout)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield "cuda" if cuda else "cpu"
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _enter(environment, log, function, arguments):
    os.environ.update({key: str(x) for key, x in environment.items()}, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    function(*arguments)
