"""Credal attention for megatron-core and DeepSpeed."""

# Importing torch takes seconds, and `credal --help` must not load it.
__lazy_modules__ = ["credal_megatron.core"]

from .core import CredalResult, credal_attention, reference_attention

__all__ = ["CredalResult", "credal_attention", "reference_attention"]
