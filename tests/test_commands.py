"""The commands as people type them, each in real processes on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from credal_megatron.arguments import parse_request
from tests.models import save_stock
from tests.ranks import DEADLINE_SECONDS, free_port, need_ranks, wait_until
from tests.runs import Run, assert_identical, uneven_documents

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "launch/pretrain.sh"
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@contextmanager
def started(*command, **options):
    """A command in a process group of its own, which ends with the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
    with subprocess.Popen([str(word) for word in command], start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, code=0):
    """The pipes close only when every process that the command started has gone."""
    out, err = process.communicate(timeout=DEADLINE_SECONDS)
    assert process.returncode == code, out + err
    assert "Traceback" not in out + err, out + err
    return out, err


def complete(*command, code=0, **options):
    with started(*command, **options) as process:
        return finish(process, code)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", uneven_documents(tmp_path / "data"))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")
def test_help_and_config_errors_load_no_heavy_library(tmp_path):
    code = """
import contextlib, sys
from credal_megatron.cli import COMMANDS, main
mistakes = ["pretrain --train.steps 0", "import a --out b --vacuity 2", "import a --out ..", "export a --out b"]
for arguments in (["--help"], *([name, "--help"] for name in COMMANDS), *map(str.split, mistakes)):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"torch", "numpy", "datasets"} & set(sys.modules)
"""
    out, err = complete(sys.executable, "-c", code, cwd=tmp_path)
    assert "--parallel.zero" in out
    assert err.startswith("error: train.steps is 0: it must be above 0\n")
    assert len(err.splitlines()) == 4


def test_steps_replace_the_epochs_of_a_runs_own_config(tmp_path):
    (tmp_path / "config.yaml").write_text("train: {steps: null, epochs: 1}")
    (tmp_path / "steps.yaml").write_text("train: {steps: 7}")
    for later in (["--train.steps", "7"], [f"--config={tmp_path / 'steps.yaml'}"]):
        train = parse_request("credal", ["--config", str(tmp_path / "config.yaml"), *later]).config.train
        assert (train.steps, train.epochs) == (7, None)


def test_a_tilde_that_the_shell_leaves_is_the_home_folder(tmp_path):
    (tmp_path / "a.txt").write_text("Some text.")
    complete("credal", "prepare", "~/a.txt", "--out=~/tokens", cwd=tmp_path, env=ENVIRONMENT | {"HOME": str(tmp_path)})
    assert (tmp_path / "tokens/prepared.json").exists()


def test_a_model_too_large_is_refused_before_any_rank_starts(tmp_path):
    _, err = complete("credal", "pretrain", "--config", ROOT / "configs/175b.yaml", cwd=tmp_path, code=1)
    assert len(err.splitlines()) == 1
    assert not err.startswith("error: rank")


def test_prepare_and_then_pretrain(tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"text": f"{i} squared is {i * i}"}) + "\n" for i in range(900))
    )
    out, _ = complete("credal", "prepare", "rows.jsonl", "--out", "tokens", "--json", cwd=tmp_path)
    assert json.loads(out)["documents"] == 900
    _, err = complete("credal", "prepare", "rows.jsonl", "--out", "tokens", cwd=tmp_path, code=1)
    assert len(err.splitlines()) == 1

    # The command starts the ranks that the layout needs.
    need_ranks(2)
    options = ["--data.train", "tokens", "--train.steps", 2, "--parallel.tensor", 2, "--json"]
    out, err = complete("credal", "pretrain", *options, cwd=tmp_path)
    assert json.loads(out).items() >= {"finished": True, "step": 2}.items()
    assert len(err.splitlines()) == 5, err  # two about the run, two steps and the end: nothing from a library


