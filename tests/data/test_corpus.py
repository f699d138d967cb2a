import json
import logging
import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest
import transformers

from credal_megatron.config import Config, DataConfig, ObjectiveConfig, TrainConfig
from credal_megatron.data import checksums
from credal_megatron.data.corpus import Corpus, load_corpus
from credal_megatron.data.examples import load_examples
from credal_megatron.data.packing import pack
from credal_megatron.data.prepare import prepare
from credal_megatron.data.sampling import plan_samples
from credal_megatron.data.tokenizer import load_pretrained_tokenizer, load_tokenizer
from credal_megatron.data.tokens import TokenFile, write_tokens
from credal_megatron.errors import DataError


@pytest.fixture
def load(tmp_path):
    return lambda vocab_size=None, **data: load_corpus(DataConfig(**data), vocab_size, tmp_path / "cache")


@pytest.fixture
def foreign(tmp_path):
    def write(ids):
        write_tokens(tmp_path / "foreign", [(np.array(ids), np.array([len(ids)]))], 100_000)
        return str(tmp_path / "foreign")

    return write


def documents(file, tokenizer):
    return [tokenizer.decode(ids) for ids in np.split(*file.read(0, len(file)))]


def test_the_default_is_pythons_documentation(load):
    corpus = load()
    assert sorted(documents(corpus.train[0], corpus.tokenizer)) == sorted(set(topics.values()))
    assert corpus.validation == []
    assert corpus.vocab_size == corpus.tokenizer.vocab_size


def test_the_tokenizer_never_sees_validation(load, tmp_path, source, prepared, write_jsonl):
    validation = write_jsonl(tmp_path / "v.jsonl", ["zzzz qqqq"] * 500)
    corpus = load(400, train=source, validation=validation)
    assert corpus.tokenizer.fingerprint == load_tokenizer(prepared).fingerprint
    assert documents(corpus.validation[0], corpus.tokenizer) == ["zzzz qqqq"] * 500


def test_all_kinds_of_entry_mix_in_order(load, tmp_path, prepared, foreign, write_jsonl, texts):
    raw = write_jsonl(tmp_path / "a.jsonl", ["raw"])
    train = [raw, str(prepared), foreign([511]), f"{prepared}/tokens.bin"]
    corpus = load(512, train=train)
    assert [file.name for file in corpus.train] == train
    assert (corpus.vocab_size, corpus.tokenizer.vocab_size) == (512, 400)
    assert [documents(corpus.train[i], corpus.tokenizer) for i in (0, 1, 3)] == [["raw"], texts, texts]


def test_a_source_is_prepared_again_only_when_it_changes(load, tmp_path, prepared, hf_folder, caplog):
    caplog.set_level(logging.INFO)
    path = tmp_path / "a.csv"
    path.write_text("text,title\nold,first\n,\n")

    def read(**data):
        corpus = load(**{"train": str(path), "tokenizer": str(prepared)} | data)
        return documents(corpus.train[0], corpus.tokenizer)

    assert read() == read() == ["old"]
    [message] = caplog.messages
    assert "1 documents" in message
    assert "1 empty skipped" in message
    assert read(column="title") == ["first"]
    assert read(tokenizer=str(hf_folder)) == ["old"]
    path.write_text("text,title\nnew,first\n,\n")
    assert read() == ["new"]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")
def test_ranks_prepare_once_and_load_no_heavy_library(tmp_path, source):
    script = f"""
import logging, pathlib, sys
from credal_megatron.config import DataConfig
from credal_megatron.data.corpus import load_corpus
logging.basicConfig(level=logging.INFO)
corpus = load_corpus(DataConfig(train={source!r}), None, pathlib.Path({str(tmp_path)!r}))
print(corpus.train[0].fingerprint, *{{"datasets", "pyarrow", "transformers", "torch"}} & set(sys.modules))
"""
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(3)]
    outputs, logs = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert len(b"".join(logs).splitlines()) == 2  # one tokenizer, one source
    [fingerprint] = {output.strip() for output in outputs}
    warm = subprocess.run(command, capture_output=True)
    assert (warm.stdout.split(), warm.stderr) == ([fingerprint], b"")


