"""The losses that give vacuity a meaning."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ObjectiveConfig
from ..data.corruption import FAMILIAR, UNFAMILIAR
from ..mcore import Observation
from .batches import MicroBatch

_MARGIN = 1e-6  # keeps the logarithms finite where the uncertainty rounds to 0 or 1
# The last layer's vacuity is read on a shifted scale of log-odds, so that it can speak while it is small and the
# layer's output stays close to softmax attention's. A next token is as likely wrong as right at U = 0.0025, and input
# is as likely unfamiliar as not at U = 0.05.
_WRONG_SHIFT = 6.0
_VERDICT_SHIFT = 3.0
_VERDICT_WEIGHT = 0.3  # its few unfamiliar tokens make for a noisy gradient, which at full weight costs perplexity


class Counts(NamedTuple):
    """Of the global batch's tokens."""

    labelled: int
    familiar: int
    unfamiliar: int


def vacuity_loss(
    objective: ObjectiveConfig, token_losses: Tensor, seen: Observation, batch: MicroBatch, counts: Counts
) -> Tensor:
    """This micro-batch's share of their sum."""
    terms, extra = objective.terms, torch.zeros_like(token_losses)
    wrong = -torch.expm1(-token_losses)  # the chance that a token sampled from the model would be
    if seen.uncertainty is not None and "evidence" in terms:
        extra = extra + seen.uncertainty[0]
    if seen.uncertainty is not None and "error" in terms:
        uncertainty = seen.uncertainty[0].clamp(_MARGIN, 1 - _MARGIN)
        extra = extra - wrong * uncertainty.log() - (1 - wrong) * (-uncertainty).log1p()
    if seen.last_vacuity is not None and "wrong_token" in terms:
        log_odds = _log_odds(seen.last_vacuity[0]) + _WRONG_SHIFT
        extra = extra + F.binary_cross_entropy_with_logits(log_odds, wrong, reduction="none")
    share = extra.where(batch.labels >= 0, 0.0).sum() / max(counts.labelled, 1)
    if seen.last_vacuity is not None and objective.has_verdicts:
        share = share + _VERDICT_WEIGHT * _verdict_loss(seen.last_vacuity[0], batch.verdicts, counts)
    return share


def _verdict_loss(vacuity: Tensor, verdicts: Tensor, counts: Counts) -> Tensor:
    """Binary cross-entropy in which the two kinds of token weigh the same, however rare one is."""
    log_odds = _log_odds(vacuity) + _VERDICT_SHIFT
    familiar = F.softplus(log_odds).where(verdicts == FAMILIAR, 0.0).sum() / max(counts.familiar, 1)
    unfamiliar = F.softplus(-log_odds).where(verdicts == UNFAMILIAR, 0.0).sum() / max(counts.unfamiliar, 1)
    return (familiar + unfamiliar) / 2


def _log_odds(vacuity: Tensor) -> Tensor:
    """Not clamped, so that a head which has saturated on the wrong side is still pulled back."""
    return (vacuity + _MARGIN**2).log() - (1 - vacuity + _MARGIN).log()
