"""Whether this process is meant to use a GPU, even if torch cannot find one."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..errors import RunError, summary

DEVICE_DIRECTORY = Path("/dev")
SLURM_GPU_VARIABLES = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def check_cuda() -> None:
    """Raise if this process has a GPU and CUDA does not initialize: torch would silently use the CPU."""
    if not (device_files := find_assigned_gpus()):
        return
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a CPU-only build raises AssertionError
        raise RunError(
            f"{socket.gethostname()} has a GPU ({device_files[0]}), but torch {torch.__version__} cannot initialize "
            f"CUDA ({summary(error)}): install a matching driver and CUDA build of torch, "
            f"or set {_VISIBLE_DEVICES}='' to train on the CPU"
        ) from error


def find_assigned_gpus() -> list[Path]:
    """The GPU device files that this process can access, unless the user or Slurm has assigned it no GPU."""
    # CUDA stops at the first entry that is not an index or a UUID, so "" and "-1" both hide every GPU.
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get(_VISIBLE_DEVICES, "0")):
        return []
    if "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, SLURM_GPU_VARIABLES)):
        return []
    # A device cgroup leaves the files visible and denies access to them.
    return sorted(path for path in DEVICE_DIRECTORY.glob("nvidia[0-9]*") if os.access(path, os.R_OK | os.W_OK))


def restore_cpu_request() -> None:
    """Restore an empty CUDA_VISIBLE_DEVICES, which DeepSpeed's launcher overwrites for its ranks."""
    with suppress(psutil.Error):  # the parent belongs to another user, or has exited
        parent = psutil.Process().parent()
        if parent and "deepspeed.launcher.launch" in parent.cmdline() and parent.environ().get(_VISIBLE_DEVICES) == "":
            os.environ[_VISIBLE_DEVICES] = ""
