"""Labelled texts as examples.

A class is taught as a language model's next token would be, at one position: the EOS that ends the text.
"""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..config import DataConfig, ObjectiveConfig
from .cache import cached
from .choices import read_choices
from .classes import class_of, labelled_texts
from .corruption import FAMILIAR, NO_VERDICT, UNFAMILIAR
from .fields import READING_VERSION
from .prompts import Example
from .sources import list_training_sources
from .tasks import Task
from .tokenizer import Tokenizer, load_tokenizer
from .vocabulary import SCAN_CHARS, train_tokenizer


def encode_texts(tasks: Sequence[Task], tokenizer: Tokenizer) -> list[list[int]]:
    """What a classifier reads: the prefix, and then the text, or each of a pair, with an EOS after it."""
    parts = iter(tokenizer.encode([text for task in tasks for text in task.texts]))
    return [
        tokenizer.prefix + [token for _ in task.texts for token in (*next(parts), tokenizer.eos_id)] for task in tasks
    ]


def teach_classes(
    tasks: Sequence[Task], tokenizer: Tokenizer, classes: Sequence[str], objective: ObjectiveConfig
) -> list[list[Example]]:
    """Each row's example and, for `contrast`, sometimes a corrupted copy that has only a verdict to learn."""
    contrast, encoded = "contrast" in objective.terms, encode_texts(tasks, tokenizer)
    taught = []
    for row, (task, ids) in enumerate(zip(tasks, encoded, strict=True)):
        label, unlabelled = class_of(task, classes), [False] * len(ids)
        assert label is not None
        taught.append([Example([*ids, label], [*unlabelled, True], FAMILIAR if contrast else NO_VERDICT)])
        if contrast and (copy := _corrupt(ids, encoded[row - 1], tokenizer, objective.corrupted)) != ids:
            taught[-1].append(Example([*copy, 0], [*unlabelled, False], UNFAMILIAR))
    return taught


def _corrupt(ids: list[int], other: list[int], tokenizer: Tokenizer, share: float) -> list[int]:
    """For that share of the rows, the text shuffled, or spliced from its own and another row's tokens.

    The special tokens stay where they are, so that neither they nor the length give the verdict away.
    """
    tokens, foreign, start = np.array(ids), np.array(other), len(tokenizer.prefix)
    generator = np.random.default_rng(zlib.crc32(tokens.astype("<i4").tobytes()))
    if generator.random() >= share:
        return ids
    places = start + np.flatnonzero(tokens[start:] != tokenizer.eos_id)
    pool = tokens[places]
    if generator.random() < 0.5:
        pool = np.append(pool, foreign[start:][foreign[start:] != tokenizer.eos_id])
    tokens[places] = generator.permutation(pool)[: len(places)]
    return tokens.tolist()


def tokenizer_for_rows(data: DataConfig, vocab_size: int | None, cache_dir: Path, choices: bool = False) -> Tokenizer:
    """One trained on the texts or questions of data.train, for a model that starts from random weights."""
    sources = list_training_sources(data)

    def build(folder: Path) -> None:
        files = [folder / f"{number}.jsonl" for number in range(len(sources))]
        for source, file in zip(sources, files, strict=True):
            with file.open("w") as stream:
                for task in read_choices(source, data.columns) if choices else labelled_texts(source, data):
                    stream.writelines(json.dumps({"text": text}) + "\n" for text in task.texts + task.options)
                    if stream.tell() > SCAN_CHARS // len(sources):
                        break
        train_tokenizer([[str(file)] for file in files], "text", vocab_size).save(folder)
        for file in files:
            file.unlink()

    key = [READING_VERSION, sorted((data.columns or {}).items()), data.column, vocab_size]
    key += ["choices"] * choices
    return load_tokenizer(cached(cache_dir, "tokenizer", key, build, sources))
