"""Megatron's token files, read and written with numpy alone: importing megatron takes seconds.

PREFIX.bin is the tokens, end to end. PREFIX.idx is a header, each sequence's length (int32), each
sequence's byte offset (int64), and the sequence at which each document begins, with one past the last.
"""

import ctypes
import hashlib
import mmap
import os
import struct
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..errors import DataError, summary

_MAGIC = b"MMIDIDX\x00\x00"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Megatron's codes; 6 and 7 are floats
_INDEX_BLOCK = 1 << 16
_WINDOW_COUNT = 8
_FINGERPRINT_ITEMS = 1 << 15
_LEGACY_WINDOW_COUNT = 256
_LEGACY_FINGERPRINT_TOKENS = 1 << 22

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class TokenFile:
    """A memory-mapped stream of tokens. Reading changes no state, so threads can share it."""

    document_prefix: Sequence[int] = ()  # see `PrefixedTokenFile`

    def __init__(self, prefix: str | Path, name: str | None = None, recorded_checksum: str | None = None) -> None:
        self.name, self.recorded_checksum = name or str(prefix), recorded_checksum
        self.paths = list_token_paths(prefix)
        try:
            self._map(*self.paths)
        except OSError as error:
            raise DataError(
                f"Cannot read {error.filename} ({summary(error)}). Token files need both .bin and .idx."
            ) from error

    def _map(self, data: Path, index: Path) -> None:
        with index.open("rb") as stream:
            header = stream.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
        magic, version, code, sequences, boundaries = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, _VERSION):
            raise DataError(f"{index} is not a Megatron token index. Make one with `credal prepare`.")
        if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise DataError(f"{index} is truncated. Copy or prepare it again.")
        if code not in _DTYPES:
            raise DataError(f"{data} does not hold integers. Write it again with an integer dtype.")
        dtype = np.dtype(_DTYPES[code])

        raw = map_file(index)
        lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
        self._offsets = np.frombuffer(raw, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._documents = np.frombuffer(raw, "<i8", boundaries, _HEADER.size + 12 * sequences)

        expected = int(self._offsets[-1]) + int(lengths[-1]) * dtype.itemsize if sequences else 0
        if (size := data.stat().st_size) != expected:
            raise DataError(
                f"{data} has {size:,} bytes where its index describes {expected:,}: it is truncated, or "
                "belongs to another index. Copy or prepare both again."
            )
        if not expected:
            raise DataError(f"{data} holds no tokens. Prepare it again from a source that has text.")
        self._tokens = map_file(data).view(dtype)
        self.document_count = max(boundaries - 1, 1)

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the offsets from `start`, strictly inside the range, at which a document begins."""
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"tokens {start}:{stop} are outside {self.name}, which has {len(self)}")
        width = self._tokens.itemsize
        # The format leaves these arrays unaligned, and np.searchsorted would copy them whole to align them.
        first = bisect_right(self._offsets, start * width)
        last = bisect_left(self._offsets, stop * width)
        openers = self._documents[bisect_left(self._documents, first) : bisect_left(self._documents, last)]
        begins = self._offsets[first:last][openers - first] // width - start
        return self._tokens[start:stop].astype(np.int64), np.unique(begins)  # empty documents repeat offsets

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the content, in a time that does not depend on its size. `checksums` detects smaller edits."""
        return f"{self._sampled_digest}:{self.recorded_checksum or ''}"

    def adopt_fingerprint(self, candidates: Iterable[str]) -> None:
        """Use the first stored fingerprint that describes this content, with or without a recorded checksum."""
        self.fingerprint = next(filter(self._matches_fingerprint, candidates), self.fingerprint)

    def _matches_fingerprint(self, stored: str) -> bool:
        digest, separator, checksum = stored.partition(":")
        if not separator:  # version 0.1.0 stored it
            return digest == self._legacy_digest
        return digest == self._sampled_digest and len({checksum, self.recorded_checksum} - {"", None}) <= 1

    @cached_property
    def _sampled_digest(self) -> str:
        digest = hashlib.sha256(f"{len(self)} {len(self._documents)}".encode())
        for array in (self._tokens, self._offsets, self._documents):
            for start, stop in _list_windows(len(array), _FINGERPRINT_ITEMS, _WINDOW_COUNT):
                digest.update(array[start:stop].tobytes())
        return digest.hexdigest()

    @cached_property
    def _legacy_digest(self) -> str:
        digest = hashlib.sha256(f"{len(self)} {len(self._documents)}".encode())
        for start, stop in _list_windows(len(self), _LEGACY_FINGERPRINT_TOKENS, _LEGACY_WINDOW_COUNT):
            for array in self.read(max(start - 1, 0), stop):  # one back, to see a document begin at `start`
                digest.update(array.tobytes())
        return digest.hexdigest()

    def id_range(self, limit: int) -> tuple[int, int]:
        """The lowest and highest id, among about `limit` tokens if the file has more."""
        windows = [self._tokens[start:stop] for start, stop in _list_windows(len(self), limit, _WINDOW_COUNT)]
        return min(int(window.min()) for window in windows), max(int(window.max()) for window in windows)

    def get_document_start(self, document_index: int) -> int:
        """The index of its first token. Past the last document, the number of tokens."""
        if document_index == 0:
            return 0
        if document_index >= self.document_count or self._documents[document_index] >= len(self._offsets):
            return len(self)
        return int(self._offsets[self._documents[document_index]]) // self._tokens.itemsize


class PrefixedTokenFile:
    """A view of a token file in which every document begins with `document_prefix`, such as BOS."""

    def __init__(self, file: TokenFile, document_prefix: list[int]) -> None:
        self.name, self.document_prefix, self._file = file.name, document_prefix, file
        self._inserted_count = 0 if self._is_prefix_stored() else len(document_prefix)

    def _is_prefix_stored(self) -> bool:
        """Megatron's preprocessing stores BOS if the tokenizer adds it. Most of a sample of documents decide."""
        file, prefix = self._file, self.document_prefix
        starts = {file.get_document_start(i * file.document_count // _WINDOW_COUNT) for i in range(_WINDOW_COUNT)}
        heads = [file.read(start, min(start + len(prefix), len(file)))[0].tolist() for start in starts]
        return 2 * heads.count(prefix) > len(heads)

    def __len__(self) -> int:
        return self._get_document_start(self._file.document_count)

    def _get_document_start(self, document_index: int) -> int:
        return self._file.get_document_start(document_index) + document_index * self._inserted_count

    def _locate(self, position: int) -> tuple[int, int]:
        """The document at `position` of the view, and the number of stored tokens before that position."""
        documents = range(self._file.document_count + 1)
        index = bisect_right(documents, position, key=self._get_document_start) - 1
        return index, max(position - (index + 1) * self._inserted_count, self._file.get_document_start(index))

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """As `TokenFile.read`. The model sees nothing before `start`, so the prefix replaces the first tokens too."""
        ids, begins = self._read_with_insertions(start, stop) if self._inserted_count else self._file.read(start, stop)
        replaced_count = min(len(self.document_prefix), len(ids), *begins[:1])
        ids[:replaced_count] = self.document_prefix[:replaced_count]
        return ids, begins

    def _read_with_insertions(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        (first_index, stored_start), (last_index, stored_stop) = self._locate(start), self._locate(stop)
        begins = np.array([self._get_document_start(i) - start for i in range(first_index, last_index + 1)])
        ids = np.empty(stop - start, np.int64)
        is_stored = np.ones(stop - start, bool)
        for offset, token in enumerate(self.document_prefix):
            positions = begins + offset
            positions = positions[(positions >= 0) & (positions < len(ids))]
            ids[positions], is_stored[positions] = token, False
        ids[is_stored] = self._file.read(stored_start, stored_stop)[0]
        return ids, begins[(begins > 0) & (begins < len(ids))]


type TokenStream = TokenFile | PrefixedTokenFile


def _list_windows(length: int, limit: int, window_count: int) -> Iterator[tuple[int, int]]:
    """Evenly spaced ranges, from the first item to the last, that cover an array of up to `limit` items."""
    width = -(-min(length, limit) // window_count)
    for window in range(window_count):
        start = (length - width) * window // (window_count - 1)
        yield start, start + width


def list_token_paths(prefix: str | Path) -> tuple[Path, ...]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def map_file(path: Path) -> np.ndarray:
    """The file's bytes, read-only. `mmap.mmap` would keep a file descriptor open: `trackfd` needs Python 3.13."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        if not size:
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    buffer = (ctypes.c_char * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False  # a reader thread may outlive `atexit`
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)


def write_tokens(prefix: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]], vocab_size: int) -> tuple[int, int]:
    """Write batches of (tokens end to end, document lengths). Returns the counts of documents and tokens."""
    code = 8 if vocab_size <= 1 << 16 else 4
    dtype = np.dtype(_DTYPES[code])
    documents = tokens = 0
    with open(f"{prefix}.bin", "wb") as data, open(f"{prefix}.idx", "w+b") as index:
        index.seek(_HEADER.size)
        for ids, lengths in batches:
            data.write(ids.astype(dtype).tobytes())
            index.write(lengths.astype("<i4").tobytes())
            documents += len(lengths)
            tokens += len(ids)

        # The lengths are read back in blocks, so that nothing is kept for each document.
        offset = 0
        for first in range(0, documents, _INDEX_BLOCK):
            index.seek(_HEADER.size + 4 * first)
            block = np.frombuffer(index.read(4 * min(_INDEX_BLOCK, documents - first)), "<i4")
            sizes = block.astype("<i8") * dtype.itemsize
            index.seek(_HEADER.size + 4 * documents + 8 * first)
            index.write((offset + sizes.cumsum() - sizes).tobytes())
            offset += int(sizes.sum())
        for first in range(0, documents + 1, _INDEX_BLOCK):
            index.write(np.arange(first, min(first + _INDEX_BLOCK, documents + 1), dtype="<i8").tobytes())

        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, _VERSION, code, documents, documents + 1))
    return documents, tokens
