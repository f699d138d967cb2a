"""One forward pass against plain torch: masks, caches, gradients and what is refused."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening, DynamicCache, StaticCache

from tests.hf.cases import WINDOWED, assert_close, padded, plain, readings, tiny, tokens

VARIANTS = {
    "paper": {"evidence_offset": "none", "num_key_value_heads": 6},
    "head": {"evidence_offset": "head", "num_key_value_heads": 1, "tie_word_embeddings": True, "rms_norm_eps": 0.01},
    "query": {"qkv_bias": True, "qk_norm": True, "rope_parameters": {"rope_theta": 500.0}},
    "window": WINDOWED,
    "gated": {"head_gating": True},
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)
with_and_without_gradients = pytest.mark.parametrize("gradients", [True, False])


@with_and_without_gradients
@pytest.mark.parametrize("length", [1, 19, 270])
@each_variant
def test_logits_and_vacuity(variant, length, gradients):
    model, ids = tiny(**VARIANTS[variant]), tokens(2, length)
    with torch.set_grad_enabled(gradients):
        output = model(ids, output_vacuity=True)
        assert torch.equal(model(ids).logits, output.logits)
        assert torch.equal(model.model(ids, output_vacuity=True).vacuity, output.vacuity)
    assert output.vacuity.shape == (2, 2, 6, length)
    assert_close(readings(output, 1), plain(model, ids[1]))


@pytest.mark.gpu_check
@pytest.mark.parametrize("lengths", [(70, 70), (70, 41)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
@torch.no_grad()
def test_prefill_then_decoding_in_each_type(dtype, tolerance, lengths):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tiny(**WINDOWED).to(dtype).float()
    rows, ids = padded(lengths)
    expected = plain(model, rows[1])
    model, ids, cache = model.to(device, dtype), ids.to(device), DynamicCache()
    first = model(ids[:, :-1], ids[:, :-1] > 0, cache=cache, output_vacuity=True)
    last = model(ids[:, -1:], ids > 0, cache=cache, output_vacuity=True)
    assert (last.logits.dtype, last.vacuity.dtype, first.log_alpha0.dtype) == (dtype, torch.float32, torch.float32)
    for a, b, whole, axis in zip(readings(first, 1), readings(last, 1), expected, (0, -1, -1), strict=True):
        found = torch.cat([a, b], axis).narrow(axis, -lengths[1], lengths[1]).float().cpu()
        for count in (lengths[1], 1):
            part, wanted = (x.narrow(axis, -count, count) for x in (found, whole))
            assert (part - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_gradients_through_the_loss_and_the_vacuity(checkpointing):
    model, ids = tiny(**VARIANTS["query"], **WINDOWED, head_gating=True).train(), tokens(1, 13)
    logits, vacuity, log_alpha0 = plain(model, ids[0])
    loss = F.cross_entropy(logits[:-1], ids[0, 1:], reduction="sum") / 5
    expected = torch.autograd.grad(loss + vacuity.sum() + log_alpha0.square().mean(), list(model.parameters()))
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    output = model(ids, labels=ids, num_items_in_batch=5, output_vacuity=True)
    (output.loss + output.vacuity.sum() + output.log_alpha0.square().mean()).backward()
    assert len(calls) == (2 if checkpointing else 1)
    assert_close([x.grad for x in model.parameters()], list(expected))


@with_and_without_gradients
def test_autocast(gradients):
    model, ids, cache = tiny(**VARIANTS["query"]), tokens(1, 12), DynamicCache()
    with torch.set_grad_enabled(gradients), torch.autocast("cpu", torch.bfloat16):
        parts = [model(part, cache=cache, output_vacuity=True) for part in ids.split(11, 1)]
    assert_close(torch.cat([part.vacuity[0] for part in parts], -1), plain(model, ids[0])[1], 5e-2)


@with_and_without_gradients
@each_variant
def test_later_tokens_change_nothing(variant, gradients):
    model, ids = tiny(**VARIANTS[variant]), tokens(1, 40)
    edited = torch.cat([ids[:, :23], tokens(1, 17, seed=1)], 1)
    with torch.set_grad_enabled(gradients):
        a, b = (readings(model(x, output_vacuity=True), 0, slice(23)) for x in (ids, edited))
    assert_close(a, b, 0)


@with_and_without_gradients
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [range(1, 20), (1, 17, 255, 280)])
def test_padded_equals_alone(lengths, side, gradients):
    model, (rows, ids) = tiny(**WINDOWED), padded(lengths, side)
    positions = ((ids > 0).cumsum(1) - 1).masked_fill(ids == 0, 0)
    with torch.set_grad_enabled(gradients):
        output = model(ids, (ids > 0).long(), positions, cache=DynamicCache(), output_vacuity=True)
    assert all(x.isfinite().all() for x in (output.logits, output.vacuity, output.log_alpha0))
    for i, row in enumerate(rows):
        assert_close(readings(output, i, ids[i] > 0), plain(model, row))


@with_and_without_gradients
@pytest.mark.parametrize("drops_keys", [True, False])
@pytest.mark.parametrize("cuts", [range(24), (0, 3, 4, 13, 14, 16, 23)])
def test_cached_equals_uncached(cuts, drops_keys, gradients):
    model, (rows, ids) = tiny(**WINDOWED), padded((23, 14, 2))
    cache = DynamicCache(config=model.config if drops_keys else None)
    whole = model(ids, ids > 0, output_vacuity=True)
    assert_close(readings(whole, 1, slice(9, None)), plain(model, rows[1]))
    for step, (start, stop) in enumerate(pairwise(cuts)):
        name = ("cache", "past_key_values")[step % 2]
        with torch.set_grad_enabled(gradients):
            part = model(ids[:, start:stop], ids[:, :stop] > 0, output_vacuity=True, **{name: cache})
        for row in range(3):
            assert_close(readings(part, row), readings(whole, row, slice(start, stop)))


@with_and_without_gradients
def test_flattened_documents_are_isolated(gradients):
    model, (rows, _) = tiny(**WINDOWED), padded((7, 1, 1, 12))
    batch = DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in rows])
    with torch.set_grad_enabled(gradients):
        output = model(**batch, output_vacuity=True)
    for row, (start, stop) in zip(rows, pairwise([0, 7, 8, 9, 21]), strict=True):
        assert_close(readings(output, 0, slice(start, stop)), plain(model, row))
    assert not any(isinstance(x, DynamicCache) for x in output.values())


@with_and_without_gradients
def test_several_packed_rows_with_padding(gradients):
    positions = torch.tensor([[0, 0, 0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 0, 1, 2, 0], [0, 1, 9, 2, 3, 0, 4, 5]])
    documents = torch.tensor([[0, 0, 1, 1, 1, 2, 2, 2], [3, 3, 3, 0, 4, 4, 4, 0], [5, 5, 0, 5, 5, 0, 5, 5]])
    model, ids = tiny(), tokens(3, 8)
    with torch.set_grad_enabled(gradients):
        output = model(ids, documents > 0, positions, output_vacuity=True)
    for document, row in enumerate([0, 0, 1, 1, 2], 1):
        own = documents[row] == document
        assert_close(readings(output, row, own), plain(model, ids[row, own]))


def test_embeddings_in_and_hidden_states_out():
    model, ids = tiny(), tokens(2, 9)
    embeddings, logits = model.get_input_embeddings()(ids), model(ids).logits
    output = model(inputs_embeds=embeddings, output_hidden_states=True, output_vacuity=True, logits_to_keep=2)
    assert_close(output.logits, logits[:, -2:])
    assert output.vacuity.size(-1) == 9
    first, _, last = output.hidden_states
    assert_close((first, model.lm_head(last)), (embeddings, logits))
    assert_close(model(ids, logits_to_keep=torch.tensor([4, 0]), return_dict=False)[0], logits[:, [4, 0]])


@torch.no_grad()
def test_under_torch_compile():
    model, (_, ids) = tiny(), padded((9, 4))
    found, expected = (m(ids, ids > 0, output_vacuity=True) for m in (torch.compile(model, backend="eager"), model))
    assert_close(readings(found, 1), readings(expected, 1))


@torch.no_grad()
def test_new_packings_need_no_new_graph():
    torch.compiler.reset()
    model, ids = tiny(), torch.ones(1, 12, dtype=torch.long)
    compiled = torch.compile(model, backend="eager")
    for length in (6, 4, 3, 2):
        with torch.compiler.set_stance("default" if length > 3 else "fail_on_recompile"):
            arguments = {"position_ids": torch.arange(12)[None] % length, "use_cache": False}
            assert_close(compiled(ids, **arguments).logits, model(ids, **arguments).logits)


def test_training_compiles_to_one_graph():
    model, (_, ids) = tiny().train(), padded((9,))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    losses = (m(ids, labels=ids, use_cache=False).loss for m in (compiled, model))
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 4).tril()}, "no 4D mask"),
        ({"attention_mask": {"full_attention": None}}, "no 4D mask"),
        ({"attention_mask": torch.ones(1, 3)}, r"must be \[1, 4\]"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "1 at tokens"),
        ({"attention_mask": torch.tensor([[-1e9, 0, 0, 0]])}, "1 at tokens"),
        ({"position_ids": torch.arange(3)[None]}, "position_ids must be"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "cache": DynamicCache()}, "restart"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "need position_ids"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "`causal` decides"),
        ({"cache": StaticCache(tiny().config, 8)}, "StaticCache"),
        ({"cache": DynamicCache(), "past_key_values": DynamicCache()}, "only one"),
        ({"inputs_embeds": torch.zeros(1, 4, 24)}, "either"),
    ],
)
def test_what_would_be_ignored_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny()(tokens(1, 4), **arguments)


def test_the_twin_has_no_vacuity():
    with pytest.raises(ValueError, match="softmax twin"):
        tiny(attention="softmax")(tokens(1, 4), output_vacuity=True)
