"""Stream the documents or rows of local and Hub files, exactly as they are written."""

__lazy_modules__ = ["datasets.utils.file_utils", "pyarrow"]

import bz2
import gzip
import io
import lzma
import os
import re
import reprlib
import shutil
import tempfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import IO, Any, override

import pyarrow
from datasets.utils.file_utils import xopen

from ..errors import DataError, summary
from . import formats
from .formats import NOT_UTF8, BrokenRow, Rows, Wanted
from .sources import HUB, extensions

MAX_DOCUMENT_CHARS = 1 << 22  # a longer document is cut: a tokenizer needs about 100 bytes a character
MAX_FIELD_CHARS = 1 << 23  # for a row that is read whole, which cannot be cut

_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')


class Documents:
    """The non-empty documents of some files, in order. The counters follow the iteration."""

    def __init__(self, files: list[str], column: str, legacy: bool = False) -> None:
        """With `legacy`, no row is cut and a file without an extension is plain text: see data.legacy_files."""
        self.files = files
        self.column = column
        self.legacy = legacy
        self.skipped = 0
        self._bytes_done = 0
        self._stream: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        """Of the files as they are stored, so that compressed ones have a progress bar too."""
        return self._bytes_done + (self._stream.tell() if self._stream and not self._stream.closed else 0)

    def __iter__(self) -> Generator[str, None, None]:
        for file in self.files:
            with _opened(file) as self._stream:
                yield from self._read(file, self._stream)
            self._bytes_done += stored_bytes(file)

    def _read(self, file: str, stream: IO[bytes]) -> Generator[str, None, None]:
        kind, compression = extensions(file)
        kind = kind or (".txt" if self.legacy else _detect_format(stream, compression))
        for number, value in _parse(stream, kind, compression, self.column):
            if value is not None and not isinstance(value, str):
                raise BrokenRow(
                    number,
                    f"found {type(value).__name__} {reprlib.repr(value):.40} where text should be. "
                    "Fix the row, or set --column or data.column.",
                )
            if not value or value.isspace():
                self.skipped += 1
                continue
            try:
                value.encode()
            except UnicodeEncodeError as error:
                lines_in = 0 if "json" in kind else value.count("\n", 0, error.start)
                raise BrokenRow(number + lines_in, NOT_UTF8) from error
            if len(value) > MAX_DOCUMENT_CHARS and not self.legacy:
                yield from _cut_document(value)
            else:
                yield value


def _cut_document(text: str) -> Iterator[str]:
    """As a text file is cut: at the first line end after every TEXT_DOCUMENT_CHARS, or at twice that."""
    start = 0
    while start < len(text):
        limit = start + 2 * formats.TEXT_DOCUMENT_CHARS
        stop = text.find("\n", start + formats.TEXT_DOCUMENT_CHARS - 1, limit) + 1 or limit
        yield text[start:stop]
        start = stop


