"""Transformer Engine's environment variables, which do not apply to credal attention."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_BACKEND_VARIABLES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")


@contextmanager
def hide_attention_backend_variables() -> Iterator[None]:
    """Megatron's model constructors assert that these match their config, even with no Transformer Engine layer."""
    original_values = {name: os.environ.pop(name) for name in _BACKEND_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        for name in _BACKEND_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(original_values)
