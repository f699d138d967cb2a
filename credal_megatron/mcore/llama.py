"""The parts of a Llama layer that megatron-core has fast only with Transformer Engine."""

from typing import Any, override

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn

from ..config import ModelConfig
from .cpu_layers import Normalise
from .fusing import compiled_on_gpu
from .offset import EvidenceOffset


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.eps, self.partial_input = eps, config.sequence_parallel

    @override
    def forward(self, x: Tensor) -> Tensor:
        # Under sequence parallelism each rank sees other tokens, so the weight's gradient must be summed.
        weight = copy_to_tensor_model_parallel_region(self.weight) if self.partial_input else self.weight
        return Normalise.apply(x, weight, self.eps) if x.is_cpu else F.rms_norm(x, x.shape[-1:], weight, self.eps)


class HeadNorm(RMSNorm):
    """For queries or keys. Each tensor-parallel rank sees other heads, so the weight's gradient is always summed."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, config.kv_channels, config.layernorm_epsilon)
        self.partial_input = True


class RotaryAttention(SelfAttention):
    """Megatron's projections and weights, with a RoPE that takes any positions and is one kernel."""

    def __init__(self, *args: Any, model: ModelConfig, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.evidence_offset = EvidenceOffset.of_kind(model.offset, self.config, self.pg_collection.tp)
        self.q_layernorm, self.k_layernorm = (HeadNorm(self.config) if model.qk_norm else None for _ in "qk")
        # Added here: where its weight is frozen, Megatron's layer gives the bias no gradient.
        self.linear_qkv.skip_bias_add = True
        self.rotated = self.layer_number - 1 not in (model.unrotated_layers or [])

    @override
    def forward(
        self, hidden_states: Tensor, *, rotary_pos_emb: Tensor, packed_seq_params: PackedSeqParams, **_unused: Any
    ) -> tuple[Tensor, None]:
        mixed, bias = self.linear_qkv(hidden_states)
        mixed = mixed if bias is None else mixed + bias
        groups = mixed.unflatten(2, (self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head))
        if self.q_layernorm and self.k_layernorm:
            q, k, v = _split(groups)
            groups = torch.cat([self.q_layernorm(q), self.k_layernorm(k), v], 3)
        context = self.core_attention(
            *_split_and_rotate(groups, rotary_pos_emb if self.rotated else None),
            None,
            attention_bias=self.evidence_offset and self.evidence_offset(hidden_states),
            packed_seq_params=packed_seq_params,
        )
        return self.linear_proj(context)


def _split(groups: Tensor) -> tuple[Tensor, ...]:
    """[s,b,groups,heads + 2,d], where a group is its queries, its key and its value."""
    return groups.split([groups.size(3) - 2, 1, 1], 3)


@compiled_on_gpu
def _split_and_rotate(groups: Tensor, turns: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each [s,b,heads,d]."""

    def rotate(x: Tensor) -> Tensor:
        if turns is None:
            return x.flatten(2, 3).contiguous()
        cos, sin = turns[:, :, None, None, None, None]
        halves = x.unflatten(-1, (2, -1))
        sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
        return torch.addcmul(halves * cos, halves.flip(-2), sin * sign).to(x.dtype).flatten(-2).flatten(2, 3)

    q, k, v = _split(groups)
    return rotate(q), rotate(k), v.flatten(2, 3).contiguous()
