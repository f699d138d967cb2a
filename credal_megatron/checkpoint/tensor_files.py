"""A Hugging Face model's safetensors files, read and written a tensor at a time."""

__lazy_modules__ = ["torch", "credal_megatron.checkpoint.weight_map"]

import json
import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError, summary
from .weight_map import HF_EMBEDDING, HF_OUTPUT

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
FILE_BYTES = 5 * 10**9
_CODES = {"torch.float32": "F32", "torch.bfloat16": "BF16", "torch.float16": "F16"}
_BACKBONE_PREFIX = "model."
# In a file's own metadata, so that it disappears when transformers saves other weights. It covers the tensor data.
_CHECKSUM_KEY = "credal_crc32"
_HEADER_LENGTH_BYTES = 8
_CHUNK_BYTES = 1 << 20


class _StoredTensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype_code: str


class TensorFiles:
    """Opening them reads only the headers, without importing torch. With several shards, the index decides."""

    def __init__(self, locate: Callable[[str], Path | None], label: str, tied: bool) -> None:
        """`locate` gives the path of one of the model's files, or None if it has no such file."""
        self._label, self._tied = label, tied
        self._tensors: dict[str, _StoredTensor] = {}
        self._stale_copies: list[_StoredTensor] = []
        index_path = None if locate(WEIGHTS) else locate(INDEX)
        shard_names = _read_index(index_path) if index_path else {}
        for file_name in sorted(set(shard_names.values())) or [WEIGHTS]:
            if (path := locate(file_name)) is None:
                raise CheckpointError(_describe_missing_file(label, file_name))
            for tensor in _read_header(path):
                if not shard_names or shard_names.get(tensor.key) == file_name:
                    self._tensors[tensor.key] = tensor
                else:
                    self._stale_copies.append(tensor)
        if missing_key := min(shard_names.keys() - self._tensors.keys(), default=None):
            raise CheckpointError(
                f"{index_path} assigns {missing_key} to {shard_names[missing_key]}, which lacks it: "
                "download or copy the model again"
            )
        if "embed_tokens.weight" in self._tensors:  # saved without a head, as by AutoModel
            self._tensors = {_BACKBONE_PREFIX + key: tensor for key, tensor in self._tensors.items()}

    def read(self, name: str) -> "torch.Tensor":
        """In the type that it is stored in."""
        if self._tied and name in (HF_EMBEDDING, HF_OUTPUT):  # either may be the one that was saved
            name = HF_EMBEDDING if HF_EMBEDDING in self._tensors else HF_OUTPUT
        return self._read(name)

    def has_distinct_output_layer(self) -> bool:
        has_both = HF_OUTPUT in self._tensors and HF_EMBEDDING in self._tensors
        return has_both and not torch.equal(self._read(HF_OUTPUT), self._read(HF_EMBEDDING))

    def check(self, expected_shapes: dict[str, tuple[int, ...]]) -> None:
        tensors = {name: x for name, x in self._tensors.items() if not name.endswith("rotary_emb.inv_freq")}
        if self._tied and HF_OUTPUT in tensors:
            tensors.setdefault(HF_EMBEDDING, tensors.pop(HF_OUTPUT))
        for name, tensor in tensors.items():
            if tensor.dtype_code not in _CODES.values():
                raise CheckpointError(
                    f"{name} in {tensor.path} is {tensor.dtype_code}, and only F32, BF16 and F16 are supported"
                )
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        for name in (*expected_shapes, *shapes):
            if shapes.get(name) != expected_shapes.get(name):
                actual, expected = (list(x[name]) if name in x else "absent" for x in (shapes, expected_shapes))
                raise CheckpointError(
                    f"{name} is {actual} in the files of {self._label}, and {expected} by its config.json"
                )

    def verify_checksums(self) -> None:
        """Reads every file that `write_tensors` wrote."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(_verify_checksum, sorted({tensor.path for tensor in self._tensors.values()})))

    def refuse_stale_copies(self) -> None:
        """For files that transformers will load: it takes a tensor from the last shard that has it."""
        for tensor in self._stale_copies:
            if tensor.key in self._tensors:
                raise CheckpointError(
                    f"{tensor.path} has a copy of {tensor.key}, which {INDEX} assigns to another shard. "
                    "Export the model again."
                )

    def _read(self, name: str) -> "torch.Tensor":
        # Opened each time, so that the mapped pages are let go as we pass.
        with safe_open(self._tensors[name].path, "pt") as file:
            return file.get_tensor(self._tensors[name].key)


def _describe_missing_file(label: str, file_name: str) -> str:
    if file_name != WEIGHTS:
        return f"{label} has no {file_name}. Download or copy it again"
    return (
        f"{label} has neither {WEIGHTS} nor {INDEX}. Pickled weights are never loaded here: if you trust them, "
        "save them again with transformers"
    )


def _read_index(path: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    shard_names = read_json(path).get("weight_map")
    if not (shard_names and isinstance(shard_names, dict) and all(isinstance(x, str) for x in shard_names.values())):
        raise CheckpointError(f"{path} has no valid weight_map: download or copy it again")
    return shard_names


def _read_header(path: Path) -> list[_StoredTensor]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            return [_StoredTensor(path, key, tuple(x.get_shape()), x.get_dtype()) for key, x in slices.items()]
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path} ({summary(error)}): download or copy it again") from error


def _verify_checksum(path: Path) -> None:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        if (expected := (header.get("__metadata__") or {}).get(_CHECKSUM_KEY)) is None:
            return
        checksum = 0
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    if f"{checksum:08x}" != expected:
        raise CheckpointError(f"{path} is corrupt: its checksum has changed. Copy or export the model again.")


def _serialize_header(header: dict[str, dict], checksum: int) -> bytes:
    """Its length does not depend on `checksum`."""
    text = json.dumps({"__metadata__": {"format": "pt", _CHECKSUM_KEY: f"{checksum:08x}"}} | header).encode()
    text += b" " * (-len(text) % 8)  # aligns the data
    return len(text).to_bytes(_HEADER_LENGTH_BYTES, "little") + text


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} ({summary(error)}): it should hold a JSON object") from error


def write_tensors(
    folder: Path, plan: "dict[str, tuple[tuple[int, ...], torch.dtype]]", tensors: "Iterator[torch.Tensor]"
) -> None:
    """`plan` has each tensor's name, shape and type, in the order in which they will come.

    The library's own writer wants a whole file's tensors in memory at once.
    """
    headers: list[dict[str, dict]] = [{}]
    used = total = 0
    for name, (shape, dtype) in plan.items():
        size = math.prod(shape) * dtype.itemsize
        if used and used + size > FILE_BYTES:
            headers.append({})
            used = 0
        headers[-1][name] = {"dtype": _CODES[str(dtype)], "shape": shape, "data_offsets": [used, used + size]}
        used, total = used + size, total + size

    files: dict[str, str] = {}
    for number, header in enumerate(headers, 1):
        name = WEIGHTS if len(headers) == 1 else f"model-{number:05d}-of-{len(headers):05d}.safetensors"
        with (folder / name).open("wb") as file:
            checksum = 0
            file.write(_serialize_header(header, checksum))
            for _ in header:
                data = next(tensors).contiguous().view(torch.uint8).numpy().data
                checksum = zlib.crc32(data, checksum)
                file.write(data)
            file.seek(0)
            file.write(_serialize_header(header, checksum))
        files |= dict.fromkeys(header, name)
    if len(headers) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
