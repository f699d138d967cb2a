import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from credal_megatron.cli import main
from credal_megatron.config import Config
from credal_megatron.errors import ConfigError
from credal_megatron.scaling.machines import find_machine
from credal_megatron.scaling.profiling import rank, running, worker
from credal_megatron.scaling.profiling.cluster import Cluster
from credal_megatron.scaling.profiling.page import render
from credal_megatron.scaling.profiling.sweep import Sweep, sweep_points
from credal_megatron.scaling.profiling.tasks import Order, Task
from tests.ranks import Ranks, need_ranks, run_ranks, wait_until

ROOT = Path(__file__).parents[2]
MODEL = ["--model.layers=2", "--model.hidden_size=32", "--model.ffn_size=32", "--train.precision=fp32"]
# At the longer length, one chunk of logits is already the 0.5 GiB limit.
SWEEP = [*MODEL, "--train.global_batch_size=2", "--train.seq_length=16", "--model.vocab_size=131072", "--steps=1"]
SWEEP += ["--ranks=2", "--layouts", "pipeline", "--scaling", "--zero", "1", "3", "--lengths", "8192", "8"]
SWEEP += ["--memory-gib=0.5", "--minutes=3", "--json"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    need_ranks(2)
    folder = tmp_path_factory.mktemp("swept")
    command = [sys.executable, "-m", "credal_megatron", "profile", *SWEEP, "--out", "the report"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder / "the report", json.loads(done.stdout)


def test_a_sweep_goes_on_past_points_that_cannot_run(swept):
    out, report = swept
    assert [point["status"] for point in report["points"]] == ["measured", "skipped", "measured", "out of memory"]
    assert "ZeRO-3 cannot run with a pipeline" in report["points"][1]["reason"]
    assert report == json.loads((out / "profile.json").read_text())
    assert [path.name for path in out.parent.iterdir()] == [out.name]  # and no run.dir
    assert not [x for x in psutil.process_iter(["cmdline"]) if str(out) in " ".join(x.info["cmdline"] or [])]


def test_a_points_figures(swept):
    out, report = swept
    point, machine = report["points"][0], find_machine(str(out))
    assert point["tokens_per_second"] * point["step_seconds"] == pytest.approx(2 * 16, abs=2)
    flops = 6 * report["parameters"] + 12 * 2 * 32 * 8.5
    assert point["mfu"] == pytest.approx(point["tokens_per_second"] * flops / (2e12 * machine.peak_tflops), rel=0.01)
    assert point["sent_bytes"]["pipeline"] == 2 * 16 * 32 * 4
    assert point["sent_bytes"]["embedding"] == 131072 * 32 * 4
    assert point["peak_memory_gib"] * 2**30 > 16 * 131072 * 32
    assert sum(point["shares"].values()) == pytest.approx(1)
    assert min(point["shares"].values()) > 0
    assert 0 < point["alpha0_share"] < point["shares"]["communication"]
    assert min(point["over_softmax"], point["over_no_losses"], point["estimated_step_seconds"]) > 0
    assert machine.peak_tflops == machine.product_tflops  # one timing, since a CPU has no data sheet
    assert any("MFU is against a timed product" in note for note in report["notes"])
    assert machine.link_gb_s > 0
    assert machine.network_gb_s is None


def test_the_page_stands_alone_and_escapes(swept):
    out, report = swept
    page = (out / "profile.html").read_text()
    assert "out of memory" in page
    assert [source[:19] for source in re.findall(r'(?:src|href)="(.*?)"', page)] == ["data:image/svg+xml;"] * 2
    assert "<script" not in render(report | {"notes": ["<script>"], "points": []})


def test_a_stopped_sweep_keeps_its_points_and_runs_only_the_rest(swept, tmp_path, monkeypatch):
    out, asked = shutil.copytree(swept[0], tmp_path / "out"), []

    @contextmanager
    def stopped(_cluster, _ranks, command, _log):
        asked.extend(task.config.train.seq_length for task in Order.read(Path(command[1])).tasks)
        signal.raise_signal(signal.SIGTERM)
        yield []

    monkeypatch.setattr(Cluster, "launched", stopped)
    assert main(["profile", *SWEEP, "--out", str(out)]) == 130
    report = json.loads((out / "profile.json").read_text())
    assert asked == [8192]
    assert report["points"][:3] == swept[1]["points"][:3]
    assert (report["finished"], report["points"][3]["status"]) == (False, "waiting")
    assert "The sweep was stopped" in (out / "profile.html").read_text()


def test_figures_without_their_comparison_outlast_a_stopped_second_try(swept, tmp_path, monkeypatch):
    out = shutil.copytree(swept[0], tmp_path / "out")
    for path in (out / "parts").glob("point_*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"finished": False}))
        path.with_suffix(".failure").write_text(json.dumps({"status": "out of memory", "reason": "the twin"}))
    monkeypatch.setattr(Cluster, "launched", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["profile", *SWEEP, "--out", str(out)]) == 130
    report = json.loads((out / "profile.json").read_text())
    assert report["points"][0].get("step_seconds") == swept[1]["points"][0]["step_seconds"]
    assert not report["finished"]


def test_ranks_that_never_start_cost_one_short_wait(tmp_path, monkeypatch, capsys):
    """As when a node does not share --out: the launcher goes on, and the first rank waits for the others."""
    launches = []

    @contextmanager
    def stuck(_cluster, ranks, _command, _log):
        launches.append(ranks)
        yield [SimpleNamespace(poll=lambda: None)]

    monkeypatch.setattr(Cluster, "launched", stuck)
    monkeypatch.setattr(running, "_START_SECONDS", 0.1)
    assert main(["profile", *SWEEP, "--minutes=0.001", "--out", str(tmp_path)]) == 1
    assert launches == [2]
    assert "0 of 2 ranks started" in capsys.readouterr().err


def test_a_node_has_all_its_gpus_however_few_were_measured(tmp_path, monkeypatch):
    @contextmanager
    def answered(_cluster, _ranks, command, _log):
        constants, *points = Order.read(Path(command[1])).tasks
        constants.write(asdict(find_machine("h100")) | {"node_size": 2})
        for number in range(2):
            Path(command[1]).with_suffix(f".{number}").touch()
        for task in points:
            task.fail("0", "failed", "no GPU is here")
        yield []

    monkeypatch.setattr(Cluster, "launched", answered)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main(["profile", *SWEEP, "--out", str(tmp_path)])
    assert find_machine(str(tmp_path)).node_size == 8


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "NCCL error: Cuda failure 2 'out of memory'"])
def test_memory_can_run_out_beyond_torchs_allocator(message):
    assert rank._describe(RuntimeError(message))[0] == "out of memory"


def misbehave(task, _order):
    """On the second rank, while the first waits for it."""
    if task.kind == "sound":
        return task.write({"visible": os.environ.get("CUDA_VISIBLE_DEVICES")}) if os.environ["RANK"] == "0" else None
    task.stem.with_suffix(f".pid{os.environ['RANK']}").write_text(str(os.getpid()))
    if task.kind == "killed" and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()


def work_badly(path):
    rank.do_task = misbehave
    worker.work(path)


def order_of(folder, kinds, seconds):
    tasks = [Task.of(kind, 2, Config(), folder, None) for kind in kinds]
    Order(tasks, 1, seconds, None, on_gpus=True, visible="GPU-a,GPU-b").write(folder / "order.json")
    return tasks


def test_ranks_outlive_a_task_that_hangs_or_is_killed(tmp_path):
    hangs, killed, sound = order_of(tmp_path, ["hangs", "killed", "sound"], 1.5)
    ended = run_ranks(2, work_badly, tmp_path / "order.json")
    assert (hangs.failure()["status"], killed.failure()["status"]) == ("timed out", "out of memory")
    assert "in misbehave" in ended.log
    assert sound.read() == {"finished": True, "visible": "GPU-a,GPU-b"}


def test_ranks_leave_when_the_sweep_is_gone(tmp_path):
    hangs, sound = order_of(tmp_path, ["hangs", "sound"], 600)
    with Ranks(1, work_badly, tmp_path / "order.json") as ranks:
        wait_until(hangs.stem.with_suffix(".pid0").exists)
        (tmp_path / "order.json").unlink()
        assert ranks.wait(30).codes == [0]
    assert not sound.has_ended()


def test_strong_scaling_keeps_the_batch_and_weak_scaling_grows_it():
    sweep = Sweep(layouts=["data", "tensor=2,pipeline=2"], zero=[], lengths=[])
    found = [
        (x.series, x.ranks, x.config.train.global_batch_size, x.config.parallel.replica_size)
        for x in sweep_points(sweep, Config(), 4, lambda *_: None)
        if x.config
    ]
    assert found == [
        *[("strong", 1, 16, 1), ("strong", 2, 16, 1), ("strong", 4, 16, 1), ("strong", 4, 16, 4)],
        *[("weak", 1, 16, 1), ("weak", 2, 32, 1), ("weak", 4, 64, 1), ("weak", 4, 64, 4)],
    ]


def test_each_series_starts_from_ranks_that_can_run():
    def check(_config, ranks):
        if ranks < 2:
            raise ConfigError("too little memory")

    points = sweep_points(Sweep(layouts=["data"], scaling=["weak"]), Config(), 6, check)  # 6 does not divide 16
    found = [(x.series, x.ranks, x.config.train.global_batch_size) for x in points if x.config]
    assert found == [
        ("weak", 2, 16),
        ("weak", 4, 32),
        ("weak", 6, 48),
        *[("zero", 4, 16)] * 3,
        *[("length", 4, 16)] * 3,
    ]


def test_ranks_that_outnumber_cores_gpus_or_slots(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert [Cluster(None).is_oversubscribed(ranks) for ranks in (3, 4)] == [False, True]
    (hostfile := tmp_path / "hosts").write_text("# two nodes\n127.0.0.1 slots=2\n127.0.0.2 slots=2\n")
    cluster = Cluster(hostfile)
    assert cluster.is_oversubscribed(4)
    with pytest.raises(ConfigError, match="5 ranks outnumber the 4 slot"):
        cluster.check(Config(), 5)
    assert [options[3] for options in cluster.launchers(3)] == ["127.0.0.1:0,1@127.0.0.2:0"] * 2

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    with pytest.raises(ConfigError, match="4 ranks outnumber the 3 GPU"):
        Cluster(None).check(Config(), 4)
    assert Cluster(None).visible == "5,6,7"


def test_other_nodes_are_refused_without_ssh(tmp_path, monkeypatch, capsys):
    (tmp_path / "hosts").write_text("node-1 slots=2\n")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(Cluster, "launched", lambda *_: pytest.fail("it launched"))
    assert main(["profile", f"--hostfile={tmp_path}/hosts", f"--out={tmp_path / 'out'}"]) == 1
    assert "install an ssh client" in capsys.readouterr().err


def test_a_folder_of_the_users_is_left_alone_whatever_its_name(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    (mine := tmp_path / "parts/order_17.csv").write_text("mine")
    monkeypatch.setattr(Cluster, "launched", lambda *_: signal.raise_signal(signal.SIGINT))
    code = main(["profile", "--out", str(tmp_path)])
    assert mine.exists()
    assert code == 1


@pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")
def test_mistakes_are_found_without_torch(tmp_path):
    mistakes = [["--model.init_from=a"], ["--hostfile=README.md"], ["--out=."]]
    code = f"""import sys; from credal_megatron.cli import main
assert [main(["profile", "--out", sys.argv[1], *x]) for x in {mistakes}] == [1, 1, 1] and "torch" not in sys.modules"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, cwd=ROOT)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layouts", "tensor=0"], "--layouts has 'tensor=0'"),
        (["--ranks", "0"], "--ranks is 0"),
        (["--minutes", "nan"], "--minutes is nan"),
        (["--ranks", *map(str, range(1, 200))], "past the limit of 1,000"),
        (["--hostfile", "missing"], "is not a file"),
        (["--hostfile", "notes.txt"], "node-1 slots=8"),
        (["--out", "."], "neither an empty folder"),
        (["--out", "runs/tiny/profile"], "is in run.dir"),
        (["--config", str(ROOT / "configs/175b.yaml")], "no point of the sweep can run"),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("mine")
    assert main(["profile", "--out", "out", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert os.listdir() == ["notes.txt"]
