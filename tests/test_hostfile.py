"""Launching with --hostfile, through a mock ssh that runs the remote shell on this machine."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from credal_megatron.cli import main
from credal_megatron.errors import ConfigError, RunError
from credal_megatron.scaling.profiling.cluster import Cluster
from credal_megatron.training import supervision
from credal_megatron.training.remote_environment import collect_remote_variables
from credal_megatron.training.remote_nodes import RemoteNodes
from credal_megatron.training.stopping import SIGNALS
from tests.ranks import free_port, need_ranks, wait_until
from tests.runs import Run, uneven_documents
from tests.test_commands import ENVIRONMENT, ROOT, finish, started

# Like sshd, it starts in the home directory with a fresh environment, and a shell parses the command.
SSH = """#!/bin/bash
while [ "$1" != -- ]; do shift; done
host=$2
shift 2
echo "$*" >> "$HOME/ssh_commands"
if [ "$host" = unreachable ]; then echo "no route to host" >&2; exit 255; fi
cd && exec env -i PATH="$HOME/bin:/usr/bin:/bin" bash -c "$*"
"""
PROBE = """
import json, os, pathlib, sys, time
report = pathlib.Path(f"rank-{os.environ['RANK']}.staging")
report.write_text(json.dumps({"arguments": sys.argv[1:], "pid": os.getpid(), **os.environ}))
report.rename(report.with_suffix(".json"))
time.sleep(60 * ("sleep" in sys.argv))
"""
ARGUMENTS = ["*", "{0..9}", "a b", 'it\'s "quoted"', "$HOME `id`", "[a,b]", "a;b&c", "50%n", "", "a\nb\\"]


@pytest.fixture(autouse=True)
def mock_cluster(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, text in (("ssh", SSH), ("hostname", "#!/bin/sh\necho 127.0.0.1 127.0.0.2\n")):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    (working_directory := tmp_path / "user's project").mkdir()
    monkeypatch.chdir(working_directory)
    Path("probe.py").write_text(PROBE)
    Path("hosts").write_text("node-1 slots=2\nnode-2 slots=2\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{ENVIRONMENT['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def read_reports():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank-*.json"))]


def test_arguments_and_variables_reach_every_rank_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a $secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    (tmp_path / ".deepspeed_env").write_text("OTHER=$HOME/x\r\nCUSTOM=home\r\n", "utf-8-sig")
    Path(".deepspeed_env").write_text("# a comment\n\nCUSTOM=a=b c\n")
    assert RemoteNodes(["probe", *ARGUMENTS], {"node-1": 2, "node-2": 1}, free_port()).wait() == 0
    reports = read_reports()
    assert [(x["RANK"], x["LOCAL_RANK"], x["LOCAL_SIZE"]) for x in reports] == [(*"002",), (*"112",), (*"201",)]
    expected = {"arguments": ARGUMENTS, "HF_TOKEN": "a $secret", "PATH": os.environ["PATH"], "WORLD_SIZE": "3"}
    expected |= {"CUSTOM": "a=b c", "OTHER": f"{tmp_path}/x", "MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": None}
    assert [{name: report.get(name) for name in expected} for report in reports] == [expected] * 3
    assert "secret" not in (tmp_path / "ssh_commands").read_text()


def test_a_profile_uses_the_same_launcher():
    with Cluster(Path("hosts")).launched(3, ["probe", *ARGUMENTS], Path("log")) as processes:
        assert [process.wait(30) for process in processes] == [0, 0]
    assert [report["arguments"] for report in read_reports()] == [ARGUMENTS] * 3


def test_an_unreachable_node_ends_the_other_nodes(monkeypatch):
    monkeypatch.setattr(supervision, "GRACE_SECONDS", 0.5)
    remote_nodes = RemoteNodes(["probe", "sleep"], {"node-1": 1, "unreachable": 1}, free_port())
    wait_until(read_reports, 30)
    rank = psutil.Process(read_reports()[0]["pid"])
    with pytest.raises(RunError, match="connection to unreachable failed"):
        remote_nodes.wait()
    wait_until(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 10)


def test_an_unreachable_first_node_is_reported():
    with pytest.raises(RunError, match="no route to host"):
        RemoteNodes(["probe"], {"unreachable": 1}, free_port())


def test_a_malformed_variable_file_is_reported():
    Path(".deepspeed_env").write_text("A=1\nexport B=2\n")
    with pytest.raises(ConfigError, match="line 2: expected NAME=VALUE"):
        collect_remote_variables()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--hostfile=hosts", "--gpus=5"], "has 4 slot(s)"),
        (["--hostfile=hosts", "--gpus=0"], "above 0"),
        (["--hostfile=hosts", "--gpus=3", "--parallel.tensor=2"], "parallel.tensor"),
        (["--hostfile=missing"], "is not a file"),
        (["--gpus=2"], "needs --hostfile"),
    ],
)
def test_invalid_options_are_reported_before_any_connection(tmp_path, capsys, arguments, expected_message):
    assert main(["pretrain", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "ssh_commands").exists()


def test_two_nodes_train_and_save_on_ctrl_c(tmp_path):
    need_ranks(2)
    Path("hosts").write_text("node-1 slots=1\nnode-2 slots=1\n")
    run = Run(Path("run {0..9} $HOME *"), uneven_documents(tmp_path / "data"), train__steps=10**6)
    command = [sys.executable, "-m", "credal_megatron", "pretrain", "--hostfile=hosts", "--json", *run.arguments()]
    with started(*command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as launcher:
        wait_until(lambda: run.metrics() or launcher.poll() is not None)
        os.killpg(launcher.pid, signal.SIGINT)
        stdout, stderr = finish(launcher)
    assert "on 2 " in stderr
    assert run.checkpoints() == [f"step-{json.loads(stdout)['step']:08d}"]


def test_ranks_end_when_the_connection_closes():
    remote_nodes = RemoteNodes(["probe", "sleep"], {"node-1": 1}, free_port())
    wait_until(read_reports, 30)
    rank = psutil.Process(read_reports()[0]["pid"])
    remote_nodes.processes[0].communicate(timeout=30)
    assert not rank.is_running()
