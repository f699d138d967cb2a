"""Infer a file's data set split from its path, as in `train-00000.parquet`, `wiki_val.jsonl` or `test/a.txt`."""

import os
import re
from functools import lru_cache
from typing import Literal

type Split = Literal["train", "validation", "test"]
# An `incidental` path has a held-out keyword that does not denote a split, as in `blood_test.txt`.
type Label = Split | Literal["ambiguous", "incidental"] | None
type Words = tuple[str, ...]

HELD_OUT_SPLITS = ("validation", "test")
_SPLIT_KEYWORDS: dict[Split, str] = {
    "train": "train training pretrain pretraining",
    "validation": "validation validate valid val dev eval evaluation",
    "test": "test testing heldout holdout calibration ood",
}
_GENERIC_WORDS = ("data", "dataset", "set", "split", "of")  # `of` as in `00001-of-00008`
_SPLIT_BY_WORD = {
    keyword + suffix: split
    for split, keywords in _SPLIT_KEYWORDS.items()
    for keyword in keywords.split()
    for suffix in ("", "s", *_GENERIC_WORDS)
}
_PROSE_SUFFIXES = (".txt", ".text", ".md", ".rst")
_EXTENSIONS = re.compile(r"\.\w+(\.(gz|gzip|bz2|xz|zst|zstd))?$", re.IGNORECASE)
_WORD = re.compile(r"(?i:h[eo]ld[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def infer_splits(files: list[str]) -> dict[str, Label]:
    """The label of each file. None has a held-out split unless another file remains to train on."""
    paths = list(map(os.path.abspath, files))
    root = os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))])
    components = [
        tuple(map(_extract_words, _EXTENSIONS.sub("", path.removeprefix(root)).split(os.sep))) for path in paths
    ]
    words = [sum(parts, ()) for parts in components]
    has_keyword = [any(_SPLIT_BY_WORD.get(word) in HELD_OUT_SPLITS for word in path_words) for path_words in words]
    if not any(has_keyword):
        return dict.fromkeys(files)

    common_words = set(os.path.commonprefix(words))  # noqa: RUF071 (these are tuples of words)
    labels = [_infer_label(parts, common_words) for parts in components]
    other_words = [frozenset(word for word in path_words if word not in _SPLIT_BY_WORD) for path_words in words]
    training_words = {key for key, label in zip(other_words, labels, strict=True) if label in ("train", None)}
    has_training_split = "train" in labels
    has_titles = not has_training_split or labels.count(None) > len(labels) / 2
    is_training_root = not has_training_split and os.path.basename(root).lower() == "train"
    for index, file in enumerate(files):
        exact_label = _infer_exact_split(components[index])
        is_training_name = labels[index] == "train"  # as in `train_test_split/a_train.jsonl`
        if labels[index] in HELD_OUT_SPLITS and other_words[index] in training_words:
            continue  # `wiki_test.txt` beside `wiki_train.txt` or `wiki.txt`
        if exact_label:
            labels[index] = exact_label
        elif is_training_root or (has_titles and file.lower().endswith(_PROSE_SUFFIXES)):
            labels[index] = None
        elif labels[index] and not has_training_split:
            labels[index] = "ambiguous"
        if labels[index] in ("train", None) and has_keyword[index] and not is_training_name:
            labels[index] = "incidental"
    if not {"train", "incidental", None} & set(labels):
        return dict.fromkeys(files, "incidental")
    return dict(zip(files, labels, strict=True))


def _infer_label(components: tuple[Words, ...], common_words: set[str]) -> Label:
    """The last keyword of the deepest component that has one decides, as in `training_data_val`."""
    if (exact_split := _infer_exact_split(components)) in HELD_OUT_SPLITS:
        return exact_split
    for words in reversed(components):
        if keywords := [word for word in words if word in _SPLIT_BY_WORD]:
            split = _SPLIT_BY_WORD[keywords[-1]]
            has_conflict = any(_SPLIT_BY_WORD[word] != "train" for word in set(keywords) - common_words)
            return "ambiguous" if split == "train" and has_conflict else split
    return None


def _infer_exact_split(components: tuple[Words, ...]) -> Split | None:
    """From the deepest component whose only word is a keyword."""
    splits = (_SPLIT_BY_WORD.get(words[0]) for words in reversed(components) if len(words) == 1)
    return next(filter(None, splits), None)


@lru_cache(maxsize=1024)
def _extract_words(name: str) -> Words:
    words = (re.sub("[-_ ]", "", word.lower()) for word in _WORD.findall(name))
    return tuple(word for word in words if word not in _GENERIC_WORDS)
