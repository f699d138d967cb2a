"""The figures of `credal evaluate`, as plain data. The model's uncertainty always stands beside its rivals."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ..core.features import width_and_surprise
from ..core.readout import Logistic
from . import metrics
from .bootstrap import Bootstrap, Estimate, Figure, missing
from .metrics import Ranking
from .observations import Answers, Observation

type Report = dict[str, Any]

_PERCENTAGES = np.arange(5, 101, 5)

# Each is taken of a score's ranking and of the baseline's, on the same rows.
_Figures = Mapping[str, Callable[[Ranking, Ranking], Figure]]
_SEPARATION: _Figures = {
    "auroc": lambda own, _: own.auroc,
    "auroc_gain": lambda own, baseline: own.auroc - baseline.auroc,  # paired, so clear even where intervals overlap
}
_REJECTION: _Figures = {
    "area_under_risk_coverage": lambda own, _: own.area_under_risks,
    "prediction_rejection_ratio": lambda own, _: own.prediction_rejection_ratio,
    "curve": lambda own, _: own.risks_at(_PERCENTAGES),
}


def rivals(seen: Sequence[Observation]) -> dict[str, np.ndarray]:
    """Each score that the model has, turned so that higher means less trust."""
    columns: dict[str, list] = {
        "uncertainty": [x.score.uncertainty for x in seen],
        "max_probability": [1 - (x.score.max_probability or 0) for x in seen],
        "entropy": [x.entropy for x in seen],
        "vacuity": [x.score.vacuity for x in seen],
    }
    return {name: np.array(values) for name, values in columns.items() if None not in values}


def widths(answers: Answers, together: Logistic | None) -> dict[str, np.ndarray]:
    """A multiple-choice model's further scores. Without a calibration, `together` weighs its two logarithms alike."""
    pair = width_and_surprise(answers.features)
    return {"width": pair[:, 0].numpy(), "together": (together(pair) if together else pair.sum(1)).numpy()}


def on_questions(
    seen: Sequence[Observation],
    answers: Answers,
    quality: Mapping[str, np.ndarray],
    seed: int,
    further: Mapping[str, np.ndarray],
    calibrated: bool,
) -> Report:
    """`quality` has each row's marks, NaN where it has no gold answer. `further` are scores beside the usual ones."""
    everyone, scores = Bootstrap(answers.groups, seed), rivals(seen) | dict(further)
    given = np.array([not x.score.abstained for x in seen])
    return {
        "quality": {name: _mean_of_known(everyone, marks) for name, marks in quality.items()}
        | {"declined": everyone(metrics.mean, np.array([x.declined for x in seen]))}
        | _estimate_optional_fractions(seen, everyone),
        "abstention": {
            "coverage": everyone(metrics.mean, given),
            "risk": everyone(lambda wrong, given: metrics.mean(wrong[given]), answers.wrong, given),
        },
        **_on_errors(scores, answers, everyone, calibrated),
        **_on_unanswerable(scores, seen, answers, everyone),
    }


def on_text(
    seen: Sequence[Observation],
    groups: np.ndarray,
    foreign: Mapping[str, tuple[Sequence[Observation], np.ndarray]],
    seed: int,
) -> Report:
    everyone = Bootstrap(groups, seed)
    surprise, tokens = np.array([x.surprise for x in seen]), np.array([x.score.scored_tokens for x in seen])
    return {
        "quality": {"perplexity": everyone(lambda x, n: np.exp(x @ n / n.sum()), surprise, tokens)},
        "abstention": {"flagged": _flagged(seen, everyone)},
        "foreign": {name: _on_foreign(seen, groups, *other, seed) for name, other in foreign.items()},
    }


def _estimate_optional_fractions(observations: Sequence[Observation], bootstrap: Bootstrap) -> dict[str, Estimate]:
    """Each fraction is reported only for a model that can have such rows."""
    masks = {}
    if any(x.score.reasoning is not None for x in observations):
        masks["ended_in_reasoning"] = [x.ended_in_reasoning for x in observations]
    if any(x.score.out_of_distribution is not None for x in observations):
        masks["out_of_distribution"] = [bool(x.score.out_of_distribution) for x in observations]
    return {name: bootstrap(metrics.mean, np.array(mask)) for name, mask in masks.items()}


