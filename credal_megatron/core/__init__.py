"""The mathematics, on torch alone.

Shapes are written with B (batch), H (query heads), G (key and value heads), Q (queries), K (keys)
and D (head size). Modules here import only their flat siblings, so that they can be copied as a set.
"""

# Validating a config imports `rope_settings`, and must not load torch.
__lazy_modules__ = [
    "credal_megatron.core.attention",
    "credal_megatron.core.kernels",
    "credal_megatron.core.reference",
    "credal_megatron.core.result",
]

from .attention import credal_attention, softmax_attention
from .kernels import KernelError
from .reference import reference_attention
from .result import CredalResult, CredalWeights

__all__ = [
    "CredalResult",
    "CredalWeights",
    "KernelError",
    "credal_attention",
    "reference_attention",
    "softmax_attention",
]
