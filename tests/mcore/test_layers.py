"""The layers with a backward pass of their own, against autograd in fp64."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from credal_megatron.mcore.cpu_layers import Linear, Normalise, SwiGLU
from credal_megatron.mcore.output import OutputLayer, scored_places
from credal_megatron.scaling.profiling.live import LiveTensors
from tests.ranks import megatron, run_ranks

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
TOKENS, WIDTH, ROWS, WORDS = 302, 24, 1024, 1000


def check(found, expected, dtype):
    for a, b in zip(found, expected, strict=True):
        assert (a.cpu().double() - b).norm() <= TOLERANCE[dtype] * b.norm()


@pytest.mark.parametrize(("name", "dtype"), [*product(["norm", "swiglu"], TOLERANCE), ("linear", torch.float32)])
def test_cpu_layers_over_several_blocks(name, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(1500, 2, 3, 96).to(dtype), torch.randn(64).to(dtype)
    ours, plain = {
        "norm": (lambda x, w: Normalise.apply(x, w, 0.1), lambda x, w: F.rms_norm(x, [64], w, 0.1)),
        "swiglu": (lambda x, w: SwiGLU.apply(x * w), lambda x, w: F.silu((x * w)[..., :32]) * (x * w)[..., 32:]),
        "linear": (
            lambda x, w: Linear.apply(x[:, 0, 0], x[:50, 1, 1] * w),
            lambda x, w: x[:, 0, 0] @ (x[:50, 1, 1] * w).T,
        ),
    }[name]
    grad = torch.randn_like(plain(x[..., :64], weight))

    def run(function, dtype):
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weight)]
        result = function(inputs[0][..., :64], inputs[1])
        return result, *torch.autograd.grad(result, inputs, grad.to(dtype))

    check(run(ours, dtype), run(plain, torch.float64), dtype)


def compare_losses():
    with megatron() as device:
        group = dist.group.WORLD
        for dtype, labelled, gradient_on in product(TOLERANCE, (0.97, 0.4, 0.0), ("sum", "each")):
            torch.manual_seed(0)
            hidden, weight = torch.randn(TOKENS, 1, WIDTH).to(dtype), (torch.randn(ROWS, WIDTH) / 4).to(dtype)
            labels = torch.randint(WORDS, [TOKENS]).where(torch.rand(TOKENS) < labelled, -100)
            scale = torch.rand(TOKENS) if gradient_on == "each" else torch.tensor(1 / 3)

            inputs = [x.double().requires_grad_() for x in (hidden, weight)]
            losses = F.cross_entropy(inputs[0][:, 0] @ inputs[1][:WORDS].T, labels, reduction="none")
            grads = [x.chunk(group.size())[group.rank()] for x in torch.autograd.grad((scale * losses).sum(), inputs)]

            inputs = [x.chunk(group.size())[group.rank()].to(device).requires_grad_() for x in (hidden, weight)]
            scored = scored_places(labels >= 0)
            total, each = OutputLayer(None, WORDS, group, sharded=True)(
                *inputs, labels.to(device), None if scored is None else scored.to(device), gradient_on
            )
            assert (total.requires_grad, each.requires_grad) == (gradient_on == "sum", gradient_on == "each")
            assert_close(total, each.sum())
            minimised = (scale.to(device) * (total if gradient_on == "sum" else each)).sum()
            check([each, *torch.autograd.grad(minimised, inputs)], [losses, *grads], dtype)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.gpu_check), 2])
def test_losses_and_gradients_in_chunks(ranks):
    run_ranks(ranks, compare_losses)


def measure_logits():
    with megatron() as device:
        hidden, weight = (torch.randn(*x, device=device, requires_grad=True) for x in ((4096, 1, 8), (4096, 8)))
        labels = torch.zeros(4096, dtype=torch.long, device=device)
        with LiveTensors() as live:
            OutputLayer(None, 4096, dist.group.WORLD, sharded=False)(hidden, weight, labels)[0].backward()
        assert live.peak < 4096 * 4096 * 4 / 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="compiled kernels do not run under a dispatch mode")
def test_all_the_logits_never_exist():
    run_ranks(1, measure_logits)