def test_a_hub_tokenizer_is_fetched_once(load, source, hf_folder):
    published = transformers.AutoTokenizer.from_pretrained(hf_folder)
    with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", return_value=published) as fetch:
        sizes = [load(train=source, tokenizer="owner/name").vocab_size for _ in range(2)]
    assert sizes == [len(published)] * 2
    fetch.assert_called_once_with("owner/name", revision=None, trust_remote_code=False)


def test_a_bad_source_is_found_before_any_is_prepared(load, tmp_path, source, write_jsonl):
    for bad, message in [({"texts": [""]}, "holds no text"), ({"texts": ["a"], "column": "b"}, "no column")]:
        with pytest.raises(DataError, match=message):
            load(train=source, validation=write_jsonl(tmp_path / "v.jsonl", **bad))
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_different_tokenizers_are_refused(load, tmp_path, source, prepared):
    other = prepare([source], tmp_path / "other", vocab_size=399).out
    for data in ({"validation": other}, {"tokenizer": other}):
        with pytest.raises(DataError, match="different tokenizer"):
            load(train=str(prepared), **data)


def test_a_vocabulary_smaller_than_the_tokenizer_is_refused(load, prepared):
    with pytest.raises(DataError, match="Raise it to 400"):
        load(399, train=str(prepared))


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_foreign_files_need_a_size_or_a_tokenizer(load, foreign, prepared, source, suffix):
    entry = foreign([1, 399]) + suffix
    corpus = load(400, train=entry)
    assert (corpus.tokenizer, corpus.vocab_size, len(corpus.train[0])) == (None, 400, 2)
    assert load(train=entry, tokenizer=str(prepared)).vocab_size == 400
    with pytest.raises(DataError, match=r"Set data\.tokenizer or model\.vocab_size"):
        load(train=entry)
    with pytest.raises(DataError, match=r"Set data\.tokenizer\.$"):
        load(400, train=[entry, source])


