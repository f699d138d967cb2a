from collections import Counter

import numpy as np
import pytest

from credal_megatron.config import Config, DataConfig, ObjectiveConfig, TrainConfig
from credal_megatron.data.corpus import load_corpus
from credal_megatron.data.packing import pack
from credal_megatron.data.sampling import plan_samples
from credal_megatron.data.tokens import write_tokens

LENGTH = 50


def plan(tmp_path, objective, **data):
    """Familiar tokens count up to 5,000, and foreign ones from there."""
    write_tokens(tmp_path / "own", [(np.arange(5000), np.array([1234, 3000, 766]))], 6000)
    write_tokens(tmp_path / "other", [(np.arange(5000, 6000), np.array([1000]))], 6000)
    data = DataConfig(train=str(tmp_path / "own"), holdout=0.1, **data)
    config = Config(data=data, train=TrainConfig(seq_length=LENGTH), objective=objective)
    return plan_samples(load_corpus(data, 6000, tmp_path / "cache"), config)


@pytest.mark.parametrize("share", [0.03, 0.5])
def test_a_share_of_the_tokens_is_corrupted_and_the_rest_is_untouched(tmp_path, share):
    clean, samples = (
        plan(tmp_path, ObjectiveConfig("none")),
        plan(tmp_path, ObjectiveConfig("contrast", corrupted=share)),
    )
    corrupted = shuffled = in_order = 0
    for i in range(2000):
        before, after = (pack([x.train[i]], LENGTH, 6000) for x in (clean, samples))
        bad = after.verdicts == 1
        assert not bad[0]
        assert (after.labels[bad] < 0).all()
        assert (after.positions[bad] == np.arange(bad.sum())).all()  # a document of its own
        if bad.any() and samples.train[i].corruption.kind == "shuffled":
            assert Counter(after.tokens[bad]) <= Counter(before.tokens)
            shuffled, in_order = shuffled + bad.sum(), in_order + (np.diff(after.tokens[bad]) == 1).sum()
        elif bad.any():
            (step,) = set(after.tokens[bad] - before.tokens[bad])
            assert 0 < step < 750
        assert (after.tokens[~bad] == before.tokens[~bad]).all()
        assert (after.labels[~bad] == before.labels[~bad]).all()
        assert ((after.verdicts == 0) == (after.labels >= 0)).all()
        corrupted += bad.sum()
    assert corrupted / (2000 * LENGTH) == pytest.approx(share, rel=0.15)
    assert shuffled / corrupted == pytest.approx(0.5, abs=0.1)
    assert in_order < shuffled / 20
    assert not any(sample.corruption for sample in samples.validation)


def test_foreign_text_takes_every_third_turn(tmp_path):
    samples = plan(tmp_path, ObjectiveConfig("contrast", corrupted=0.5), foreign=str(tmp_path / "other"))
    for i in range(2, 60, 3):
        packed = pack([samples.train[i]], LENGTH, 6000)
        tail = packed.tokens[packed.verdicts == 1]
        assert (tail >= 5000).all()
        assert (np.diff(tail) == 1).all()
        assert samples.train[i + 1].corruption.kind == "shuffled"
