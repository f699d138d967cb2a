"""The fused path as autograd functions: a stock kernel, with and without the credal correction."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, override

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .correction import IN_TORCH, Blend, Correction
from .kernels import Kernel, capability
from .mask import Mask

_TRITON_HEAD_SIZE = 256  # a wider row does not fit a program's registers


def credal_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offset: Tensor | None,
    length_exponent: float,
    mask: Mask,
    scale: float,
    kernel: Kernel,
    keep_lean: bool,
) -> Blend:
    with torch.autocast(q.device.type, enabled=False):
        out, lse = kernel.forward(q, k, v, mask, scale)
        values = v if mask.real_keys is None else v * mask.real_keys[:, None, :, None]
        return correction_for(q).blend(out, lse, values, offset, length_exponent, mask, keep_lean)


def credal_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: Blend,
    grads: Sequence[Tensor | None],
    mask: Mask,
    scale: float,
    kernel: Kernel,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k, v and the offset, from those of the output, the vacuity and log α₀."""
    grad, d_vacuity, g = grads
    with torch.autocast(q.device.type, enabled=False):
        grad = torch.zeros_like(saved.output) if grad is None else aligned(grad)
        if d_vacuity is not None:  # U = L exp(−log α₀)
            g = -saved.vacuity * d_vacuity if g is None else g - saved.vacuity * d_vacuity
        prepared = correction_for(q).prepare_backward(grad, g, saved, v, mask)
        dq, dk, dv = kernel.backward(prepared.grad, q, k, v, prepared.out, saved.lse, mask, scale)
        dv = correction_for(q).spread(dv, prepared.shares, mask)
        if mask.real_keys is not None:
            dv *= mask.real_keys[:, None, :, None]
    return dq, dk, dv, prepared.d_offset


class FusedCredal(torch.autograd.Function):
    @staticmethod
    @override
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offset: Tensor | None,
        length_exponent: float,
        mask: Mask,
        scale: float,
        kernel: Kernel,
    ) -> tuple[Tensor, Tensor, Tensor]:
        blend = credal_forward(q, k, v, offset, length_exponent, mask, scale, kernel, keep_lean=ctx.needs_input_grad[3])
        # Autograd forbids in-place changes to a view that a function returns.
        output = blend.output.detach()
        ctx.save_for_backward(q, k, v, output, *blend[1:])
        ctx.mask, ctx.scale, ctx.kernel = mask, scale, kernel
        ctx.set_materialize_grads(False)
        return output, blend.vacuity, blend.log_alpha0

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        return *credal_backward(q, k, v, Blend(*saved), grads, ctx.mask, ctx.scale, ctx.kernel), *[None] * 4


class FusedSoftmax(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, kernel: Kernel) -> Tensor:
        out, lse = kernel.forward(q, k, v, mask, scale)
        if mask.real_keys is not None:
            out, lse = out.masked_fill_(mask.empty[..., None], 0.0), lse.masked_fill(mask.empty, 0.0)
        out = out.detach()
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mask, ctx.scale, ctx.kernel = mask, scale, kernel
        return out

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernel.backward(aligned(grad), *ctx.saved_tensors, ctx.mask, ctx.scale), None, None, None


def aligned(x: Tensor) -> Tensor:
    """x, copied only if the kernels could not read its rows as they lie."""
    *strides, last = x.stride()
    if last == 1 and all(strides) and not (x.is_cuda and any(n % 8 for n in (x.storage_offset(), *strides))):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def on_device(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def correction_for(q: Tensor) -> Correction:
    return _gpu_correction(q.device) if q.is_cuda and q.size(-1) <= _TRITON_HEAD_SIZE else IN_TORCH


@cache
def _gpu_correction(device: torch.device) -> Correction:
    if find_spec("triton") is None or capability(device) < (8, 0):
        return IN_TORCH
    from .correction_triton import IN_TRITON  # here, because Triton is optional

    return IN_TRITON
