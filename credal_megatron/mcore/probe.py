"""Takes a layer's vacuity out of the model, and brings its gradient back in.

Under Megatron's recomputation a layer first runs without a graph, so a tensor kept from that run would
lose its gradient without an error. Instead the gradient waits in the probe, and joins the graph that
the second run builds.
"""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor


class Probe:
    def __init__(self) -> None:
        self.listening = False
        self.reading: tuple[Tensor, Tensor] | None = None  # vacuity and log α₀, [B,H,S]
        self.waiting_gradient: Tensor | None = None

    def pass_through(self, output: Tensor, vacuity: Tensor, log_alpha0: Tensor) -> Tensor:
        gradient, self.waiting_gradient = self.waiting_gradient, None
        if self.listening:
            self.reading = vacuity, log_alpha0
        elif gradient is not None:
            return _Inject.apply(output, vacuity, gradient)
        return output

    def take(self) -> tuple[Tensor, Tensor]:
        """The reading. Any further call of the layer is a recomputation."""
        reading, self.reading, self.listening = self.reading, None, False
        assert reading is not None, "the layer did not run its core attention"
        return reading


def connect(hidden: Tensor, probes: Sequence[Probe], vacuities: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The layers' final output and their vacuities, which now have gradients however they were computed."""
    hidden, *connected = _Connect.apply(probes, hidden, *vacuities)
    return hidden, connected


class _Connect(torch.autograd.Function):
    """Because `hidden` passes through, the backward pass comes here before it reaches any layer."""

    @staticmethod
    @override
    def forward(ctx: Any, probes: Sequence[Probe], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.probes = probes
        return tensors

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        for probe, has_graph, gradient in zip(ctx.probes, ctx.needs_input_grad[2:], gradients[1:], strict=True):
            probe.waiting_gradient = None if has_graph else gradient
        return None, *gradients


class _Inject(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, output: Tensor, vacuity: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return output

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient, None
