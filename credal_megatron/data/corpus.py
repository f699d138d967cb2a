"""From the data settings to token files and their tokenizer."""

__lazy_modules__ = ["pydoc_data.topics"]

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

from ..config import DataConfig
from ..errors import DataError
from .cache import cached
from .manifest import MANIFEST, TOKENS, Manifest, is_prepared
from .prepare import list_tokenizer_paths, write_folder
from .readers import Documents, check_files
from .sources import Source, find_token_prefix, list_foreign_sources, list_training_sources, list_validation_sources
from .tokenizer import Tokenizer, is_hub_name, load_tokenizer
from .tokens import TokenFile
from .vocabulary import train_tokenizer

logger = logging.getLogger(__name__)

SCAN_TOKENS = 1 << 24  # checked at start-up, over all files; `pack` checks every sample
PYTHON_DOCS = "Python's documentation"


@dataclass(frozen=True)
class Corpus:
    train: list[TokenFile]
    validation: list[TokenFile]
    tokenizer: Tokenizer | None
    vocab_size: int
    foreign: list[TokenFile] = field(default_factory=list)
    source_paths: list[Path] = field(default_factory=list)  # the local input files, for `restrict_access`

    def adopt_fingerprints(self, stored_fingerprints: Sequence[str]) -> None:
        """Make the fingerprints of `train` comparable with those that an earlier run stored, in any release."""
        for index, file in enumerate(self.train):
            file.adopt_fingerprint([*stored_fingerprints[index:], *stored_fingerprints[:index]])


