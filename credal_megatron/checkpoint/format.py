"""One checkpoint on disk: a safetensors file of boxes from each rank, and a manifest that lists them.

docs/checkpoints.md describes the format. Nothing in it is pickled.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..disk import sync, write_whole
from ..errors import CheckpointError
from .blocks import WEIGHT, Box, Shard
from .description import Description, hash_description, verify_checksums
from .finding import MANIFEST
from .manifest import DamagedCheckpoint, hash_file, read_manifest, serialize_manifest
from .pruning import ReaderLease


@dataclass
class Progress:
    """With the config, this fixes the learning rate and every sample to come: there is no other random state."""

    step: int = 0
    samples: int = 0
    updates: int = 0  # Adam's own count, which leaves out skipped steps


@dataclass
class Part:
    """One rank's file, and what the manifest says of it."""

    file: str
    values: dict[str, Tensor]
    index: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, shards: Iterable[Shard], rank: int, copy: bool) -> "Part":
        """With `copy`, training may go on changing the shards while this is written."""
        part = cls(f"rank-{rank:05d}.safetensors", {}, {})
        for shard in shards:
            place = shard.placement
            if place.copy:
                continue
            boxes = [box for box, _ in shard.blocks(WEIGHT)]
            part.index[place.name] = {"shape": place.shape, "rows": place.rows, "boxes": boxes}
            for kind in shard.state:
                for box, values in shard.blocks(kind):
                    part.values[_key(place.name, kind, box)] = values.to("cpu", copy=True) if copy else values
        return part

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the file through to the disk, and return its entry in the manifest."""
        path = folder / self.file
        try:
            save_file({key: values.contiguous() for key, values in self.values.items()}, path)
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
            sync(path)
            return {"file": self.file, "bytes": path.stat().st_size, "sha256": hash_file(path), "tensors": self.index}
        except (OSError, SafetensorError) as error:
            raise write_failure(path, error) from error


def write_manifest(folder: Path, progress: Progress, identity: dict[str, Any], parts: list[dict[str, Any]]) -> None:
    """Call this after `describe`, whose files it checksums."""
    content = {"progress": asdict(progress), "identity": identity, "parts": parts, "files": hash_description(folder)}
    write_whole(folder / MANIFEST, serialize_manifest(content))


class Checkpoint:
    """While this object lives, the run that wrote the checkpoint does not prune it."""

    def __init__(self, folder: Path, *, lease: bool = True) -> None:
        self.folder = folder
        self._lease = ReaderLease(folder) if lease else None
        manifest = read_manifest(folder)
        self.identity: dict[str, Any] = manifest["identity"]
        self._parts: list[dict[str, Any]] = manifest["parts"]
        self._checksums: dict[str, str] | None = manifest.get("files")
        self._holders: dict[str, list[dict[str, Any]]] = {}
        try:
            self.progress = Progress(**manifest["progress"])
            for part in self._parts:
                for name in part["tensors"]:
                    self._holders.setdefault(name, []).append(part)
        except (KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder / MANIFEST} cannot be read ({error})") from error

    @property
    def names(self) -> list[str]:
        return sorted(self._holders)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against the manifest."""
        if rank == 0 and self._checksums is not None:
            verify_checksums(self.folder, self._checksums)
        elif rank == 0:
            Description(self.folder).tokenizer()  # compares the files with `identity`
        for part in self._parts[rank::ranks]:
            path = self.folder / part["file"]
            if not path.is_file():
                raise DamagedCheckpoint(f"{path} is missing")
            if (size := path.stat().st_size) != part["bytes"]:
                raise DamagedCheckpoint(f"{path} is truncated: it has {size:,} bytes of {part['bytes']:,}")
            if hash_file(path) != part["sha256"]:
                raise DamagedCheckpoint(f"{path} is corrupt: its checksum has changed")

    def read(self, name: str, kind: str = WEIGHT) -> Tensor:
        """One whole tensor, in fp32: a weight, or one of Adam's moments for it."""
        entry = self._parts_with(name)[0]["tensors"][name]
        tensor = torch.empty(entry["shape"])
        self.fill([Shard.whole(name, tensor, entry["rows"], kind)], [kind])
        return tensor

    def dtype(self, name: str) -> torch.dtype:
        """How a weight is stored: in fp32, unless it was imported or frozen."""
        part = next(part for part in self._parts_with(name) if part["tensors"][name]["boxes"])
        with safe_open(self.folder / part["file"], "pt") as file:
            return file.get_slice(_key(name, WEIGHT, Box(*part["tensors"][name]["boxes"][0])))[:1, :1].dtype

    def fill(self, shards: Iterable[Shard], kinds: Sequence[str]) -> None:
        """Read just what these shards hold, from whichever files have it."""
        for shard in shards:
            # Files are opened for one tensor at a time, so that their mapped pages are let go as we pass.
            with ExitStack() as files:
                stored = self._stored_boxes(shard, files)
                for kind in shard.state.keys() & kinds:
                    for box, values in shard.blocks(kind):
                        self._fill_block(values, box, shard.placement.name, kind, stored)

    def _parts_with(self, name: str) -> list[dict[str, Any]]:
        if name not in self._holders:
            raise self._lacks(name)
        return self._holders[name]

    def _stored_boxes(self, shard: Shard, files: ExitStack) -> list[tuple[Box, Any]]:
        place = shard.placement
        wanted = [box for box, _ in shard.blocks(next(iter(shard.state)))]
        stored = []
        for part in self._holders.get(place.name, []):
            entry = part["tensors"][place.name]
            if (tuple(entry["shape"]), entry["rows"]) != (place.shape, place.rows):
                raise CheckpointError(
                    f"{place.name} is {entry['shape']} in {self.folder} and {list(place.shape)} in this model: "
                    "use the model settings in its config.yaml"
                )
            boxes = [Box(*box) for box in entry["boxes"]]
            if boxes := [box for box in boxes if any(box.overlap(other).area for other in wanted)]:
                file = files.enter_context(safe_open(self.folder / part["file"], "pt"))
                stored += [(box, file) for box in boxes]
        return stored

    def _fill_block(self, values: Tensor, box: Box, name: str, kind: str, stored: list[tuple[Box, Any]]) -> None:
        filled = 0
        for source, file in stored:
            if (common := source.overlap(box)).area:
                values[common.within(box)] = file.get_slice(_key(name, kind, source))[common.within(source)]
                filled += common.area
        if filled != box.area:
            raise self._lacks(name)

    def _lacks(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.folder} lacks {name}: use the model settings in its config.yaml")


def write_failure(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"cannot write {path} ({error}): make room on that disk and run the same command again; "
        "earlier checkpoints are intact"
    )


def _key(name: str, kind: str, box: Box) -> str:
    return f"{name}/{kind}/{box.top},{box.left}"
