"""Softmax attention from oneDNN's matrix products, for CPUs on which torch's own kernel is several times slower.

No pass over the scores is left outside the products, and no score is ever rounded:

- What a row needs subtracted rides on extra features of its query, which meet ones in the keys.
- oneDNN cannot end a product with exp, but it can with a sigmoid, and far below 0 the two are equal.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache

import torch
from torch import Tensor

from .tiles import Gradients

_ROWS = 512  # of a block, over the heads that share a key head
_LEAST_ROWS, _LEAST_KEYS = 768, 256  # with fewer, the calls cost more than they save
_MOST_THREADS = 8  # they share one block, where torch's kernel gives each a block of its own
_GAIN = 2.0**25  # below 1 / this, a sigmoid is exp to the last bit of fp32
_FAINTEST = math.exp(-60)  # a row's total weight; below it, weights that matter may underflow
_HEADROOM = 55.0  # how far a row's shift starts above one of its scores
_ATTEMPTS = 4  # each brings a shift 256 times nearer to the row's largest score
_PIECE = 128  # queries that are widened to fp32 at a time, so that they stay in the cache
_EXTRA = 4  # features: three bf16 numbers hold one of fp32, and products like an even count


def is_faster(q: Tensor, k: Tensor) -> bool:
    return (
        q.size(1) // k.size(1) * q.size(2) >= _LEAST_ROWS
        and k.size(2) >= _LEAST_KEYS
        and q.dtype != torch.float64
        and torch.get_num_threads() <= _MOST_THREADS
        and bool(torch.backends.mkldnn.enabled)
        and _suits_processor()
    )


@cache
def _suits_processor() -> bool:
    """torch's kernel multiplies with MKL, which leaves AVX-512 unused on AMD's processors."""
    processor = torch.cpu.get_capabilities()
    if not (torch.backends.mkldnn.is_available() and "AMD" in processor["cpu_name"] and processor.get("avx512_bf16")):
        return False
    # oneDNN does not promise that its sigmoid stays exact so near to 0.
    x = torch.linspace(-80, -18, 32, dtype=torch.float32, device="cpu")[:, None]
    return torch.allclose(_product(x, x.new_ones(1, 1), "sigmoid"), x.exp(), rtol=1e-5, atol=0)


def product_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. A causal mask needs as many queries as keys."""
    queries, keys = _scoring(_by_query(q, k), k.flatten(0, 1), scale)
    values, shared = v.flatten(0, 1).contiguous(), q.size(1) // k.size(1)
    first = torch.bmm(queries[..., :-_EXTRA], keys[:, :1, :-_EXTRA].mT)  # every query sees the first key
    shift = first.float().add_(_HEADROOM)
    _subtract(queries, shift)
    out, total = q.new_empty(*shift.shape[:2], v.size(3)), torch.empty_like(shift)
    for group, rows, seen in _blocks(q, k, causal):
        own, own_keys, own_total = queries[group, rows], keys[group, seen], total[group, rows]
        for _ in range(_ATTEMPTS):
            weights = _weights(own, own_keys, shared, causal)
            torch.sum(weights, 1, keepdim=True, dtype=torch.float32, out=own_total)
            least, most = own_total.aminmax()
            if least.item() >= _FAINTEST and most.item() <= 1 / _GAIN:
                break
            # Only the rows that are out of range move, so that none depends on another by even a bit.
            moved = (own_total < _FAINTEST) | (own_total > 1 / _GAIN)
            shift[group, rows] += (_largest(own, own_keys, shared, causal) + _HEADROOM).where(moved, 0.0)
            _subtract(own, shift[group, rows])
        torch.div(_product(weights, values[group, seen].T), own_total, out=out[group, rows])
    return _by_head(out, q), _by_head(total.log_().add_(shift), q[..., :1].float())[..., 0]


