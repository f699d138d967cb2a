"""Tokenized examples on disk, memory-mapped.

A folder holds `tokens` (int32) and `loss` (a byte for each token), end to end, and `index`: for each example
where it ends, a hash that the examples of one row share, and its verdict. `reasoning_lengths` has each one's
`Example.reasoning_length`. `examples.json` has the fingerprint and the counts.
"""

import hashlib
import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.questions import Style
from ..errors import DataError, summary
from .prompts import Example
from .tokens import map_file

FORMAT_VERSION = 3  # also raised when the same rows would give other tokens
_DESCRIPTION = "examples.json"
_DTYPES = {
    "tokens": np.dtype("<i4"),
    "loss": np.dtype("?"),
    "index": np.dtype([("end", "<i8"), ("group", "<u8"), ("verdict", "i1")]),
    "reasoning_lengths": np.dtype("<i4"),
}


class ExampleFile:
    """Reading changes no state, so threads can share it."""

    def __init__(self, folder: Path, name: str, judged_whole: bool = False, style: Style | None = None) -> None:
        """With `judged_whole`, an example's verdict is on all its tokens, as a classifier's is.

        With a `style`, the examples are multiple-choice questions: see `choice_examples`.
        """
        self.name, self.judged_whole, self.style = name, judged_whole, style
        try:
            description = json.loads((folder / _DESCRIPTION).read_bytes())
            self.fingerprint: str = description["fingerprint"]
            self.counts: dict[str, Any] = description["counts"]
            arrays = {
                part: np.frombuffer(map_file(folder / part), _DTYPES[part], length)
                for part, length in description["lengths"].items()
            }
            self._tokens, self._loss, index = arrays["tokens"], arrays["loss"], arrays["index"]
        except (OSError, ValueError, KeyError) as error:
            raise DataError(f"Cannot read the cached {folder} ({summary(error)}). Delete that folder.") from error
        self._ends, self.groups, self.verdicts = index["end"], index["group"], index["verdict"]
        self.reasoning_lengths = arrays.get("reasoning_lengths", np.broadcast_to(0, len(index)))  # absent in version 2

    def __len__(self) -> int:
        return len(self._ends)

    def sizes(self) -> np.ndarray:
        """The positions that each example takes in a sample. Its last token is only a label, and takes none."""
        return np.diff(self._ends, prepend=0) - 1

    def read(self, example: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and which of them carry loss."""
        part = slice(self._ends[example - 1] if example else 0, self._ends[example])
        return self._tokens[part].astype(np.int64), self._loss[part]


class Bundle(NamedTuple):
    """The examples that share a sample."""

    file: ExampleFile
    examples: tuple[int, ...]
    borrowed: tuple[int, ...] = ()  # see `sharing.borrowed_tokens`; empty if none are
    epoch: str = ""  # decides the order of multiple-choice options


def write_examples(folder: Path, batches: Iterable[list[list[Example]]]) -> dict[str, Any]:
    """Write batches of groups of examples. Returns what `describe` needs."""
    digests = {part: hashlib.sha256() for part in _DTYPES}
    lengths = dict.fromkeys(_DTYPES, 0)
    for groups in batches:
        examples = list(chain.from_iterable(groups))
        index = np.empty(len(examples), _DTYPES["index"])
        index["end"] = lengths["tokens"] + np.cumsum([len(example.ids) for example in examples])
        index["group"] = np.repeat(np.fromiter(map(_hash, groups), np.uint64), np.fromiter(map(len, groups), int))
        index["verdict"] = [example.verdict for example in examples]
        arrays = {
            "tokens": np.fromiter(chain.from_iterable(example.ids for example in examples), _DTYPES["tokens"]),
            "loss": np.fromiter(chain.from_iterable(example.loss for example in examples), _DTYPES["loss"]),
            "index": index,
            "reasoning_lengths": np.array([x.reasoning_length for x in examples], _DTYPES["reasoning_lengths"]),
        }
        for part, array in arrays.items():
            with open(folder / part, "ab") as stream:
                stream.write(array.tobytes())
            digests[part].update(array.tobytes())
            lengths[part] += len(array)
    del digests["reasoning_lengths"]  # the tokens determine these
    fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest()
    return {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "lengths": lengths}


def describe(folder: Path, written: dict[str, Any], counts: dict[str, Any]) -> None:
    (folder / _DESCRIPTION).write_text(json.dumps(written | {"counts": counts}, indent=2) + "\n")


def _hash(group: list[Example]) -> int:
    """Of the content, so that a row and its duplicates are held out together, wherever they are in the file."""
    tokens = np.array(group[0].ids, _DTYPES["tokens"])
    return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest())
