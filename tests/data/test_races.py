"""Concurrent writers on different nodes, where flock does not exclude each other."""

import os
import socket
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from credal_megatron import disk
from credal_megatron.data.cache import FILE_SIZES, cached
from credal_megatron.errors import DataError
from credal_megatron.staging import staged


@pytest.fixture(autouse=True)
def node_local_locks(monkeypatch):
    monkeypatch.setattr(FileLock, "acquire", lambda *_, **__: nullcontext())


def on_node(hostname):
    return mock.patch.object(socket, "gethostname", return_value=hostname)


def write_files(directory, text, names=("tokens", "manifest")):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / name).write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != FILE_SIZES}


@pytest.mark.parametrize("recreates_directory", [True, False])
def test_the_slower_cache_writer_uses_the_published_entry(tmp_path, recreates_directory):
    def build_slowly(directory):
        write_files(directory, "slow", ["tokens"])
        with on_node("other"):
            cached(tmp_path, "tokens", 0, lambda other_directory: write_files(other_directory, "fast"))
        if recreates_directory:
            directory.mkdir(exist_ok=True)
        (directory / "manifest").write_text("slow")

    entry = cached(tmp_path, "tokens", 0, build_slowly)
    assert read_files(entry) == {"tokens": "fast", "manifest": "fast"}
    assert list(tmp_path.iterdir()) == [entry]


def test_a_cache_writer_does_not_disturb_another_nodes_staging_directory(tmp_path):
    def build(directory):
        write_files(directory, "first", ["tokens"])
        with on_node("other"), pytest.raises(ZeroDivisionError):
            cached(tmp_path, "tokens", 0, lambda other_directory: write_files(other_directory, "second") or 1 / 0)
        write_files(directory, "first", ["manifest"])

    assert read_files(cached(tmp_path, "tokens", 0, build)) == {"tokens": "first", "manifest": "first"}


def test_a_killed_writers_staging_directory_is_removed(tmp_path):
    for hostname in ("this", "other"):
        with on_node(hostname), mock.patch("shutil.rmtree"), pytest.raises(ZeroDivisionError):
            cached(tmp_path, "tokens", 0, lambda directory: write_files(directory, hostname) or 1 / 0)  # noqa: B023

    def build(directory):
        assert [path.read_text() for path in tmp_path.glob("*/tokens")] == ["other"]
        write_files(directory, "new")

    with on_node("this"):
        entry = cached(tmp_path, "tokens", 0, build)
    assert list(tmp_path.iterdir()) == [entry]


def test_two_writers_never_mix_an_output_directory(tmp_path):
    def write_slowly():
        with staged(tmp_path, last="manifest") as directory:
            write_files(directory, "slow", ["tokens"])
            with on_node("other"), staged(tmp_path, last="manifest") as other_directory:
                write_files(other_directory, "fast")
            write_files(directory, "slow", ["manifest"])

    with pytest.raises(DataError, match="not an empty"):
        write_slowly()
    assert read_files(tmp_path) == {"tokens": "fast", "manifest": "fast"}


def test_a_writer_that_has_not_moved_a_file_yet_is_fenced_off(tmp_path):
    rename = Path.rename

    def publish_other_first(path, target):
        if path.name == "tokens" and path.read_text() == "slow":
            with on_node("other"), staged(tmp_path, last="manifest") as other_directory:
                write_files(other_directory, "fast")
        return rename(path, target)

    with (
        mock.patch.object(Path, "rename", publish_other_first),
        pytest.raises(DataError),
        staged(tmp_path, last="manifest") as directory,
    ):
        write_files(directory, "slow")
    assert read_files(tmp_path) == {"tokens": "fast", "manifest": "fast"}


def test_two_writers_of_one_file(tmp_path, monkeypatch):
    def write_again(_):
        monkeypatch.setattr(disk, "sync", lambda _: None)
        disk.write_whole(tmp_path / "file", "inner")

    monkeypatch.setattr(disk, "sync", write_again)
    disk.write_whole(tmp_path / "file", "outer")
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "outer")
