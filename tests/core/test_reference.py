"""The reference, against the paper's equations worked one number at a time."""

import math

import pytest
import torch

from credal_megatron import reference_attention
from tests.core.cases import make_inputs

BOUNDS = [0, 2, 7]
REAL = [False, True, True, True, False, True, True]


@pytest.mark.parametrize("length_exponent", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (False, None)])
def test_equals_the_equations(causal, window, length_exponent):
    q, k, v, offset = make_inputs(torch.float64, batch=1, n_queries=7, n_keys=7, size=3)
    result = reference_attention(
        q, k, v, causal, 0.7, offset, torch.tensor([REAL]), BOUNDS, window, True, length_exponent
    )
    for head in range(4):
        for i in range(7):
            seen = [j for j in range(7) if REAL[j] and (i < 2) == (j < 2)]
            seen = [j for j in seen if not causal or i - (window or 7) < j <= i]
            evidence = {j: math.exp(0.7 * (q[0, head, i] @ k[0, head // 2, j]) + offset[0, head, i]) for j in seen}
            evidence = {j: value * len(seen) ** length_exponent for j, value in evidence.items()}
            alpha0 = sum(e + 1 for e in evidence.values())
            vacuity = len(seen) / alpha0 if seen else 1.0
            output = sum(((e + 1) / alpha0 * v[0, head // 2, j] for j, e in evidence.items()), torch.zeros(3))
            assert result.output[0, head, i].tolist() == pytest.approx(output.tolist())
            assert result.vacuity[0, head, i].item() == pytest.approx(vacuity)
            assert result.log_alpha0[0, head, i].item() == pytest.approx(math.log(alpha0 or 1))
            for bound, extra in ((result.lower, 0), (result.weights, 1), (result.upper, len(seen))):
                row = [(evidence[j] + extra) / alpha0 if j in seen else 0 for j in range(7)]
                assert bound[0, head, i].tolist() == pytest.approx(row)


def test_fewer_queries_are_the_last_positions():
    q, k, v, _ = make_inputs(torch.float64, n_queries=9, n_keys=9)
    whole = reference_attention(q, k, v, window=4)
    torch.testing.assert_close(reference_attention(q[:, :, -3:], k, v, window=4).output, whole.output[:, :, -3:])


def test_vacuity_follows_the_level_of_the_scores():
    q, k, v, _ = make_inputs(torch.float64, n_queries=9, n_keys=9)
    assert reference_attention(q, k, v, offset=30.0).vacuity.max() < 1e-9
    assert reference_attention(q, k, v, offset=-30.0).vacuity.min() > 1 - 1e-9
