"""Which figure is reported as `uncertainty`, and when the model abstains. Nothing else makes those choices.

Without a calibration it comes from the output probabilities or a trained width: raw vacuity is at chance on errors.
"""

import math
from typing import Any

import torch

from ..core.features import Readings, text_features
from .calibration import Promise, QuestionCalibration, TextCalibration
from .classifying import Classification
from .replies import Reply


def on_reply(reply: Reply, calibration: QuestionCalibration | None) -> dict[str, Any]:
    """The fields of an answered row of `credal score`."""
    uncertainty, own, abstained = 1 - reply.readings.max_probability, {}, reply.declined or reply.ended_in_reasoning
    if isinstance(reply, Classification):
        uncertainty, own = reply.doubt, reply.fields
    unanswerable = reply.readings.declining[0].item() if reply.taught_to_decline else None
    out_of_distribution = None
    if calibration:
        # Whether or not an answer exists, declining does not give it.
        uncertainty = 1.0 if reply.declined else calibration.error(reply.features).item()
        unanswerable = calibration.unanswerable(reply.features).item() if calibration.unanswerable else unanswerable
        # Without an answer token, the features are not comparable with the calibration's.
        if calibration.outlier_detector and not reply.ended_in_reasoning:
            out_of_distribution = bool(calibration.outlier_detector(reply.features, torch.tensor(reply.prompt_length)))
        abstained |= _is_beyond(calibration.promise, math.inf if out_of_distribution else uncertainty)
    if reply.ended_in_reasoning:
        uncertainty = 1.0
    return {
        "answer": None if abstained else reply.answer,
        **_figures(reply.readings, uncertainty, calibration is not None and not out_of_distribution, abstained),
        "out_of_distribution": out_of_distribution,
        "unanswerable": unanswerable,
        "withheld": reply.answer if abstained else None,
        "reasoning": reply.reasoning,
        "stop_reason": reply.stop_reason,
        **own,
    }


def on_text(readings: Readings, calibration: TextCalibration | None) -> dict[str, Any]:
    if calibration is None:
        # A model can be sure of what follows noise, and be wrong every time. The text's own tokens show that.
        return _figures(readings, 1 - readings.log_probability.double().mean().exp().item(), False, False)
    uncertainty = calibration.novelty(text_features(readings), torch.tensor(len(readings))).item()
    return _figures(readings, uncertainty, True, _is_beyond(calibration.promise, uncertainty))


def _is_beyond(promise: Promise | None, uncertainty: float) -> bool:
    return promise is not None and uncertainty > promise.threshold


def _figures(readings: Readings, uncertainty: float, calibrated: bool, abstained: bool) -> dict[str, Any]:
    return {
        "uncertainty": uncertainty,
        "vacuity": readings.last_layer_vacuity,
        "max_probability": readings.max_probability,
        "calibrated": calibrated,
        "abstained": abstained,
    }
