"""The learned evidence offset."""

from typing import NamedTuple, override

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..config import EvidenceOffset as OffsetKind


class EvidenceOffsets(NamedTuple):
    """Travels as `attention_bias`, the one spare argument that Megatron passes on."""

    values: Tensor  # [s, b, this rank's heads]


class EvidenceOffset(nn.Module):
    """A number for each head and, with `per_query`, a linear function of the layer's input. Both start at 0.

    Every tensor-parallel rank holds all heads' parameters. They are small, and the ranks then exchange a
    number for each token and head instead of the layer's whole input or its gradient.
    """

    def __init__(self, config: TransformerConfig, group: ProcessGroup, per_query: bool) -> None:
        super().__init__()
        self.group, self.sequence_parallel = group, config.sequence_parallel
        device = "cpu" if config.use_cpu_initialization or not torch.cuda.is_available() else "cuda"
        zeros = torch.zeros((), dtype=config.params_dtype, device=device).new_zeros
        self.bias = nn.Parameter(zeros(config.num_attention_heads))
        self.weight = nn.Parameter(zeros(config.num_attention_heads, config.hidden_size)) if per_query else None

    @classmethod
    def of_kind(cls, kind: OffsetKind, config: TransformerConfig, group: ProcessGroup) -> "EvidenceOffset | None":
        return None if kind == "none" else cls(config, group, per_query=kind == "query")

    @override
    def forward(self, hidden: Tensor) -> EvidenceOffsets:
        offsets, ranks = self._shared(self.bias).float(), self.group.size()
        if self.weight is not None and self.sequence_parallel:
            scores = F.linear(hidden, self._shared(self.weight))
            offsets = offsets + tensor_parallel.gather_from_sequence_parallel_region(scores, group=self.group)
        elif self.weight is not None:
            offsets = offsets + self._shared(F.linear(hidden, self.weight))
        if ranks > 1:
            offsets = offsets.chunk(ranks, -1)[self.group.rank()]
        length = hidden.size(0) * (ranks if self.sequence_parallel else 1)
        return EvidenceOffsets(offsets.expand(length, hidden.size(1), -1))

    def _shared(self, x: Tensor) -> Tensor:
        """x, with its gradient summed over the ranks."""
        return x if self.group.size() == 1 else tensor_parallel.copy_to_tensor_model_parallel_region(x, self.group)
