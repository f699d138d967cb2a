import errno
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import sentencepiece
from megatron.core.datasets.indexed_dataset import IndexedDataset
from rich.console import Console

from credal_megatron.data import prepare as module
from credal_megatron.data.prepare import prepare
from credal_megatron.data.tokenizer import load_tokenizer
from credal_megatron.data.workers import map_batches
from credal_megatron.errors import DataError
from credal_megatron.staging import staged

FILES = ["prepared.json", "tokenizer.model", "tokens.bin", "tokens.idx"]


def megatron_read(folder):
    dataset = IndexedDataset(str(folder / "tokens"))  # must outlive its arrays, which it unmaps
    return [ids.tolist() for ids in dataset[:]]


def test_megatron_finds_each_document_in_order_with_its_eos(tmp_path, source, texts, write_jsonl, capfd):
    second = write_jsonl(tmp_path / "b.jsonl", [None, "last </s> one", ""])
    result = prepare([source, second], tmp_path / "out")

    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "out/tokenizer.model"))
    expected = reference.encode([*texts, "last </s> one"], add_eos=True)
    assert megatron_read(tmp_path / "out") == expected
    assert (result.documents, result.skipped, result.tokens) == (201, 2, sum(map(len, expected)))
    assert result.vocab_size == len(reference)
    assert sorted(os.listdir(result.out)) == FILES
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("workers", [1, 5])
def test_the_bytes_depend_on_neither_workers_nor_batches(tmp_path, source, prepared, monkeypatch, workers):
    monkeypatch.setattr("credal_megatron.data.workers.BATCH_CHARS", 500)
    prepare([source], tmp_path, vocab_size=400, workers=workers)
    for name in FILES:
        assert (tmp_path / name).read_bytes() == (prepared / name).read_bytes()


def test_reading_stays_a_few_batches_ahead_of_writing(prepared, monkeypatch):
    monkeypatch.setattr("credal_megatron.data.workers.BATCH_CHARS", 1)
    documents = iter(["a"] * 1000)
    next(map_batches(load_tokenizer(prepared).encode, documents, len, workers=2))
    assert len(list(documents)) > 990


def test_a_hugging_face_tokenizer_is_stored_with_the_tokens(tmp_path, source, texts, hf_folder):
    prepare([source], tmp_path, tokenizer=str(hf_folder))
    tokenizer = load_tokenizer(tmp_path)
    documents = megatron_read(tmp_path)
    assert [tokenizer.decode(ids) for ids in documents] == texts
    assert {ids[-1] for ids in documents} == {tokenizer.eos_id}


def test_a_terminal_shows_progress(tmp_path, source, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, width=100, _environ={})
    monkeypatch.setattr(module, "Console", lambda stderr: terminal)
    result = prepare([source], tmp_path)
    assert f"{result.tokens:,} tokens" in screen.getvalue()
    assert "100%" in screen.getvalue()


def test_every_source_is_checked_before_the_long_work(tmp_path, source, write_jsonl):
    wrong = write_jsonl(tmp_path / "b.jsonl", ["a"], column="body")
    with mock.patch.object(module, "train_tokenizer") as train, pytest.raises(DataError, match="'body'"):
        prepare([source, wrong], tmp_path / "out")
    train.assert_not_called()


def test_impossible_requests_are_refused(tmp_path, source, prepared, write_jsonl):
    empty = write_jsonl(tmp_path / "empty.jsonl", [""])
    for sources, options, message in [
        ([], {}, "nothing to prepare"),
        ([empty], {}, "holds no text"),
        ([empty], {"tokenizer": str(prepared)}, "holds no text"),
        ([source], {"workers": 0}, "at least 1"),
        ([source], {"tokenizer": str(prepared), "vocab_size": 300}, "400 pieces"),
    ]:
        with pytest.raises(DataError, match=message):
            prepare(sources, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(tmp_path, source):
    (tmp_path / "notes").write_text("mine")
    for out in (tmp_path, tmp_path / "notes"):
        with pytest.raises(DataError, match="not an empty folder"):
            prepare([source], out)
    with pytest.raises(DataError, match="Cannot write to"):
        prepare([source], tmp_path / "notes" / "below")
    assert os.listdir(tmp_path) == ["notes"]


def test_the_named_file_moves_last_and_folders_move_too(tmp_path):
    with (
        mock.patch.object(Path, "rename", autospec=True, side_effect=os.rename) as rename,
        staged(tmp_path, last="m") as partial,
    ):
        (partial / "folder").mkdir()
        for name in ("a", "m", "z", "folder/inner", "prepared.json"):
            (partial / name).touch()
    assert rename.call_args.args[1].name == "m"
    assert (tmp_path / "folder/inner").exists()


def test_two_processes_cannot_share_a_folder(tmp_path, source):
    with staged(tmp_path, last="m") as partial:
        with pytest.raises(DataError, match="Another process"):
            prepare([source], tmp_path)
        assert partial.exists()


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, "No space left"), DataError), (KeyboardInterrupt,) * 2]
)
def test_a_failure_leaves_nothing(tmp_path, source, fault, raised):
    with mock.patch("os.fsync", side_effect=fault), pytest.raises(raised):
        prepare([source], tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_a_killed_run_looks_unfinished_and_can_be_repeated(tmp_path, source):
    script = f"""
import os, pathlib, sys
from credal_megatron.data.prepare import prepare
os.fsync = lambda _: os._exit(3 if "megatron" in sys.modules else 9)
prepare([{source!r}], pathlib.Path({str(tmp_path)!r}))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert not set(FILES) & set(os.listdir(tmp_path))
    prepare([source], tmp_path)
    assert sorted(os.listdir(tmp_path)) == FILES
