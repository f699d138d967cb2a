"""Swapping the attention of a Megatron layer spec."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from ..config import EvidenceOffset
from .core_attention import CredalCoreAttention
from .self_attention import AlwaysCoreAttention, CredalSelfAttention


def with_credal_attention(spec: Any, evidence_offset: EvidenceOffset = "none", length_exponent: float = 0.0) -> Any:
    """A copy of a GPT layer spec, or of a block of them, with credal attention.

    With the default `evidence_offset` the model has exactly the parameters that it had before.
    `length_exponent` is as for `credal_attention`, and needs an offset.
    """
    if evidence_offset not in get_args(EvidenceOffset):
        raise ValueError(f"evidence_offset must be one of {get_args(EvidenceOffset)}, not {evidence_offset!r}")
    if length_exponent and evidence_offset == "none":
        raise ValueError(f"length_exponent {length_exponent} is part of the offset: set evidence_offset to head")
    if isinstance(spec, TransformerBlockSubmodules):
        layer_specs = [with_credal_attention(x, evidence_offset, length_exponent) for x in spec.layer_specs]
        return replace(spec, layer_specs=layer_specs)
    if isinstance(getattr(spec, "submodules", None), TransformerBlockSubmodules):
        return replace(spec, submodules=with_credal_attention(spec.submodules, evidence_offset, length_exponent))

    spec = with_core_attention(spec, partial(CredalCoreAttention, length_exponent=length_exponent))
    attention = spec.submodules.self_attention
    if attention.module in (SelfAttention, CredalSelfAttention):
        # Transformer Engine fuses the input's norm into the QKV projection, where the offset cannot read it.
        options = {"offset": evidence_offset, "normalise": spec.submodules.input_layernorm is IdentityOp}
        attention = replace(attention, module=CredalSelfAttention, params=attention.params | options)
    elif evidence_offset != "none":
        raise ValueError(f"an evidence offset needs Megatron's SelfAttention, not {attention.module}")
    elif not issubclass(attention.module, AlwaysCoreAttention):
        guarded = type(attention.module.__name__, (AlwaysCoreAttention, attention.module), {})
        attention = replace(attention, module=guarded)
    return with_submodules(spec, self_attention=attention)


def with_core_attention(spec: Any, core_attention: Callable[..., Any]) -> Any:
    attention = getattr(getattr(spec, "submodules", None), "self_attention", None)
    if not hasattr(getattr(attention, "submodules", None), "core_attention"):
        raise ValueError("this is not a GPT layer spec: it has no self_attention with a core_attention")
    return with_submodules(spec, self_attention=with_submodules(attention, core_attention=core_attention))


def with_submodules(spec: Any, **submodules: Any) -> Any:
    return replace(spec, submodules=replace(spec.submodules, **submodules))
