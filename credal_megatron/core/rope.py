"""Rotary position embeddings, with the ways of stretching them that pretrained models use."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def rotations(positions: Tensor, head_size: int, theta: float, scaling: Mapping[str, Any] | None = None) -> Tensor:
    """[2,*positions.shape,head_size/2] in fp32: the cosine and sine of each position's angles.

    `scaling` has the keys that transformers gives `rope_parameters`, for the types linear, llama3 and yarn.
    """
    pairs = torch.arange(head_size // 2, dtype=torch.float32, device=positions.device)
    frequencies, gain = 1 / theta ** (2 * pairs / head_size), 1.0
    if scaling and scaling["rope_type"] != "default":
        factor = scaling["factor"]
        kept = _kept_share(pairs, frequencies, theta, scaling)
        frequencies = frequencies * kept + frequencies / factor * (1 - kept)
        if scaling["rope_type"] == "yarn":
            gain = scaling.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    angles = positions[..., None] * frequencies
    turns = torch.stack([angles.cos(), angles.sin()])
    return turns if gain == 1 else turns * gain


def _kept_share(pairs: Tensor, frequencies: Tensor, theta: float, scaling: Mapping[str, Any]) -> Tensor:
    """1 for a pair that turns fast enough to be left alone, 0 for one that is slowed by the whole factor."""
    kind = scaling["rope_type"]
    if kind == "linear":
        return torch.zeros_like(pairs)
    context = scaling["original_max_position_embeddings"]
    if kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return ((context * frequencies / math.tau - low) / (high - low)).clamp(0, 1)

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(context / (times * math.tau), theta)

    first, last = pair_that_turns(scaling.get("beta_fast") or 32), pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
