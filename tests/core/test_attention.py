"""The fused path against the fp64 reference, on every kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from credal_megatron.core import credal_attention, reference_attention, softmax_attention
from credal_megatron.core.operators import forward_operator
from tests.core.cases import (
    BACKENDS,
    KEYS,
    MASKS,
    TOLERANCE,
    Backend,
    assert_close,
    assert_matches_reference,
    backends,
    differentiate,
    make_grads,
    make_inputs,
    param,
    run,
)

# A kernel that fails its first-use check must fail the test, not hand over to the next one.
pytestmark = pytest.mark.filterwarnings("error:attention kernel")
each_backend = pytest.mark.parametrize("backend", [param(backend) for backend in BACKENDS])
each_score_range = pytest.mark.parametrize(("peak", "length_exponent"), [(None, 0.4), (100, 0.0)])
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def case(backend, mask, **options):
    batch, n_queries, arguments = MASKS[mask]
    inputs = make_inputs(backend.dtype, batch, n_queries, **options)
    return inputs, make_grads(inputs, backend.dtype), arguments


@each_score_range
@pytest.mark.parametrize(("backend", "mask"), backends(*MASKS))
def test_values_and_gradients(backend, mask, peak, length_exponent):
    inputs, grads, arguments = case(backend, mask, peak=peak)
    assert_matches_reference(backend, inputs, grads, length_exponent=length_exponent, **arguments)


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@each_score_range
@pytest.mark.parametrize("mask", MASKS)
def test_without_gradients(device, dtype, peak, length_exponent, mask):
    (*inputs, offset), _, arguments = case(Backend("any", dtype), mask, peak=peak)
    arguments = arguments | {"length_exponent": length_exponent}
    found = credal_attention(*(x.to(device, dtype) for x in inputs), offset=offset, **arguments)
    assert_close(found, reference_attention(*inputs, offset=offset, **arguments), TOLERANCE[dtype])


@each_device
@pytest.mark.parametrize("n_queries", [1, 1500])
def test_bf16_near_full_vacuity_where_the_mean_is_small(device, n_queries):
    q, k, v, _ = make_inputs(torch.bfloat16, 1, n_queries, 1500, peak=60)
    v = (v - 0.5).bfloat16().double()
    offset = 4 - reference_attention(q, k, v).log_alpha0  # U is about 0.99
    found = credal_attention(*(x.to(device, torch.bfloat16) for x in (q, k, v)), offset=offset)
    assert_close(found, reference_attention(q, k, v, offset=offset), 2e-2)


@pytest.mark.parametrize("length", [120, 1201])
@pytest.mark.parametrize("window", [None, 100])
def test_padded_bf16_without_gradients(window, length):
    inputs, real = make_inputs(torch.bfloat16, 2, length, length)[:3], torch.arange(length) >= torch.tensor([[0], [70]])
    found = credal_attention(*(x.bfloat16() for x in inputs), key_padding_mask=real, window=window)
    assert_close(found, reference_attention(*inputs, key_padding_mask=real, window=window), 2e-2)


@each_device
@pytest.mark.parametrize("n_queries", [1, 40])
@pytest.mark.parametrize("level", [-1e4, -12, 12, 1e4])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 64), (6, 1, 20), (8, 2, 128)])
def test_short_inputs_without_gradients_at_any_vacuity(device, heads, kv_heads, size, level, n_queries):
    inputs = make_inputs(torch.float32, 2, n_queries, 40, heads, kv_heads, size)[:3]
    found = credal_attention(*(x.to(device, torch.float32) for x in inputs), offset=level)
    expected = reference_attention(*inputs, offset=level)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 64), (6, 1, 20), (8, 2, 128)])
@each_backend
def test_head_layouts_with_only_the_output_used(backend, heads, kv_heads, size):
    inputs = make_inputs(backend.dtype, heads=heads, kv_heads=kv_heads, size=size)
    grads = make_grads(inputs, backend.dtype)
    assert_matches_reference(backend, [*inputs[:3], None], [grads[0], None, None], scale=0.2, length_exponent=1)


@pytest.mark.parametrize("used", [1, 2])
@pytest.mark.parametrize(("backend", "mask"), backends("causal", "packed", "padding"))
def test_only_the_uncertainty_has_a_gradient(backend, mask, used):
    inputs, grads, arguments = case(backend, mask)
    grads = [grad if i == used else None for i, grad in enumerate(grads)]
    assert_matches_reference(backend, inputs, grads, **arguments)


@pytest.mark.parametrize("size", [2.0**-60, 1.0, 2.0**40])
@each_backend
def test_zero_and_tiny_rows_of_the_output_gradient(backend, size):
    inputs, grads, _ = case(backend, "causal")
    grads[0] *= torch.tensor([0.0, 2.0**-60, 2.0**-31, 2.0**-29, 1.0]).repeat(KEYS)[:KEYS, None]
    grads[1][..., ::3] = grads[2][..., ::3] = 0
    assert_matches_reference(backend, inputs, [grad * size for grad in grads])


@pytest.mark.parametrize("level", [-12.0, 12.0])
@each_backend
def test_gradients_when_vacuity_is_near_its_limits(backend, level):
    inputs, grads, _ = case(backend, "causal")
    assert_matches_reference(backend, [*inputs[:3], inputs[3] + level], [grads[0], None, None])


@pytest.mark.parametrize("sign", [1, -1, None])
@pytest.mark.parametrize(("backend", "mask"), backends("causal", "packed window", "padding"))
def test_finite_for_huge_scores(backend, mask, sign):
    inputs, grads, arguments = case(backend, mask, peak=1e4)
    if sign is not None:
        inputs[:2] = sign * inputs[0].abs(), inputs[1].abs()
    assert all(x.isfinite().all() for x in run(backend, inputs, grads, **arguments))


@pytest.mark.parametrize(("backend", "mask"), backends("causal", "bidirectional"))
def test_values_for_scores_in_the_thousands(backend, mask):
    inputs, grads, arguments = case(backend, mask, peak=9000)
    expected = reference_attention(*inputs[:3], offset=inputs[3], **arguments)
    assert_close(run(backend, inputs, grads, **arguments)[:3], expected, max(TOLERANCE[backend.dtype], 1e-3))


@pytest.mark.parametrize("backend", [param(backend) for backend in BACKENDS if backend.device == "cpu"])
def test_the_default_device_is_not_used(backend):
    inputs = [x.to(backend.dtype) for x in make_inputs(backend.dtype, heads=5, kv_heads=1)[:3]]
    with backend.only(), torch.device("meta"):
        found = credal_attention(*inputs)
    assert_close(found, reference_attention(*(x.double() for x in inputs)), TOLERANCE[backend.dtype])


@pytest.mark.parametrize(("backend", "mask"), backends("padding"))
def test_a_query_that_sees_nothing(backend, mask):
    inputs, grads, arguments = case(backend, mask)
    output, vacuity, *rest = run(backend, inputs, grads, **arguments)
    assert (vacuity[1] == 1).all()
    assert not any(x[1].any() for x in (output, *rest))


@pytest.mark.parametrize(("backend", "mask"), backends("causal", "packed", "bidirectional packed", "packed window"))
def test_hidden_tokens_change_nothing(backend, mask):
    """Not by one bit: later tokens under a causal mask, and another document's."""
    inputs, grads, arguments = case(backend, mask)
    edited = slice(150, None) if mask == "causal" else slice(64, 150)
    kept = slice(None, 150) if mask == "causal" else slice(150, None)
    before = run(backend, inputs, grads, **arguments)
    for x in inputs[:3]:
        x[:, :, edited] *= -50
    after = run(backend, inputs, grads, **arguments)
    for a, b in zip(before[:3], after[:3], strict=True):
        assert torch.equal(a[:, :, kept], b[:, :, kept])
        assert not torch.equal(a[:, :, edited], b[:, :, edited])