def load_corpus(data: DataConfig, vocab_size: int | None, cache_dir: Path) -> Corpus:
    """Open every source, tokenizing the raw ones unless the cache has them. All ranks may call it at once."""
    train = list_training_sources(data) or [_write_python_docs(cache_dir, data.column)]
    validation, foreign = list_validation_sources(data), list_foreign_sources(data)
    prepared: dict[Source, Path] = {}
    bare: dict[Source, TokenFile] = {}
    raw: list[Source] = []
    for source in dict.fromkeys(train + validation + foreign):
        prefix = find_token_prefix(source.location)
        if prefix is None:
            raw.append(source)
        elif prefix.name == TOKENS and is_prepared(prefix.parent):
            prepared[source] = prefix.parent
        else:
            bare[source] = TokenFile(prefix, source.name)
    source_paths = [path for source in raw for path in source.local_paths]
    raw_sources = _RawSources(raw, data.column, cache_dir)

    if bare and not data.tokenizer and (vocab_size is None or (raw and not prepared)):
        fix = "data.tokenizer" if raw and not prepared else "data.tokenizer or model.vocab_size"
        raise DataError(f"{next(iter(bare))} does not say which tokenizer made it. Set {fix}.")
    tokenizer = _given_tokenizer(data.tokenizer, {source.name: path for source, path in prepared.items()}, cache_dir)
    if tokenizer is None and raw:
        tokenizer = raw_sources.load_tokenizer(train, vocab_size)
    size = checked_vocab_size(vocab_size, tokenizer)

    for file in bare.values():
        _check_ids(file, size, max(SCAN_TOKENS // len(bare), 1))
    files = bare | {source: _open(directory, source.name) for source, directory in prepared.items()}
    source_paths += [path for file in files.values() for path in file.paths]
    if tokenizer:
        files |= {source: raw_sources.load_tokens(source, tokenizer) for source in raw}
    train_files, validation_files, foreign_files = ([files[s] for s in group] for group in (train, validation, foreign))
    return Corpus(train_files, validation_files, tokenizer, size, foreign_files, source_paths)


class _RawSources:
    """Raw sources, and what the cache makes of them."""

    def __init__(self, sources: list[Source], column: str, cache_dir: Path) -> None:
        self._unchecked_sources = sources
        self._column = column
        self._cache_dir = cache_dir

    def _check_sources(self) -> None:
        """Needed only on a cache miss. Then every source is checked before any is tokenized."""
        for source in self._unchecked_sources:
            if not check_files(source.files, self._column, source.legacy):
                raise DataError(f"{source} holds no text. Check the files and data.column.")
        self._unchecked_sources = []

    def load_tokenizer(self, sources: list[Source], vocab_size: int | None) -> Tokenizer:
        def build(directory: Path) -> None:
            tokenizer = train_tokenizer([source.files for source in sources], self._column, vocab_size)
            tokenizer.save(directory)
            logger.info("Trained a tokenizer of %s pieces", f"{tokenizer.vocab_size:,}")

        key = [self._column, vocab_size]
        return load_tokenizer(cached(self._cache_dir, "tokenizer", key, build, sources, validate=self._check_sources))

    def load_tokens(self, source: Source, tokenizer: Tokenizer) -> TokenFile:
        def build(directory: Path) -> None:
            documents = Documents(source.files, self._column, source.legacy)
            manifest = write_folder(directory, [source.name], documents, tokenizer)
            counts = f"{manifest.documents:,} documents, {manifest.tokens:,} tokens, {manifest.skipped:,} empty skipped"
            logger.info("Prepared %s: %s", source, counts)

        key, tokenizer_paths = [self._column, tokenizer.fingerprint], list_tokenizer_paths(tokenizer.loaded_from)
        directory = cached(self._cache_dir, "tokens", key, build, [source], tokenizer_paths, self._check_sources)
        return _open(directory, source.name)


def _write_python_docs(cache_dir: Path, column: str) -> Source:
    rows = "".join(json.dumps({column: text}) + "\n" for text in dict.fromkeys(topics.values()))
    directory = cached(cache_dir, "python", rows, lambda directory: (directory / "topics.jsonl").write_text(rows))
    return Source(str(directory / "topics.jsonl"), display_name=PYTHON_DOCS)


def _given_tokenizer(name: str | None, prepared: dict[str, Path], cache_dir: Path) -> Tokenizer | None:
    """data.tokenizer, or else the prepared folders'. Every folder must have been made with it."""
    manifests = {entry: Manifest.load(folder) for entry, folder in prepared.items()}
    if name and is_hub_name(name):
        # One download for all ranks, and later starts need neither the network nor transformers.
        saved = cached(cache_dir, "tokenizer", name, lambda folder: load_tokenizer(name).save(folder))
        origin, tokenizer = name, load_tokenizer(saved)
    elif name:
        origin, tokenizer = name, load_tokenizer(name)
    elif prepared:
        origin = next(iter(prepared))
        tokenizer = load_tokenizer(prepared[origin])
    else:
        return None
    accepted_fingerprints = {tokenizer.fingerprint}  # a comparison is slow, and a blend may have hundreds of entries
    for entry, manifest in manifests.items():
        is_accepted = manifest.tokenizer_fingerprint in accepted_fingerprints
        if not (is_accepted or _has_interchangeable_tokenizer(prepared[entry], manifest, tokenizer)):
            raise DataError(
                f"{entry} was prepared with a different tokenizer from the one in {origin}. "
                f"Prepare it again with --tokenizer {origin}."
            )
        accepted_fingerprints.add(manifest.tokenizer_fingerprint)
    return tokenizer


def _has_interchangeable_tokenizer(directory: Path, manifest: Manifest, tokenizer: Tokenizer) -> bool:
    stored = load_tokenizer(directory)
    return stored.fingerprint == manifest.tokenizer_fingerprint and stored.is_interchangeable_with(tokenizer)


def checked_vocab_size(requested: int | None, tokenizer: Tokenizer | None) -> int:
    needed = tokenizer.vocab_size if tokenizer else 0
    if requested is not None and requested < needed:
        raise DataError(
            f"model.vocab_size is {requested}, but the tokenizer has {needed} pieces. "
            f"Raise it to {needed}, or leave it unset."
        )
    return requested or needed


def _check_ids(file: TokenFile, vocab_size: int, token_count: int) -> None:
    low, high = file.id_range(token_count)
    if low < 0:
        raise DataError(f"{file.name} holds the negative token id {low}. Write it again with a wider dtype.")
    if high >= vocab_size:
        raise DataError(
            f"{file.name} holds the token id {high}, beyond the vocabulary of {vocab_size}. Set "
            f"data.tokenizer to the one that made it, or model.vocab_size to at least {high + 1}."
        )


def _open(directory: Path, name: str) -> TokenFile:
    """Our own files need no scan: the manifest ties them to the tokenizer."""
    manifest = Manifest.load(directory)
    file = TokenFile(directory / TOKENS, name, manifest.checksum)
    if len(file) != manifest.tokens:
        raise DataError(
            f"{file.paths[0]} has {len(file):,} tokens, but {MANIFEST} records {manifest.tokens}. "
            f"Delete {directory} and run `credal prepare` again."
        )
    return file
