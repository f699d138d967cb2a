"""From what the user typed (a file, directory, glob or Hub data set) to the files that it stands for."""

__lazy_modules__ = ["credal_megatron.data.tokens", "datasets"]

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path, PurePath
from typing import NoReturn, override
from urllib.parse import parse_qsl

import datasets

from ..config import DataConfig, as_list
from ..errors import DataError, summary
from .manifest import TOKENS, Manifest, is_prepared
from .splits import HELD_OUT_SPLITS, Split, infer_splits
from .tokens import TokenFile, list_token_paths

logger = logging.getLogger(__name__)

HUB = "hf://"
_LEGACY_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TEXT_FORMATS = (".txt", ".text", ".md", ".rst")
_LEGACY_FORMATS = (*_TEXT_FORMATS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
COMPRESSIONS = (*_LEGACY_COMPRESSIONS, ".gzip", ".zstd")
FORMATS = (*_LEGACY_FORMATS, ".jsonlines", ".arrow")

_HUB_SOURCE = re.compile(r"hf://datasets/([\w.-]+(?:/[\w.-]+)?)/?(?:\?(.*))?")
_DOCUMENTATION_STEMS = ("readme", "license", "licence")
_METADATA_STEMS = (*_DOCUMENTATION_STEMS, "dataset_info", "dataset_infos")
_AUXILIARY_NAME = re.compile(
    r"""
    _[^.]* | (md5|sha\d+|check)sums?(\.txt)? | copying | notice | makefile | dockerfile | dataset_dict\.json
    | .*\.(md5|sha\d+|crc|lock|log|cff|py|pyc|ipynb|sh|ya?ml|toml|png|jpe?g|gif|svg|webp|wav|mp3|flac|mp4)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SAVED_DATASET_STATE = "state.json"
_MAX_LISTED_FILES = 10


@dataclass(frozen=True)
class Source:
    """An entry of data.train, data.validation or data.foreign, with the rules that select its files."""

    location: str
    split: Split | None = None  # the split to read, if the file names distinguish several
    excluded: tuple["Source", ...] = field(default=(), hash=False)  # a directory or glob omits their files
    legacy: bool = False  # see data.legacy_files
    display_name: str | None = None
    has_training_files: bool = False  # for data.validation: `location` is also in data.train

    @property
    def name(self) -> str:
        return self.display_name or self.location

    @override
    def __str__(self) -> str:
        return self.name

    @property
    def is_remote(self) -> bool:
        return self.location.startswith(HUB)

    @cached_property
    def real_paths(self) -> list[str]:
        """Of `files`, with links resolved. Empty for a Hub source."""
        resolve_directory = cache(os.path.realpath)
        return [
            os.path.realpath(file)
            if os.path.islink(file)
            else os.path.join(resolve_directory(os.path.dirname(file)), os.path.basename(file))
            for file in ([] if self.is_remote else self.files)
        ]

    @cached_property
    def local_paths(self) -> list[Path]:
        """For `restrict_access`: one file for each combination of directory, mode and group."""
        statuses = zip(self.real_paths, map(os.stat, self.real_paths), strict=True)
        paths = {(os.path.dirname(path), status.st_mode, status.st_gid): path for path, status in statuses}
        return list(map(Path, paths.values()))

    @cached_property
    def files(self) -> list[str]:
        """In reading order. Only `hf://` sources use the network."""
        files = _hub_files(self.location) if self.is_remote else _find_local_files(self.location, self.legacy)
        if unknown_files := [file for file in files if extensions(file)[0] not in ("", *FORMATS)]:
            raise DataError(
                f"{_format_file_list(unknown_files)} {'has' if len(unknown_files) == 1 else 'have'} an unknown format. "
                f"Convert or rename to {', '.join(FORMATS)}, or select the other files with a glob. "
                "Name Megatron token files by their prefix."
            )
        if self.is_remote or self.legacy or _is_file(self.location):
            return files
        return self._select_files(files)

    def expand_token_glob(self) -> list["Source"]:
        """One source for each match of a glob of token files or prepared directories. Otherwise, this source."""
        locations = {} if self.is_remote else _match_token_files(self.location)
        if not locations:
            return [self]
        return [Source(locations[file]) for file in self._select_files(list(locations))]

    def _select_files(self, files: list[str]) -> list[str]:
        """Those of this source's split, each once even if several links lead to it."""
        file_ids = {file: _get_file_id(file) for file in files}
        labels = infer_splits(files) if self.split else dict.fromkeys(files)
        excluded_ids = {file_id for source in self.excluded for file_id in source._file_ids}
        candidates = files
        if self.split == "train":
            excluded_ids |= {file_ids[file] for file in files if labels[file] in HELD_OUT_SPLITS}
        elif self.has_training_files or "train" in labels.values():
            validation_files = [file for file in files if labels[file] == "validation"]
            candidates = validation_files or [file for file in files if labels[file] == "test"] or files
        files_by_id: dict[tuple[int, int], str] = {}
        for file in candidates:
            if file_ids[file] not in excluded_ids:
                files_by_id.setdefault(file_ids[file], file)
        selected_files = list(files_by_id.values())
        if not selected_files:
            raise DataError(
                f"{self.location} has no file that is only for {self.split or 'data.foreign'}: "
                "data.train, data.validation and data.foreign overlap. Name separate files for each."
            )
        if self.split == "train":
            if ambiguous_files := [file for file in selected_files if labels[file] == "ambiguous"]:
                raise DataError(
                    f"Cannot infer the split of {_format_file_list(ambiguous_files)}: a validation or test keyword is "
                    "ambiguous. Move each to a train/ or test/ subdirectory, or name the training files themselves."
                )
            incidental_files = [file for file in selected_files if labels[file] == "incidental"]
            _log_files(self.name, "reads {} file(s) despite a validation or test keyword", incidental_files)
        omitted_files = sorted(set(files) - set(selected_files))
        duplicate_files = [file for file in omitted_files if file_ids[file] in files_by_id]
        other_files = [file for file in omitted_files if file_ids[file] not in files_by_id]
        _log_files(self.name, "left out {} duplicate path(s) of files that it reads", duplicate_files)
        _log_files(self.name, "left out {} file(s) of other splits", other_files)
        return selected_files

    @cached_property
    def _file_ids(self) -> set[tuple[int, int]]:
        """For a prepared directory, also those of the files that it was prepared from."""
        prefix = find_token_prefix(self.location)
        if prefix is None:
            return set(map(_get_file_id, self.real_paths))
        origins = Manifest.load(prefix.parent).sources if is_prepared(prefix.parent) else []
        return {file_id for location in (self.location, *origins) if (file_id := _find_file_id(location))}


def list_training_sources(data: DataConfig) -> list[Source]:
    return [source for sources in _expand_training_entries(data) for source in sources]


def list_training_weights(data: DataConfig) -> list[float] | None:
    """data.weights for `list_training_sources`. The matches of a glob share its weight by their token counts."""
    if not (data.weights and data.train):
        return data.weights
    weights = []
    for weight, sources in zip(data.weights, _expand_training_entries(data), strict=True):
        token_counts = (
            [_count_tokens(source.location) for source in sources] if len(sources) > 1 else [1] * len(sources)
        )
        total_count = sum(token_counts)
        weights += [weight * count / total_count for count in token_counts]
    return weights


def _expand_training_entries(data: DataConfig) -> list[list[Source]]:
    """The sources of each entry of data.train. An entry has none if data.validation names the same file."""
    validation = list_validation_sources(data)
    excluded = (*validation, *list_foreign_sources(data))
    validation_ids = (
        set() if data.train_on_validation_rows else {_find_file_id(x.location) for x in validation} - {None}
    )
    locations = as_list(data.train)
    shared_locations = [location for location in locations if _find_file_id(location) in validation_ids]
    if locations and shared_locations == locations:
        raise DataError(
            f"Every row of {_format_file_list(locations)} is also in data.validation. Give other validation data, or "
            "set data.train_on_validation_rows to true."
        )
    _log_files("data.train", "left out {} file(s) of data.validation", shared_locations)
    return [
        []
        if location in shared_locations
        else Source(location, "train", excluded, data.legacy_files).expand_token_glob()
        for location in locations
    ]


def list_validation_sources(data: DataConfig) -> list[Source]:
    """One directory may be both data.train and data.validation, if it has both splits."""
    training_paths = {os.path.realpath(location) for location in as_list(data.train) if not _is_file(location)}
    excluded = _list_training_file_sources(data)
    sources = []
    for location in as_list(data.validation):
        source = Source(location, "validation", excluded, data.legacy_files)
        if os.path.realpath(location) in training_paths:
            source = replace(source, display_name=f"{location} (validation)", has_training_files=True)
        sources += source.expand_token_glob()
    return sources


def list_foreign_sources(data: DataConfig) -> list[Source]:
    excluded = _list_training_file_sources(data)
    sources = [Source(location, None, excluded, data.legacy_files) for location in as_list(data.foreign)]
    return [match for source in sources for match in source.expand_token_glob()]


def _list_training_file_sources(data: DataConfig) -> tuple[Source, ...]:
    return tuple(Source(location) for location in as_list(data.train) if _is_file(location))


def find_files(source: str | Source) -> list[str]:
    """The files of a source, in reading order. A plain string selects every split."""
    return (Source(source) if isinstance(source, str) else source).files


def find_token_prefix(location: str) -> Path | None:
    """The prefix of the .bin and .idx files that `location` names, or None for a raw source."""
    path = os.path.expanduser(location)
    if is_prepared(Path(path)):
        return Path(path) / TOKENS
    if path.endswith((".bin", ".idx")):
        return Path(path[:-4])
    if not os.path.isfile(path) and any(os.path.isfile(path + suffix) for suffix in (".idx", ".bin")):
        return Path(path)
    return None


def _match_token_files(location: str) -> dict[str, str]:
    """The matches of a glob, by the path of their .bin file. Empty if `location` is no glob, or matches raw data."""
    pattern = os.path.expanduser(location)
    if glob.escape(pattern) == pattern or os.path.exists(pattern) or os.path.exists(f"{pattern}.idx"):
        return {}
    locations = {}
    for match in glob.iglob(pattern, recursive=True):
        if prefix := find_token_prefix(match):
            locations[str(list_token_paths(prefix)[0])] = match if os.path.isdir(match) else str(prefix)
        elif not (os.path.isdir(match) and "**" in pattern) and _is_data_file(match):
            return {}
    if not locations and pattern.endswith((".bin", ".idx")):
        raise DataError(f"No file or folder matches '{location}'. Check the path.")
    return dict(sorted(locations.items()))


def _count_tokens(location: str) -> int:
    return len(TokenFile(find_token_prefix(location) or location))


def extensions(file: str) -> tuple[str, str]:
    """The format and the compression, each empty if absent: `A.JSONL.gz` gives `.jsonl` and `.gz`."""
    stem, suffix = os.path.splitext(file.lower())
    return (os.path.splitext(stem)[1], suffix) if suffix in COMPRESSIONS else (suffix, "")


def _is_file(location: str) -> bool:
    return os.path.isfile(os.path.expanduser(location))


def _get_file_id(path: str) -> tuple[int, int]:
    """The same through any link or spelling of the path."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _find_file_id(location: str) -> tuple[int, int] | None:
    """Of the raw file or the token file that `location` names. None for any other source."""
    prefix = find_token_prefix(location)
    path = str(list_token_paths(prefix)[0]) if prefix else os.path.expanduser(location)
    return _get_file_id(path) if os.path.isfile(path) else None


def _log_files(source_name: str, template: str, files: Sequence[str]) -> None:
    """`template` has a placeholder for the file count."""
    if files:
        _log_once(f"{source_name}: {template.format(f'{len(files):,}')}: {_format_file_list(files)}")


@cache
def _log_once(message: str) -> None:
    logger.info("%s", message)


def _format_file_list(files: Sequence[str]) -> str:
    remaining_count = len(files) - _MAX_LISTED_FILES
    return ", ".join(files[:_MAX_LISTED_FILES]) + (f" and {remaining_count:,} more" if remaining_count > 0 else "")


def _find_local_files(location: str, legacy: bool) -> list[str]:
    path = os.path.expanduser(location)
    is_glob = not os.path.exists(path)
    matches = sorted(glob.glob(path, recursive=True)) if is_glob else [path]
    if not matches:
        raise DataError(
            f"No file or folder matches '{location}'. Check the path; a Hub data set is hf://datasets/OWNER/NAME."
        )
    is_data_file = _is_legacy_data_file if legacy else _is_data_file
    matches_any_suffix = is_glob and path.endswith("*") and not legacy
    files: list[str] = []
    omitted_paths: set[str] = set()
    for match in matches:
        if is_prepared(Path(match)):
            raise DataError(f"{match} is already tokenized. Give it as an entry of its own in data.train.")
        if os.path.isdir(match):
            paths, skipped_paths = _walk_directory(match, legacy)
            files += sorted(filter(is_data_file, paths))
            omitted_paths.update(paths, skipped_paths)
        elif not matches_any_suffix or is_data_file(match):
            files.append(match)
        else:
            omitted_paths.add(match)
    if not files:
        raise DataError(
            f"{location} holds no {', '.join(FORMATS)} file. Name the files themselves, "
            "or Megatron token files by their prefix."
        )
    for file in files:
        if not os.path.isfile(file):  # a source is read more than once, which would drain a pipe
            raise DataError(f"{file} is a pipe or a broken link. Save the data to a file, or remove the link.")
    _log_files(location, "left out {} hidden, prepared or non-data path(s)", sorted(omitted_paths - set(files)))
    return list(dict.fromkeys(files))  # `directory/**` matches a file and the directories above it


def _walk_directory(root: str, legacy: bool) -> tuple[list[str], list[str]]:
    """The files at any depth, and the skipped paths: hidden ones, prepared directories and link cycles."""

    def raise_error(error: OSError) -> NoReturn:
        raise DataError(f"Cannot list {error.filename} ({summary(error)}). Make it readable, or use a glob.") from error

    files, skipped_paths = [], []
    ancestor_ids = {root: {_get_file_id(root)}}
    for directory, subdirectories, names in os.walk(root, onerror=raise_error, followlinks=True):
        visited_ids = ancestor_ids.pop(directory)
        for name in subdirectories:
            path = os.path.join(directory, name)
            directory_id = _get_file_id(path)
            is_cycle = directory_id in visited_ids and not legacy
            if name.startswith(".") or name == "lost+found" or is_cycle or is_prepared(Path(path)):
                skipped_paths.append(path)
            else:
                ancestor_ids[path] = visited_ids | {directory_id}
        subdirectories[:] = [name for name in subdirectories if os.path.join(directory, name) in ancestor_ids]
        files += [os.path.join(directory, name) for name in names if not name.startswith(".")]
        skipped_paths += [os.path.join(directory, name) for name in names if name.startswith(".")]
    return files, skipped_paths


def _is_data_file(file: str) -> bool:
    """True for an unknown format too, so that no shard is skipped silently."""
    directory, name = os.path.split(file)
    stem, suffix = os.path.splitext(name)
    if suffix == ".arrow" or name == _SAVED_DATASET_STATE:
        shard_names = _read_saved_shard_names(Path(directory))
        if shard_names is not None:
            return name in shard_names  # `Dataset.map` leaves other Arrow files there
    if stem.lower() in _DOCUMENTATION_STEMS:
        return suffix.lower() in FORMATS and suffix.lower() not in _TEXT_FORMATS
    return stem.lower() not in _METADATA_STEMS and not _AUXILIARY_NAME.fullmatch(name)


def _is_legacy_data_file(file: str) -> bool:
    kind, compression = extensions(file)
    is_metadata = PurePath(file).stem.lower() in _METADATA_STEMS
    return kind in _LEGACY_FORMATS and compression in ("", *_LEGACY_COMPRESSIONS) and not is_metadata


def _read_saved_shard_names(directory: Path) -> set[str] | None:
    """The Arrow files that `Dataset.save_to_disk` wrote to `directory`, or None if it is another directory."""
    try:
        state = json.loads((directory / _SAVED_DATASET_STATE).read_bytes())
        shard_names = {shard["filename"] for shard in state["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if missing_names := sorted(shard_names - set(os.listdir(directory))):
        raise DataError(f"{directory} lacks {_format_file_list(missing_names)}. Copy or save the data set again.")
    return shard_names


def _hub_files(source: str) -> list[str]:
    """`datasets` finds the split's files. We parse them ourselves, because its type guessing changes text."""
    match = _HUB_SOURCE.fullmatch(source)
    options = dict(parse_qsl(match[2] or "", keep_blank_values=True)) if match else {}
    if not match or options.keys() - {"subset", "split", "revision"}:
        raise DataError(
            f"Cannot understand {source}. Write hf://datasets/OWNER/NAME, "
            "optionally with ?subset=NAME&split=NAME&revision=COMMIT."
        )

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(match[1], options.get("subset"), revision=options.get("revision"))
    except Exception as error:  # the Hub's client, HTTP and `datasets` share no base class
        raise DataError(
            f"Cannot open {source} ({' '.join(str(error).split())}). "
            "Check the name, ?subset=NAME, the network and `hf auth login`."
        ) from error
    splits = {str(name): files for name, files in (builder.config.data_files or {}).items()}
    split = options.get("split", "train")
    if split not in splits:
        raise DataError(f"{source} has no split '{split}'. Set ?split= to one of: {', '.join(splits)}.")
    return list(splits[split])
