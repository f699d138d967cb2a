"""Each row with its references. All that can be refused is refused here, before any weight is read."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...data.tasks import Task
from ...errors import ConfigError, DataError
from ..export import Encoded, Export
from .rows import Rows
from .settings import TRAINING_REFERENCES, Settings

MOST_ROWS = 100_000
POOL = 10_000  # training references are drawn from this many rows, the first


class Case(NamedTuple):
    row: Encoded
    references: list[Encoded]  # none for the zero reference


def settle(settings: Settings, export: Export) -> Settings:
    """With the quantity chosen."""
    offered = {"width": export.has_width, "vacuity": export.config.has_vacuity}
    has = [quantity for quantity in offered if offered[quantity]]
    if not has:
        raise ConfigError(f"{export.folder} is a softmax model, which has no vacuity or width to explain.")
    if settings.quantity and settings.quantity not in has:
        raise ConfigError(f"{export.folder} has no {settings.quantity}. Leave out --quantity, to explain its {has[0]}.")
    return replace(settings, quantity=settings.quantity or has[0])


def make_cases(rows: Rows, tasks: Iterable[Task], references: Iterable[Task], settings: Settings) -> list[Case]:
    asked = list(islice(tasks, MOST_ROWS + 1))
    if len(asked) > MOST_ROWS:
        raise DataError(f"There are more than {MOST_ROWS:,} rows, and each takes hundreds of passes. Give fewer.")
    encoded = list(map(rows.encode, asked))
    if settings.reference == "pair":
        return _paired(encoded, list(map(rows.encode, islice(references, len(asked) + 1))))
    if settings.reference == "training":
        pool = [row for row in map(rows.encode, islice(references, POOL)) if not row.skipped]
        return [Case(row, [] if row.skipped else _drawn(row, pool, settings)) for row in encoded]
    return [Case(row, []) for row in encoded]


def generator(row: Encoded, seed: int, purpose: str) -> np.random.Generator:
    """A row gets the same draws wherever it is in a file, and so after resuming too."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *row.ids])


def _paired(rows: list[Encoded], partners: list[Encoded]) -> list[Case]:
    if len(partners) != len(rows):
        found = "more" if len(partners) > len(rows) else f"{len(partners):,}"
        raise DataError(f"--reference pair needs a reference for each of {len(rows):,} rows, and there are {found}.")
    for row, partner in zip(rows, partners, strict=True):
        if not row.skipped and (fault := partner.skipped or _misfit(row, partner)):
            raise DataError(f"{partner.task.where} cannot be the reference of {row.task.where}: {fault}. Fix the row.")
    return [Case(row, [partner]) for row, partner in zip(rows, partners, strict=True)]


def _drawn(row: Encoded, pool: list[Encoded], settings: Settings) -> list[Encoded]:
    count = settings.references or TRAINING_REFERENCES
    shuffled = (pool[i] for i in generator(row, settings.seed, "references").permutation(len(pool)))
    drawn = list(islice((other for other in shuffled if other.ids != row.ids and not _misfit(row, other)), count))
    if len(drawn) < (settings.references or 1):
        raise DataError(
            f"{row.task.where}: --reference-data has {len(drawn)} other rows of its kind that fit the model, and "
            f"{settings.references or 1} are needed. Give more, or lower --references."
        )
    return drawn


def _misfit(row: Encoded, reference: Encoded) -> str | None:
    """Why the row's quantity means nothing for the reference."""
    if row.task.is_text != reference.task.is_text:
        return "one is plain text, and the other a question"
    if len(row.task.options) != len(reference.task.options):
        return f"it has {len(reference.task.options)} options, and not {len(row.task.options)}"
    return None
