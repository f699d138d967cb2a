"""Training on a machine whose driver, toolkit or environment variables are not as expected."""

import json
import os
import sys
from functools import partial

import pytest
import torch

from credal_megatron.errors import RunError
from credal_megatron.training import gpus
from credal_megatron.training.job import Job
from credal_megatron.training.loop import Trainer
from tests.ranks import free_port
from tests.test_commands import ENVIRONMENT, complete


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", *gpus.SLURM_GPU_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpus, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    return tmp_path / "nvidia0"


def raise_driver_error():
    raise RuntimeError("The NVIDIA driver on your system is too old")


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"CUDA_VISIBLE_DEVICES": "0,1"},
        {"CUDA_VISIBLE_DEVICES": "GPU-8932f937"},
        {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "8"},
    ],
)
def test_a_gpu_that_torch_cannot_use_is_an_error(unusable_gpu, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RunError, match=r"driver on your system is too old.*CUDA_VISIBLE_DEVICES"):
        gpus.check_cuda()


@pytest.mark.parametrize(
    "variables", [{"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "-1"}, {"SLURM_JOB_ID": "7"}]
)
def test_a_hidden_or_unallocated_gpu_is_ignored(unusable_gpu, monkeypatch, variables):
    assert gpus.find_assigned_gpus() == [unusable_gpu]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpus.find_assigned_gpus() == []


def test_an_inaccessible_gpu_is_ignored(unusable_gpu, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # as under a device cgroup
    assert gpus.find_assigned_gpus() == []


def break_cuda_on_rank_1(device_directory):
    if os.environ["RANK"] == "1":
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        gpus.DEVICE_DIRECTORY, torch.cuda.init = device_directory, raise_driver_error


def test_one_unusable_gpu_ends_the_job_before_any_work(new_run, unusable_gpu):
    run = new_run()
    ended = run.train(2, partial(break_cuda_on_rank_1, unusable_gpu.parent), succeed=False)
    assert "rank 1" in ended.errors[0]
    assert "too old" in ended.errors[0]
    assert not run.folder.exists()


def select_cuda_on_rank_0():
    Job._choose_device = lambda job: torch.device("cpu" if job.rank else "cuda")


def test_ranks_on_different_device_types_are_an_error(new_run):
    run = new_run()
    assert "uses cpu, but rank 0 uses cuda" in run.train(2, select_cuda_on_rank_0, succeed=False).errors[0]
    assert not run.folder.exists()


def test_an_empty_device_list_survives_the_deepspeed_launcher(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from credal_megatron.training.gpus import restore_cpu_request\n"
        "restore_cpu_request()\n"
        "print(repr(os.environ['CUDA_VISIBLE_DEVICES']))\n"
    )
    world_info = "--world_info=eyJsb2NhbGhvc3QiOiBbMF19"  # {"localhost": [0]}
    launcher = [sys.executable, "-m", "deepspeed.launcher.launch", world_info, "--master_port", free_port()]
    stdout, _ = complete(*launcher, tmp_path / "script.py", env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""})
    assert "''" in stdout.splitlines()


def select_transformer_engine_backend():
    variables = {"NVTE_FLASH_ATTN": "1", "NVTE_FUSED_ATTN": "0", "NVTE_UNFUSED_ATTN": "0"}
    os.environ.update(variables)
    train = Trainer.train

    def check_environment_and_train(*args):
        assert os.environ.items() >= variables.items()
        return train(*args)

    Trainer.train = check_environment_and_train


@pytest.mark.gpu_check
def test_transformer_engine_variables_are_ignored_and_preserved(new_run):
    run = new_run(train__steps=1)
    run.train(patch=select_transformer_engine_backend)
    assert run.column("step") == [1]


@pytest.mark.gpu_check
def test_json_output_without_nvcc(new_run):
    script = """
import os, sys
import deepspeed.ops.op_builder.all_ops as all_ops
from credal_megatron.cli import main

def raise_missing_nvcc(*_):
    raise RuntimeError("CUDA_HOME does not exist")

for builder in all_ops.ALL_OPS.values():
    builder.is_compatible = raise_missing_nvcc

from credal_megatron.training.job import Job

start_process_group = Job.start_process_group
Job.start_process_group = lambda job: (os.write(1, b"NCCL INFO\\n"), start_process_group(job))
sys.exit(main(sys.argv[1:]))
"""
    environment = ENVIRONMENT | {"WORLD_SIZE": "1", "DS_ACCELERATOR": "cuda" if torch.cuda.is_available() else "cpu"}
    arguments = new_run(train__steps=1).arguments()
    stdout, stderr = complete(sys.executable, "-c", script, "pretrain", "--json", *arguments, env=environment)
    assert json.loads(stdout)["finished"]
    assert "NCCL INFO" in stderr
    assert "CUDA_HOME" not in stderr
