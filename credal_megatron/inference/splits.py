"""Dividing rows so that a group of related ones is never on both sides."""

import numpy as np

FOLDS = 5


def shuffled(groups: np.ndarray, seed: int) -> np.ndarray:
    """The same groups, numbered from 0 in a random order."""
    names, numbers = np.unique(groups, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(names))[numbers]


def folds(groups: np.ndarray) -> list[np.ndarray]:
    """Masks of the rows to hold out in turn. It takes two groups."""
    fold = shuffled(groups, 0) % FOLDS
    return [fold == number for number in np.unique(fold)]
