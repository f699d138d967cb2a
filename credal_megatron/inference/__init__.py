"""Generating, scoring and explaining with an export. Neither Megatron nor DeepSpeed is loaded."""

# These load torch, so `load` validates its path before it uses them.
__lazy_modules__ = ["torch", "credal_megatron.inference.export", "credal_megatron.inference.model"]

import os

import torch

from .explaining.results import Explanation
from .export import Export
from .model import Model
from .paths import check_paths
from .results import Generation, Score, Token

__all__ = ["Explanation", "Generation", "Score", "Token", "load"]


def load(
    export: str | os.PathLike,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    uncalibrated: bool = False,
) -> Model:
    """Open a folder that `credal export` wrote. None of its code is run.

    By default the model is put on a GPU in its stored type or, with no GPU, on the CPU in fp32. A calibrated
    model runs as it was calibrated, and abstains, unless `uncalibrated` is set.
    """
    check_paths(export)
    return Model(Export(export, not uncalibrated), device, dtype)
