"""Which tokens make sample number i: a pure function of the seed and i, in constant memory.

So a run's place in the data is one integer, and every layout draws the same global batches.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from ..config import Config
from ..errors import DataError
from .corpus import Corpus
from .corruption import Corruption, Corruptions
from .example_files import Bundle
from .sources import list_training_weights
from .tokens import PrefixedTokenFile, TokenFile, TokenStream

MAX_HOLDOUT_TOKENS = 2**24
_BLEND_PERIOD = 2**20  # samples after which the pattern of sources repeats
_FEISTEL_ROUNDS = 6


class Span(NamedTuple):
    """A range of a token file. A sample's has one token more than its length: the last label."""

    file: TokenStream
    start: int
    stop: int
    corruption: Corruption | None = None

    def samples(self, seq_length: int) -> int:
        return (self.stop - self.start - 1) // seq_length

    def has_label(self) -> bool:
        """Whether any token is followed by another of its own document."""
        ids, begins = self.file.read(self.start, self.stop)
        return len(ids) - 1 > len(begins)


type Sample = Span | Bundle
type Order = Callable[[int], tuple[int, str]]  # from the count of samples drawn to the arguments of `Source.sample`


class Source(Protocol):
    """The samples of one epoch, which may be cut or packed differently in each."""

    def __len__(self) -> int: ...

    def sample(self, number: int, epoch: str) -> Sample: ...


@dataclass
class Samples:
    train: "TrainingSamples"
    validation: Sequence[Sample]


def plan_samples(corpus: Corpus, config: Config) -> Samples:
    length, batch = config.train.seq_length, config.train.global_batch_size
    prefix = corpus.tokenizer.prefix if corpus.tokenizer and config.data.add_bos else []
    train = [_create_full_span(file, prefix) for file in corpus.train]
    validation = [_create_full_span(file, prefix) for file in corpus.validation]
    if not validation and config.data.holdout:
        held = [min(int(span.stop * config.data.holdout), MAX_HOLDOUT_TOKENS) for span in train]
        validation = [Span(span.file, span.stop - n, span.stop) for span, n in zip(train, held, strict=True)]
        train = [Span(span.file, 0, span.stop - n) for span, n in zip(train, held, strict=True)]

    for span in train:
        if span.samples(length) < 1:
            raise DataError(
                f"too little data: {span.file.name} has {span.stop:,} training tokens, and one sample needs "
                f"{length + 1:,}: add text or lower train.seq_length"
            )
    if (available := sum(span.samples(length) for span in train)) < batch:
        raise DataError(
            f"too little data: data.train makes {available} sample(s) of {length:,} tokens, and one step needs "
            f"{batch}: add text, or lower train.seq_length or train.global_batch_size"
        )
    windows = _validation_samples(validation, length, config.train.validation_samples)
    if corpus.validation and not any(span.has_label() for span in windows):
        raise DataError("too little data: no document in data.validation is longer than one token: add text")
    sources = [Windows(span, length) for span in train]
    corruptions = None
    if "contrast" in config.objective.terms:
        corruptions = Corruptions(config.objective.corrupted, config.run.seed, corpus.vocab_size, corpus.foreign)
    return Samples(TrainingSamples(sources, list_training_weights(config.data), config.run.seed, corruptions), windows)


def _create_full_span(file: TokenFile, document_prefix: list[int]) -> Span:
    stream = PrefixedTokenFile(file, document_prefix) if document_prefix else file
    return Span(stream, 0, len(stream))


@dataclass(frozen=True)
class Windows:
    span: Span
    seq_length: int

    def __len__(self) -> int:
        return self.span.samples(self.seq_length)

    def sample(self, number: int, epoch: str) -> Span:
        # The tokens that do not fill a window are left out at a different place in each epoch.
        slack = (self.span.stop - self.span.start - 1) % self.seq_length
        start = self.span.start + _hash(epoch) % (slack + 1) + number * self.seq_length
        return Span(self.span.file, start, start + self.seq_length + 1)


