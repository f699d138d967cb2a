from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from credal_megatron.config import Config, DataConfig, RunConfig, TrainConfig
from credal_megatron.data.corpus import Corpus
from credal_megatron.data.packing import NO_LABEL, pack
from credal_megatron.data.sampling import Span, plan_samples, shuffled
from credal_megatron.data.tokens import TokenFile, write_tokens
from credal_megatron.errors import DataError

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def counting(prefix, lengths):
    """A file in which each token is its own position."""
    write_tokens(prefix, [(np.arange(sum(lengths)), np.array(lengths))], 2**16)
    return TokenFile(prefix)


def plan(files, validation=(), seed=0, weights=None, holdout=0.0, **train):
    sources = [file.name for file in files]
    config = Config(
        run=RunConfig(seed=seed),
        data=DataConfig(train=sources, weights=weights, holdout=holdout),
        train=TrainConfig(**{"seq_length": 10, "global_batch_size": 2} | train),
    )
    return plan_samples(Corpus(files, list(validation), None, 2**16), config)


@quick
@given(st.integers(1, 300), st.text(max_size=3))
def test_shuffling_is_a_permutation(size, key):
    assert sorted(shuffled(i, size, key) for i in range(size)) == list(range(size))


def test_each_epoch_covers_every_source_once_in_a_new_order(tmp_path):
    files = [counting(tmp_path / "a", [407]), counting(tmp_path / "b", [201])]
    samples = plan(files).train
    epochs = [[samples[i] for i in range(first, first + 60)] for first in (0, 60)]
    for epoch in epochs:
        for file, windows in zip(files, (40, 20), strict=True):
            starts = sorted(span.start for span in epoch if span.file is file)
            assert np.diff(starts).tolist() == [10] * (windows - 1)
            assert starts[-1] + 11 <= len(file)
    orders = [
        [span.start // 10 for span in epoch] for epoch in (*epochs, [plan(files, seed=1).train[i] for i in range(60)])
    ]
    assert len({tuple(order) for order in orders}) == 3
    assert sum(abs(a - b) == 1 for a, b in pairwise(orders[0])) < 15


def test_a_blend_keeps_its_weights_in_every_stretch(tmp_path):
    files = [counting(tmp_path / name, [500]) for name in "abc"]
    samples = plan(files, weights=[7, 2, 1]).train
    for first in (0, 12_345, 2**20 - 50, 10**12):
        counts = Counter(samples[i].file for i in range(first, first + 100))
        assert [counts[file] for file in files] == pytest.approx([70, 20, 10], abs=1)


def test_held_out_tokens_are_never_trained_on(tmp_path):
    samples = plan([counting(tmp_path / "a", [1000])], holdout=0.125)
    assert max(samples.train[i].stop for i in range(1000)) <= 875
    labels = [i for span in samples.validation for i in range(span.start + 1, span.stop)]
    assert labels == list(range(876, 1000))


def test_a_large_validation_set_is_sampled_evenly(tmp_path):
    train, first, second = (counting(tmp_path / name, [201]) for name in "abc")
    spans = plan([train], [first, second], validation_samples=4).validation
    assert [(span.file, span.start) for span in spans] == [(first, 0), (first, 100), (second, 0), (second, 100)]


@pytest.mark.parametrize(("tokens", "message"), [(10, "one sample needs 11"), (20, "one step needs 2")])
def test_too_little_data(tmp_path, tokens, message):
    with pytest.raises(DataError, match=message):
        plan([counting(tmp_path / "a", [tokens])])


def test_validation_data_needs_a_label(tmp_path):
    with pytest.raises(DataError, match=r"data\.validation"):
        plan([counting(tmp_path / "a", [99])], [counting(tmp_path / "b", [1] * 99)])


def test_packing(tmp_path):
    file = counting(tmp_path / "a", [3, 1, 4, 2])
    packed = pack([Span(file, 1, 7), Span(file, 5, 9)], 10, 100)
    x = NO_LABEL
    assert packed.tokens.tolist() == [1, 2, 3, 4, 5, 5, 6, 7, 0, 0]
    assert packed.labels.tolist() == [2, x, x, 5, 6, 6, 7, x, x, x]
    assert packed.positions.tolist() == [0, 1, 0, 0, 1, 0, 1, 2, 0, 1]
    assert packed.bounds.tolist() == [0, 2, 3, 5, 8, 10]
    assert packed.real.tolist() == (packed.labels >= 0).tolist()
    with pytest.raises(DataError, match="outside the vocabulary of 8"):
        pack([Span(file, 5, 9)], 10, 8)
