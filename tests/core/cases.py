"""Inputs, masks and an oracle for the attention tests. This folder needs only torch and pytest."""

from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from credal_megatron.core import credal_attention, kernels, reference_attention

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-3}
BF16_PRODUCTS = torch.ops.mkldnn._is_mkldnn_bf16_supported()
NAMES = ("output", "vacuity", "log_alpha0", "dq", "dk", "dv", "d_offset")


class Backend(NamedTuple):
    kernel: str
    dtype: torch.dtype

    @property
    def device(self):
        return "cpu" if self.kernel in ("cpu", "products") else "cuda"

    def only(self):
        if self.device == "cpu":
            return patch.object(kernels, "is_faster", lambda *_: self.kernel == "products")
        choice = {
            "cudnn": SDPBackend.CUDNN_ATTENTION,
            "flash": SDPBackend.FLASH_ATTENTION,
            "efficient": SDPBackend.EFFICIENT_ATTENTION,
        }
        return sdpa_kernel(choice[self.kernel]) if self.kernel in choice else nullcontext()

    def takes(self, mask_name):
        """What docs/attention.md promises of each kernel."""
        if self.kernel == "cudnn":
            return mask_name in ("causal", "bidirectional")
        if self.kernel == "products":  # the others have no tile that is only causal
            return mask_name in ("causal", "packed", "window", "packed window", "fewer queries packed")
        # Gradients of one bf16 query are taken in fp32.
        return self.kernel != "flash" or not ("padding" in mask_name or "one query" in mask_name)


BACKENDS = [
    Backend("cpu", torch.float32),
    Backend("cpu", torch.bfloat16),
    Backend("products", torch.float32),
    Backend("products", torch.bfloat16),
    Backend("cudnn", torch.bfloat16),
    Backend("flash", torch.bfloat16),
    Backend("efficient", torch.bfloat16),
    Backend("efficient", torch.float32),
]


def param(backend, *values):
    marks = [] if backend.device == "cpu" else [pytest.mark.gpu]
    if backend.kernel == "cudnn" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0):
        marks.append(pytest.mark.skip(reason="cuDNN attention is used from Hopper on"))
    if backend.kernel == "products" and backend.dtype == torch.bfloat16 and not BF16_PRODUCTS:
        marks.append(pytest.mark.skip(reason="oneDNN has no bf16 on this processor"))
    return pytest.param(backend, *values, marks=marks, id="-".join([backend.kernel, str(backend.dtype)[6:], *values]))


def backends(*mask_names):
    """Every backend, with each of these masks that it takes."""
    return [param(backend, name) for backend in BACKENDS for name in mask_names if backend.takes(name)]


KEYS = 331  # a prime, longer than a tile
DOCUMENTS = [0, 1, 3, 3, 64, 150, 330, KEYS]


def padding(batch):
    real = torch.rand(batch, KEYS, generator=torch.Generator().manual_seed(1)) > 0.3
    real[0, :70] = False  # left padding: under a causal mask these queries see nothing
    real[1:2] = False
    return real


# name: (batch, queries, arguments)
MASKS = {
    "causal": (2, KEYS, {}),
    "bidirectional": (2, KEYS, {"causal": False}),
    "padding": (3, KEYS, {"key_padding_mask": padding(3)}),
    "bidirectional padding": (3, KEYS, {"causal": False, "key_padding_mask": padding(3)}),
    "packed": (1, KEYS, {"cu_seqlens": torch.tensor(DOCUMENTS)}),
    "bidirectional packed": (1, KEYS, {"causal": False, "cu_seqlens": DOCUMENTS}),
    "window": (2, KEYS, {"window": 19}),
    "packed window": (1, KEYS, {"window": 70, "cu_seqlens": DOCUMENTS}),
    "fewer queries": (2, 300, {}),
    "fewer queries packed": (1, 200, {"cu_seqlens": DOCUMENTS}),
    "fewer queries window": (2, 65, {"window": 100}),
    "more queries": (2, 400, {"causal": False}),
    "one query": (2, 1, {}),
    "one query packed": (1, 1, {"cu_seqlens": [0, 5, 100, KEYS]}),
    "one query padding": (3, 1, {"key_padding_mask": padding(3)}),
    "all with padding": (1, 290, {"window": 33, "cu_seqlens": DOCUMENTS, "key_padding_mask": padding(1)}),
}


def make_inputs(dtype, batch=2, n_queries=KEYS, n_keys=KEYS, heads=4, kv_heads=2, size=32, peak=None, seed=0):
    """q, k, v and offset in fp64, with values that `dtype` holds exactly. `peak` is the largest score."""
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(batch, heads, n_queries, size, generator=generator)
    k, v = torch.randn(2, batch, kv_heads, n_keys, size, generator=generator)
    if peak is not None:
        q *= peak * size**0.5 / (q @ k.repeat_interleave(heads // kv_heads, 1).mT).abs().max()
    offset = torch.randn(batch, heads, n_queries, generator=generator)
    return [x.to(dtype).double() for x in (q, k, v + 0.5, offset)]


def make_grads(inputs, dtype, seed=1):
    generator = torch.Generator().manual_seed(seed)
    rows = inputs[0].shape
    return [torch.randn(shape, generator=generator).to(dtype).double() for shape in (rows, rows[:3], rows[:3])]


def differentiate(attention, inputs, grads, **arguments):
    """The three results and the inputs' gradients, for the gradients that are not None."""
    inputs = [x if x is None else x.detach().requires_grad_() for x in inputs]
    result = attention(*inputs[:3], offset=inputs[3], **arguments)
    used = [(x, grad.to(x)) for x, grad in zip(result, grads, strict=True) if grad is not None]
    wanted = [x for x in inputs if x is not None]
    return [
        *result,
        *torch.autograd.grad([x for x, _ in used], wanted, [grad for _, grad in used], materialize_grads=True),
    ]


def run(backend, inputs, grads, **arguments):
    q, k, v = (x.to(backend.device, backend.dtype) for x in inputs[:3])
    offset = None if inputs[3] is None else inputs[3].to(backend.device, torch.promote_types(q.dtype, torch.float))
    with backend.only():
        return differentiate(credal_attention, [q, k, v, offset], grads, **arguments)


def assert_close(found, expected, tolerance):
    """By relative norm. The small absolute term is for results that are exactly zero."""
    for name, a, b in zip(NAMES[: len(expected)], found, expected, strict=True):
        error = (a.detach().cpu().double() - b).norm().item()
        assert error <= tolerance * (b.norm().item() + 1e-2 * (not b.any())), f"{name}: {error / b.norm():.2e}"


def assert_matches_reference(backend, inputs, grads, **arguments):
    expected = differentiate(reference_attention, inputs, grads, **arguments)
    assert_close(run(backend, inputs, grads, **arguments), expected, TOLERANCE[backend.dtype])
