"""Training on a file system whose flock excludes only processes of the same node."""

import fcntl
import os
import socket
from functools import partial

import pytest

from credal_megatron.training import lease
from tests.ranks import wait_until


def emulate_node(hostname=None):
    fcntl.flock = lambda *_: None
    socket.gethostname = lambda: hostname or f"node-{os.environ['RANK']}"
    lease.HEARTBEAT_SECONDS, lease.TIMEOUT_SECONDS = 0.05, 1


def record_builds(log_path, local_cache_root):
    from credal_megatron.data import corpus

    emulate_node()
    write_folder = corpus.write_folder

    def record_and_write(*args):
        with log_path.open("a") as log:
            log.write(os.environ["RANK"])
        return write_folder(*args)

    corpus.write_folder = record_and_write
    if local_cache_root:
        (local_cache_root / os.environ["RANK"]).mkdir()
        os.chdir(local_cache_root / os.environ["RANK"])


@pytest.mark.parametrize(("shared_cache", "expected_builders"), [(True, "0"), (False, "01")])
def test_rank_0_builds_the_cache_first(new_run, tmp_path, shared_cache, expected_builders):
    (tmp_path / "text.txt").write_text(" ".join(f"{i} squared is {i * i}" for i in range(300)))
    run = new_run(data__train=tmp_path / "text.txt", model__vocab_size=300, train__steps=1)
    patch = partial(record_builds, tmp_path / "builders", None if shared_cache else tmp_path)
    run.train(2, patch, data__cache_dir=tmp_path / "cache" if shared_cache else "cache")
    assert (tmp_path / "builders").read_text() == expected_builders


def test_a_job_on_another_node_cannot_use_the_run_directory_until_the_first_ends(new_run):
    run = new_run(train__steps=10**6, model__layers=1)
    with run.start(patch=partial(emulate_node, "first")) as first:
        wait_until(run.metrics)
        run.refuses("another job", "first", patch=partial(emulate_node, "second"), train__steps=1)
        assert first.processes[0].is_alive()
    run.train(patch=partial(emulate_node, "second"), train__steps=1)
    assert run.column("step") == [1]


def test_a_job_exits_when_another_has_taken_its_run_directory(new_run):
    run = new_run(train__steps=10**6, model__layers=1)
    with run.start(patch=emulate_node) as ranks:
        wait_until(run.metrics)
        (run.folder / ".job").write_text("other")
        ended = ranks.wait(20)
    assert ended.codes == [1]
    assert "another job" in ended.errors[0]