@pytest.mark.parametrize(("backend", "mask"), backends("causal", "window"))
def test_strided_inputs_as_megatron_makes_them(backend, mask):
    inputs, grads, arguments = case(backend, mask)
    expected = differentiate(reference_attention, inputs, grads, **arguments)
    mixed = torch.cat(inputs[:3], 1).permute(2, 0, 1, 3).contiguous().to(backend.device, backend.dtype)
    strided = [*mixed.permute(1, 2, 0, 3).split([4, 2, 2], 1), inputs[3].to(backend.device, torch.float32)]
    grads = [grad.transpose(0, 2).contiguous().transpose(0, 2) for grad in grads]
    with backend.only():
        assert_close(differentiate(credal_attention, strided, grads, **arguments), expected, TOLERANCE[backend.dtype])


@each_device
def test_short_window_far_into_a_long_sequence(device):
    q, k, v, _ = make_inputs(torch.float32, 1, 20_000, 20_000, heads=1, kv_heads=1, size=8)
    v = v + 10
    found = credal_attention(*(x.to(device, torch.float32) for x in (q, k, v)), window=2).output[:, :, -8:]
    expected = reference_attention(q[:, :, -8:], k, v, window=2).output
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("backend", "mask"), backends(*MASKS))
def test_softmax_twin_equals_torch(backend, mask):
    inputs, grads, arguments = case(backend, mask)
    visible = reference_attention(*inputs[:3], **arguments, return_weights=True).weights > 0

    def gradients(attend, inputs):
        output = attend(*(x.requires_grad_() for x in inputs))
        return [output, *torch.autograd.grad(output, inputs, grads[0].to(output))]

    with backend.only():
        found = gradients(
            lambda *x: softmax_attention(*x, **arguments), [x.to(backend.device, backend.dtype) for x in inputs[:3]]
        )
    expected = gradients(lambda *x: F.scaled_dot_product_attention(*x, visible, enable_gqa=True), inputs[:3])
    assert_close(found, expected, TOLERANCE[backend.dtype])


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if torch.is_tensor(x)]
        self.numel = max([self.numel, *sizes])
        return result


