"""From a command to running ranks, and from their failures to an exit code."""

import json
import logging
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import torch

from ..config import Request
from ..errors import ConfigError
from ..quiet import quiet_libraries
from . import hardware
from .gpus import check_cuda
from .hostfile import assign_ranks, read_hostfile
from .job import Job
from .local_ranks import LocalRanks
from .remote_nodes import RemoteNodes


def launch(request: Request, command: Sequence[str]) -> int:
    """Under a launcher, be one rank. Otherwise start one per hostfile slot or GPU, or as the layout needs."""
    config = request.config
    hardware.configure(config)
    if "WORLD_SIZE" not in os.environ:
        if request.hostfile:
            return _run_on_hosts(request, command, Path(request.hostfile).expanduser())
        ranks = torch.cuda.device_count() or config.parallel.replica_size
        if ranks > 1:
            check_cuda()
            config = request.on_ranks(ranks)
            if not config.model.init_from:  # or else the model is not known yet
                hardware.check_memory(config, ranks, ranks)
            return _run_on_this_node(command, ranks)
    return _run_rank(request)


def _run_rank(request: Request) -> int:
    with _redirect_stdout_descriptor() if request.as_json else nullcontext() as json_output:

        def print_result(result: dict[str, Any]) -> None:
            if json_output and job.rank == 0:
                print(json.dumps(result), file=json_output, flush=True)

        job = Job(request.config, print_result)
        with job.abort_on_error():
            if job.rank > 0:
                for logger_name in ("credal_megatron.training", "credal_megatron.data.sources"):
                    logging.getLogger(logger_name).setLevel(logging.ERROR)
            job.check_devices()
            with quiet_libraries():  # Megatron and DeepSpeed initialize CUDA, so `configure` must run first
                from .run import run_training
            result = run_training(request, job)
            job.finish()
        print_result(result)
    return 0


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[TextIO]:
    """Yield the original stdout, and send all else to stderr, including what NCCL and compilers write."""
    with open(os.dup(1), "w") as original_stdout:
        os.dup2(2, 1)
        try:
            yield original_stdout
        finally:
            sys.stdout.flush()
            os.dup2(original_stdout.fileno(), 1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _run_on_this_node(command: Sequence[str], world_size: int) -> int:
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world_size)}
    ranks = LocalRanks(["credal_megatron", *command], variables, 0, world_size)
    return ranks.wait()


def _run_on_hosts(request: Request, command: Sequence[str], hostfile: Path) -> int:
    slots = read_hostfile(hostfile)
    slot_count = sum(slots.values())
    world_size = request.gpu_count or slot_count
    if world_size > slot_count:
        raise ConfigError(f"--gpus is {world_size}, but {hostfile} has {slot_count} slot(s): list more nodes")
    request.on_ranks(world_size)  # reports a layout that does not fit before any node is contacted
    return RemoteNodes(["credal_megatron", *command], assign_ranks(slots, world_size), free_port()).wait()
