"""A kernel that disagrees with the reference is never used."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from credal_megatron.core import KernelError, credal_attention, dispatch, reference_attention
from credal_megatron.core.kernels import CpuKernel
from tests.core.cases import MASKS, make_inputs


class BaseTwoLse(CpuKernel):
    name = "broken"

    def forward(self, *arguments):
        out, lse = super().forward(*arguments)
        return out, lse * 1.4427


class OwnLse(CpuKernel):
    """Right in the forward pass, but its backward pass ignores the log-sum-exp that it is given."""

    name = "broken"

    def backward(self, grad, q, k, v, out, lse, mask, scale):
        return super().backward(grad, q, k, v, out, self.forward(q, k, v, mask, scale)[1], mask, scale)


@pytest.fixture(autouse=True)
def check_on_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "_CHECKED_DEVICES", ("cpu",))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask", MASKS)
def test_a_sound_kernel_passes_and_draws_no_random_numbers(mask, dtype):
    batch, n_queries, arguments = MASKS[mask]
    inputs = [x.to(dtype) for x in make_inputs(dtype, batch, n_queries)[:3]]
    state = torch.get_rng_state()
    with torch.inference_mode():
        credal_attention(*inputs, **arguments)
    assert torch.equal(state, torch.get_rng_state())


def test_first_use_inside_a_checkpoint():
    q, k, v = (x.float().requires_grad_() for x in make_inputs(torch.float32, size=40)[:3])
    found = torch.autograd.grad(checkpoint(credal_attention, q, k, v, use_reentrant=False).output.sum(), q)
    torch.testing.assert_close(found, torch.autograd.grad(credal_attention(q, k, v).output.sum(), q))


@pytest.mark.parametrize("broken", [BaseTwoLse, OwnLse])
def test_a_broken_kernel_is_passed_over_or_refused(monkeypatch, broken):
    q, k, v = (x.float() for x in make_inputs(torch.float32)[:3])
    kernel = broken()
    monkeypatch.setattr(dispatch, "KERNELS", (kernel, CpuKernel()))
    with pytest.warns(UserWarning, match="broken disagrees"):
        torch.testing.assert_close(credal_attention(q, k, v), reference_attention(q, k, v))
    monkeypatch.setattr(dispatch, "KERNELS", (kernel,))
    with pytest.raises(KernelError, match="broken disagrees"):
        credal_attention(q, k, v)


def test_a_kernel_is_checked_with_full_fp32_matmuls(monkeypatch, request):
    precisions = []

    class RecordingKernel(CpuKernel):
        def forward(self, *arguments):
            precisions.append(torch.backends.cuda.matmul.fp32_precision)
            return super().forward(*arguments)

    monkeypatch.setattr(dispatch, "KERNELS", (RecordingKernel(),))
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    credal_attention(*(x.float().requires_grad_() for x in make_inputs(torch.float32)[:3]))
    assert precisions == ["ieee", "tf32"]


def test_the_operation_loads_no_training_library():
    code = "from credal_megatron import credal_attention; import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert not {"megatron", "deepspeed", "transformers"} & set(modules)
