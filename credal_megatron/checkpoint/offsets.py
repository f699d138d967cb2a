"""Choosing evidence offsets from what a softmax model's heads did on some text."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_BISECTIONS = 32
_SPREAD = 10.0  # how far a head's share of the vacuity may lie above or below a typical head's


class Readings(NamedTuple):
    """Each is [layers, heads, tokens]."""

    log_evidence: Tensor  # the log of the mean of exp(s) over a query's keys, plus the offset's length term
    sensitivity: Tensor  # the squared change in the layer's output, relative to that output, if U were 1


def choose_offsets(readings: Readings, vacuity: float) -> Tensor:
    """[layers, heads], for this mean vacuity.

    A head moves its layer's output in proportion to its U. The sum of the squared moves is least when each head's U
    is in inverse proportion to the harm that it does at a common U.
    """
    even = fit_offsets(readings.log_evidence, torch.tensor(vacuity))
    harm = (readings.sensitivity * _vacuity(readings.log_evidence, even).square()).mean(-1).double() + 1e-300
    share = (harm.median() / harm).clamp(1 / _SPREAD, _SPREAD).float()
    # Shared out as odds, so that no head is asked for a vacuity above 1.
    return fit_offsets(
        readings.log_evidence, torch.sigmoid(math.log(vacuity / (1 - vacuity)) + (share / share.mean()).log())
    )


def fit_offsets(log_evidence: Tensor, vacuity: Tensor) -> Tensor:
    """For each row of [..., tokens], the offset at which its mean vacuity is as given.

    It is rounded up to a number that bf16 holds. A head may need an offset in the thousands, where rounding down
    would take away many nats of evidence.
    """
    low, high = (-vacuity.logit() - x for x in (log_evidence.amax(-1), log_evidence.amin(-1)))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = _vacuity(log_evidence, middle).mean(-1) <= vacuity
        low, high = low.where(enough, middle), middle.where(enough, high)
    rounded = high.bfloat16()
    return rounded.where(rounded >= high, rounded.nextafter(torch.full_like(rounded, math.inf))).float()


def _vacuity(log_evidence: Tensor, offsets: Tensor) -> Tensor:
    return torch.sigmoid(-log_evidence - offsets[..., None])