def read_rows(file: str, names: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Each row that is not blank, whole, with its place. `names` are the columns that matter."""
    with _opened(file) as stream:
        kind, compression = extensions(file)
        for number, row in _parse(stream, kind or _detect_format(stream, compression), compression, names):
            if row is not None:
                _check_row_limits(row, number)
                yield f"{file}, {_get_row_unit(kind)} {number}", row


def _check_row_limits(row: Any, number: int) -> None:
    values = [row]
    for _ in range(formats.MAX_DEPTH + 1):
        children: list[Any] = []
        for value in values:
            if isinstance(value, str):
                if len(value) > MAX_FIELD_CHARS:
                    problem = f"a field has {len(value):,} characters, and the limit is {MAX_FIELD_CHARS:,}"
                    raise BrokenRow(number, f"{problem}. Split or remove the row.")
            elif isinstance(value, dict):
                children += value.values()
            elif isinstance(value, list):
                children += value
        if not children:
            return
        values = children
    raise BrokenRow(number, formats.TOO_DEEP)


def check_files(files: list[str], column: str, legacy: bool = False) -> bool:
    """Read each file's first document, to find a wrong column before the long work. False if none has one."""
    has_text = False
    for file in files:
        with closing(iter(Documents([file], column, legacy))) as documents:
            has_text |= next(documents, None) is not None
        if has_text and file.startswith(HUB):  # thousands of shards, all alike, and a request for each
            break
    return has_text


def stored_bytes(file: str) -> int:
    """The size on disk; 0 for a Hub file."""
    return os.path.getsize(file) if os.path.isfile(file) else 0


@contextmanager
def _opened(file: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong while it is read is reported with the file's name."""
    unreadable: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError)
    if {".parquet", ".arrow", ".zst", ".zstd"} & set(extensions(file)):  # importing pyarrow is slow
        unreadable += (pyarrow.ArrowException,)
    try:
        with _open(file) as stream:
            yield stream
    except BrokenRow as error:
        raise DataError(f"{file}, {_get_row_unit(extensions(file)[0])} {error.number}: {error.problem}") from error
    except unreadable as error:
        raise DataError(
            f"Cannot read {file} ({summary(error)}). Check that it is readable, complete, and what its extension says."
        ) from error


def _open(file: str) -> IO[bytes]:
    if os.path.exists(file):
        return open(file, "rb")
    return xopen(file, "rb")  # handles Hub tokens and retries


def _get_row_unit(kind: str) -> str:
    return "row" if kind in (".parquet", ".arrow") else "line"


def _detect_format(stream: IO[bytes], compression: str) -> str:
    """For a file without an extension, such as `part-0000.gz`."""
    # A decompressor may close its input, which must be read again.
    head = _decompress(_BorrowedStream(stream), compression).read(4096)
    stream.seek(0)
    if head.startswith(b"PAR1\x15"):
        return ".parquet"
    return ".json" if _JSON_START.match(head) else ".txt"


class _BorrowedStream(io.RawIOBase):
    """Closing it leaves the underlying stream open."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    @override
    def readable(self) -> bool:
        return True

    @override
    def read(self, size: int = -1) -> bytes:
        return self._stream.read(size)


def _decompress(stream: Any, compression: str) -> Any:
    match compression:
        case ".gz" | ".gzip":
            return gzip.open(stream)
        case ".bz2":
            return bz2.open(stream)
        case ".xz":
            return lzma.open(stream)
        case ".zst" | ".zstd":  # zstandard's own reader ends silently on a truncated file
            return pyarrow.CompressedInputStream(stream, "zstd")
    return stream


def _parquet(stream: IO[bytes], compression: str, wanted: Wanted) -> Rows:
    magic = stream.read(4)
    stream.seek(0)
    if magic == b"PAR1" or not compression:  # `.parquet.gz` often means only that the pages inside are gzip
        yield from formats.parquet_rows(stream, wanted)
        return
    with tempfile.TemporaryFile() as unpacked:  # Parquet is read out of order
        shutil.copyfileobj(_decompress(stream, compression), unpacked)
        yield from formats.parquet_rows(unpacked, wanted)


def _parse(stream: IO[bytes], kind: str, compression: str, wanted: Wanted) -> Rows:
    if kind == ".parquet":
        return _parquet(stream, compression, wanted)
    if kind == ".arrow":
        return formats.read_arrow_rows(_decompress(stream, compression), wanted)
    buffered = io.BufferedReader(_decompress(stream, compression))
    if b"\0" in buffered.peek()[:16]:  # UTF-16, or not text at all
        raise BrokenRow(1, NOT_UTF8)
    # Bad bytes pass as surrogates, to be refused where their line number is known.
    text = io.TextIOWrapper(buffered, encoding="utf-8-sig", errors="surrogateescape")
    if "json" in kind:
        return formats.json_rows(text, wanted)
    if kind in (".csv", ".tsv"):
        return formats.csv_rows(text, wanted, "\t" if kind == ".tsv" else ",")
    return formats.text_rows(text)
