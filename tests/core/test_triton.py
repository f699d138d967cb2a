"""The GPU correction without a GPU: run by Triton's interpreter, and compiled for Hopper."""

import os
import subprocess
import sys

import pytest
import torch

from credal_megatron.core import fused
from tests.core.cases import MASKS, Backend, assert_matches_reference, make_grads, make_inputs

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_attention.py runs the real kernels")


def in_new_process(function, **environment):
    """Triton reads its mode when it is imported."""
    code = f"from tests.core.test_triton import {function.__name__} as f; f()"
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def use_triton():
    from credal_megatron.core import correction_triton

    fused.correction_for = lambda q: correction_triton
    return correction_triton


def interpret():
    use_triton()
    for name, (batch, n_queries, arguments) in MASKS.items():
        # The interpreter's time grows with the key heads, and every mask indexes them in the same way.
        kv_heads = 2 if name in ("bidirectional", "packed", "all with padding") else 1
        inputs = make_inputs(torch.float32, batch, n_queries, heads=2 * kv_heads, kv_heads=kv_heads, size=24)
        grads = make_grads(inputs, torch.float32)
        grads[0][:, 0] = 0
        if name == "causal":
            inputs[3] = grads[1] = grads[2] = None
        assert_matches_reference(Backend("cpu", torch.float32), inputs, grads, length_exponent=0.4, **arguments)
        print(name)


def compile_for_hopper():
    from triton.backends.compiler import GPUTarget

    class NoDevice:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

    triton.runtime.driver.set_active(NoDevice())

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: print(kernel.warmup(*args, grid=grid, **kwargs).name)

    triton.JITFunction.__getitem__ = compile_only
    use_triton()
    inputs = [x.bfloat16().requires_grad_() for x in make_inputs(torch.bfloat16, size=128)]
    from credal_megatron import credal_attention

    sum(x.sum() for x in credal_attention(*inputs[:3], offset=inputs[3])).backward()


def test_interpreted_kernels_match_the_reference():
    assert in_new_process(interpret, TRITON_INTERPRET="1").splitlines() == list(MASKS)


def test_kernels_compile_for_hopper(tmp_path):
    compiled = in_new_process(compile_for_hopper, TRITON_CACHE_DIR=str(tmp_path)).split()
    assert compiled == ["sum_chunks", "_sum_outside", "_blend", "_prepare_backward", "_sum_outside", "_spread"]
