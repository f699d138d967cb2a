"""Credal attention as megatron-core layers, and the model that is built from them.

Tensors here are in Megatron's order, [sequence, batch, ...], unless they say otherwise.
"""

from . import cpu
from .core_attention import CredalCoreAttention
from .spec import with_credal_attention
from .statistics import Alpha0Statistics, Alpha0Summary
from .uncertainty import Observation, observe, pipeline_seq_length

__all__ = [
    "Alpha0Statistics",
    "Alpha0Summary",
    "CredalCoreAttention",
    "Observation",
    "observe",
    "pipeline_seq_length",
    "with_credal_attention",
]

cpu.adapt_megatron()
