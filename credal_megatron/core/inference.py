"""Credal attention when no gradient is wanted. Nothing is kept for a backward pass, so it takes fewer operations.

At these sizes the number of operations sets the time. What depends on the mask alone is cached by mask, and so
computed once for all the layers of a model.
"""

from dataclasses import replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .correction import mix_
from .dispatch import choose_kernel
from .mask import Mask
from .sums import running_sum_of_one_document, sum_over_keys

# Up to this many queries × keys, one matrix product takes the means faster than a scan.
_DENSE_PAIRS = 128 * 128


def is_decoding(mask: Mask) -> bool:
    """Whether there is one query, which sees every real key."""
    return mask.n_queries == 1 and mask.window is None and not mask.packed


def decode(
    q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, length_exponent: float, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and the log-odds of vacuity for one query in each head, in one pass over the keys and values.

    The heads that share a key head become the rows of one problem, and a row of zeros joins them. All its
    scores are 0, so its softmax output is the mean of the values.
    """
    batch, heads, _, size = q.shape
    shared = heads // k.size(1)
    rows = F.pad(q.reshape(batch, -1, shared, size), (0, 0, 0, 1))
    rows_mask = _with_queries(mask, shared + 1)
    out, lse = choose_kernel(rows, k, rows_mask).forward(rows, k, v, rows_mask, scale)
    odds = _log_odds(lse.narrow(2, 0, shared).reshape(batch, heads, 1), offset, length_exponent, mask)
    if mask.real_keys is not None:
        out.masked_fill_(mask.empty.unsqueeze(3), 0.0)
    softmax, mean = out.split_with_sizes((shared, 1), 2)
    return mix_(softmax, mean, odds.neg().sigmoid_().view(batch, -1, shared)).reshape(batch, heads, 1, size), odds


def prefill(
    q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, length_exponent: float, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    """The same for any mask, on a CPU, whose kernel gives 0 for a query that sees nothing."""
    out, lse = choose_kernel(q, k, mask).forward(q, k, v, mask, scale)
    odds = _log_odds(lse, offset, length_exponent, mask)
    batch, groups, n_keys, size = v.shape
    if mask.n_queries * n_keys <= _DENSE_PAIRS:
        mean = torch.bmm(_averaging_matrix(mask, batch, v.dtype), v.transpose(1, 2).flatten(2))
        mean = mean.view(batch, -1, groups, 1, size).movedim(1, 3)
    else:
        values = v if mask.real_keys is None else v * mask.real_keys[:, None, :, None]
        is_one_run = mask.causal and mask.plain_but_for_padding
        sums = running_sum_of_one_document(values) if is_one_run else sum_over_keys(values, mask)
        mean = sums.div_(_count(mask, sums.dtype).unsqueeze(3)).type_as(v).unsqueeze(2)
    by_group = (batch, groups, -1, mask.n_queries)
    mix_(out.view(*by_group, size), mean, odds.neg().sigmoid_().view(by_group))
    return out, odds


def readings(odds: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """The vacuity, and log α₀ = log L − log U."""
    odds = odds.contiguous()
    return odds.sigmoid(), _log_count(mask, odds.dtype) - F.logsigmoid(odds)


def _log_odds(lse: Tensor, offset: Tensor | None, length_exponent: float, mask: Mask) -> Tensor:
    """log(U / (1 − U)) = (1 − length_exponent) log L − lse − offset."""
    odds = _log_count(mask, lse.dtype, 1 - length_exponent) - lse
    if offset is not None:
        odds -= offset
    return odds if mask.real_keys is None else odds.masked_fill_(mask.empty, torch.inf)


@lru_cache(maxsize=4)
def _count(mask: Mask, dtype: torch.dtype) -> Tensor:
    return mask.count.clamp(min=1).to(dtype)


@lru_cache(maxsize=8)
def _log_count(mask: Mask, dtype: torch.dtype, coefficient: float = 1.0) -> Tensor:
    return torch.xlogy(coefficient, _count(mask, dtype))


@lru_cache(maxsize=4)
def _with_queries(mask: Mask, n_queries: int) -> Mask:
    return replace(mask, n_queries=n_queries)


@lru_cache(maxsize=4)
def _averaging_matrix(mask: Mask, batch: int, dtype: torch.dtype) -> Tensor:
    """[B,Q,K]: 1 / L where the query sees the key."""
    key = torch.arange(mask.n_keys, device=mask.device)
    start, stop = mask.key_ranges[:, None, :, None]
    visible = (start <= key) & (key < stop)
    if mask.real_keys is not None:
        visible = visible & mask.real_keys[:, None]
    return (visible / _count(mask, torch.float32).mT).to(dtype).expand(batch, -1, -1)
