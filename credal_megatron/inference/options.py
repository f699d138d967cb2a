"""The settings of inference, checked before a model is loaded."""

import math
from dataclasses import dataclass

from ..errors import ConfigError

BATCH_SIZE = 16
CONFIDENCE = 0.9


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise ConfigError(f"--seed is {seed}. Give a number from 0 to 2^63 - 1.")


def require_count(flag: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"{flag} is {value!r}. Give a whole number of 1 or more.")


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int | None = None  # by default, the export's
    temperature: float = 0.0
    top_p: float | None = None  # by default, generation_config.json's
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            require_count("--max-new-tokens", self.max_new_tokens)
        if not 0 <= self.temperature < math.inf:
            raise ConfigError(f"--temperature is {self.temperature}. Give a positive number, or 0 for greedy.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ConfigError(f"--top-p is {self.top_p}. Give a number above 0 and at most 1.")
        if self.top_p not in (None, 1) and self.temperature == 0:
            raise ConfigError("--top-p does nothing in greedy decoding. Set --temperature too, such as 0.7.")
        if self.seed is not None:
            require_seed(self.seed)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less can overflow, and would choose the same tokens


@dataclass(frozen=True)
class Running:
    """How a command runs the model."""

    decoding: Decoding = Decoding()
    batch_size: int = BATCH_SIZE
    device: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        require_count("--batch-size", self.batch_size)


@dataclass(frozen=True)
class Labelling:
    """What to read from the rows besides the prompt."""

    columns: dict[str, str] | None = None
    correct: str | None = None  # exact, f1:THRESHOLD or column:NAME; by default, the calibration's or exact
    group: str | None = None  # a column, or "" for the default groups; by default, the calibration's

    def __post_init__(self) -> None:
        kind, _, detail = (self.correct or "exact").partition(":")
        try:
            valid = {"exact": not detail, "column": bool(detail.strip())}.get(kind) or 0 < (self.least_f1 or 0) <= 1
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError(
                f"--correct is '{self.correct}'. Give exact, f1:T with T above 0 and at most 1, or column:NAME."
            )

    @property
    def least_f1(self) -> float | None:
        return None if (detail := self._detail("f1:")) is None else float(detail)

    @property
    def correct_column(self) -> str | None:
        return self._detail("column:")

    def _detail(self, kind: str) -> str | None:
        return self.correct.removeprefix(kind) if self.correct and self.correct.startswith(kind) else None


@dataclass(frozen=True)
class Target:
    """The promise that is asked for."""

    risk: float
    confidence: float = CONFIDENCE

    def __post_init__(self) -> None:
        if not 0 < self.risk < 1:
            raise ConfigError(f"--risk is {self.risk:g}. Give a share above 0 and below 1, such as 0.1 for 10%.")
        if not 0.5 <= self.confidence < 1:
            raise ConfigError(f"--confidence is {self.confidence:g}. Give a share from 0.5 and below 1, such as 0.95.")
