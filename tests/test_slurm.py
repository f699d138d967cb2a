"""launch/pretrain.slurm with a mock `srun`. tests/test_commands.py runs it with real ranks."""

import json
import os
import signal

import pytest

from credal_megatron.training.stopping import STOP_FILE_REASON
from tests.ranks import wait_until
from tests.test_commands import ROOT, SCONTROL, started

SRUN = """#!/bin/bash
trap : TERM
echo "NCCL INFO $*"
until [ -e "$MOCK/exit_code" ]; do sleep 0.02; done
echo "$RESULT"
printf 'no final newline'
exit "$(cat "$MOCK/exit_code")"
"""


@pytest.mark.parametrize(
    ("exit_code", "terminated", "stop_reason", "requeued"),
    [
        (0, False, "SIGUSR1", True),
        (3, False, "SIGUSR1", False),
        (0, True, "SIGTERM", False),
        (0, False, STOP_FILE_REASON, False),
    ],
)
def test_output_is_streamed_however_the_job_ends(tmp_path, exit_code, terminated, stop_reason, requeued):
    for name, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node", "SLURM_NTASKS": "2", "MOCK": str(tmp_path)}
    environment |= {"SLURM_NTASKS_PER_NODE": "2", "SLURM_CPUS_PER_TASK": "6", "PATH": f"{tmp_path}:{os.defpath}"}
    environment["RESULT"] = json.dumps({"finished": False, "stop_reason": stop_reason})
    log = tmp_path / "slurm.out"
    with log.open("w") as file, started("bash", ROOT / "launch/pretrain.slurm", env=environment, stdout=file) as job:
        wait_until(lambda: "NCCL INFO" in log.read_text(), 10)
        if terminated:
            os.killpg(job.pid, signal.SIGTERM)
        (tmp_path / "staged").write_text(str(exit_code))
        (tmp_path / "staged").rename(tmp_path / "exit_code")
        assert job.wait(10) == exit_code
    assert "--cpus-per-task=6" in log.read_text()
    assert log.read_text().splitlines()[-2:] == [environment["RESULT"], "no final newline"]
    assert (tmp_path / "calls").exists() == requeued
