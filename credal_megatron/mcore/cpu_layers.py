"""Layers for a CPU, where torch and Megatron have no fused RMSNorm or SwiGLU. Each keeps only its input."""

from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..core.onednn import is_preferred, product
from .fusing import blocks

_LEAST_WIDTH = 128  # below it, oneDNN's calls cost more than they save


def adapt_layer(layer: Any) -> None:
    """Give one of Megatron's transformer layers a lean MLP and, where they are faster, oneDNN's products."""
    layer.mlp, config, attention = GatedMLP(layer.mlp), layer.config, layer.self_attention
    # Megatron's own product also communicates, and in bf16 it is oneDNN's already.
    is_plain = config.tensor_model_parallel_size == 1 and not config.bf16
    if is_plain and config.hidden_size >= _LEAST_WIDTH and is_preferred():
        for linear in (attention.linear_qkv, attention.linear_proj, *layer.mlp.children()):
            linear._forward_impl = _linear


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None, **_unused: Any) -> Tensor:
    output = Linear.apply(input.flatten(0, -2), weight).unflatten(0, input.shape[:-1])
    return output if bias is None else output + bias


class Linear(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight)

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dx = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return dx, None if x is None else product(grad.T, x.contiguous().T)


class GatedMLP(nn.Module):
    """Takes over the two layers of Megatron's MLP."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = mlp.linear_fc1, mlp.linear_fc2

    @override
    def forward(self, hidden: Tensor, **_unused: Any) -> tuple[Tensor, None]:
        return self.linear_fc2(SwiGLU.apply(self.linear_fc1(hidden)[0]))


class SwiGLU(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, value = both.chunk(2, -1)
        return F.silu(gate).mul_(value)

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        result = torch.empty_like(both)
        for own, gate, value, d_gate, d_value in blocks(grad, *both.chunk(2, -1), *result.chunk(2, -1)):
            torch.mul(F.silu(gate), own, out=d_value)
            torch.ops.aten.silu_backward(own * value, gate, grad_input=d_gate)
        return result


class Normalise(torch.autograd.Function):
    """`F.rms_norm` over the last axis."""

    @staticmethod
    @override
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result, scales, wide_weight = x.new_empty(x.shape), [], weight.float()
        for own, out in blocks(x, result):
            wide = own.float()
            scales.append(torch.linalg.vector_norm(wide, 2, -1, True).square_().div_(x.size(-1)).add_(eps).rsqrt_())
            out.copy_((wide * scales[-1]).mul_(wide_weight))
        ctx.save_for_backward(x, weight, torch.cat(scales))
        return result

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        result, wide_weight = x.new_empty(x.shape), weight.float()
        d_weight = torch.zeros_like(wide_weight)
        for own, own_grad, scale, out in blocks(x, grad, scales, result):
            unit, wide = own.float() * scale, own_grad.float()
            both = wide * unit
            d_weight += both.flatten(0, -2).sum(0)
            along = (both @ wide_weight)[..., None]
            out.copy_((wide * wide_weight).addcmul_(unit, along, value=-1 / x.size(-1)).mul_(scale))
        return result, d_weight.to(weight.dtype), None
