"""How an import is calibrated. It needs no torch, so a wrong option is refused at once."""

from dataclasses import dataclass

from ..errors import ConfigError

FEWEST_TOKENS = 64  # in a passage


@dataclass(frozen=True)
class Calibrating:
    data: str | None = None  # a source of text, in place of the built-in one
    column: str = "text"
    seq_length: int = 1024
    vacuity: float = 0.005

    def __post_init__(self) -> None:
        if not 0 < self.vacuity < 1:
            raise ConfigError(f"--vacuity is {self.vacuity}: it must be above 0 and below 1")
        if self.seq_length < FEWEST_TOKENS:
            raise ConfigError(f"--seq-length is {self.seq_length}: it must be at least {FEWEST_TOKENS}")
