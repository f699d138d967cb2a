"""The linear-time correction that turns softmax attention into credal attention, in torch operations.

With `lse` the kernel's log-sum-exp, L the number of visible keys and b the offset, including its length term:

    log α₀ = logaddexp(lse + b, log L)        U = sigmoid(log L − lse − b)
    output = (1 − U) softmax_output + U mean(visible v)

`correction_triton` has the same three functions as GPU kernels; docs/attention.md has the derivation.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .mask import Mask
from .sums import sum_over_keys, sum_over_queries

# A row of dO that carries a gradient g on log α₀ is at least this many epsilons of |g|: 2⁻³⁰ |g| in fp32.
FLOOR_EPSILONS = 2.0**-7
# Below this a row of dO counts as zero, so that nothing is divided by a denormal.
NEGLIGIBLE = 2.0**-120


class Blend(NamedTuple):
    output: Tensor
    vacuity: Tensor
    log_alpha0: Tensor
    certainty: Tensor  # 1 − U, which a subtraction would lose when U is near 1
    lse: Tensor  # log α₀ − b: with it, the kernel's backward pass weighs a key by e / α₀
    # softmax_output − mean, for the offset's gradient. From a rounded output it would be mostly noise
    # whenever U is near 0 or 1.
    lean: Tensor | None


class Backward(NamedTuple):
    grad: Tensor  # what the kernel's backward pass takes as dO
    out: Tensor  # and as its output
    d_offset: Tensor | None
    shares: tuple[Tensor, ...]  # dO / α₀, summed over each group of heads, as `spread` wants it


class Correction(NamedTuple):
    blend: Callable[..., Blend]
    prepare_backward: Callable[..., Backward]
    spread: Callable[..., Tensor]


def blend(
    out: Tensor, lse: Tensor, v: Tensor, offset: Tensor | None, length_exponent: float, mask: Mask, keep_lean: bool
) -> Blend:
    """Credal attention from the kernel's `out`, which is used up, and `lse`."""
    count = mask.count.clamp(min=1).to(lse.dtype)
    lse, log_count = lse.contiguous(), count.log()
    if mask.real_keys is not None:
        lse, out = lse.masked_fill(mask.empty, -torch.inf), out.masked_fill_(mask.empty[..., None], 0.0)
    if length_exponent:
        offset = length_exponent * log_count if offset is None else offset.add(log_count, alpha=length_exponent)
    evidence, prior = (lse, log_count) if offset is None else (lse + offset, log_count - offset)
    vacuity, certainty = torch.sigmoid(log_count - evidence), torch.sigmoid(evidence - log_count)

    mean = sum_over_keys(v, mask).div_(count[..., None]).type_as(out)[:, :, None]
    lean = (_by_group(out, v) - mean).flatten(1, 2) if keep_lean else None
    mix_(_by_group(out, v), mean, _by_group(certainty, v))
    return Blend(out, vacuity, torch.logaddexp(evidence, log_count), certainty, torch.logaddexp(lse, prior), lean)


def mix_(softmax: Tensor, mean: Tensor, certainty: Tensor) -> Tensor:
    """The output, in place of `softmax`. The weight is 1 − U, whose rounding costs no more than the output's own."""
    return torch.lerp(mean, softmax, certainty.unsqueeze(-1).type_as(softmax), out=softmax)


def prepare_backward(grad: Tensor, g: Tensor | None, saved: Blend, v: Tensor, mask: Mask) -> Backward:
    """What the kernel's backward pass needs, given the gradients on the output and (g) on log α₀."""
    d_offset = None
    if saved.lean is not None:
        pull = saved.vacuity * (grad * saved.lean).sum(-1)
        d_offset = saved.certainty * (pull if g is None else pull + g)

    weight = _by_group(saved.vacuity / mask.count.clamp(min=1), v)[..., None]
    heads = zip(_by_group(grad, v).unbind(2), weight.unbind(2), strict=True)
    shares = torch.mul(*next(heads))
    for head in heads:
        shares.addcmul_(*head)

    out = saved.output
    if g is not None:
        grad, out = _fold(grad, out, g)
    return Backward(grad, out, d_offset, (shares,))


def spread(dv: Tensor, shares: tuple[Tensor, ...], mask: Mask) -> Tensor:
    """Add to the kernel's dv what each value receives through the mean."""
    return dv.add_(sum_over_queries(shares[0], mask))


IN_TORCH = Correction(blend, prepare_backward, spread)


def _fold(grad: Tensor, out: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the kernel's row term dO·out into dO·out − g, by moving `out` along dO.

    A row of dO can be zero while its g is not, so such a row is first given a size too small to matter.
    """
    floor = g.abs() * (FLOOR_EPSILONS * torch.finfo(g.dtype).eps)
    peak = grad.abs().amax(-1).to(g.dtype)
    grad = grad.clone()
    grad[..., 0] = torch.where(peak < floor, floor, grad[..., 0])
    peak = torch.maximum(peak, grad[..., 0].abs())
    # Dividing by the peak before squaring keeps tiny rows from underflowing.
    unit = grad / peak.clamp(min=NEGLIGIBLE)[..., None]
    step = torch.where(peak > NEGLIGIBLE, g / peak / torch.linalg.vecdot(unit, unit), 0.0)
    return grad, torch.addcmul(out, unit, -step[..., None], out=torch.empty_like(out))


def _by_group(x: Tensor, v: Tensor) -> Tensor:
    """[B,H,...] as [B,G,H/G,...]."""
    return x.unflatten(1, (v.size(1), -1))
