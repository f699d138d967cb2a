import os
import resource
import shutil
import tracemalloc
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from credal_megatron.data import tokens
from credal_megatron.data.tokens import PrefixedTokenFile, TokenFile, write_tokens
from credal_megatron.errors import DataError


def megatron_write(prefix, documents, dtype=np.int32):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.lists(st.integers(0, 127), max_size=3), max_size=3), max_size=6).filter(
        lambda documents: any(map(any, documents))
    ),
    st.sampled_from([np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64]),
)
def test_every_range_of_a_megatron_file(tmp_path_factory, documents, dtype):
    file = TokenFile(megatron_write(tmp_path_factory.mktemp("tokens") / "a.b", documents, dtype))
    owned = [(token, owner) for owner, document in enumerate(documents) for token in chain(*document)]
    assert len(file) == len(owned)
    for stop in range(len(owned) + 1):
        for start in range(stop + 1):
            part = owned[start:stop]
            ids, begins = file.read(start, stop)
            assert ids.dtype == begins.dtype == np.int64
            assert ids.tolist() == [token for token, _ in part]
            assert begins.tolist() == [i for i in range(1, len(part)) if part[i][1] != part[i - 1][1]]


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65_536, np.uint16), (65_537, np.int32)])
def test_megatron_reads_our_files_and_writes_the_same_bytes(tmp_path, monkeypatch, vocab_size, dtype):
    monkeypatch.setattr(tokens, "_INDEX_BLOCK", 2)
    documents = [[1, 2, 3], [vocab_size - 1], [4, 5], [6], [7, 8, 9, 0]]
    batches = [(np.concatenate(part), np.array(list(map(len, part)))) for part in (documents[:3], documents[3:])]
    assert write_tokens(tmp_path / "ours", batches, vocab_size) == (5, 11)
    dataset = IndexedDataset(str(tmp_path / "ours"))
    assert [ids.tolist() for ids in dataset[:]] == documents
    megatron_write(tmp_path / "theirs", [[document] for document in documents], dtype)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_nothing_is_held_or_copied_for_each_document(tmp_path):
    ones = np.ones(10_000, np.int32)
    np.unique(ones)  # its first call imports a module
    tracemalloc.start()
    write_tokens(tmp_path / "a", ((ones, ones) for _ in range(200)), 2)
    _, begins = TokenFile(tmp_path / "a").read(1_500_000, 1_500_004)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert begins.tolist() == [1, 2, 3]
    assert peak < 4_000_000  # the lengths alone are twice this


def test_the_fingerprint_follows_the_content(tmp_path):
    original = TokenFile(megatron_write(tmp_path / "a", [[[1, 2]], [[3]]])).fingerprint
    for suffix in (".bin", ".idx"):
        shutil.copy(tmp_path / f"a{suffix}", tmp_path / f"copy{suffix}")
    assert TokenFile(tmp_path / "copy").fingerprint == original
    assert TokenFile(megatron_write(tmp_path / "b", [[[1, 2]], [[4]]])).fingerprint != original
    assert TokenFile(megatron_write(tmp_path / "c", [[[1]], [[2, 3]]])).fingerprint != original


def test_a_stored_fingerprint_is_adopted_unless_the_checksums_differ(tmp_path):
    prefix = megatron_write(tmp_path / "a", [[[1, 2]]])
    stored = TokenFile(prefix, recorded_checksum="first").fingerprint
    for checksum, expected in [(None, True), ("first", True), ("second", False)]:
        file = TokenFile(prefix, recorded_checksum=checksum)
        file.adopt_fingerprint(["other:", stored])
        assert (file.fingerprint == stored) == expected


@pytest.mark.parametrize("length", [1, 255, 257, 513, 777])
def test_the_id_scan_misses_no_position(tmp_path, length):
    write_tokens(tmp_path / "a", [(np.zeros(length), np.array([length]))], 2)
    file, ids = TokenFile(tmp_path / "a"), np.memmap(tmp_path / "a.bin", np.uint16)
    for position in range(0, length, 2):
        ids[position] = 1
        assert file.id_range(limit=1000)[1] == 1
        ids[position] = 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda prefix: os.truncate(f"{prefix}.bin", 8), r"a\.bin has 8 bytes .* 12"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 40), r"a\.idx is truncated"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 0), "not a Megatron token index"),
        (lambda prefix: os.remove(f"{prefix}.idx"), r"Cannot read .*a\.idx"),
        (lambda prefix: os.remove(f"{prefix}.bin"), r"Cannot read .*a\.bin"),
        (lambda prefix: megatron_write(prefix, [[[1]]], np.float32), "does not hold integers"),
        (lambda prefix: megatron_write(prefix, [[[]]]), "holds no tokens"),
    ],
)
def test_damaged_files_are_named(tmp_path, damage, message):
    damage(megatron_write(tmp_path / "a", [[[1, 2, 3]]]))
    with pytest.raises(DataError, match=message):
        TokenFile(tmp_path / "a")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.lists(st.integers(0, 99), max_size=2), max_size=2), max_size=4).filter(
        lambda documents: any(map(any, documents))
    ),
    st.sampled_from([[100], [100, 101]]),
    st.booleans(),
)
def test_every_document_and_every_range_begins_with_one_prefix(tmp_path_factory, documents, prefix, is_stored):
    stored_documents = [[prefix, *document] for document in documents] if is_stored else documents
    file = PrefixedTokenFile(
        TokenFile(megatron_write(tmp_path_factory.mktemp("tokens") / "a", stored_documents)), prefix
    )
    tokens_with_owner = [
        (token, owner) for owner, document in enumerate(documents) for token in chain(prefix, *document)
    ]
    assert len(file) == len(tokens_with_owner)
    for stop in range(len(file) + 1):
        for start in range(stop):
            part = tokens_with_owner[start:stop]
            expected_ids = [
                prefix[i] if i < len(prefix) and owner == part[0][1] else token for i, (token, owner) in enumerate(part)
            ]
            ids, begins = file.read(start, stop)
            assert ids.tolist() == expected_ids
            assert begins.tolist() == [i for i in range(1, len(part)) if part[i][1] != part[i - 1][1]]


def test_open_files_hold_no_descriptor(tmp_path):
    prefix = megatron_write(tmp_path / "a", [[[1, 2, 3]]])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        files = [TokenFile(prefix) for _ in range(1500)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert files[0].read(0, 3)[0].tolist() == [1, 2, 3]