class TrainingSamples:
    """An endless blend of sources. Every epoch of a source visits its samples once, in a new order."""

    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[float] | None,
        seed: int,
        corruptions: Corruptions | None = None,
    ) -> None:
        self.sources, self._corruptions = sources, corruptions
        self.orders: list[Order] = [partial(locate_sample, f"{seed}/{i}", len(x)) for i, x in enumerate(sources)]
        self.per_epoch = sum(map(len, sources))
        shares = np.array(weights or [len(source) for source in sources], dtype=np.float64)
        # Without weights, a period of exactly one epoch lets all sources end their epochs together.
        period = _BLEND_PERIOD if weights else min(self.per_epoch, _BLEND_PERIOD)
        self._counts = np.maximum(np.rint(shares / shares.sum() * period), 1).astype(np.int64)
        # A source's turns are spread evenly over the period.
        turns = np.concatenate([np.arange(count) for count in self._counts])
        owners = np.repeat(np.arange(len(sources)), self._counts)
        order = np.argsort((turns + 0.5) / self._counts[owners], kind="stable")
        self._turns, self._owners = turns[order], owners[order]

    def __getitem__(self, index: int) -> Sample:
        period, place = divmod(index, len(self._owners))
        owner = int(self._owners[place])
        drawn_count = period * int(self._counts[owner]) + int(self._turns[place])
        sample = self.sources[owner].sample(*self.orders[owner](drawn_count))
        if self._corruptions and isinstance(sample, Span):
            return sample._replace(corruption=self._corruptions[index])
        return sample

    def count_by_source(self, sample_count: int) -> list[int]:
        """How many of the first `sample_count` samples come from each source."""
        period_count, remainder = divmod(sample_count, len(self._owners))
        remainder_counts = np.bincount(self._owners[:remainder], minlength=len(self._counts))
        return (period_count * self._counts + remainder_counts).tolist()


def locate_sample(key_prefix: str, size: int, count: int) -> tuple[int, str]:
    """The default `Order`: a new permutation in each epoch."""
    epoch, turn = divmod(count, size)
    key = f"{key_prefix}/{epoch}"
    return shuffled(turn, size, key), key


def shuffled(index: int, size: int, key: str) -> int:
    """Entry `index` of a random permutation of range(size), by a Feistel network with cycle walking."""
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for step in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ _hash(f"{key}/{step}/{right}") % (1 << bits)
        index = left << bits | right
        if index < size:
            return index


def build_permutation(size: int, key: str) -> np.ndarray:
    """`shuffled` for every index in range(size)."""
    bits = (size.bit_length() + 1) // 2
    tables = [
        np.array([_hash(f"{key}/{step}/{right}") % (1 << bits) for right in range(1 << bits)], np.int32)
        for step in range(_FEISTEL_ROUNDS)
    ]
    permutation, pending = np.arange(size, dtype=np.int32), np.arange(size, dtype=np.int32)
    while len(pending):
        left, right = np.divmod(permutation[pending], 1 << bits)
        for table in tables:
            left, right = right, left ^ table[right]
        permutation[pending] = left << bits | right
        pending = pending[permutation[pending] >= size]
    return permutation


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def evenly_spaced(counts: Sequence[int], most: int) -> Iterator[tuple[int, int]]:
    """The source and the number in it of every sample, or of `most` of them."""
    ends = np.cumsum([0, *counts])
    total = int(ends[-1])
    for i in range(min(total, most)):
        index = i * total // min(total, most)
        source = int(np.searchsorted(ends, index, "right")) - 1
        yield source, index - int(ends[source])


def _validation_samples(sources: Sequence[Span], seq_length: int, most: int) -> list[Span]:
    """A short last window counts too."""
    starts = [range(span.start, span.stop - 1, seq_length) for span in sources]
    samples = []
    for source, number in evenly_spaced([len(each) for each in starts], most):
        span, start = sources[source], starts[source][number]
        samples.append(Span(span.file, start, min(start + seq_length + 1, span.stop)))
    return samples
