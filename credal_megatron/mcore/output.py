"""The output layer, with a cross-entropy that never holds all the logits.

`F.linear_cross_entropy` cannot replace it: it takes no vocabulary split over ranks, and gives either the sum with its
gradient or each token's loss, where the vacuity losses need both from one pass.
"""

from typing import Any, Literal, override

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..sizes import loss_chunk_tokens
from .fusing import row_by_row


class OutputLayer(nn.Module):
    """This tensor-parallel rank's rows, of which those past `outputs` in the whole layer are padding."""

    def __init__(self, weight: nn.Parameter | None, outputs: int, group: dist.ProcessGroup, sharded: bool) -> None:
        """`weight` is None if it is the embedding. `sharded` says that each rank gets a part of the sequence."""
        super().__init__()
        self.weight, self.outputs, self.group, self.sharded = weight, outputs, group, sharded

    @override
    def forward(
        self,
        hidden: Tensor,
        tied: Tensor | None,
        labels: Tensor | None = None,
        scored: Tensor | None = None,
        gradient_on: Literal["sum", "each"] = "sum",
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Without labels, this rank's logits. With them, the sum of the losses and each token's, in fp32.

        A token with a negative label has loss 0. Only `gradient_on` is differentiable, and "each" has to compute
        the logits twice. `scored`, from `scored_places`, spares the other tokens their logits.
        """
        weight = self.weight if tied is None else tied
        assert weight is not None
        join = gather_from_sequence_parallel_region if self.sharded else copy_to_tensor_model_parallel_region
        hidden = join(hidden, group=self.group).squeeze(1)
        if labels is None:
            return self.logits(hidden, weight)
        if scored is None:
            return self._losses(hidden, weight, labels, gradient_on)
        total, each = self._losses(hidden.index_select(0, scored), weight, labels[scored], gradient_on)
        return total, each.new_zeros(len(labels)).index_copy(0, scored, each)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden @ weight.T
        # Padding rows get probability 0, and with it gradient 0, so autograd need not know of this.
        logits.data[:, max(self.outputs - len(weight) * self.group.rank(), 0) :] = -torch.inf
        return logits

    def sweep(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, scale: Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each token's loss and, of their sum under `scale`, the `wanted` gradients on `hidden` and `weight`."""
        losses = torch.empty_like(labels, dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.zeros_like(weight) if wanted[1] else None
        scale = (labels >= 0).float() if scale is None else scale.where(labels >= 0, 0.0)
        column = labels[:, None] - self.group.rank() * len(weight)
        own = (column >= 0) & (column < len(weight))
        column = column.where(own, 0)

        step = loss_chunk_tokens(*hidden.shape)
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            logits = self.logits(hidden[rows], weight)
            at_label = logits.gather(1, column[rows]).float()
            _log_sum_exp(logits, normaliser := torch.empty_like(at_label))
            normaliser, chosen = self._over_ranks(normaliser, at_label.where(own[rows], 0.0))
            losses[rows] = (normaliser - chosen)[:, 0]
            if not any(wanted):
                continue
            _to_scaled_probabilities(logits, normaliser, scale[rows, None])  # from here on they are their gradient
            # At the label, p − 1 is taken before rounding: for a confident token it is far smaller than p.
            at_label = ((at_label - normaliser).exp() - own[rows].float()) * scale[rows, None]
            logits[torch.arange(len(logits), device=logits.device)[:, None], column[rows]] = at_label.to(logits.dtype)
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows])
            if d_weight is not None:
                d_weight.addmm_(logits.T, hidden[rows])
            del logits  # before the next are made
        return losses.where(labels >= 0, 0.0), d_hidden, d_weight

    def _losses(self, hidden: Tensor, weight: Tensor, labels: Tensor, gradient_on: str) -> tuple[Tensor, Tensor]:
        if gradient_on == "sum" and torch.is_grad_enabled():
            return _SummedLoss.apply(hidden, weight, labels, self)
        each = _TokenLosses.apply(hidden, weight, labels, self)
        return each.detach().sum(), each

    def _over_ranks(self, normaliser: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        if self.group.size() == 1:
            return normaliser, chosen
        parts = normaliser.new_empty(self.group.size(), 2, *normaliser.shape)
        dist.all_gather(list(parts), torch.stack([normaliser, chosen]), self.group)
        return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)


def scored_places(labelled: Tensor) -> Tensor | None:
    """Where logits are needed, or None if that is nearly everywhere. A prompt's would cost as much as many layers."""
    return labelled.nonzero()[:, 0] if labelled.sum() < 0.9 * len(labelled) else None


class _SummedLoss(torch.autograd.Function):
    """Every token will get the same gradient, so all but that factor is taken while the logits are there."""

    @staticmethod
    @override
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: OutputLayer) -> tuple[Tensor, Tensor]:
        each, *ctx.gradients = layer.sweep(hidden, weight, labels, None, ctx.needs_input_grad[:2])
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, grad: Tensor, _each: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # they are used up, so a second backward pass must fail
        factor = grad[None] if grad.is_cuda else grad  # a GPU would round a factor with no axes to bf16
        return *(x if x is None else x.mul_(factor) for x in gradients), None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: OutputLayer) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.layer = layer
        return layer.sweep(hidden, weight, labels, None, (False, False))[0]

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.layer.sweep(*ctx.saved_tensors, grad, ctx.needs_input_grad[:2])[1:], None, None


@row_by_row
def _log_sum_exp(logits: Tensor, out: Tensor) -> None:
    out.copy_(logits.float().logsumexp(1, keepdim=True))


@row_by_row
def _to_scaled_probabilities(logits: Tensor, normaliser: Tensor, scale: Tensor) -> None:
    logits.copy_((logits - normaliser).exp_().mul_(scale))
