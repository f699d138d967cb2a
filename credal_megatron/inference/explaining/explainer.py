"""One row's explanation: an integral from each reference, checked alone and then averaged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor
from transformers import PreTrainedModel

from ...core.precision import use_full_fp32_matmuls
from ...errors import ConfigError
from ..export import Encoded
from ..network import running
from ..options import Running
from ..scoring import plain_id
from .cases import Case, generator
from .integration import Function, Integral, Line, refine, sample
from .masking import eligible, mask_tokens
from .references import references_of
from .results import Checks, Explanation
from .rows import Rows
from .settings import Settings
from .subjects import embed, subject_of

log = logging.getLogger(__name__)

TOKENS_PER_POINT = 64  # a longer row takes several places in a batch, because a backward pass keeps every layer
MOST_BYTES = 8 << 30  # of one path's gradients, which are all kept
# RMSNorm undoes the shrinking of an embedding until very little is left, so most of the change is next to zero.
ZERO_POWER = 3


class Explainer:
    def __init__(self, network: PreTrainedModel, rows: Rows, settings: Settings, options: Running) -> None:
        self._network, self._rows, self._settings, self._options = network, rows, settings, options
        if any(weight.is_meta for weight in network.parameters()):
            raise ConfigError(
                "The backward pass needs every layer in GPU memory, and some are offloaded to the host. "
                "Use more GPUs, --dtype bf16, or --device cpu."
            )
        if network.dtype != torch.float32:
            log.warning(f"Rounding in {network.dtype} can keep an explanation from converging. Use --dtype fp32.")

    def __call__(self, case: Case) -> Explanation:
        if reason := case.row.skipped or self._too_large(case.row):
            return Explanation(id=plain_id(case.row.task.id), skipped=reason)
        with running(), frozen(self._network), use_full_fp32_matmuls():
            return self._explain(case)

    def _explain(self, case: Case) -> Explanation:
        network, row, settings = self._network, case.row, self._settings
        subject = subject_of(network, self._rows.export, row, settings.quantity, self._options.decoding)
        function, input = partial(subject.quantity, row), embed(network, row.ids)
        at_once = points_at_once(len(input) + subject.added, self._options.batch_size)
        rng, integrals, checks = generator(row, settings.seed, "points"), [], []
        for reference, original in references_of(network, self._rows, case, settings.reference):
            integral = _integrate(function, reference, input, at_once, settings, rng)
            before = subject.quantity(original, embed(network, original.ids)[None]).item() if original else None
            integrals.append(integral)
            checks.append(_checks(integral, before))

        mean = _mean(integrals)
        tokens, scores, masking = self._rows.texts(row.ids), mean.attributions.norm(dim=1).tolist(), None
        if settings.masking_test:
            places, rng = eligible(tokens, self._rows.own(row)), generator(row, settings.seed, "masking")
            masking = mask_tokens(function, input, scores, places, rng, at_once)
        return Explanation(
            id=plain_id(row.task.id),
            quantity=settings.quantity,
            target=mean.end,
            tokens=tokens,
            attributions=mean.attributions.sum(1).tolist(),
            scores=scores,
            references=checks,
            masking=masking,
            **subject.fields,
            **vars(_overall(mean, checks)),
        )

    def _too_large(self, row: Encoded) -> str | None:
        most = MOST_BYTES // (4 * len(row.ids) * self._network.config.hidden_size)
        return (
            f"its gradients would take too much memory; lower --budget to {most}"
            if self._settings.budget > most
            else None
        )


@contextmanager
def frozen(network: PreTrainedModel) -> Iterator[None]:
    """So that only the input gets gradients, and nothing is kept for the weights'."""
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    with torch.inference_mode(False):
        try:
            network.requires_grad_(False)
            yield
        finally:
            for weight in trained:
                weight.requires_grad_()


def points_at_once(length: int, batch_size: int) -> int:
    return max(batch_size * TOKENS_PER_POINT // max(length, TOKENS_PER_POINT), 1)


def _integrate(
    function: Function, reference: Tensor, input: Tensor, at_once: int, settings: Settings, rng: np.random.Generator
) -> Integral:
    if settings.method == "expected":
        return sample(Line(function, reference, input, at_once), settings.tolerance, settings.budget, rng)
    line = Line(function, reference, input, at_once, ZERO_POWER if settings.reference == "zero" else 1)
    return refine(line, settings.tolerance, settings.budget)


def _checks(integral: Integral, original: float | None) -> Checks:
    return Checks(
        reference_target=integral.start,
        residual=integral.residual,
        converged=integral.converged,
        error_bound=integral.error,
        tolerance=integral.allowed,
        resolution_difference=integral.difference,
        rank_agreement=_rank_agreement(integral),
        preparation_shift=0.0 if original is None else abs(integral.start - original),
        evaluations=integral.evaluations,
    )


def _rank_agreement(integral: Integral) -> float | None:
    """Tokens that are the same in the reference have no score at any resolution, and would flatter it."""
    fine, coarse = integral.attributions.norm(dim=1), integral.coarse.norm(dim=1)
    scores = fine[fine > 0], coarse[fine > 0]
    return float(spearmanr(*scores).statistic) if all(len(x.unique()) > 1 for x in scores) else None


def _mean(integrals: list[Integral]) -> Integral:
    """Its error is that of the reference which is furthest from passing."""
    return replace(
        max(integrals, key=lambda x: x.error / x.allowed),
        attributions=torch.stack([x.attributions for x in integrals]).mean(0),
        coarse=torch.stack([x.coarse for x in integrals]).mean(0),
        start=fmean(x.start for x in integrals),
        evaluations=sum(x.evaluations for x in integrals),
    )


def _overall(mean: Integral, checks: list[Checks]) -> Checks:
    """Errors from different references can cancel in their mean, so the verdict is that of the worst."""
    return replace(
        _checks(mean, None),
        converged=all(x.converged for x in checks),
        resolution_difference=max(x.resolution_difference or 0.0 for x in checks),
        preparation_shift=fmean(x.preparation_shift or 0.0 for x in checks),
    )