def _on_errors(scores: dict[str, np.ndarray], answers: Answers, everyone: Bootstrap, calibrated: bool) -> Report:
    """Among the answers that the model tried: a row that it declined is too easy to spot."""
    tried = ~answers.declined
    estimate, wrong = everyone.among(tried), answers.wrong[tried]
    scores = {name: score[tried] for name, score in scores.items()}
    figures = _compare(estimate, scores, wrong, {**_SEPARATION, **_REJECTION})
    curves, bins = {name: found.pop("curve") for name, found in figures.items()}, {}
    for found in figures.values():
        found["calibration_error"] = missing("the score is not a probability of error")
    for name in ["uncertainty", "max_probability"] if calibrated else ["max_probability"]:
        figures[name]["calibration_error"] = estimate(metrics.calibration_error, scores[name], wrong)
        if tried.any():
            table = (x.tolist() for x in metrics.reliability(scores[name], wrong))
            bins[name] = dict(zip(("rows", "predicted", "observed"), table, strict=True))
    coverage = (_PERCENTAGES / 100 * tried.mean()).tolist()
    return {"errors": figures, "risk_coverage": {"coverage": coverage, "risk": curves}, "reliability": bins}


def _on_unanswerable(
    scores: dict[str, np.ndarray], seen: Sequence[Observation], answers: Answers, everyone: Bootstrap
) -> Report:
    if not np.any(answers.unanswerable == 1):
        return {}
    baseline = "max_probability"
    # Max probability is also high for a confident "unanswerable", so it is no baseline for a model that declines.
    if any(x.declined for x in seen):
        baseline = "decline_probability"
        scores = {baseline: np.array([x.decline_probability for x in seen])} | scores
    if seen[0].score.unanswerable is not None:
        scores = {"unanswerable": np.array([x.score.unanswerable for x in seen])} | scores
    known = ~np.isnan(answers.unanswerable)
    scores, labels = {name: score[known] for name, score in scores.items()}, answers.unanswerable[known] == 1
    comparison = _compare(everyone.among(known), scores, labels, _SEPARATION, baseline)
    return {"unanswerable": comparison, "unanswerable_baseline": baseline}


def _on_foreign(
    seen: Sequence[Observation], groups: np.ndarray, others: Sequence[Observation], other_groups: np.ndarray, seed: int
) -> Report:
    both = [*seen, *others]
    estimate = Bootstrap(np.r_[groups, other_groups + groups.max() + 1], seed)
    scores = rivals(both) | {"perplexity": np.array([x.surprise for x in both])}
    is_foreign = np.arange(len(both)) >= len(seen)
    return {
        "rows": len(others),
        "flagged": _flagged(others, Bootstrap(other_groups, seed)),
        "scores": _compare(estimate, scores, is_foreign, _SEPARATION),
    }


def _compare(
    estimate: Bootstrap,
    scores: Mapping[str, np.ndarray],
    bad: np.ndarray,
    figures: _Figures,
    baseline: str = "max_probability",
) -> dict[str, dict[str, Estimate]]:
    """Each of the figures, for each of the scores."""
    ranks = {name: metrics.ranks(score) for name, score in scores.items()}

    def rankings(rows: np.ndarray) -> dict[str, Ranking]:
        labels = bad[rows]
        return {name: Ranking(own[rows], labels) for name, own in ranks.items()}

    def statistic(name: str, figure: str, drawn: dict[str, Ranking]) -> Figure:
        return figures[figure](drawn[name], drawn[baseline])

    found = estimate.several({key: partial(statistic, *key) for key in product(scores, figures)}, rankings)
    return {name: {figure: found[name, figure] for figure in figures} for name in scores}


def _flagged(seen: Sequence[Observation], estimate: Bootstrap) -> Estimate:
    return estimate(metrics.mean, np.array([x.score.abstained for x in seen]))


def _mean_of_known(everyone: Bootstrap, marks: np.ndarray) -> Estimate:
    known = ~np.isnan(marks)
    return everyone.among(known)(metrics.mean, marks[known]) if known.any() else missing("there are no gold answers")
