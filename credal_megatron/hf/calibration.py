"""What `credal calibrate` stores in an export, and the checks that it still applies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from ..core.readout import ByLength, Distance, Logistic, Novelty, OutlierDetector
from .fingerprint import digest, get_default_fingerprint
from .generation_settings import get_generation_settings

CALIBRATION_FILE = "calibration.json"
VERSION = 2
# Hexadecimal digits. One guess in 256 matches, so the checksum detects a change but cannot confirm a guessed message.
_SYSTEM_CHECKSUM_LENGTH = 2


class CalibrationError(ValueError):
    """A calibration cannot be read, or does not apply. The message is the cause; whoever catches it adds the fix."""


@dataclass(frozen=True)
class Promise:
    """With `confidence`, at most `risk` of the answers given are wrong, or of familiar texts are flagged."""

    risk: float
    confidence: float
    threshold: float  # a row is withheld or flagged if its uncertainty is above this
    group_cap: int  # in that rate, no group of related rows counts as more rows than this


@dataclass(frozen=True)
class QuestionCalibration:
    error: Logistic
    unanswerable: Logistic | None
    promise: Promise | None
    correct: str  # the rule for a right answer, as `--correct` takes it
    max_new_tokens: int
    system: str | None  # a prefix of the digest of the system message that all rows had; None if theirs differed
    together: Logistic | None = None  # for `credal evaluate`: the error by a choice's width and probability alone
    group: str | None = None  # the column that `--group` named
    outlier_detector: OutlierDetector | None = None
    # Version 1 was fitted without generation_config.json, and with a think block as a part of the answer.
    legacy_decoding: bool = False
    seen: list[str] = field(default_factory=list)  # row digests; read from version 1, and never written

    def check_length(self, max_new_tokens: int) -> None:
        if max_new_tokens != self.max_new_tokens:
            raise CalibrationError(
                f"it was made for answers of up to {self.max_new_tokens} tokens, and not {max_new_tokens}"
            )

    def check_system(self, messages: Sequence[Mapping[str, str]]) -> None:
        if self.system is not None and not system_digest(messages).startswith(self.system):
            made = "without a system message" if self.system == system_digest([]) else "with another system message"
            raise CalibrationError(f"it was made {made}")


@dataclass(frozen=True)
class TextCalibration:
    novelty: Novelty
    promise: Promise | None
    group: str | None = None
    seen: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Calibration:
    fingerprint: dict[str, Any]
    dtype: str
    questions: QuestionCalibration | None = None
    text: TextCalibration | None = None

    def changes(self, fingerprint: Mapping[str, Any]) -> list[str]:
        """The parts that differ. A setting that the config gained later had its default value."""
        expected = get_default_fingerprint() | self.fingerprint
        return [name for name, value in fingerprint.items() if expected.get(name, value) != value]

    def check(self, fingerprint: Mapping[str, Any]) -> None:
        if changes := self.changes(fingerprint):
            hint = f" (it was made in {self.dtype}; rounding counts)" if "weights" in changes else ""
            raise CalibrationError(f"the {' and the '.join(changes)} changed since it was made{hint}")

    def list_warnings(self, model: PreTrainedModel) -> list[str]:
        messages = [self.type_warning(model.dtype)]
        if self.questions and self.questions.legacy_decoding and (settings := get_generation_settings(model)):
            messages.append(
                f"The calibration was fitted without {', '.join(settings)} of generation_config.json, so calibrated "
                "answers ignore that file. Run `credal calibrate` again to apply it"
            )
        return [message for message in messages if message]

    def type_warning(self, dtype: torch.dtype) -> str | None:
        if type_name(dtype) == self.dtype:
            return None
        return f"The model was calibrated in {self.dtype}. In {type_name(dtype)}, rounding changes some of its answers"

    def to_json(self) -> str:
        """The file is published with the export, so it has no digest that identifies a row or a system message."""
        body = asdict(self)
        for section in filter(None, (body["questions"], body["text"])):
            del section["seen"]
            if section.get("system") not in (None, system_digest([])):
                section["system"] = section["system"][:_SYSTEM_CHECKSUM_LENGTH]
        return json.dumps({"version": VERSION, "checksum": digest(body), **body}, indent=1, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Calibration":
        try:
            body = dict(json.loads(text))
            version, checksum = body.pop("version"), body.pop("checksum")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise CalibrationError(f"{CALIBRATION_FILE} is damaged") from error
        if version not in range(1, VERSION + 1):
            raise CalibrationError(f"{CALIBRATION_FILE} has version {version}, and this code reads up to {VERSION}")
        if checksum != digest(body):  # an edited threshold would keep a promise that nobody tested
            raise CalibrationError(f"{CALIBRATION_FILE} was edited")
        try:
            if version == 1 and body["questions"]:
                body["questions"]["legacy_decoding"] = True
            return _build(cls, body)
        except (TypeError, KeyError, AttributeError) as error:
            raise CalibrationError(f"{CALIBRATION_FILE} has unknown or missing keys") from error


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def system_digest(messages: Sequence[Mapping[str, str]]) -> str:
    return digest([message["content"] for message in messages if message["role"] in ("system", "developer")])


_PARTS = {
    "questions": QuestionCalibration,
    "text": TextCalibration,
    "promise": Promise,
    "error": Logistic,
    "unanswerable": Logistic,
    "together": Logistic,
    "novelty": Novelty,
    "outlier_detector": OutlierDetector,
    "distance": Distance,
    "standard": ByLength,
}


def _build(kind: type, body: dict[str, Any]) -> Any:
    return kind(**{name: _build(_PARTS[name], x) if name in _PARTS and x else x for name, x in body.items()})