@pytest.mark.parametrize("n_queries", [4096, 3000])
@pytest.mark.parametrize("window", [None, 2000])
@pytest.mark.parametrize("cu_seqlens", [None, [0, 10, 4096]])
@pytest.mark.parametrize("real", [None, torch.arange(4096)[None] > 5])
def test_no_quadratic_tensor(n_queries, window, cu_seqlens, real):
    inputs = [x.float() for x in make_inputs(torch.float32, 1, n_queries, 4096, heads=1, kv_heads=1, size=8)]
    grads = make_grads(inputs, torch.float32)
    with LargestTensor() as largest:
        differentiate(credal_attention, inputs, grads, window=window, cu_seqlens=cu_seqlens, key_padding_mask=real)
    assert 0 < largest.numel <= 256 * 4096


@each_device
@pytest.mark.parametrize("arguments", [{}, {"scale": -0.3}, {"window": 1000}])
def test_fp16_and_unusual_arguments(device, arguments):
    backend = Backend("cpu" if device == "cpu" else "any", torch.float16)
    inputs, grads, _ = case(backend, "causal")
    assert_matches_reference(backend, inputs, grads, **arguments)


@each_device
def test_a_broadcast_offset_under_autocast_and_checkpointing(device):
    inputs = make_inputs(torch.bfloat16, size=24)  # a size of its own, so that this is the kernel's first use
    inputs[3] = inputs[3][0, :, :1]
    grads = make_grads(inputs, torch.bfloat16)

    def attention(q, k, v, offset):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(credal_attention, q, k, v.bfloat16(), offset=offset, use_reentrant=False)

    found = differentiate(attention, [x.to(device, torch.float32) for x in inputs], grads)
    assert [x.dtype for x in found[:3]] == [torch.bfloat16, torch.float32, torch.float32]
    assert_close(found, differentiate(reference_attention, inputs, grads), 2e-2)


def test_refilling_the_padding_mask_before_the_backward_pass():
    inputs, grads, arguments = case(Backend("cpu", torch.float64), "padding")

    def attention(*inputs, offset, key_padding_mask):
        buffer = key_padding_mask.clone()
        result = credal_attention(*inputs, offset=offset, key_padding_mask=buffer)
        buffer.logical_not_()
        return result

    expected = differentiate(reference_attention, inputs, grads, **arguments)
    assert_close(differentiate(attention, inputs, grads, **arguments), expected, 1e-10)


@each_device
@pytest.mark.parametrize(
    ("mask", "used", "learned"), [("packed", 3, True), ("all with padding", 1, True), ("fewer queries", 2, False)]
)
def test_inside_one_compiled_graph(device, mask, used, learned):
    inputs, grads, arguments = case(Backend("any", torch.float32), mask, size=20)
    inputs[3], grads = inputs[3] if learned else None, grads[:used] + [None] * (3 - used)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda q, *x, **kw: credal_attention(q + 0, *x, **kw), backend=backend, fullgraph=True)
    found = differentiate(
        compiled, [x if x is None else x.to(device, torch.float32) for x in inputs], grads, **arguments
    )
    assert_close(found, differentiate(reference_attention, inputs, grads, **arguments), 1e-4)


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("attend", [lambda *x: credal_attention(*x).output, softmax_attention])
def test_transposed_features_in_a_compiled_function(attend):
    inputs = [x.float().mT.contiguous().mT for x in make_inputs(torch.float32, 1, 40, 40)[:3]]
    torch.testing.assert_close(torch.compile(attend, backend="eager")(*inputs), attend(*inputs))


@each_device
@pytest.mark.parametrize("learned", [True, False])
def test_the_operator_keeps_its_promises_to_the_compiler(device, learned):
    q, k, v, offset = (x.to(device, torch.float32) for x in make_inputs(torch.float32, 1, 40, 40))
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    tensors = *(x.requires_grad_() for x in (q, k, v)), offset.requires_grad_(learned)
    arguments = (*tensors, None, torch.tensor([0, 7, 40]), True, None, 0.3, 0.5, learned)
    assert set(torch.library.opcheck(forward_operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": torch.ones(1, 3, 5, 8), "v": torch.ones(1, 3, 5, 8)}, "must divide"),
        ({"v": torch.ones(1, 2, 5, 4)}, "k and v both"),
        ({"q": torch.ones(1, 4, 6, 8)}, "more queries"),
        ({"q": torch.ones(1, 4, 5, 8).double()}, "one floating-point type"),
        ({"window": 0}, "window"),
        ({"window": 2, "causal": False}, "causal=True"),
        ({"key_padding_mask": torch.zeros(1, 5)}, "boolean"),
        ({"offset": torch.ones(4)}, r"\[heads, 1\]"),
        ({"cu_seqlens": [0, 4]}, "rise from 0"),
        ({"cu_seqlens": [0, 4, 2, 5]}, "rise from 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    inputs = {"q": torch.ones(1, 4, 5, 8), "k": torch.ones(1, 2, 5, 8), "v": torch.ones(1, 2, 5, 8)}
    with pytest.raises(ValueError, match=message):
        credal_attention(**inputs | arguments)