@pytest.mark.parametrize(("bad", "message"), [(400, "id 400, beyond"), (-1, "negative token id -1")])
def test_ids_outside_the_vocabulary_are_refused(load, foreign, bad, message):
    with pytest.raises(DataError, match=message):
        load(400, train=foreign([1] * 700 + [bad] + [1] * 300))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"format_version": None}, "Cannot read"),
        ({"tokens": 1}, "prepared.json records 1"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(load, tmp_path, prepared, change, message):
    manifest = shutil.copytree(prepared, tmp_path / "copy") / "prepared.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(DataError, match=message):
        load(train=str(manifest.parent))


def overwrite_keeping_mtime(path, offset, content):
    status = os.stat(path)
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_edit_that_keeps_size_and_mtime_is_detected_and_a_touch_costs_no_tokenizing(load, tmp_path, prepared):
    path = tmp_path / "a.txt"
    path.write_text("old text")
    load(train=str(path), tokenizer=str(prepared))
    path.touch()
    load(train=str(path), tokenizer=str(prepared))
    assert len(list(tmp_path.glob("cache/tokens-*/"))) == 1
    overwrite_keeping_mtime(path, 0, b"new")
    corpus = load(train=str(path), tokenizer=str(prepared))
    assert documents(corpus.train[0], corpus.tokenizer) == ["new text"]
    with mock.patch.object(checksums, "_hash_file") as hash_file:
        load(train=str(path), tokenizer=str(prepared))
    hash_file.assert_not_called()


@pytest.mark.parametrize("entry", ["original", "original/bare"])
def test_the_resume_check_accepts_a_copy_and_detects_one_edited_token(load, tmp_path, prepared, monkeypatch, entry):
    monkeypatch.setattr(checksums, "_FOREGROUND_SECONDS", 60)
    shutil.copytree(prepared, tmp_path / "original")
    write_tokens(tmp_path / "original/bare", [(np.ones(100_000), np.array([100_000]))], 400)
    files = load(400, train=str(tmp_path / entry)).train
    checksums.record_checksums(tmp_path, files, resumed=False)
    with mock.patch.object(checksums, "_hash_file") as hash_file:
        checksums.verify_checksums(tmp_path, files)
    hash_file.assert_not_called()

    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    copies = load(400, train=str(tmp_path / entry.replace("original", "copy"))).train
    checksums.verify_checksums(tmp_path, copies)
    checksums.record_checksums(tmp_path, copies, resumed=True)
    overwrite_keeping_mtime(copies[0].paths[0], 20_001, b"\xff")
    with pytest.raises(DataError, match=r"different data\.train: the content of .*copy"):
        checksums.verify_checksums(tmp_path, copies)


@pytest.mark.parametrize("pattern", ["tokens-*/tokens.bin", "tokens-*/prepared.json", "tokenizer-*/tokenizer.model"])
def test_a_truncated_cache_file_is_rebuilt(load, tmp_path, write_jsonl, pattern):
    source = write_jsonl(tmp_path / "a.jsonl", ["some text"])
    load(train=source)
    [path] = tmp_path.glob(f"cache/{pattern}")
    os.truncate(path, 4)
    corpus = load(train=source)
    assert documents(corpus.train[0], corpus.tokenizer) == ["some text"]


@pytest.mark.parametrize("private_path", ["data", "data/b.jsonl"])
def test_the_cache_and_prepared_files_are_as_private_as_their_sources(load, tmp_path, write_jsonl, private_path):
    public_source = write_jsonl(tmp_path / "public.jsonl", ["public"])
    for name in "abc":
        write_jsonl(tmp_path / f"data/{name}.jsonl", ["secret"])
    (tmp_path / private_path).chmod(0o700)
    load(train=[str(tmp_path / "data"), public_source])
    prepare([str(tmp_path / "data")], tmp_path / "out")
    # The public source's entry has a copy of the tokenizer, which was trained on the private source too.
    derived_paths = [*tmp_path.glob("cache/token*/"), *tmp_path.glob("out/*")]
    assert [path.stat().st_mode & 0o077 for path in derived_paths] == [0] * 7


def test_a_cache_entry_becomes_private_with_its_source(load, tmp_path, write_jsonl):
    source = write_jsonl(tmp_path / "a.jsonl", ["secret"])
    load(train=source)
    os.chmod(source, 0o600)
    load(train=source)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("cache/token*/")] == [0, 0]


def test_prepare_and_training_omit_a_directorys_test_split(load, tmp_path, prepared, write_jsonl):
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"data/{split}-0.jsonl", [split])
    prepare([str(tmp_path / "data")], tmp_path / "out", tokenizer=str(prepared))
    corpus = load(train=[str(tmp_path / "data"), str(tmp_path / "out")])
    assert [documents(file, corpus.tokenizer) for file in corpus.train] == [["train"], ["train"]]

    data = DataConfig(train=str(tmp_path / "data"), validation=str(tmp_path / "data"))
    examples = load_examples(data, corpus.tokenizer, None, 64, tmp_path / "cache", ObjectiveConfig())
    files = [*examples.train, *examples.validation]
    assert [(len(file), corpus.tokenizer.decode(file.read(0)[0])) for file in files] == [(1, "train"), (1, "test")]


@pytest.mark.parametrize("add_bos", [True, False])
def test_documents_begin_as_the_models_tokenizer_begins_a_text(tmp_path, source, llama_folder, add_bos):
    prepare([source], tmp_path, tokenizer=str(llama_folder))
    reference = transformers.AutoTokenizer.from_pretrained(llama_folder)
    corpus = Corpus([TokenFile(tmp_path / "tokens")], [], load_pretrained_tokenizer(llama_folder), 400)
    samples = plan_samples(corpus, Config(data=DataConfig(add_bos=add_bos), train=TrainConfig(seq_length=256)))
    for batch in ([samples.train[i] for i in range(8)], samples.validation[:1]):
        packed = pack(batch, 256 * len(batch), 400)
        assert ((packed.tokens == reference.bos_token_id) == ((packed.positions == 0) & add_bos)).all()
