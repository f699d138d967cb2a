"""From observed rows to a read-out and a threshold. The two are never fitted on the same group."""

import math
from typing import NamedTuple

import numpy as np

from ..core.readout import Logistic
from ..errors import DataError
from ..hf.calibration import Promise
from .guarantee import Candidate, certify, data_needed, fewest_groups, lowest_risk, tally
from .logistic import Fit, fit_logistic
from .observations import Answers
from .options import Target
from .splits import shuffled

FEWEST_FITTING_GROUPS = 10
_FITTING_SHARE = 0.4  # the test gains more from a further row than the read-out does
_COVERAGES = np.linspace(0.02, 1, 50)
_NOVELTIES = 1 / (1 + np.exp(np.linspace(-20, 6, 521)))


class NoThreshold(DataError):
    """The rows do not prove the risk at any threshold."""


class Split(NamedTuple):
    groups: np.ndarray  # renumbered at random, which is the order in which they are tested
    fitting: np.ndarray  # a mask of the read-out's rows; the others are the threshold's


def split(groups: np.ndarray, target: Target | None, seed: int = 0) -> Split:
    """Refuses groups that are too few whatever the model does."""
    groups = shuffled(groups, seed)
    count, held = int(groups.max()) + 1, fewest_groups(target) if target else 0
    if count < FEWEST_FITTING_GROUPS + held:
        goal = f"Promising a risk of {target.risk:g} with confidence {target.confidence:g}" if target else "A read-out"
        related = f" in {count:,} groups of related rows (see --group)" if count < len(groups) else ""
        raise DataError(
            f"{goal} takes at least {FEWEST_FITTING_GROUPS + held:,} independent rows, even from a perfect model, and "
            f"there are {len(groups):,} rows{related}. Give more{', or a higher --risk' if target else ''}."
        )
    fitting = min(max(round(_FITTING_SHARE * count), FEWEST_FITTING_GROUPS), count - held) if target else count
    return Split(groups, groups < fitting)


def fit_errors(answers: Answers, parts: Split, target: Target | None) -> tuple[Fit, Promise | None]:
    tried, groups = ~answers.declined, parts.groups
    own, held = parts.fitting & tried, ~parts.fitting
    if len(np.unique(groups[own])) < 2:
        raise NoThreshold(
            "The model declines nearly every question or ends inside a think block, so there is nothing to fit. "
            "Give other rows, or raise --max-new-tokens."
        )
    fit = fit_logistic(answers.features[own], answers.wrong[own], groups[own])
    if target is None:
        return fit, None

    uncertainty = fit.readout(answers.features).numpy()
    # A read-out flatters its own rows, so the plan takes the same share of them by their held-out scores.
    rehearsed = np.full(len(groups), math.inf)
    rehearsed[own] = fit.held_out
    thresholds = np.r_[np.quantile(uncertainty[own], _COVERAGES[:-1]), 1.0]
    candidates = [
        Candidate(
            float(threshold),
            tally(groups[~held], rehearsed[~held] <= rehearsal, answers.wrong[~held]),
            tally(groups[held], (tried & (uncertainty <= threshold))[held], answers.wrong[held]),
        )
        for threshold, rehearsal in zip(thresholds, np.quantile(fit.held_out, _COVERAGES), strict=True)
    ]
    return fit, _promise(candidates, target, len(groups))


def fit_unanswerable(answers: Answers) -> Logistic | None:
    """On all the rows that say, since nothing is promised about it."""
    known = answers[~np.isnan(answers.unanswerable)]
    if len(np.unique(known.unanswerable)) < 2 or len(np.unique(known.groups)) < FEWEST_FITTING_GROUPS:
        return None
    return fit_logistic(known.features, known.unanswerable == 1, known.groups).readout


def fit_flagging(novelty: np.ndarray, parts: Split, target: Target) -> Promise:
    """`novelty` has a value for every row."""
    everything = np.ones(len(novelty), dtype=bool)
    sides = (parts.fitting, ~parts.fitting)
    candidates = [
        Candidate(float(x), *(tally(parts.groups[side], everything[side], novelty[side] > x) for side in sides))
        for x in _NOVELTIES
    ]
    return _promise(candidates, target, len(novelty))


def _promise(candidates: list[Candidate], target: Target, rows: int) -> Promise:
    if promise := certify(candidates, target):
        return promise
    lowest, times = lowest_risk(candidates, target), data_needed(candidates, target)
    raise NoThreshold(
        f"No threshold can promise a risk of {target.risk:g} with confidence {target.confidence:g}, so nothing was "
        f"stored. These rows {f'support --risk {lowest:g} at best' if lowest else 'support no promise at all'}; "
        + (
            f"about {math.ceil(times * rows):,} like them might do. "
            if times
            else "nothing suggests that more would do. "
        )
        + "With --no-threshold, the read-out is stored alone."
    )
