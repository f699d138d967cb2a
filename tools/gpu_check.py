"""Check on a GPU what a CPU cannot: kernels, the training step, NCCL, conversion, inference and speed.

    python tools/gpu_check.py [PART ...] [--log-directory DIR] [--cpu]

Every part runs, whatever the others return, and writes PART.log. One GPU is enough: ranks that outnumber the GPUs
share them. The package comes from this checkout, so only its dependencies have to be installed.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

if missing_modules := [name for name in ("torch", "psutil", "deepspeed", "megatron", "xdist") if not find_spec(name)]:
    sys.exit(f"error: {sys.executable} lacks {', '.join(missing_modules)}: run make setup, or see docs/installation.md")

import psutil
import torch

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
GPU_TIMEOUT_SECONDS = 600
CPU_TIMEOUT_SECONDS = 3600
MAX_WORKERS = 12
FAILURE_LINE_COUNT = 30


def build_pytest_command(arguments: str, cores_per_worker: int) -> str:
    """Most of the time goes into imports and compilation, which run in parallel."""
    worker_count = min(max(len(os.sched_getaffinity(0)) // cores_per_worker, 1), MAX_WORKERS)
    return f"-m pytest -q -rfE --durations=5 -p no:cacheprovider --numprocesses={worker_count} {arguments}"


def build_benchmark_commands(on_gpu: bool) -> list[str]:
    step = "--config configs/1b.yaml --train.global_batch_size 16" if on_gpu else "--model.vocab_size 512"
    sizes = "--lengths 1024 4096" if on_gpu else "--lengths 128 --seconds 1"
    return [
        f"tools/benchmarks/attention.py {sizes}",
        f"tools/benchmarks/model.py {step} --train.steps 5",
        f"tools/benchmarks/inference.py {sizes} --dtypes bf16 --batches 1",
    ]


def build_quickstart_commands(work_directory: str) -> list[str]:
    run, export, profile = (shlex.quote(f"{work_directory}/{name}") for name in ("run", "export", "profile"))
    return [
        f"-m deepspeed.launcher.runner --quiet --num_gpus 1 launch/pretrain.sh --run.dir {run} --train.steps 60",
        f"-m credal_megatron export {run} --out {export}",
        f"-m credal_megatron generate {export} --prompt 'A class is' --max-new-tokens 20 --json",
        f"-m credal_megatron profile --model.vocab_size 512 --ranks 1 --steps 2 --out {profile}",
    ]


def build_parts(on_gpu: bool, work_directory: str) -> dict[str, list[str]]:
    """The arguments of each part's Python commands."""
    selected = "-m 'gpu or gpu_check'"
    inference_tests = "tests/checkpoint tests/hf tests/inference"
    return {
        "kernels": [build_pytest_command("tests/core -m gpu" if on_gpu else "tests/core/test_attention.py", 1)],
        "parity": [build_pytest_command("tests/training/test_parity.py", 3)],
        "training": [build_pytest_command(f"{selected} tests/training tests/mcore tests/scaling", 2)],
        "inference": [build_pytest_command(inference_tests, 2)],
        "commands": build_quickstart_commands(work_directory),
        "speed": build_benchmark_commands(on_gpu),
    }


def kill_process_tree(root: psutil.Process) -> None:
    """A rank that is blocked in a collective would outlive its parent and keep the GPU busy."""
    for process in [*root.children(recursive=True), root]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def run_command(arguments: str, log: TextIO, deadline: float) -> str:
    """Returns "passed", "failed" or "timed out"."""
    print(f"$ python {arguments}", file=log, flush=True)
    search_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, *shlex.split(arguments)]
    process = psutil.Popen(command, cwd=REPOSITORY_ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except psutil.TimeoutExpired:
        return "timed out"
    finally:
        if process.is_running():
            kill_process_tree(process)


def run_part(name: str, commands: list[str], log_path: Path, timeout_seconds: int, environment_summary: str) -> bool:
    start_time = time.monotonic()
    with log_path.open("w") as log:
        print(environment_summary, file=log)
        statuses = [run_command(arguments, log, start_time + timeout_seconds) for arguments in commands]
    status = next((status for status in statuses if status != "passed"), "passed")
    if status != "passed":
        print(*log_path.read_text(errors="replace").splitlines()[-FAILURE_LINE_COUNT:], sep="\n")
    print(f"{name}: {status} in {time.monotonic() - start_time:.0f} s; log: {log_path}", flush=True)
    return status == "passed"


def describe_environment() -> str:
    device = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "CPU"
    return f"{device}; Python {sys.version.split()[0]}; torch {torch.__version__}"


def main(work_directory: str) -> int:
    on_gpu = torch.cuda.is_available()
    parts = build_parts(on_gpu, work_directory)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; the default is all")
    parser.add_argument("--log-directory", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--cpu", action="store_true", help="allow a machine without a GPU, to check its libraries")
    args = parser.parse_args()
    if unknown_parts := set(args.parts) - set(parts):
        parser.error(f"unknown part {min(unknown_parts)}: choose from {', '.join(parts)}")
    if not (on_gpu or args.cpu):
        sys.exit(f"error: torch {torch.__version__} finds no GPU: run this on a machine with one")

    args.log_directory.mkdir(parents=True, exist_ok=True)
    print(environment_summary := describe_environment(), flush=True)
    timeout_seconds = GPU_TIMEOUT_SECONDS if on_gpu else CPU_TIMEOUT_SECONDS
    passed = [
        run_part(name, parts[name], args.log_directory / f"{name}.log", timeout_seconds, environment_summary)
        for name in args.parts or parts
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(main(temporary_directory))
