"""Fitting the detectors of unfamiliar text and of unfamiliar prompts, from the calibration's rows alone."""

import math
import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..core.features import Readings, select_prompt_features, text_features
from ..core.readout import ByLength, Distance, Novelty, OutlierDetector, length_basis, novelty_signs
from ..hf import CredalForCausalLM
from .export import Encoded, Export
from .labels import Row
from .options import Running
from .passes import run_pass
from .scoring import Outcome
from .splits import folds

_EXCERPTS, _EXCERPT_TOKENS = 4, 256
_SHORTEST = 8
_DIRECTIONS = 32  # which bounds the stored size for a model with thousands of heads
_SHRINKAGE = 0.1
_OUTLIER_RATE = 0.005  # of in-distribution prompts, beyond each of the detector's limits
_LENGTH_MARGIN = 1.25  # a factor on the length limits, since a template can make all prompts equally long


def learn_familiar(
    network: CredalForCausalLM, export: Export, rows: Sequence[Row], groups: np.ndarray, running: Running
) -> tuple[Novelty, np.ndarray]:
    """The read-out, and its value for each of the rows.

    It learns from excerpts too, or a short text or the middle of one would look unfamiliar for that alone.
    """
    rng, prefix = random.Random(0), export.tokenizer.prefix
    excerpts = [
        (group, row.encoded._replace(ids=ids))
        for row, group in zip(rows, groups, strict=True)
        for ids in _excerpts(row.encoded.ids, prefix, rng)
    ]
    texts = [*zip(groups, (row.encoded for row in rows), strict=True), *excerpts]
    read = list(run_pass(network, export, (text for _, text in texts), len(texts), running, _beginnings))
    owners = np.repeat([group for group, _ in texts], [len(parts) for parts in read])
    novelty = fit_novelty(*_stacked(part for parts in read for part in parts), owners)
    return novelty, novelty(*_stacked(parts[-1] for parts in read[: len(rows)])).numpy()


def fit_novelty(features: Tensor, lengths: Tensor, groups: np.ndarray) -> Novelty:
    distances = _compute_held_out_distances(features, lengths, groups)
    return Novelty(_fit_distance(features, lengths), _fit_by_length(novelty_signs(features, distances), lengths))


def fit_outlier_detector(features: Tensor, lengths: Tensor, groups: np.ndarray) -> OutlierDetector:
    """From the answer features and the prompt lengths of in-distribution rows."""
    features, group_count = select_prompt_features(features), len(np.unique(groups))
    unit_lengths, log_lengths = torch.ones_like(lengths), lengths.double().log()
    distances = _compute_held_out_distances(features, unit_lengths, groups)
    return OutlierDetector(
        _fit_distance(features, unit_lengths),
        max_distance=_compute_upper_limit(distances, group_count),
        min_length=math.floor(math.exp(-_compute_upper_limit(-log_lengths, group_count)) / _LENGTH_MARGIN),
        max_length=math.ceil(math.exp(_compute_upper_limit(log_lengths, group_count)) * _LENGTH_MARGIN),
    )


def _compute_upper_limit(values: Tensor, group_count: int) -> float:
    """Student's prediction bound suits few rows, and the empirical quantile suits many rows with a heavy tail."""
    deviation_count = stats.t.isf(_OUTLIER_RATE, group_count - 1) * math.sqrt(1 + 1 / group_count)
    return float(max(values.mean() + deviation_count * values.std(), values.quantile(1 - _OUTLIER_RATE)))


def _compute_held_out_distances(features: Tensor, lengths: Tensor, groups: np.ndarray) -> Tensor:
    """The rows that a distance was fitted on lie closer than new ones will."""
    distances = torch.empty(len(features), dtype=torch.float64)
    for held in folds(groups):
        distances[held] = _fit_distance(features[~held], lengths[~held])(features[held], lengths[held])
    return distances


def _excerpts(ids: list[int], prefix: list[int], rng: random.Random) -> list[list[int]]:
    last_start = max(len(ids) - _EXCERPT_TOKENS // 2, len(ids) // 2)
    count = min(_EXCERPTS, 1 + len(ids) // _EXCERPT_TOKENS) if len(ids) > 2 * _SHORTEST + len(prefix) else 0
    starts = (rng.randint(min(len(prefix), last_start), last_start) for _ in range(count))
    return [prefix + ids[start : start + _EXCERPT_TOKENS] for start in starts]


def _beginnings(_: Encoded, readings: Outcome) -> list[tuple[Tensor, int]]:
    """Attention is causal, so one reading of a text also holds that of each of its beginnings. The whole is last."""
    assert isinstance(readings, Readings)
    lengths = {min(_SHORTEST << doublings, len(readings)) for doublings in range(len(readings).bit_length())}
    return [(text_features(readings[:length]), length) for length in sorted(lengths)]


def _stacked(samples: Iterable[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    features, lengths = zip(*samples, strict=True)
    return torch.stack(features), torch.tensor(lengths)


def _fit_distance(features: Tensor, lengths: Tensor) -> Distance:
    standard = _fit_by_length(features, lengths)
    z = standard(features, lengths)
    _, singular, directions = torch.linalg.svd(z, full_matrices=False)
    variances = (1 - _SHRINKAGE) * singular.square() / len(z)
    kept = min(_DIRECTIONS, len(variances))
    # All other directions share one variance, as in probabilistic PCA.
    rest = variances[kept:].sum() / max(z.size(1) - kept, 1) + _SHRINKAGE
    excused = (1 - rest / (variances[:kept] + _SHRINKAGE)).clamp(min=0).sqrt()
    return Distance(standard, (directions[:kept] * excused[:, None]).tolist())


def _fit_by_length(figures: Tensor, lengths: Tensor) -> ByLength:
    basis = length_basis(lengths)
    solve = torch.linalg.pinv(basis, rtol=1e-6)  # the lengths may be too few to settle all three terms
    centre = solve @ figures
    residuals = figures - basis @ centre
    floor = 0.1 * residuals.std(0, correction=0) + 1e-3
    log_spread = solve @ (residuals.abs() + floor).log()
    # That is the shape of the spread. Its size follows from wanting a variance of 1.
    size = (residuals / (basis @ log_spread).exp()).std(0, correction=0).clamp(min=1)
    log_spread[0] += size.log()
    return ByLength(int(lengths.min()), int(lengths.max()), centre.tolist(), log_spread.tolist())
