"""The fused path as torch operators, which `torch.compile` keeps whole in its graph.

The choice of kernel and tiles is Python that a graph cannot hold. Eager calls skip this layer and its overhead.
"""

import re
from typing import Any

import torch
from torch import Tensor

from .correction import Blend
from .dispatch import choose_kernel
from .fused import aligned, credal_backward, credal_forward, on_device
from .inputs import document_bounds, wide_type
from .mask import make_mask

_NAMESPACE = re.sub(r"\W", "_", __name__)  # every export brings a copy of this module, perhaps of another version
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a CUDA graph would replay the addresses of a mask's tables, which come and go


@torch.library.custom_op(f"{_NAMESPACE}::forward", mutates_args=(), tags=_TAGS)
def forward_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offset: Tensor | None,
    real_keys: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    length_exponent: float,
    keep_lean: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `Blend`. A `lean` that is not kept is empty."""
    mask = make_mask(q, k, causal, real_keys, document_bounds(cu_seqlens, q, k), window)
    query, key, value = map(aligned, (q, k, v))
    with on_device(q.device):
        kernel = choose_kernel(q, k, mask)
        blend = credal_forward(query, key, value, offset, length_exponent, mask, scale, kernel, keep_lean)
    vacuity, log_alpha0, certainty, lse = (x.clone(memory_format=torch.contiguous_format) for x in blend[1:5])
    lean = q.new_empty(0) if blend.lean is None else _laid_out(blend.lean, q)
    return _laid_out(blend.output, q), vacuity, log_alpha0, certainty, lse, lean


@torch.library.custom_op(f"{_NAMESPACE}::backward", mutates_args=(), tags=_TAGS)
def _backward_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: list[Tensor],
    grads: list[Tensor | None],
    real_keys: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mask = make_mask(q, k, causal, real_keys, document_bounds(cu_seqlens, q, k), window)
    output, vacuity, log_alpha0, certainty, lse, lean = saved
    blend = Blend(aligned(output), vacuity, log_alpha0, certainty, lse, aligned(lean) if lean.numel() else None)
    query, key, value = map(aligned, (q, k, v))
    with on_device(q.device):
        dq, dk, dv, d_offset = credal_backward(query, key, value, blend, grads, mask, scale, choose_kernel(q, k, mask))
    d_offset = lse.new_empty(0) if d_offset is None else _laid_out(d_offset, lse)
    return _laid_out(dq, q), _laid_out(dk, k), _laid_out(dv, v), d_offset


@forward_operator.register_fake
def _forward_shapes(q: Tensor, *others: Any) -> tuple[Tensor, ...]:
    rows = (q.new_empty(q.shape[:3], dtype=wide_type(q.dtype)) for _ in range(4))
    return torch.empty_like(q), *rows, torch.empty_like(q) if others[-1] else q.new_empty(0)


@_backward_operator.register_fake
def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor], *_others: Any) -> tuple[Tensor, ...]:
    *_, lse, lean = saved
    return *map(torch.empty_like, (q, k, v)), torch.empty_like(lse) if lean.ndim > 1 else lse.new_empty(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, _, real_keys, cu_seqlens, *ctx.options, _length_exponent, ctx.keep_lean = inputs
    ctx.save_for_backward(q, k, v, real_keys, cu_seqlens, *output)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, real_keys, cu_seqlens, *saved = ctx.saved_tensors
    dq, dk, dv, d_offset = _backward_operator(q, k, v, saved, list(grads[:3]), real_keys, cu_seqlens, *ctx.options)
    return dq, dk, dv, d_offset if ctx.keep_lean else None, *[None] * 7


forward_operator.register_autograd(_differentiate, setup_context=_save)


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """x with the strides that the compiler was promised. It is copied only if the kernel chose others."""
    if x.stride() == torch.empty_like(like, device="meta").stride() and not x.storage_offset():
        return x
    return torch.empty_like(like).copy_(x)
