"""Credal attention and its softmax twin, on the fused path."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import choose_kernel
from .fused import FusedCredal, FusedSoftmax, aligned, on_device
from .inference import decode, is_decoding, prefill, readings
from .inputs import check_inputs, document_bounds, wide_type
from .mask import Mask, make_mask
from .operators import forward_operator
from .result import CredalResult

_FEW_QUERIES = 64


def credal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    scale: float | None = None,
    offset: Tensor | float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
    length_exponent: float = 0.0,
) -> CredalResult:
    """Attention with weights (exp(s + offset + length_exponent · log L) + 1) / α₀, in memory linear in the length.

    L is the number of keys that the query sees.
    A hidden key has neither evidence nor the +1. A query that sees no key gives output 0 and vacuity 1.

    Args:
        q: [B,H,Q,D]. With fewer queries than keys, they are the last Q positions.
        k: [B,G,K,D], where G divides H.
        v: [B,G,K,D].
        causal: Hide the keys after a query.
        scale: Multiplies q·k. The default is 1/√D.
        offset: Added to all of a query's scores; broadcasts to [B,H,Q].
        key_padding_mask: [B,K], True at real tokens.
        cu_seqlens: The bounds of packed documents, from 0 to K, for B = 1. They are read on the host:
            keep them there to spare a GPU the wait.
        window: How many keys a causal query sees, itself included.
        length_exponent: Multiplies the evidence by L to this power. At 1, the prior's total weight is constant.
    """
    q, k, v = _autocast(q, k, v)
    check_inputs(q, k, v, causal, offset, key_padding_mask, window)
    if offset is not None:
        offset = torch.as_tensor(offset, dtype=wide_type(q.dtype), device=q.device)
    if torch.compiler.is_compiling():
        like, bounds = q, None if cu_seqlens is None else torch.as_tensor(cu_seqlens)
        q, k, v, scale = _for_kernels(q, k, v, scale)
        mask_arguments = key_padding_mask, bounds, causal, window
        output, vacuity, log_alpha0, *_ = forward_operator(
            q, k, v, _by_row(offset, q), *mask_arguments, scale, length_exponent, _wants_gradients(offset)
        )
        return CredalResult(_restore(output, like), vacuity, log_alpha0)
    mask = make_mask(q, k, causal, key_padding_mask, document_bounds(cu_seqlens, q, k), window)
    return CredalResult._make(masked_credal_attention(q, k, v, mask, scale, offset, length_exponent))


def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
) -> Tensor:
    """Ordinary attention with the masks and kernels of `credal_attention`."""
    q, k, v = _autocast(q, k, v)
    check_inputs(q, k, v, causal, None, key_padding_mask, window)
    mask = make_mask(q, k, causal, key_padding_mask, document_bounds(cu_seqlens, q, k), window)
    return masked_softmax_attention(q, k, v, mask, scale)


def masked_credal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float | None = None,
    offset: Tensor | None = None,
    length_exponent: float = 0.0,
    with_vacuity: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`credal_attention` for a model whose layers share one mask. The arguments are not checked."""
    if torch.is_autocast_enabled(device_type := q.device.type):
        q, k, v = _autocast(q, k, v)
        with torch.autocast(device_type, enabled=False):
            return masked_credal_attention(q, k, v, mask, scale, offset, length_exponent, with_vacuity)
    like, decoding = q, is_decoding(mask)
    q, k, v, scale = _for_kernels(q, k, v, scale)
    q, k, v = map(aligned, (q, k, v))
    # For several queries on a GPU, the fused correction is already the fewest launches.
    if _wants_gradients(q, k, v, offset) or (q.is_cuda and not decoding):
        offset = _by_row(offset, q)
        with on_device(q.device):
            kernel = choose_kernel(q, k, mask)
            output, vacuity, log_alpha0 = FusedCredal.apply(q, k, v, offset, length_exponent, mask, scale, kernel)
    else:
        output, odds = (decode if decoding else prefill)(q, k, v, offset, length_exponent, mask, scale)
        vacuity, log_alpha0 = readings(odds, mask) if with_vacuity else (None, None)
    output = _restore(output, like)
    return (output, vacuity, log_alpha0) if with_vacuity else (output, None, None)


def masked_softmax_attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None = None) -> Tensor:
    """`softmax_attention` in the same way."""
    q, k, v = _autocast(q, k, v)
    like = q
    q, k, v, scale = _for_kernels(q, k, v, scale)
    q, k, v = map(aligned, (q, k, v))
    with on_device(q.device):
        return _restore(FusedSoftmax.apply(q, k, v, mask, scale, choose_kernel(q, k, mask)), like)


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not torch.is_autocast_enabled(q.device.type) or q.dtype == torch.float64:
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _for_kernels(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Tensor, float]:
    """The inputs in a type and head size that kernels take."""
    head_size = q.size(-1)
    if _needs_fp32(q, k, v):
        q, k, v = q.float(), k.float(), v.float()
    if q.is_cuda and head_size % 8:
        q, k, v = (F.pad(x, (0, -head_size % 8)) for x in (q, k, v))
    if scale is None:
        scale = head_size**-0.5
    elif scale <= 0:  # some kernels mask with −∞ first and scale afterwards
        q, scale = q * scale, 1.0
    return q, k, v, scale


def _by_row(offset: Tensor | None, q: Tensor) -> Tensor | None:
    return None if offset is None else offset.to(wide_type(q.dtype)).expand(q.shape[:3])


def _restore(output: Tensor, like: Tensor) -> Tensor:
    """The output in the caller's type and head size."""
    if output.shape != like.shape:
        output = output[..., : like.size(-1)]
    return output if output.dtype == like.dtype else output.to(like.dtype)


def _needs_fp32(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if q.dtype == torch.float16:  # its range cannot hold what the backward pass folds into the output
        return True
    # A kernel's backward pass reads the rounded output. At large scores only some rows have a gradient,
    # and among a few queries those are too few for bf16's rounding to average out.
    return q.dtype == torch.bfloat16 and q.size(2) < _FEW_QUERIES and _wants_gradients(q, k, v)


def _wants_gradients(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
