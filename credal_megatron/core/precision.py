"""Full fp32 matmuls, for code that compares a result with a tolerance."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_full_fp32_matmuls() -> Iterator[None]:
    """Disable TF32 and bf16 rounding in fp32 matmuls, and restore the caller's settings on exit.

    torch has a legacy global setting, which TORCH_ALLOW_TF32_CUBLAS_OVERRIDE initializes, and a setting per backend.
    Its legacy getters raise if the two disagree, so this sets and restores both.
    """
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    backend_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # the legacy getter accepts "ieee" with any global setting
    legacy_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(legacy_precision)
        for backend, precision in zip(backends, backend_precisions, strict=True):
            backend.fp32_precision = "none"  # an inherited value must keep following torch.backends.fp32_precision
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
