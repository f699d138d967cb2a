"""What a model gives back. The commands write these fields as they stand."""

from dataclasses import dataclass
from typing import Any, Literal

# "end": the model ended its turn. "length": max_new_tokens was reached. "context": the context is full.
type StopReason = Literal["end", "length", "context"]


@dataclass(frozen=True)
class Token:
    text: str  # empty for a special token, and for a part of a character that a later token completes
    id: int
    probability: float  # the model's own, before temperature and top-p
    uncertainty: float
    vacuity: float | None  # None for a softmax model


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The figures of a whole answer or text. None where nothing was scored."""

    uncertainty: float | None = None  # higher means trust it less; uncalibrated, it is no probability of error
    vacuity: float | None = None
    max_probability: float | None = None
    unanswerable: float | None = None  # only if it was trained or calibrated on questions with no answer
    calibrated: bool = False
    abstained: bool = False
    out_of_distribution: bool | None = None  # whether a prompt is unlike the calibration's; None if it is not tested
    reasoning: str | None = None  # the text of a leading think block, which is no part of the answer


@dataclass(frozen=True, kw_only=True)
class Generation(Summary):
    text: str | None  # None if the model abstained
    stop_reason: StopReason
    tokens: list[Token]  # their texts join to `text`, and the end of the turn is among them; none if it abstained
    withheld: str | None = None  # what the model would have said


@dataclass(frozen=True, kw_only=True)
class Score(Summary):
    id: str | int | float
    answer: str | None = None  # even if the model abstained, so that its abstentions can be judged
    probabilities: dict[str, float] | None = None  # a classifier's, by class
    stop_reason: StopReason | None = None
    scored_tokens: int = 0
    skipped: str | None = None  # why the row has no figures

    def as_row(self) -> dict[str, Any]:
        """The fields, in the order in which people read them."""
        return {"id": self.id, "answer": self.answer} | vars(self)


@dataclass(frozen=True, kw_only=True)
class ChoiceScore(Score):
    """A multiple-choice model's. `answer` is the chosen option's text, and the lists have an entry for each option."""

    choice: int | None = None  # counted from 0
    belief: list[float] | None = None
    plausibility: list[float] | None = None
    pignistic: list[float] | None = None
    width: float | None = None  # the chosen option's plausibility less its belief
    repaired: bool = False  # whether the head's masses were invalid, which only the published head's can be
    rescaled: bool = False  # whether they added up to more than 1
    cut_tokens: int = 0  # left out at the start of a question that was too long
