"""Each source's read position, from which a new run goes on to the samples that earlier runs did not train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .sampling import Order, Source, Windows, build_permutation, locate_sample, shuffled

MAX_SORTED_SAMPLES = 2**24  # in a source's epoch; sorting takes about 30 bytes for each


@dataclass(frozen=True)
class Cursor:
    """`sample_count` samples of one epoch of a source have been read."""

    fingerprint: str
    epoch_size: int
    seq_length: int
    token_count: int | None  # None for fine-tuning examples
    key: str  # of this epoch's permutation
    epoch: int = 0
    sample_count: int = 0
    # Unfinished epochs with other sample boundaries. This epoch begins with the samples that overlap those least.
    history: tuple["Cursor", ...] = ()

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Cursor":
        return replace(cls(**content), history=tuple(map(cls.from_json, content["history"])))

    def advance(self, sample_count: int, key_prefix: str) -> "Cursor":
        """The position after `build_order` has given `sample_count` samples."""
        if self.sample_count + sample_count < self.epoch_size:
            return replace(self, sample_count=self.sample_count + sample_count)
        epoch_count, remainder = divmod(max(sample_count, self.epoch_size), self.epoch_size)
        epoch = self.epoch + epoch_count
        return replace(self, key=f"{key_prefix}/{epoch}", epoch=epoch, sample_count=remainder, history=())


def create_cursors(
    sources: Sequence[Source], fingerprints: Sequence[str], seed: int, seq_length: int, previous: Sequence[Cursor]
) -> list[Cursor]:
    """A cursor for each source, followed by those in `previous` that belong to no source."""
    unmatched, cursors = list(previous), []
    for index, (source, fingerprint) in enumerate(zip(sources, fingerprints, strict=True)):
        token_count = source.span.stop if isinstance(source, Windows) else None
        cursor = Cursor(fingerprint, len(source), seq_length, token_count, f"{seed}/{index}/0")
        if match := next((x for x in unmatched if x.fingerprint == fingerprint), None):
            unmatched.remove(match)
            cursor = _continue_cursor(match, cursor, f"{seed}/{index}")
        cursors.append(cursor)
    return cursors + unmatched


def _continue_cursor(previous: Cursor, initial: Cursor, key_prefix: str) -> Cursor:
    if previous.sample_count == 0 and not previous.history:
        return replace(initial, key=f"{key_prefix}/{previous.epoch}", epoch=previous.epoch)
    if all(getattr(previous, name) == getattr(initial, name) for name in ("epoch_size", "seq_length", "token_count")):
        return previous
    history = (*previous.history, replace(previous, history=()))
    is_sortable = all(x.token_count and x.epoch_size <= MAX_SORTED_SAMPLES for x in (initial, previous))
    epoch = previous.epoch + 1
    return replace(initial, key=f"{key_prefix}/{epoch}", epoch=epoch, history=history if is_sortable else ())


def build_order(cursor: Cursor, source: Source, key_prefix: str) -> Order:
    """The first epoch has every sample once, the unread ones first. Later ones are as in any run."""
    size = cursor.epoch_size
    unread_count = size - cursor.sample_count
    sorted_numbers = _sort_by_overlap(cursor, source) if cursor.history and isinstance(source, Windows) else None

    def locate(count: int) -> tuple[int, str]:
        if count >= size:
            return locate_sample(key_prefix, size, cursor.epoch * size + count)
        if count < unread_count:
            index = cursor.sample_count + count
        else:
            index = shuffled(count - unread_count, cursor.sample_count, f"{cursor.key}/again")
        return shuffled(index, size, cursor.key) if sorted_numbers is None else int(sorted_numbers[index]), cursor.key

    return locate


def _sort_by_overlap(cursor: Cursor, source: Windows) -> np.ndarray:
    """The epoch's sample numbers, by how many of their tokens were read in `cursor.history`."""
    # For each earlier epoch, its sample boundaries and the count of tokens read before each.
    read_totals: list[tuple[np.ndarray, np.ndarray]] = []
    for current in (*cursor.history, cursor):
        assert current.token_count is not None
        windows = Windows(source.span._replace(stop=current.token_count), current.seq_length)
        boundaries = windows.sample(0, current.key).start + current.seq_length * np.arange(current.epoch_size + 1)
        overlaps = np.zeros(current.epoch_size)
        for earlier_boundaries, totals in read_totals:
            overlaps += np.diff(np.interp(boundaries, earlier_boundaries, totals))
        numbers = build_permutation(current.epoch_size, current.key)
        numbers = numbers[np.argsort(overlaps[numbers], kind="stable")]
        read_counts = np.bincount(numbers[: current.sample_count] + 1, minlength=len(boundaries))
        read_totals.append((boundaries, current.seq_length * read_counts.cumsum()))
    return numbers
