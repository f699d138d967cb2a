"""A new run reads the samples that earlier runs left unread. The reference counts each token's reads."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from credal_megatron.data.cursors import Cursor, build_order, create_cursors
from credal_megatron.data.sampling import Span, Windows

TOKEN_COUNT = 20_011


def read_samples(previous, seed, seq_length, sample_count, token_count=TOKEN_COUNT):
    """The first token of each sample that a run reads, and its final cursor."""
    source = Windows(Span(None, 0, token_count), seq_length)
    cursor, *_ = create_cursors([source], ["fingerprint"], seed, seq_length, previous)
    cursor = Cursor.from_json(json.loads(json.dumps(asdict(cursor))))
    order = build_order(cursor, source, f"{seed}/0")
    starts = [source.sample(*order(count)).start for count in range(sample_count)]
    return starts, [cursor.advance(sample_count, f"{seed}/0")]


@pytest.mark.parametrize(
    "runs",
    [
        [(0, 50, 100), (0, 50, 100), (7, 50, 200)],
        [(0, 50, 200), (0, 10, 400), (1, 10, 300)],
        [(0, 20, 100), (3, 100, 30), (3, 100, 30), (4, 33, 60)],
    ],
    ids=["same length", "shorter", "longer"],
)
def test_no_token_is_read_twice_while_unread_samples_remain(runs):
    read_counts, cursors = np.zeros(TOKEN_COUNT, int), []
    for seed, seq_length, sample_count in runs:
        starts, cursors = read_samples(cursors, seed, seq_length, sample_count)
        for start in starts:
            read_counts[start : start + seq_length] += 1
    assert read_counts.max() == 1


def test_a_changed_holdout_keeps_the_read_position():
    first, cursors = read_samples([], 0, 50, 100)
    second, _ = read_samples(cursors, 0, 50, 100, token_count=19_000)
    assert np.abs(np.subtract.outer(first, second)).min() >= 50


def test_the_first_epoch_of_a_continued_run_has_every_sample_once():
    first, cursors = read_samples([], 0, 50, 150)
    second, _ = read_samples(cursors, 0, 50, 400)
    assert len(set(second)) == 400
    assert sorted(second[250:]) == sorted(first) != second[250:] != first


def test_a_run_that_ended_with_an_epoch_is_followed_by_the_next_epoch():
    _, cursors = read_samples([], 0, 50, 400)
    assert read_samples(cursors, 0, 50, 400)[0] == read_samples([], 0, 50, 800)[0][400:]


def test_the_cursor_of_an_absent_source_is_kept():
    _, cursors = read_samples([], 0, 50, 10)
    other, kept = create_cursors([Windows(Span(None, 0, 999), 50)], ["other"], 0, 50, cursors)
    assert (other.sample_count, [kept]) == (0, cursors)
