"""The core attention module on each of Megatron's ways to give a mask."""

from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType

from credal_megatron import reference_attention
from credal_megatron.mcore import CredalCoreAttention
from tests.ranks import megatron, run_ranks

S, B = 12, 2
ALONE = SimpleNamespace(size=lambda: 1)
FUTURE = torch.ones(S, S, dtype=torch.bool).triu(1)
PADDING = torch.tensor([[0] * 3 + [1] * 9, [1] * 10 + [0] * 2]).bool()
DOCUMENT = torch.tensor([[0] * 5 + [1] * 7, [0] + [1] * 8 + [2] * 3])


def module(mask_type=AttnMaskType.causal, cp=ALONE, **options):
    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=4, **{"attention_dropout": 0} | options
    )
    groups = SimpleNamespace(tp=ALONE, cp=cp)
    return CredalCoreAttention(config=config, layer_number=1, attn_mask_type=mask_type, pg_collection=groups)


def inputs(length=S, batch=B):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(length, batch, heads, 8, generator=generator) for heads in (4, 2, 2)]


def by_formula(q, k, v, hidden):
    """From the dense [B,1,S,S] mask itself."""
    q, k, v = (x.permute(1, 2, 0, 3).repeat_interleave(4 // x.size(2), 1) for x in (q, k, v))
    alpha = ((q @ k.mT / 8**0.5).exp() + 1) * ~hidden
    return (alpha / alpha.sum(-1, keepdim=True).clamp(min=1) @ v).permute(2, 0, 1, 3).flatten(2)


OTHER_DOCUMENT = (DOCUMENT[:, :, None] != DOCUMENT[:, None, :])[:, None]
PADDED_KEY = ~PADDING[:, None, None]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "mask",
    [None, PADDED_KEY, PADDED_KEY | PADDED_KEY.mT, OTHER_DOCUMENT, OTHER_DOCUMENT[:1], OTHER_DOCUMENT | PADDED_KEY],
)
def test_dense_masks_are_followed(mask, causal):
    hidden = (FUTURE & causal)[None, None] | (False if mask is None else mask)
    given = hidden if mask is not None and mask.size(2) > 1 else mask
    found = module(AttnMaskType.causal if causal else AttnMaskType.padding)(*inputs(), given)
    torch.testing.assert_close(found[PADDING.T], by_formula(*inputs(), hidden)[PADDING.T])


def test_a_mask_changed_in_place_is_read_again():
    attention, mask = module(), FUTURE.repeat(B, 1, 1, 1)
    attention(*inputs(), mask)
    mask |= OTHER_DOCUMENT
    torch.testing.assert_close(attention(*inputs(), mask), by_formula(*inputs(), mask))


def test_the_configured_window():
    hidden = FUTURE | torch.ones(S, S, dtype=torch.bool).tril(-3)
    torch.testing.assert_close(module(window_size=(2, 0))(*inputs(), None), by_formula(*inputs(), hidden))


def test_packed_input_with_padded_slots():
    q, k, v = inputs(batch=1)
    real, slots = torch.tensor([0, 3, 9]), torch.tensor([0, 4, 12])
    packed = PackedSeqParams("thd", real, real, slots, slots)
    found = module(AttnMaskType.padding)(q[:, 0], k[:, 0], v[:, 0], None, packed_seq_params=packed)
    for rows in (slice(0, 3), slice(4, 10)):
        torch.testing.assert_close(found[rows], by_formula(q[rows], k[rows], v[rows], torch.tensor(False))[:, 0])


@pytest.mark.parametrize("batch", [1, 3])
def test_equal_documents_become_a_batch(batch):
    attention, tensors = module(), [x.requires_grad_() for x in inputs(256, batch)]
    position = torch.arange(256)
    hidden = (position[:, None] < position) | (position[:, None] // 128 != position // 128)
    with patch.object(attention, "attend", wraps=attention.attend) as attend:
        found = attention(*tensors, hidden[None, None])
    assert (len(attend.call_args.args[0]), attend.call_args.kwargs["cu_seqlens"]) == (2 * batch, None)
    results = ([x, *torch.autograd.grad(x.square().sum(), tensors)] for x in (found, by_formula(*tensors, hidden)))
    torch.testing.assert_close(*results)


def test_values_narrower_than_keys():
    q, k, v = inputs()
    torch.testing.assert_close(module()(q, k, v[..., :4], None), by_formula(q, k, v[..., :4], FUTURE))


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"attention_dropout": 0.1}, {}, "attention_dropout"),
        ({"flash_decode": True}, {}, "flash_decode"),
        ({"softmax_type": "learnable"}, {}, "softmax_type"),
        ({"attention_cp_layout": "contiguous"}, {}, "attention_cp_layout"),
        ({"window_size": (4, 4)}, {}, "only looks back"),
        ({}, {"attention_bias": torch.zeros(1, 1, S, S)}, "attention_bias"),
        ({}, {"attention_mask": torch.zeros(B, 1, S, S)}, "boolean"),
        ({}, {"attention_mask": torch.ones(1, 1, S, S).tril(-3).bool()}, "cannot follow"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(options, call, message):
    with pytest.raises(ValueError, match=message):
        module(**options)(*inputs(), **{"attention_mask": None} | call)


def across_ranks(bounds, causal):
    with megatron(context_parallel_size=2) as device:
        group = parallel_state.get_context_parallel_group()
        whole = [x.to(device).requires_grad_() for x in inputs(24, 1 if bounds else B)]
        expected = reference_attention(*(x.permute(1, 2, 0, 3) for x in whole), causal, cu_seqlens=bounds).output
        expected = expected.permute(2, 0, 1, 3).flatten(2)
        # Megatron's order: each document is cut in four, and a rank has an early and a late quarter of each.
        quarters = [torch.arange(start, stop).chunk(4) for start, stop in pairwise(bounds or [0, 24])]
        own = torch.cat([x[i] for x in quarters for i in (group.rank(), 3 - group.rank())])
        local = [x[own].detach().requires_grad_() for x in whole]
        packed = bounds and PackedSeqParams("thd", torch.tensor(bounds), torch.tensor(bounds))
        found = module(cp=group)(*local, None, None if causal else AttnMaskType.no_mask, packed_seq_params=packed)
        torch.testing.assert_close(found, expected[own])
        found.square().sum().backward()
        expected.square().sum().backward()
        torch.testing.assert_close([x.grad for x in local], [x.grad[own] for x in whole])


@pytest.mark.parametrize("bounds", [None, [0, 4, 16, 24]])
@pytest.mark.parametrize("causal", [True, False])
def test_context_parallelism(bounds, causal):
    run_ranks(2, across_ranks, bounds, causal)
