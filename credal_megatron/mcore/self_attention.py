"""What `with_credal_attention` changes around the core attention."""

from typing import Any, override

import torch.nn.functional as F
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from ..config import EvidenceOffset as OffsetKind
from .offset import EvidenceOffset


class AlwaysCoreAttention:
    """A mixin that refuses the inference mode in which Megatron would call its own softmax kernel."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        context = kwargs.get("inference_context")
        if context is not None and not context.is_static_batching():
            raise ValueError("credal attention has no dynamic batching: use a StaticInferenceContext")
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class CredalSelfAttention(AlwaysCoreAttention, SelfAttention):
    def __init__(self, *args: Any, offset: OffsetKind, normalise: bool, **kwargs: Any) -> None:
        """`normalise` says that the input comes without its norm."""
        super().__init__(*args, **kwargs)
        self.evidence_offset = EvidenceOffset.of_kind(offset, self.config, self.pg_collection.tp)
        self.normalise = normalise and offset == "query"
        if self.evidence_offset:
            # That checkpoint would cut the offsets' graph, and a fused kernel keeps no scores to recompute.
            self.checkpoint_core_attention = False

    @override
    def forward(self, hidden_states: Tensor, *args: Any, attention_bias: Any = None, **kwargs: Any) -> Any:
        if self.evidence_offset and attention_bias is None:  # a real bias goes on, for the core attention to refuse
            normalised = hidden_states
            if self.normalise:
                normalised = F.rms_norm(hidden_states, hidden_states.shape[-1:], eps=self.config.layernorm_epsilon)
            attention_bias = self.evidence_offset(normalised)
        return super().forward(hidden_states, *args, attention_bias=attention_bias, **kwargs)
