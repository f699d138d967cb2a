"""A checkpoint's files are checked before use, and pruning spares readers and users' files."""

import fcntl
import json
import os
import shutil
from dataclasses import asdict

import pytest
import torch
from tokenizers import Tokenizer, models

from credal_megatron.checkpoint.blocks import Shard
from credal_megatron.checkpoint.description import Description, Origin, describe, model_identity, write_run_checksums
from credal_megatron.checkpoint.finding import saved_checkpoints
from credal_megatron.checkpoint.format import Checkpoint, Part, Progress, write_manifest
from credal_megatron.checkpoint.pruning import LEASE_TIMEOUT_SECONDS, prune_checkpoint
from credal_megatron.config import ModelConfig
from credal_megatron.data.tokenizer import load_tokenizer
from credal_megatron.errors import CheckpointError


@pytest.fixture
def checkpoint_directory(tmp_path):
    Tokenizer(models.BPE({"a": 0, "b": 1, "</s>": 2}, [])).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": "User:"}))
    tokenizer, model = load_tokenizer(tmp_path), ModelConfig(layers=2, vocab_size=3, context_length=8)
    (directory := tmp_path / "run/checkpoints/step-00000001").mkdir(parents=True)
    for target in (directory, tmp_path / "run"):
        describe(target, {"model": asdict(model)}, tokenizer, Origin(None, "", "softmax", {"license": "mit"}))
    part = Part.of([Shard.whole("w", torch.ones(2, 3), 2)], 0, copy=False).write(directory)
    write_manifest(directory, Progress(1, 8, 1), {"tokenizer": tokenizer.fingerprint} | model_identity(model), [part])
    return directory


def damage_file(path, old, new):
    if new is None:
        return shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert old is None or old in path.read_text()
    return path.write_text(new if old is None else path.read_text().replace(old, new))


IDENTITY_DAMAGE = [
    ("config.yaml", "layers: 2", "layers: 1"),
    ("config.yaml", "rope_theta: 10000.0", "rope_theta: 100.0"),
    ("config.yaml", None, None),
    ("origin.json", None, None),
    ("tokenizer/tokenizer.json", '"b"', '"c"'),
    ("tokenizer", None, None),
]
CHECKSUM_DAMAGE = [
    ("config.yaml", "context_length: 8", "context_length: 9"),
    ("origin.json", "mit", "gpl"),
    ("tokenizer/tokenizer_config.json", "User:", "Bot:"),
    ("tokenizer/chat_template.jinja", None, "Bot:"),
    ("manifest.json", '"samples": 8', '"samples": 9'),
]


@pytest.mark.parametrize(
    ("has_checksums", "name", "old", "new"),
    [(True, *case) for case in IDENTITY_DAMAGE + CHECKSUM_DAMAGE] + [(False, *case) for case in IDENTITY_DAMAGE],
)
def test_a_changed_file_is_named(checkpoint_directory, has_checksums, name, old, new):
    if not has_checksums:
        manifest = json.loads((checkpoint_directory / "manifest.json").read_text())
        del manifest["files"], manifest["sha256"]
        (checkpoint_directory / "manifest.json").write_text(json.dumps(manifest))
    readers = [lambda: Description(checkpoint_directory).tokenizer(), lambda: Checkpoint(checkpoint_directory).verify()]
    for read in readers:
        read()
    damage_file(checkpoint_directory / name, old, new)
    for read in readers:
        with pytest.raises(CheckpointError, match=name.rpartition("/")[2]):
            read()


@pytest.mark.parametrize(
    ("has_checksums", "name", "old", "new"),
    [
        (True, "origin.json", "mit", "gpl"),
        (True, "tokenizer/tokenizer_config.json", "User:", "Bot:"),
        (False, "origin.json", None, None),
    ],
)
def test_a_changed_file_in_the_run_directory_is_named(checkpoint_directory, has_checksums, name, old, new):
    run_directory = checkpoint_directory.parents[1]
    if has_checksums:
        write_run_checksums(run_directory)
    damage_file(run_directory / "config.yaml", "context_length: 8", "context_length: 9")
    Description(run_directory)
    damage_file(run_directory / name, old, new)
    with pytest.raises(CheckpointError, match=f"run/{name}"):
        Description(run_directory)


@pytest.mark.parametrize("reader", ["on another node", "without write permission"])
def test_pruning_waits_for_a_reader(checkpoint_directory, monkeypatch, reader):
    if reader == "on another node":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    checkpoint = Checkpoint(checkpoint_directory)
    if reader == "without write permission":
        next(checkpoint_directory.glob(".reader-*")).unlink()
    prune_checkpoint(checkpoint_directory)
    assert torch.equal(checkpoint.read("w"), torch.ones(2, 3))
    del checkpoint
    prune_checkpoint(checkpoint_directory)
    assert list(checkpoint_directory.parent.iterdir()) == []


def test_the_lease_of_a_killed_reader_expires(checkpoint_directory):
    (lease_path := checkpoint_directory / f".reader-{'0' * 32}").touch()
    os.utime(lease_path, (0, lease_path.stat().st_mtime - LEASE_TIMEOUT_SECONDS - 1))
    prune_checkpoint(checkpoint_directory)
    assert not checkpoint_directory.exists()


def test_pruning_keeps_the_files_that_users_added(checkpoint_directory):
    user_files = {"hf/model.safetensors", "hf/config.yaml", "notes.txt", "tokenizer/notes.txt"}
    (checkpoint_directory / "hf").mkdir()
    for name in user_files:
        (checkpoint_directory / name).touch()
    prune_checkpoint(checkpoint_directory)
    paths = checkpoint_directory.rglob("*")
    assert {str(path.relative_to(checkpoint_directory)) for path in paths if path.is_file()} == user_files
    assert saved_checkpoints(checkpoint_directory.parents[1]) == []
