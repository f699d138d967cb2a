"""Megatron's ways to say who sees whom, as documents and key padding.

Reading a mask that is on a GPU makes the host wait, so each is read once and shared by all layers.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_READ = WeakTensorKeyDictionary()


class Visibility(NamedTuple):
    real_keys: Tensor | None = None  # [B,K]
    bounds: list[int] | None = None  # of documents, with the batch's rows laid end to end


def packed_bounds(packed: PackedSeqParams, n_tokens: int) -> tuple[list[int], list[int]]:
    """The bounds of the documents' slots, and those bounds with each slot's padding as a document of its own."""
    if packed.cu_seqlens_kv is not None and _as_list(packed.cu_seqlens_kv) != _as_list(packed.cu_seqlens_q):
        raise ValueError("credal attention needs cu_seqlens_q and cu_seqlens_kv to be equal")
    real = _as_list(packed.cu_seqlens_q)
    slots = real if packed.cu_seqlens_q_padded is None else _as_list(packed.cu_seqlens_q_padded)
    ends = [slot + stop - start for slot, (start, stop) in zip(slots, pairwise(real), strict=False)]
    return sorted({*slots, n_tokens}), sorted({*slots, *ends, n_tokens})


def read_mask(hidden: Tensor, batch: int, n_queries: int, n_keys: int, causal: bool) -> Visibility:
    """A boolean [B or 1, 1, Q or 1, K] mask, True where a key is hidden."""
    shapes = [(b, 1, q, n_keys) for b in (1, batch) for q in (1, n_queries)]
    if hidden.dtype != torch.bool or hidden.shape not in shapes:
        raise ValueError(
            f"credal attention takes a boolean attention_mask of shape {[batch, 1, n_queries, n_keys]} or "
            f"{[batch, 1, 1, n_keys]}; got {hidden.dtype} {list(hidden.shape)}"
        )
    if hidden.size(2) == 1:
        return Visibility(~hidden[:, 0, 0].expand(batch, -1))
    return _once(hidden, (batch, causal), lambda: _read_square(~hidden[:, 0], batch, causal))


def _read_square(visible: Tensor, batch: int, causal: bool) -> Visibility:
    n_queries, n_keys = visible.shape[1:]
    allowed = torch.ones_like(visible[0]).tril(n_keys - n_queries if causal else n_keys)
    visible = visible & allowed
    real = visible.any(1)
    real_keys = None if real.all() else real.expand(batch, -1)

    def describes(expected: Tensor) -> bool:
        # Masks differ on what a padding query sees, and nothing depends on it.
        wrong = (visible != (expected & allowed & real[:, None])).any(2)
        return not (wrong & real[:, -n_queries:]).any()

    if describes(allowed):
        return Visibility(real_keys)
    if n_queries == n_keys:
        position = torch.arange(n_keys, device=visible.device)
        starts = (real & (visible.byte().argmax(2) == position)) | (position == 0)
        document = starts.cumsum(1)
        if describes(document[:, :, None] == document[:, None, :]):
            bounds = starts.expand(batch, -1).flatten().nonzero().flatten().tolist()
            return Visibility(real_keys, [*bounds, batch * n_keys])
    raise ValueError(
        "credal attention cannot follow this attention_mask: it takes causal masks, key padding and packed "
        "documents, and a sliding window as config.window_size"
    )


def _as_list(x: Tensor) -> list[int]:
    return _once(x, None, x.tolist)


def _once[T](x: Tensor, options: Any, read: Callable[[], T]) -> T:
    if x.is_inference():  # it has no version to show that it was changed in place
        return read()
    key = (x._version, options)
    if x not in _READ or _READ[x][0] != key:
        _READ[x] = key, read()
    return _READ[x][1]
