"""Which whole examples share a sample, and which are held out."""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

from .example_files import Bundle, ExampleFile
from .sampling import MAX_HOLDOUT_TOKENS, shuffled
from .sharing import borrowed_tokens


class Bundles:
    """Some examples of a file, packed into samples.

    Only their sizes are packed, once, so all epochs are equally long. Each epoch then deals the examples of
    a size to the slots of that size anew, which gives them new neighbours. With `share`, examples that begin alike
    form a family, which is dealt as one.
    """

    def __init__(self, file: ExampleFile, examples: np.ndarray, seq_length: int, share: bool = False) -> None:
        self._file, self._examples = file, examples
        self._borrowed = borrowed_tokens(file, examples, seq_length) if share else np.zeros_like(examples)
        firsts = np.flatnonzero(self._borrowed == 0)
        sizes = np.add.reduceat(file.sizes()[examples] - self._borrowed, firsts)
        order = np.lexsort((file.groups[examples[firsts]], sizes))
        self._families, self._sizes = np.c_[firsts, np.r_[firsts[1:], len(examples)]][order], sizes[order]
        owners = best_fit(self._sizes, seq_length)
        self._slots = np.argsort(owners, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(owners).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def sample(self, number: int, epoch: str) -> Bundle:
        places: list[int] = []
        for slot in self._slots[self._starts[number] : self._starts[number + 1]].tolist():
            size = self._sizes[slot]
            first, stop = np.searchsorted(self._sizes, [size, size + 1]).tolist()
            places += range(*self._families[first + shuffled(slot - first, stop - first, f"{epoch}/{size}")])
        examples, borrowed = (tuple(x[places].tolist()) for x in (self._examples, self._borrowed))
        return Bundle(self._file, examples, borrowed, epoch if self._file.style else "")


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """A bin for each of the ascending sizes. From the largest down, each goes where it leaves the least room."""
    owners = np.empty(len(sizes), np.int64)
    rooms: list[int] = []  # the keys of `bins_with`, ascending
    bins_with: dict[int, list[int]] = {}
    count = 0
    for item in reversed(range(len(sizes))):
        size = int(sizes[item])
        place = bisect_left(rooms, size)
        if place == len(rooms):
            owner, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            owner = bins_with[room].pop()
            if not bins_with[room]:
                del bins_with[room], rooms[place]
        if room - size not in bins_with:
            insort(rooms, room - size)
        bins_with.setdefault(room - size, []).append(owner)
        owners[item] = owner
    return owners


def select_holdout_groups(files: Sequence[ExampleFile], fraction: float) -> list[np.ndarray]:
    """For each file, the hashes of its rows that are lowest: at least one, and never all."""
    selections = []
    for file in files:
        groups = np.unique(file.groups)
        file_fraction = min(fraction, MAX_HOLDOUT_TOKENS / file.sizes().sum())
        count = min(max(round(len(groups) * file_fraction), 1), len(groups) - 1) if file_fraction else 0
        selections.append(groups[:count])
    return selections


def keep_training_rows(files: Sequence[ExampleFile], selections: list[np.ndarray]) -> list[np.ndarray]:
    """The selections, reduced so that each file has a row that no file holds out."""
    holdout = np.concatenate(selections)
    for file in files:
        if np.isin(file.groups, holdout).all():
            holdout = holdout[holdout != file.groups.max()]
    return [groups[np.isin(groups, holdout)] for groups in selections]
