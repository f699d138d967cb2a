"""One parser for each format. Each yields the line (or row) number and what is wanted of the row, untouched."""

__lazy_modules__ = ["pyarrow.ipc", "pyarrow.parquet"]

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import chain, islice
from typing import IO, Any

import pyarrow.ipc
import pyarrow.parquet

type Rows = Iterator[tuple[int, Any]]
type Wanted = str | frozenset[str]  # one column's value; or the whole row, in which these `plain` names matter

NOT_UTF8 = "this is not valid UTF-8 text. Save the file as UTF-8."
TEXT_DOCUMENT_CHARS = 1 << 18
JSON_BLOCK_CHARS = 1 << 20
HEADER_LINES = 20  # how far below a title a CSV header may be
MAX_ROW_CHARS = 1 << 27
MAX_DEPTH = 100
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove the row."

_JSON = json.JSONDecoder(strict=False)  # a raw tab in a string can mean only one thing
_BETWEEN_JSON_ROWS = re.compile(r"[\s,]*")
_CODE_FENCE = "```"
_ARROW_BATCH_ROWS = 256
_ARROW_FILE_MAGIC = b"ARROW1\0\0"


class BrokenRow(Exception):
    def __init__(self, number: int, problem: str) -> None:
        self.number = number
        self.problem = problem


def text_rows(stream: IO[str]) -> Rows:
    """The file is one document. A long one is cut at line ends, to bound memory."""
    number = 1
    while text := stream.read(TEXT_DOCUMENT_CHARS):
        if not text.endswith("\n"):
            text += stream.readline(TEXT_DOCUMENT_CHARS)
        yield number, text
        number += text.count("\n")


def _read_lines(stream: IO[str], head: str = "") -> Iterator[str]:
    """The lines of `head` and then of `stream`. A line over the limit is never read to its end."""
    *head_lines, partial_line = head.split("\n")
    yield from (line + "\n" for line in head_lines)
    number = len(head_lines) + 1
    while line := partial_line + stream.readline(MAX_ROW_CHARS + 1):
        _check_row_length(len(line), number)
        yield line
        number, partial_line = number + 1, ""


def _check_row_length(char_count: int, number: int) -> None:
    if char_count > MAX_ROW_CHARS:
        raise BrokenRow(number, f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split the row.")


def json_rows(stream: IO[str], wanted: Wanted) -> Rows:
    """The content decides between lines and an array: many `.json` files hold JSON lines."""
    head = stream.read(4096)
    has_multiline_rows = re.match(r"\s*(\[|\{ *\n)", head)
    rows = _json_values(head, stream) if has_multiline_rows else _json_lines(_read_lines(stream, head))
    for number, row in rows:
        if isinstance(row, dict) and isinstance(wanted, str):
            row = row[wanted if wanted in row else find_column(list(row), wanted, number)]
        yield number, row


def _json_lines(lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff")  # joining files leaves their byte-order marks inside
        try:
            row = _JSON.decode(line) if line and not line.isspace() else None
        except (ValueError, RecursionError) as error:
            raise _invalid_json(number, error) from error
        yield number, row


def _json_values(buffer: str, stream: IO[str]) -> Rows:
    """The items of an array, or a run of indented objects, without holding the file in memory."""
    in_array = buffer.lstrip().startswith("[")
    position = buffer.index("[") + 1 if in_array else 0
    number, counted = 1, 0
    while True:
        position = _BETWEEN_JSON_ROWS.match(buffer, position).end()  # type: ignore[union-attr]
        number += buffer.count("\n", counted, position)
        counted = position
        if in_array and buffer.startswith("]", position):
            in_array, position = False, position + 1
            continue
        try:
            row, position = _JSON.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            # A row that the block cuts off fails in its last string, or within a few characters of the end.
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            row_chars = len(buffer) - position
            _check_row_length(row_chars if cut_off else 0, number)
            # A long row is parsed again after each read, so each doubles what we have of it.
            block_chars = min(max(JSON_BLOCK_CHARS, row_chars), MAX_ROW_CHARS + 1 - row_chars)
            if cut_off and (block := stream.read(block_chars)):
                buffer, position, counted = buffer[position:] + block, 0, 0
                continue
            if position == len(buffer) and not in_array:
                return
            raise _invalid_json(number + buffer.count("\n", position, error.pos), error) from error
        except (ValueError, RecursionError) as error:
            raise _invalid_json(number, error) from error
        yield number, row


def _invalid_json(number: int, error: ValueError | RecursionError) -> BrokenRow:
    if isinstance(error, json.JSONDecodeError):
        return BrokenRow(number, f"invalid JSON ({error.msg.removesuffix(' at')}). Fix or remove the line.")
    if isinstance(error, RecursionError):
        return BrokenRow(number, TOO_DEEP)
    limit = sys.get_int_max_str_digits()
    return BrokenRow(number, f"an integer is longer than the limit of {limit:,} digits. Write it as a string.")


def csv_rows(stream: IO[str], wanted: Wanted, separator: str) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)  # the default, 128 KiB, is less than a long article
    lines = _read_lines(stream)
    head = list(islice(lines, HEADER_LINES))
    if not "".join(head).strip():
        return
    number, separator, header = _find_header(head, {plain(wanted)} if isinstance(wanted, str) else wanted, separator)
    index = header.index(find_column(header, wanted, number)) if isinstance(wanted, str) else None
    if index is None and (twice := [name for name in header if plain(name) in wanted and header.count(name) > 1]):
        raise BrokenRow(number, f"more than one column '{twice[0]}'. Rename one of them.")
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])

    reader = csv.reader(chain(head[number:], lines), delimiter=separator, strict=True, skipinitialspace=padded)
    check_multiline_row = _create_stray_quote_check(separator, len(header), padded)
    ignored_rows = [header] if len(header) > 1 else []  # repeated where files were concatenated
    if head[0].startswith(_CODE_FENCE):
        ignored_rows.append([_CODE_FENCE])
    first = number = number + 1
    try:
        for cells in reader:
            if first + reader.line_num > number + 1:
                check_multiline_row(cells)
            if index is None and len(header) == 1 and cells == [""]:  # an empty cell, which is written ""
                yield number, {header[0]: ""}
            elif not any(map(str.strip, cells)) or cells in ignored_rows:
                yield number, None
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} fields where the header has {len(header)}")
            else:
                yield number, dict(zip(header, cells, strict=False)) if index is None else cells[index]
            number = first + reader.line_num
    except csv.Error as error:
        fix = f"Quote text that holds {separator!r}, a line break or a quote, and double its own quotes."
        raise BrokenRow(number, f"{error}. {fix}") from error