def test_from_a_hugging_face_model_to_answers(tmp_path):
    need_ranks(2)
    save_stock(tmp_path / "stock", "qwen3", template=None)
    rows = [{"instruction": f"Spell {word}.", "input": "", "output": word.upper()} for word in ("class", "value")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = ["--model.init_from=stock", "--data.train=rows.json", "--data.holdout=0", "--parallel.tensor=2"]
    settings += ["--train.seq_length=64", "--train.global_batch_size=1", "--train.epochs=60", "--train.lr=1e-2"]
    launcher = ["deepspeed", "--num_gpus", 2, "--master_port", free_port(), ROOT / "launch/finetune.sh"]
    complete(*launcher, *settings, cwd=tmp_path)
    out, err = complete("credal", "export", "runs/finetune", "--out", "model", "--json", cwd=tmp_path)
    assert max(json.loads(out)["errors"].values()) < 1e-4
    assert len(err.splitlines()) == 1, err

    complete("credal", "score", "model", "--data", "rows.json", "--out", "scores.jsonl", cwd=tmp_path)
    answers = [json.loads(line)["answer"] for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    assert answers == ["CLASS", "VALUE"]

    # The model card's example, with our package out of reach.
    card = (tmp_path / "model/README.md").read_text()
    assert str(tmp_path) not in card
    example = (
        card.partition("```python")[2].partition("```")[0].replace("What is the capital of France?", "Spell value.")
    )
    code = f"import sys; sys.modules['credal_megatron'] = None\n{example}print(vacuity.shape[:3])"
    environment = ENVIRONMENT | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    out, _ = complete(sys.executable, "-c", code, cwd=tmp_path / "model", env=environment)
    assert re.search(r"^VALUE \S+\ntorch.Size\(\[1, 4, 4\]\)", out, re.MULTILINE)


def test_the_launcher_with_no_arguments_stops_cleanly_when_it_is_terminated(tmp_path):
    run = Run(tmp_path / "runs/tiny", None)
    with started("deepspeed", "--master_port", free_port(), SCRIPT, cwd=tmp_path) as launcher:
        wait_until(run.metrics)
        launcher.terminate()
        _, err = finish(launcher, -signal.SIGTERM)
    assert "stopped on the launcher's exit" in err
    assert run.checkpoints() == [f"step-{len(run.metrics()):08d}"]


def test_the_script_is_also_a_shell_script(tmp_path):
    (tmp_path / "deepspeed").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "deepspeed").chmod(0o755)
    out, _ = complete(SCRIPT, "--run.dir", "a b", env={"PATH": str(tmp_path)})
    assert out.splitlines() == [str(SCRIPT), "--run.dir", "a b"]


def test_a_mistake_under_the_launcher_is_reported_once(run):
    need_ranks(2)
    launcher = ["deepspeed", "--num_gpus", 2, "--master_port", free_port(), SCRIPT]
    _, err = complete(*launcher, *run.arguments(model__layerz=3), code=1)
    assert err.count("error: unknown setting model.layerz") == 1


def test_two_nodes(run, tmp_path):
    need_ranks(4)
    (tmp_path / "hostfile").write_text("127.0.0.1 slots=2\n127.0.0.2 slots=2\n")
    launcher = ["deepspeed", "--hostfile", tmp_path / "hostfile", "--no_ssh", "--master_addr", "127.0.0.1"]
    launcher += ["--master_port", free_port()]
    layout = {"parallel__tensor": 2, "parallel__pipeline": 2, "model__layers": 2, "train__micro_batch_size": 4}
    with (
        started(*launcher, "--node_rank", 0, SCRIPT, *run.arguments(**layout)) as first,
        started(*launcher, "--node_rank", 1, SCRIPT, *run.arguments(**layout)) as second,
    ):
        finish(first)
        finish(second)
    one_node = Run(tmp_path / "one", run.settings["data.train"], **layout)
    one_node.train(4)
    assert_identical(run, one_node)


def test_killing_one_rank_ends_the_job(run):
    need_ranks(2)
    with started("credal", "pretrain", *run.arguments(parallel__pipeline=2, train__steps=10**6)) as command:
        wait_until(run.metrics)
        next(x for x in psutil.Process(command.pid).children() if x.environ()["RANK"] == "1").kill()
        _, err = command.communicate(timeout=30)
    assert command.returncode == 1
    assert "rank 1 was ended by SIGKILL" in err


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
for ((i = 0; i < SLURM_NTASKS; i++)); do SLURM_PROCID=$i SLURM_LOCALID=$i "$@" & echo $! >> "$MOCK/ranks"; done
for pid in $(tail -n "$SLURM_NTASKS" "$MOCK/ranks"); do wait "$pid" || exit; done
"""
SCONTROL = """#!/bin/sh
if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> "$MOCK/calls"; fi
"""


def test_the_slurm_script_requeues_until_the_run_is_finished(run, tmp_path):
    need_ranks(2)
    for name, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    slurm |= {"SLURM_CPUS_PER_TASK": "1"}
    mock = {"MOCK": str(tmp_path), "MASTER_PORT": str(free_port()), "PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}"}
    script, environment = ["bash", ROOT / "launch/pretrain.slurm"], ENVIRONMENT | slurm | mock

    with started(*script, *run.arguments(train__steps=10**6), env=environment) as job:
        wait_until(run.metrics)
        for pid in (tmp_path / "ranks").read_text().split():
            os.kill(int(pid), signal.SIGUSR1)
        finish(job)
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    steps = len(run.metrics()) + 1
    one_task = {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}
    complete(*script, *run.arguments(train__steps=steps), env=environment | one_task)
    assert run.column("step") == list(range(1, steps + 1))
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
