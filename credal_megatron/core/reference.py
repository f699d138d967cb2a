"""Credal attention as the paper writes it (arXiv 2510.12137): quadratic in memory, and easy to check."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .inputs import check_inputs, document_bounds, wide_type
from .result import CredalResult, CredalWeights


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    scale: float | None = None,
    offset: Tensor | float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
    return_weights: bool = False,
    length_exponent: float = 0.0,
) -> CredalResult | CredalWeights:
    """`credal_attention`, by the plain formula. `return_weights` adds the weights and their bounds."""
    check_inputs(q, k, v, causal, offset, key_padding_mask, window)
    visible = _visible(q, k, causal, key_padding_mask, document_bounds(cu_seqlens, q, k), window)
    dtype, wide = q.dtype, wide_type(q.dtype)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1).to(wide) for x in (k, v))

    log_evidence = q.to(wide) @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if offset is not None:
        log_evidence = log_evidence + torch.as_tensor(offset, dtype=wide, device=q.device)[..., None]
    count = visible.sum(-1, keepdim=True)
    log_count = count.clamp(min=1).to(wide).log()
    if length_exponent:
        log_evidence = log_evidence + length_exponent * log_count

    # α = e + 1, in logarithms. The row's maximum must not be subtracted: the level of the scores is the
    # evidence. A hidden key loses its +1 too, so the mask goes on α and not on the scores.
    log_alpha = torch.logaddexp(log_evidence, log_evidence.new_zeros(()))
    log_alpha = log_alpha.masked_fill(~visible, torch.finfo(wide).min)
    log_alpha0 = log_alpha.logsumexp(-1, keepdim=True).masked_fill(count == 0, 0.0)
    weights = (log_alpha - log_alpha0).exp()
    vacuity = (log_count - log_alpha0).exp()

    result = CredalResult((weights @ v).to(dtype), vacuity.squeeze(-1), log_alpha0.squeeze(-1))
    if not return_weights:
        return result
    lower = (log_evidence - log_alpha0).masked_fill(~visible, -torch.inf).exp()
    return CredalWeights(*result, weights, lower, lower + vacuity * visible)


def _visible(
    q: Tensor, k: Tensor, causal: bool, real_keys: Tensor | None, bounds: tuple[int, ...], window: int | None
) -> Tensor:
    """[B or 1, 1, Q, K]: whether the query sees the key."""
    n_queries, n_keys = q.size(2), k.size(2)
    key = torch.arange(n_keys, device=q.device)
    query = torch.arange(n_keys - n_queries, n_keys, device=q.device)[:, None]
    visible = torch.ones(1, 1, n_queries, n_keys, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible & (key <= query)
    if window is not None:
        visible = visible & (key > query - window)
    if len(bounds) > 2:
        document = torch.bucketize(key, torch.tensor(bounds, device=q.device), right=True)
        visible = visible & (document[key] == document[query])
    if real_keys is not None:
        visible = visible & real_keys.to(q.device, torch.bool)[:, None, None, :]
    return visible