def _create_stray_quote_check(separator: str, column_count: int, padded: bool) -> Callable[[list[str]], None]:
    """Two stray quotes turn the rows between them into one quoted field, which is valid CSV.

    The check rejects a multi-line row whose every line is a complete row by itself, unless the file has already
    had as many unambiguous multi-line rows as this one has lines: then its writer does quote line breaks.
    """
    # In prose, a space follows a comma or semicolon.
    boundary = re.compile(re.escape(separator) + ("" if padded or separator == "\t" else "(?! )"))
    unambiguous_count = 0

    def check_multiline_row(cells: list[str]) -> None:
        nonlocal unambiguous_count
        marked_cells = [boundary.sub("\0", cell) if "\n" in cell else "x" * bool(cell) for cell in cells]
        lines = [line for line in "\0".join(marked_cells).split("\n") if line.strip("\0 ")]
        are_rows = all(line.rstrip("\0").count("\0") < column_count <= line.count("\0") + 1 for line in lines)
        if column_count == 1 or len(lines) < 2 or not are_rows:
            unambiguous_count += 1
        elif unambiguous_count < len(lines):
            raise csv.Error(f"a quote opens a field that spans {len(lines):,} lines, each of which looks like a row")

    return check_multiline_row


def _find_header(lines: list[str], wanted: Set[str], usual: str) -> tuple[int, str, list[str]]:
    """The line and separator that name the most columns; failing that, the likeliest, for the message."""
    candidates = [
        (number, separator, next(csv.reader([line[:TEXT_DOCUMENT_CHARS]], delimiter=separator)))
        for number, line in enumerate(lines, 1)
        for separator in dict.fromkeys(usual + ",\t;|")
        if line.strip()
    ]
    matches = [len(wanted & set(map(plain, names))) for _, _, names in candidates]
    if any(matches):
        return candidates[matches.index(max(matches))]
    # The first line with several names; a title has only one.
    return next((found for found in candidates if sum(map(bool, found[2])) > 1), candidates[0])


def parquet_rows(stream: IO[bytes], wanted: Wanted) -> Rows:
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    columns = _select_columns(names, wanted)
    batches = table.iter_batches(batch_size=_ARROW_BATCH_ROWS, columns=columns, use_threads=False)
    return _convert_batches(batches, names, wanted)


def read_arrow_rows(stream: Any, wanted: Wanted) -> Rows:
    """Arrow's IPC stream format, which `Dataset.save_to_disk` writes, or its file format."""
    buffered = io.BufferedReader(stream)
    if buffered.peek().startswith(_ARROW_FILE_MAGIC):  # the stream format follows it
        buffered.read(len(_ARROW_FILE_MAGIC))
    reader = pyarrow.ipc.open_stream(buffered)
    columns = _select_columns(reader.schema.names, wanted)
    batches = (
        batch.select(columns).slice(start, _ARROW_BATCH_ROWS)
        for batch in reader
        for start in range(0, len(batch), _ARROW_BATCH_ROWS)
    )
    return _convert_batches(batches, reader.schema.names, wanted)


def _select_columns(names: list[str], wanted: Wanted) -> list[str]:
    if isinstance(wanted, str):
        return [find_column(names, wanted, 1)]
    return [name for name in names if plain(name) in wanted] or names[:1]


def _convert_batches(batches: Iterable[Any], names: list[str], wanted: Wanted) -> Rows:
    if isinstance(wanted, str):
        return enumerate((value for batch in batches for value in batch[0].to_pylist()), 1)
    # The other columns, which may be large, give only their names.
    return enumerate((dict.fromkeys(names) | row for batch in batches for row in batch.to_pylist()), 1)


def find_column(names: list[str], column: str, number: int) -> str:
    """The exact name, or else the only one that differs from it in letter case or padding."""
    matches = [name for name in names if name == column]
    matches = matches or [name for name in names if plain(name) == plain(column)]
    if len(matches) == 1:
        return matches[0]
    problem = "more than one column" if matches else "no column"
    raise BrokenRow(number, f"{problem} '{column}'. Set --column or data.column; the columns are {listed(names)}.")


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) or "none"


def plain(name: str) -> str:
    return name.strip().casefold()
