"""Whether training rows are multiple-choice or a classifier's, and which classes they have."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..config import DataConfig
from ..core.rows import CHATS, REPLIES
from ..errors import DataError
from .cache import cached
from .choices import has_options
from .fields import CLASS_FIELDS, LABELS, LANGUAGE_FIELDS, READING_VERSION, Columns, report_location
from .formats import listed
from .sources import Source, list_training_sources
from .tasks import Task, read_tasks, rows_of

# SNLI's marks for no agreement, and the missing values of R, pandas, SQL and spreadsheets. All are normalized.
_MISSING_LABELS = ("-1", "-", "na", "n/a", "#n/a", "<na>", "nan", "null")
_ALL_FIELDS = tuple(dict.fromkeys(LANGUAGE_FIELDS + CLASS_FIELDS))
_FIRST_ROWS = 1000
_MANY_CLASSES = 100
_MOST_UNLABELLED = 0.05  # SNLI has under 2%
_FOUND = "found.json"


def class_of(task: Task, classes: Sequence[str]) -> int | None:
    """The number of the row's class, or None if it has no label."""
    if task.label is None:
        return None
    if task.label in classes:
        return classes.index(task.label)
    label = _normalize_label(task.label)
    if len(indices := [index for index, name in enumerate(classes) if _normalize_label(name) == label]) == 1:
        return indices[0]
    if label in _MISSING_LABELS:
        return None
    raise DataError(
        f"{task.where}: the label {task.label!r:.40} is not among the classes {listed(list(classes))}. "
        "Correct the row, or train with a model.classes that has it."
    )


def _normalize_label(label: str) -> str:
    """Labels that differ only in letter case, Unicode form, whitespace or a final period are one class."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def is_labelled(data: DataConfig, cache_dir: Path) -> bool:
    """Whether every training source has labels and no answers, as far as its first rows show."""
    return all(_remembered(_has_only_labels, name, data, cache_dir) for name in list_training_sources(data))


def is_multiple_choice(data: DataConfig, cache_dir: Path) -> bool:
    return all(_remembered(has_options, name, data, cache_dir) for name in list_training_sources(data))


def find_classes(data: DataConfig, cache_dir: Path) -> list[str]:
    """The labels of the training rows, in order."""
    counts = [_remembered(_tally_labels, name, data, cache_dir) for name in list_training_sources(data)]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in (pair for source in counts for pair in source.items()):
        spellings[_normalize_label(label)][label] += count
    # A class has its most frequent spelling. In a tie, lower case sorts last.
    row_counts = {max(group, key=lambda x: (group[x], x)): group.total() for group in spellings.values()}
    missing_counts = {x: row_counts.pop(x) for x in list(row_counts) if _normalize_label(x) in _MISSING_LABELS}
    classes = sorted(row_counts)
    with suppress(ValueError):
        classes = sorted(classes, key=int)
    rows = sum(row_counts.values())
    if len(classes) < 2 or len(classes) > max(_MANY_CLASSES, rows // 2):
        raise DataError(
            f"The {rows:,} labelled rows of data.train have {len(classes):,} different label(s) besides -1 or NA, "
            "which makes no classes. Name them in model.classes, or set it to '[]' to train a language model."
        )
    for label, count in missing_counts.items():
        if count > max(_MOST_UNLABELLED * rows, 10):
            raise DataError(
                f"{count:,} rows of data.train have the label {label}, which may be a class or mean no label. Set "
                f"model.classes to '[{', '.join([label, *classes[:9]])}]' to learn it, or without the {label} to "
                "leave them out."
            )
    return classes


def labelled_texts(name: Source, data: DataConfig) -> Iterable[Task]:
    return read_tasks(name, data.columns, text_column=data.column, classify=True)


def _remembered(look: Callable[[Source, DataConfig], Any], name: Source, data: DataConfig, cache_dir: Path) -> Any:
    key = [look.__name__, READING_VERSION, sorted((data.columns or {}).items()), data.column]
    folder = cached(
        cache_dir, "labels", key, lambda new: (new / _FOUND).write_text(json.dumps(look(name, data))), [name]
    )
    return json.loads((folder / _FOUND).read_bytes())


def _has_only_labels(name: Source, data: DataConfig) -> bool:
    mapping, labelled = Columns(data.columns, data.column, fields=_ALL_FIELDS), False
    for where, row in islice(rows_of(name, mapping), _FIRST_ROWS):
        if not isinstance(row, Mapping):
            return False
        with report_location(where):
            fields = mapping.read_fields(row)
        if fields.find_filled((*REPLIES, *CHATS)):
            return False
        labelled |= bool(fields.find_filled(LABELS))
    return labelled


def _tally_labels(name: Source, data: DataConfig) -> dict[str | None, int]:
    return Counter(task.label for task in labelled_texts(name, data) if task.label is not None and task.weight)
