"""Tokenize raw sources into a folder of Megatron token files."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn

from ..errors import DataError
from ..staging import staged
from .checksums import compute_checksum
from .manifest import MANIFEST, TOKENS, Manifest
from .readers import Documents, check_files, stored_bytes
from .sources import Source
from .tokenizer import Tokenizer, load_tokenizer
from .tokens import list_token_paths, write_tokens
from .vocabulary import train_tokenizer
from .workers import map_batches

type Batch = tuple[np.ndarray, np.ndarray]  # tokens end to end, and the length of each document


@dataclass(frozen=True)
class Prepared:
    documents: int
    skipped: int
    tokens: int
    vocab_size: int
    seconds: float
    out: str


def prepare(
    sources: list[str],
    out: Path,
    *,
    tokenizer: str | None = None,
    vocab_size: int | None = None,
    column: str = "text",
    workers: int | None = None,
) -> Prepared:
    """Write the sources' documents to `out`, in order. Without `tokenizer`, train one on them."""
    started = time.perf_counter()
    if not sources:
        raise DataError("There is nothing to prepare. Name at least one file, folder or Hub data set.")
    if workers is not None and workers < 1:
        raise DataError(f"--workers is {workers}. Give at least 1, or leave it out to use every core.")
    training_sources = [Source(location, "train") for location in sources]
    files = [source.files for source in training_sources]
    input_paths = [path for source in training_sources for path in source.local_paths]
    input_paths += list_tokenizer_paths(tokenizer)

    with staged(out, last=MANIFEST, sources=input_paths) as folder:
        for source_files in files:
            check_files(source_files, column)
        chosen = load_tokenizer(tokenizer) if tokenizer else train_tokenizer(files, column, vocab_size)
        if vocab_size is not None and vocab_size < chosen.vocab_size:
            raise DataError(
                f"The tokenizer {tokenizer} has {chosen.vocab_size:,} pieces, more than --vocab-size "
                f"{vocab_size}. Leave out one of the two options."
            )
        manifest = write_folder(folder, sources, Documents(list(chain(*files)), column), chosen, workers)

    seconds = time.perf_counter() - started
    return Prepared(manifest.documents, manifest.skipped, manifest.tokens, chosen.vocab_size, seconds, str(out))


def list_tokenizer_paths(location: str | Path | None) -> list[Path]:
    """The local files of a tokenizer. Token directories contain a copy of it, which must be no more readable."""
    if location is None:
        return []
    path = Path(location).expanduser()
    return [path] if path.is_file() else list(path.glob("tokenizer*"))


def write_folder(
    folder: Path, sources: list[str], documents: Documents, tokenizer: Tokenizer, workers: int | None = None
) -> Manifest:
    """Write the tokens, the tokenizer and the manifest."""
    tokenizer.save(folder)
    with (
        closing(map_batches(lambda texts: _encode(texts, tokenizer), documents, len, workers)) as batches,
        closing(_with_progress(batches, documents)) as shown,
    ):
        count, tokens = write_tokens(folder / TOKENS, shown, tokenizer.vocab_size)
    if not count:
        raise DataError(f"{', '.join(sources)} holds no text. Check the files and the column.")
    manifest = Manifest(
        sources=sources,
        column=documents.column,
        documents=count,
        skipped=documents.skipped,
        tokens=tokens,
        vocab_size=tokenizer.vocab_size,
        tokenizer_fingerprint=tokenizer.fingerprint,
        checksum=compute_checksum(list_token_paths(folder / TOKENS)),
    )
    manifest.save(folder)
    return manifest


def _encode(texts: list[str], tokenizer: Tokenizer) -> Batch:
    encoded = tokenizer.encode(texts)
    for ids in encoded:
        ids.append(tokenizer.eos_id)
    lengths = np.fromiter(map(len, encoded), np.int32)
    return np.fromiter(chain.from_iterable(encoded), np.int32, lengths.sum()), lengths


def _with_progress(batches: Iterable[Batch], documents: Documents) -> Generator[Batch, None, None]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[tokens]:,} tokens"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Tokenizing", total=sum(map(stored_bytes, documents.files)) or None, tokens=0)
        tokens = 0
        for batch in batches:
            tokens += len(batch[0])
            progress.update(task, completed=documents.bytes_read, tokens=tokens)
            yield batch
