"""The correction of `correction.py` as Triton kernels.

The work is bound by memory, so the large tensors are read as few times as can be. A program handles one
chunk of rows of one key head, with all the query heads that share it. `sums_triton` has the sums.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
from torch import Tensor

from .correction import FLOOR_EPSILONS, NEGLIGIBLE, Backward, Blend, Correction
from .mask import Mask
from .sums_triton import (
    finish_table,
    is_running,
    launch,
    load_rows,
    new_table,
    place,
    row_offsets,
    store_chunk_sum,
    store_rows,
    sum_chunks,
    tl,
    triton,
    visible_sums,
)

_PREFETCH = tl.constexpr(3)  # heads in flight
_FLOOR = tl.constexpr(FLOOR_EPSILONS * torch.finfo(torch.float32).eps)
_NEGLIGIBLE = tl.constexpr(NEGLIGIBLE)


def blend(
    out: Tensor, lse: Tensor, v: Tensor, offset: Tensor | None, length_exponent: float, mask: Mask, keep_lean: bool
) -> Blend:
    table = new_table(v)
    launch(sum_chunks, v, v.size(2), v, v.stride(), table)
    table = finish_table(table, v, mask.key_ranges, mask, reverse=False)
    vacuity, log_alpha0, certainty, new_lse = (lse.new_empty(lse.shape) for _ in range(4))
    lean = torch.empty_like(out) if keep_lean else None
    launch(
        *(_blend, v, mask.n_queries, mask.n_keys, mask.key_ranges, mask.count, _count_stride(mask)),
        *(v, v.stride(), table, out, out.stride(), lse, lse.stride(), offset, _strides(offset), float(length_exponent)),
        *(vacuity, log_alpha0, certainty, new_lse, lean, _strides(lean)),
        *(is_running(mask), out.size(1) // v.size(1)),
    )
    return Blend(out, vacuity, log_alpha0, certainty, new_lse, lean)


def prepare_backward(grad: Tensor, g: Tensor | None, saved: Blend, v: Tensor, mask: Mask) -> Backward:
    out, lean = saved.output, saved.lean
    shares = grad.new_empty(*v.shape[:2], *grad.shape[2:])
    table = new_table(shares)
    d_offset = None if lean is None else torch.empty_like(saved.vacuity)
    new_grad, new_out = (grad, out) if g is None else (torch.empty_like(out), torch.empty_like(out))
    launch(
        *(_prepare_backward, v, mask.n_queries, mask.count, _count_stride(mask), grad, grad.stride()),
        *(g, _strides(g), out, out.stride(), lean, _strides(lean), saved.vacuity, saved.certainty),
        *(new_grad, new_out, new_out.stride(), d_offset, shares, shares.stride(), table),
        out.size(1) // v.size(1),
    )
    return Backward(new_grad, new_out, d_offset, (shares, table))


def spread(dv: Tensor, shares: tuple[Tensor, ...], mask: Mask) -> Tensor:
    rows, table = shares
    table = finish_table(table, rows, mask.query_ranges, mask, reverse=True)
    launch(
        *(_spread, dv, mask.n_keys, mask.n_queries, mask.query_ranges, rows, rows.stride(), table),
        *(dv, dv.stride(), is_running(mask)),
    )
    return dv


IN_TRITON = Correction(blend, prepare_backward, spread)


def _strides(x: Tensor | None) -> tuple[int, ...] | None:
    return None if x is None else x.stride()


def _count_stride(mask: Mask) -> int:
    return 0 if mask.real_keys is None else mask.n_queries


@triton.jit
def _logaddexp(a, b):
    return tl.maximum(a, b) + tl.log(1.0 + tl.exp(-tl.abs(a - b)))


@triton.jit(do_not_specialize=["n_queries", "n_keys", "count_stride"])
def _blend(
    n_queries, n_keys, key_ranges, counts, count_stride,
    v, v_strides, table, out, out_strides, lse, lse_strides, offset, offset_strides, length_exponent,
    vacuity, log_alpha0, certainty, new_lse, lean, lean_strides,
    RUNNING: tl.constexpr, HEADS: tl.constexpr,
    G: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    batch, group, _, rows = place(n_queries, G, CHUNK)
    inside = rows < n_queries
    count = tl.load(counts + batch * count_stride + rows, inside, other=0)
    empty = count == 0
    count = tl.maximum(count, 1).to(tl.float32)
    log_count = tl.log(count)
    mean = visible_sums(v, v_strides, table, n_keys, key_ranges, n_queries, RUNNING, G, D, WIDTH, CHUNK)
    mean *= (1 / count)[:, None]

    for i in tl.range(HEADS, num_stages=_PREFETCH):
        head = group * HEADS + i
        softmax = load_rows(out, out_strides, batch, head, rows, n_queries, D, WIDTH).to(tl.float32)
        row_lse = tl.load(lse + row_offsets(lse_strides, batch, head, rows), inside, other=0.0)
        row_lse = tl.where(empty, -float("inf"), row_lse)
        b = length_exponent * log_count
        if offset is not None:
            b += tl.load(offset + row_offsets(offset_strides, batch, head, rows), inside, other=0.0)
        evidence, prior = row_lse + b, log_count - b
        row_certainty = tl.sigmoid(evidence - log_count)
        at = (batch * G * HEADS + head) * n_queries + rows
        tl.store(vacuity + at, tl.sigmoid(log_count - evidence), inside)
        tl.store(certainty + at, row_certainty, inside)
        tl.store(log_alpha0 + at, _logaddexp(evidence, log_count), inside)
        tl.store(new_lse + at, _logaddexp(row_lse, prior), inside)

        row_lean = tl.where(empty[:, None], 0.0, softmax - mean)
        output = mean + row_certainty[:, None] * row_lean
        store_rows(out, out_strides, batch, head, rows, n_queries, output, D, WIDTH)
        if lean is not None:
            store_rows(lean, lean_strides, batch, head, rows, n_queries, row_lean, D, WIDTH)


@triton.jit(do_not_specialize=["n_queries", "count_stride"])
def _prepare_backward(
    n_queries, counts, count_stride, grad, grad_strides,
    g, g_strides, out, out_strides, lean, lean_strides, vacuity, certainty,
    new_grad, new_out, new_strides, d_offset, shares, shares_strides, table,
    HEADS: tl.constexpr,
    G: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    batch, group, _, rows = place(n_queries, G, CHUNK)
    inside = rows < n_queries
    count = tl.maximum(tl.load(counts + batch * count_stride + rows, inside, other=1), 1).to(tl.float32)
    total = tl.zeros((CHUNK, WIDTH), tl.float32)

    for i in tl.range(HEADS, num_stages=_PREFETCH):
        head = group * HEADS + i
        at = (batch * G * HEADS + head) * n_queries + rows
        row_grad = load_rows(grad, grad_strides, batch, head, rows, n_queries, D, WIDTH).to(tl.float32)
        row_vacuity = tl.load(vacuity + at, inside, other=0.0)
        total += row_grad * (row_vacuity / count)[:, None]
        if g is not None:
            row_g = tl.load(g + row_offsets(g_strides, batch, head, rows), inside, other=0.0)
        if lean is not None:
            row_lean = load_rows(lean, lean_strides, batch, head, rows, n_queries, D, WIDTH).to(tl.float32)
            pull = row_vacuity * tl.sum(row_grad * row_lean, 1)
            if g is not None:
                pull += row_g
            tl.store(d_offset + at, tl.load(certainty + at, inside) * pull, inside)
        if g is not None:  # as in correction._fold
            floor = (tl.abs(row_g) * _FLOOR).to(grad.dtype.element_ty).to(tl.float32)
            peak = tl.max(tl.abs(row_grad), 1)
            lifted = (peak < floor)[:, None] & (tl.arange(0, WIDTH) == 0)[None, :]
            row_grad = tl.where(lifted, floor[:, None], row_grad)
            peak = tl.maximum(peak, floor)
            inverse = tl.where(peak > _NEGLIGIBLE, 1 / tl.maximum(peak, _NEGLIGIBLE), 0.0)
            unit = row_grad * inverse[:, None]
            step = row_g * inverse / tl.maximum(tl.sum(unit * unit, 1), 0.5)
            row_out = load_rows(out, out_strides, batch, head, rows, n_queries, D, WIDTH).to(tl.float32)
            store_rows(new_grad, new_strides, batch, head, rows, n_queries, row_grad, D, WIDTH)
            store_rows(new_out, new_strides, batch, head, rows, n_queries, row_out - step[:, None] * unit, D, WIDTH)

    store_rows(shares, shares_strides, batch, group, rows, n_queries, total, D, WIDTH)
    store_chunk_sum(table, total, n_queries, G, D, WIDTH, CHUNK)


@triton.jit(do_not_specialize=["n_keys", "n_queries"])
def _spread(
    n_keys, n_queries, query_ranges, shares, shares_strides, table, dv, dv_strides, RUNNING: tl.constexpr,
    G: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    batch, group, _, rows = place(n_keys, G, CHUNK)
    row_dv = load_rows(dv, dv_strides, batch, group, rows, n_keys, D, WIDTH)
    total = visible_sums(shares, shares_strides, table, n_queries, query_ranges, n_keys, RUNNING, G, D, WIDTH, CHUNK)
    store_rows(dv, dv_strides, batch, group, rows, n_keys, row_dv.to(tl.float32) + total, D, WIDTH)
