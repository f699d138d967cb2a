"""The description of a prepared folder. It is written last, so a folder that has one is complete."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from ..errors import DataError, summary

MANIFEST = "prepared.json"
TOKENS = "tokens"  # the prefix of the folder's .bin and .idx
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    sources: list[str]
    column: str
    documents: int
    skipped: int
    tokens: int
    vocab_size: int
    tokenizer_fingerprint: str
    checksum: str | None = None  # of tokens.bin and tokens.idx; version 0.1.0 recorded none

    def save(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise DataError(
                    f"{folder} has format version {content['format_version']}, and this release reads "
                    f"version {FORMAT_VERSION}. Upgrade credal_megatron, or prepare the data again."
                )
            return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"Cannot read {path} ({summary(error)}). Prepare the data again.") from error


def is_prepared(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST)
