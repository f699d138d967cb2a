"""Choosing a kernel, and checking it against the reference before its first use on a GPU.

The fused path relies on details that torch does not promise, such as the layout of the log-sum-exp and
where a causal mask is aligned. A new torch, cuDNN or card could change one without raising an error.
"""

import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .fused import FusedCredal, on_device
from .kernels import KERNELS, Kernel, KernelError
from .mask import Mask
from .precision import use_full_fp32_matmuls
from .reference import reference_attention

_TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}
_CHECKED_DEVICES = ("cuda",)
_KEYS = 160  # more than one block of every kernel, and not a whole number of them
_LENGTH_EXPONENT = 0.25  # small enough for the vacuity to stay far from 0
_NAMES = ("output", "vacuity", "log_alpha0", "dq", "dk", "dv", "d_offset")


class Use(NamedTuple):
    """All that can steer a kernel onto different code."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    group_size: int
    causal: bool
    windowed: bool
    packed: bool
    padded: bool
    fewer_queries: bool
    one_query: bool


def choose_kernel(q: Tensor, k: Tensor, mask: Mask) -> Kernel:
    """The fastest kernel that takes these inputs. `torch.nn.attention.sdpa_kernel` narrows the choice."""
    reasons, device_type = [], q.device.type
    for kernel in KERNELS:
        if kernel.device_type != device_type:
            continue
        reason = kernel.refusal(q, mask)
        if reason is None and device_type in _CHECKED_DEVICES:
            use = Use(
                *(q.device, q.dtype, q.size(3), q.size(1) // k.size(1), mask.causal, mask.window is not None),
                *(mask.packed, mask.real_keys is not None, mask.shift != 0, mask.n_queries == 1),
            )
            reason = disagreement(kernel, use)
        if reason is None:
            return kernel
        reasons.append(f"{kernel.name} {reason}")
    why = "; ".join(reasons) or f"none runs on {device_type}"
    raise KernelError(f"no attention kernel can take these inputs: {why}")


@cache
def disagreement(kernel: Kernel, use: Use) -> str | None:
    """How the kernel, with the correction, differs from the fp64 reference on a small input of this kind."""
    # The caller may be in inference mode, or in a checkpoint that counts the tensors saved for backward.
    own_saves = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), own_saves, on_device(use.device), use_full_fp32_matmuls():
        found, expected = _run_both(kernel, use)
    for name, a, b in zip(_NAMES, found, expected, strict=True):
        error = ((a.cpu().double() - b).norm() / b.norm()).item()
        if not error <= _TOLERANCE[use.dtype]:
            reason = f"disagrees with the reference ({name} is off by {error:.1e})"
            warnings.warn(f"attention kernel {kernel.name} {reason} and will not be used for {use}", stacklevel=2)
            return reason
    return None


def _run_both(kernel: Kernel, use: Use) -> tuple[list[Tensor], list[Tensor]]:
    generator = torch.Generator().manual_seed(0)  # the caller's random stream must not move

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(use.dtype).double()

    n_queries = 1 if use.one_query else 70 if use.fewer_queries else _KEYS
    rows = (1 if use.packed else 2, 2 * use.group_size, n_queries)
    keys = (rows[0], 2, _KEYS, use.head_size)
    inputs = [x.requires_grad_() for x in (random(*rows, use.head_size), random(*keys), random(*keys), random(*rows))]
    grads = [random(*rows, use.head_size), random(*rows), random(*rows)]
    grads[0][:, 0] = 0  # rows where only the vacuity has a gradient
    real_keys = random(rows[0], _KEYS) > -0.5 if use.padded else None
    bounds = (0, 3, 101, _KEYS) if use.packed else (0, _KEYS)
    window, scale = 37 if use.windowed else None, use.head_size**-0.5

    q, k, v, offset = inputs
    expected = reference_attention(
        q,
        k,
        v,
        use.causal,
        scale,
        offset,
        real_keys,
        bounds if use.packed else None,
        window,
        length_exponent=_LENGTH_EXPONENT,
    )
    expected_grads = torch.autograd.grad(expected, inputs, grads)

    # The function is differentiated by hand: the autograd engine may be what called us.
    mask = Mask(n_queries, _KEYS, use.causal, window, bounds, use.device, _to(real_keys, use.device))
    q, k, v = (x.detach().to(use.device, use.dtype) for x in inputs[:3])
    offset = offset.detach().to(use.device, torch.float32).requires_grad_()
    found = FusedCredal.apply(q, k, v, offset, _LENGTH_EXPONENT, mask, scale, kernel)
    found_grads = found[0].grad_fn.apply(*(grad.to(x) for grad, x in zip(grads, found, strict=True)))
    return [x.detach() for x in (*found, *found_grads[:4])], [x.detach() for x in (*expected, *expected_grads)]


def _to(x: Tensor | None, device: torch.device) -> Tensor | None:
    return None if x is None else x.to(device)