def product_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Gradients:
    plain_q, plain_k, shared = _by_query(q, k), k.flatten(0, 1).contiguous(), q.size(1) // k.size(1)
    queries, keys = _scoring(plain_q, plain_k, scale)
    _subtract(queries, _by_query(lse[..., None], k) + math.log(_GAIN))
    # The weights come out too small by the gain, and the gradient makes up for it.
    plain_grad = _by_query(grad, k) * _GAIN
    grads, values = _with_room(plain_grad), _with_room(v.flatten(0, 1))
    pieces = zip(grad.split(_PIECE, 2), out.split(_PIECE, 2), strict=True)
    _subtract(grads, _by_query(torch.cat([(a.float() * b).sum(3, keepdim=True) for a, b in pieces], 2), k) * _GAIN)

    dq = torch.empty_like(plain_q)
    dk, dv = (torch.zeros_like(plain_k.mT, dtype=torch.float32, memory_format=torch.contiguous_format) for _ in "kv")
    for group, rows, seen in _blocks(q, k, causal):
        weights = _weights(queries[group, rows], keys[group, seen], shared, causal)
        d_scores = torch.ops.mkldnn._linear_pointwise.binary(
            grads[group, rows], weights, values[group, seen], None, "mul"
        )
        torch.mul(_product(d_scores, plain_k[group, seen].T), scale, out=dq[group, rows])
        dk[group, :, seen].add_(_product(plain_q[group, rows].T, d_scores.T), alpha=scale)
        dv[group, :, seen].add_(_product(plain_grad[group, rows].T, weights.T))
    dk, dv = (torch.empty_like(like).copy_(x.to(q.dtype).mT.view(like.shape)) for x, like in ((dk, k), (dv, v)))
    return _by_head(dq, q), dk, dv


def _scoring(queries: Tensor, keys: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Rows whose products are the scaled scores."""
    scaled = [queries * scale]
    if queries.dtype == torch.bfloat16 and math.frexp(scale)[0] != 0.5:  # only a power of two scales it exactly
        scaled.append((queries.float() * scale - scaled[0]).bfloat16())
    return _with_room(*scaled), _with_room(*[keys] * len(scaled))


def _with_room(*parts: Tensor) -> Tensor:
    """The parts side by side, and then the extra features as ones."""
    return torch.cat([*parts, parts[0].new_ones(*parts[0].shape[:2], _EXTRA)], 2)


def _subtract(rows: Tensor, amount: Tensor) -> None:
    """Set the extra features so that the rows' products are less by `amount`, which is fp32."""
    left = -amount
    for feature in rows[..., -_EXTRA:].split(1, -1):
        left = left - feature.copy_(left.bfloat16())  # oneDNN may have been told to round fp32 to that


def _blocks(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[int, slice, slice]]:
    """A key head, some of its rows of queries, and the keys that they see."""
    length, shared = q.size(2), q.size(1) // k.size(1)
    step = 32 * max(min(_ROWS // max(shared, 2), length // 4) // 32, 1)
    for group in range(len(k) * k.size(1)):
        for top in range(0, length, step):
            yield group, slice(top * shared, (top + step) * shared), slice(top + step if causal else None)


def _weights(queries: Tensor, keys: Tensor, shared: int, causal: bool) -> Tensor:
    weights = _product(queries, keys, "sigmoid")
    if causal:
        past = _past(len(queries) // shared, shared, weights.dtype)
        weights[:, -past.size(1) :].mul_(past)
    return weights


def _largest(queries: Tensor, keys: Tensor, shared: int, causal: bool) -> Tensor:
    scores = _product(queries, keys)
    if causal:
        past = _past(len(queries) // shared, shared, torch.bool)
        scores[:, -past.size(1) :].masked_fill_(~past, -torch.inf)
    return scores.amax(1, keepdim=True).float()


def _product(rows: Tensor, columns: Tensor, then: str = "none") -> Tensor:
    """rows @ columns.T"""
    return torch.ops.mkldnn._linear_pointwise(rows, columns, None, then, [], "")


@lru_cache(maxsize=16)
def _past(queries: int, shared: int, dtype: torch.dtype) -> Tensor:
    return torch.ones(queries, queries, dtype=dtype).tril_().repeat_interleave(shared, 0)


def _by_query(x: Tensor, k: Tensor) -> Tensor:
    """[B,H,Q,D] -> [B·G, Q·H/G, D]: a query's heads lie together, so that a block of queries is a block of rows."""
    return x.unflatten(1, (k.size(1), -1)).transpose(2, 3).reshape(len(k) * k.size(1), -1, x.size(3)).contiguous()


def _by_head(rows: Tensor, like: Tensor) -> Tensor:
    """The reverse, laid out as `like` is."""
    result = torch.empty_like(like)
    by_query = result.unflatten(1, (len(rows) // len(like), -1)).transpose(2, 3)
    by_query.copy_(rows.view(by_query.shape))
    return result
