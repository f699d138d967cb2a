"""Input that a model should find unfamiliar, put in place of a little of the training data.

Like the samples themselves, it is a pure function of the seed and the sample's number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .tokens import TokenFile

# What the last layer's vacuity should say at a token: nothing in particular, low, or high.
NO_VERDICT, FAMILIAR, UNFAMILIAR = -1, 0, 1


@dataclass(frozen=True)
class Corruption:
    """The end of one sample, from a random place on, becomes a document of its own that carries no label."""

    seed: tuple[int, int]
    kind: Literal["shuffled", "substituted"] | TokenFile  # a file is foreign text, to take the new tokens from
    vocab_size: int

    def tail(self, tokens: np.ndarray) -> np.ndarray:
        """What replaces the last of these tokens. Its length is random, so that position gives nothing away."""
        generator = np.random.default_rng(self.seed)
        length = int(generator.integers(len(tokens)))
        if isinstance(self.kind, TokenFile):
            length = min(length, len(self.kind))
            start = int(generator.integers(len(self.kind) - length + 1))
            return self.kind.read(start, start + length)[0]
        if self.kind == "shuffled":
            return generator.permutation(tokens)[:length]
        # Like another language, this repeats itself as text does, in other tokens. Near ids are about as common.
        step = generator.integers(1, max(self.vocab_size // 8, 2))
        return (tokens[len(tokens) - length :] + step) % self.vocab_size


@dataclass(frozen=True)
class Corruptions:
    share: float  # of the tokens
    seed: int
    vocab_size: int
    foreign: Sequence[TokenFile] = ()

    def __getitem__(self, sample: int) -> Corruption | None:
        """Evenly spread over the samples, of which each loses half on average. The kinds take turns."""
        turn = int(2 * self.share * sample)
        if turn == int(2 * self.share * (sample + 1)):
            return None
        kinds: list[Any] = ["shuffled", "substituted", *self.foreign]
        return Corruption((self.seed, sample), kinds[turn % len(kinds)], self.vocab_size)
