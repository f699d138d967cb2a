"""The decoder layer. Its weights have Llama's names, except that `self_attn` is `credal_attn`."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.attention import credal_attention, masked_credal_attention, masked_softmax_attention
from ..core.gating import gate_heads
from .configuration import SLIDING, CredalConfig
from .layout import Layout, Masks

# Hidden states [B,S,hidden], then vacuity and log α₀ [B,H,S] if they were asked for.
type LayerOutput = tuple[Tensor, Tensor | None, Tensor | None]


class RMSNorm(nn.RMSNorm):
    eps: float

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.is_grad_enabled():
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        # torch fuses this only on a GPU. On a CPU it makes several fp32 copies of x, where one at most will do.
        wide = x if x.element_size() >= 4 else x.float()
        norm = torch.linalg.vector_norm(wide, 2, -1, keepdim=True)
        scale = torch.full_like(norm, self.eps).addcmul_(norm, norm, value=1 / x.size(-1)).rsqrt_()
        return (x * scale if wide is x else wide.mul_(scale).type_as(x)).mul_(self.weight)


class EvidenceOffset(nn.Module):
    """A number for each head and, for the kind "query", a linear function of the layer's input.

    It is not an `nn.Linear`, which adapters and quantisers would replace.
    """

    def __init__(self, config: CredalConfig) -> None:
        super().__init__()
        heads, per_query = config.num_attention_heads, config.evidence_offset == "query"
        self.bias = nn.Parameter(torch.zeros(heads))
        self.weight = nn.Parameter(torch.zeros(heads, config.hidden_size)) if per_query else None

    @override
    def forward(self, hidden: Tensor) -> Tensor:
        """[H,1] or [B,H,S], in fp32."""
        offset = self.bias.float().unsqueeze(1)
        return offset if self.weight is None else offset + F.linear(hidden, self.weight).mT


class CredalAttention(nn.Module):
    def __init__(self, config: CredalConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = layer_idx, config.head_dim
        self.credal, self.gated = config.attention == "credal", config.head_gating
        self.length_exponent = config.length_exponent
        self.rotary = layer_idx not in config.unrotated_layers
        self.window = config.sliding_window if config.layer_types[layer_idx] == SLIDING else None

        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.evidence_offset = EvidenceOffset(config) if self.credal and config.evidence_offset != "none" else None

    @override
    def forward(self, hidden: Tensor, layout: Layout, cache: Cache | None, output_vacuity: bool) -> LayerOutput:
        batch, length, _ = hidden.shape
        # A decoding step is paced by its number of operations, and one token needs no transposing.
        single = length == 1
        by_head = (batch, -1, 1, self.head_dim) if single else (batch, length, -1, self.head_dim)
        q = self.q_proj(hidden).view(by_head)
        k = self.k_proj(hidden).view(by_head)
        v = self.v_proj(hidden).view(by_head)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            q, k = _rotate(q, layout), _rotate(k, layout)

        packed = layout.masks.bounds is not None
        if packed:  # documents are told apart along one row
            q, k, v, hidden = (x.flatten(0, 1)[None] for x in (q, k, v, hidden))
        if not single:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        if self.window is not None:  # a cache need not have dropped the keys that no query sees
            k, v = (x[:, :, 1 - self.window - q.size(2) :] for x in (k, v))

        evidence_offset = self.evidence_offset
        offset = None if evidence_offset is None else evidence_offset(hidden)
        output, vacuity, log_alpha0 = self._attend(q, k, v, offset, layout.masks, output_vacuity)
        if packed and vacuity is not None and log_alpha0 is not None:
            vacuity, log_alpha0 = (x.view(-1, batch, length).transpose(0, 1) for x in (vacuity, log_alpha0))
        if not single:
            output = output.transpose(1, 2)
        return self.o_proj(output.reshape(batch, length, -1)), vacuity, log_alpha0

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, masks: Masks, output_vacuity: bool
    ) -> LayerOutput:
        if not self.credal:
            return self._attend_with_softmax(q, k, v, masks), None, None
        result: LayerOutput
        if torch.compiler.is_compiling():  # a graph cannot hold a shared mask
            result = credal_attention(
                q, k, v, masks.causal, None, offset, masks.real(k), masks.bounds, self.window, self.length_exponent
            )
        else:
            mask = masks.between(q, k, self.window)
            result = masked_credal_attention(
                q, k, v, mask, None, offset, self.length_exponent, output_vacuity or self.gated
            )
        output, vacuity, log_alpha0 = result
        if self.gated:
            assert vacuity is not None
            output = gate_heads(output, vacuity)
        return (output, vacuity, log_alpha0) if output_vacuity else (output, None, None)

    @torch.compiler.disable
    def _attend_with_softmax(self, q: Tensor, k: Tensor, v: Tensor, masks: Masks) -> Tensor:
        return masked_softmax_attention(q, k, v, masks.between(q, k, self.window))


def _rotate(x: Tensor, layout: Layout) -> Tensor:
    """RoPE on heads, where a channel pairs with the one half a head away."""
    return x.roll(x.size(-1) // 2, -1).mul_(layout.sin).addcmul_(x, layout.cos)


class CredalMLP(nn.Module):
    def __init__(self, config: CredalConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    @override
    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = F.silu(self.gate_proj(hidden)), self.up_proj(hidden)
        return self.down_proj(gate * value if torch.is_grad_enabled() else gate.mul_(value))


class CredalDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: CredalConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        # Under another name than `self_attn`, a softmax model finds no attention weights in an export.
        self.credal_attn = CredalAttention(config, layer_idx)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = CredalMLP(config)

    @override
    def forward(
        self, hidden: Tensor, layout: Layout, cache: Cache | None = None, output_vacuity: bool = False
    ) -> LayerOutput:
        update, vacuity, log_alpha0 = self.credal_attn(self.input_layernorm(hidden), layout, cache, output_vacuity)
        hidden = hidden + update
        return hidden + self.mlp(self.post_attention_layernorm(hidden)), vacuity, log_alpha0
