"""What every command's output shares: permissions, staging, and text on the terminal."""

import errno
import importlib.metadata
import logging
import os
import stat

import pytest

from credal_megatron import cli
from credal_megatron.disk import restrict_access, write_whole
from credal_megatron.errors import DataError
from credal_megatron.staging import staged


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def create_file(path, mode, directory_mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.parent.chmod(directory_mode)
    path.touch()
    path.chmod(mode)
    return path


@pytest.mark.parametrize(
    ("source_mode", "directory_mode", "expected"),
    [(0o644, 0o755, 0o664), (0o444, 0o711, 0o664), (0o640, 0o755, 0o660), (0o600, 0o755, 0o600), (0o644, 0o700, 0o600)],
)
def test_a_derived_file_is_no_more_readable_than_its_source(tmp_path, source_mode, directory_mode, expected):
    public = create_file(tmp_path / "public" / "rows", 0o644)
    source = create_file(tmp_path / "data" / "rows", source_mode, directory_mode)
    (tmp_path / "public" / "link").symlink_to(source)
    derived = create_file(tmp_path / "output" / "scores", 0o664)
    restrict_access(derived, [public, tmp_path / "public" / "link"])
    assert get_mode(derived) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_a_source_that_another_group_reads_is_private_to_ours(tmp_path):
    source, derived = create_file(tmp_path / "rows", 0o640), create_file(tmp_path / "scores", 0o644)
    os.chown(source, -1, derived.stat().st_gid + 1)
    restrict_access(derived, [source])
    assert get_mode(derived) == 0o600


def test_a_rewritten_file_stays_private(tmp_path):
    path = create_file(tmp_path / "calibration.json", 0o600)
    write_whole(path, "new")
    assert (get_mode(path), path.read_text()) == (0o600, "new")


def test_staged_files_are_private_while_written_and_afterwards(tmp_path):
    with staged(tmp_path / "out", "report", [create_file(tmp_path / "rows", 0o600)]) as directory:
        assert get_mode(directory) == 0o700
        create_file(directory / "report", 0o644, 0o700)
    assert get_mode(tmp_path / "out" / "report") == 0o600


def test_a_users_own_partial_directory_is_kept(tmp_path):
    notes = create_file(tmp_path / ".partial" / "notes", 0o644)
    with pytest.raises(DataError, match="not an empty"), staged(tmp_path, "report"):
        pass
    assert notes.exists()


@pytest.mark.parametrize("error", [DataError("a\x1b[2J\x9b\r.jsonl"), OSError(errno.ENOSPC, "a\x1b[2J\x9b\r.jsonl")])
def test_errors_and_log_lines_are_escaped(monkeypatch, capsys, error):
    def fail(_arguments):
        logging.getLogger("credal_megatron.data").info("key\x1b]0;title\x07")
        raise error

    monkeypatch.setitem(cli.COMMANDS, "prepare", fail)
    assert cli.main(["prepare"]) == 1
    log_line, error_line = capsys.readouterr().err.splitlines()
    assert log_line == r"key\x1b]0;title\x07"
    assert error_line.startswith("error: ")
    assert error_line.endswith(r"a\x1b[2J\x9b\r.jsonl")


def test_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out.split() == ["credal", importlib.metadata.version("credal_megatron")]
