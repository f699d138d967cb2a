"""What the device can do, and how much of that a run uses."""

import os
import resource
import sys
import timeit
from dataclasses import replace

import psutil
import torch

from ..config import Config, Precision, TrainConfig
from ..core.onednn import is_preferred, product
from ..errors import ConfigError
from ..sizes import GIB, PEAK_TFLOPS
from .freezing import frozen_parameters
from .gpus import restore_cpu_request

_CPU_RANK_BYTES = 350 * 2**20  # what the libraries alone take
_CPU_BF16_CAPABILITIES = ("avx512_bf16", "amx_bf16", "bf16")  # the last is ARM's


def configure(config: Config) -> None:
    """Settings that must be made before CUDA starts."""
    restore_cpu_request()
    if config.parallel.tensor > 1 and config.parallel.zero < 3:
        # Megatron overlaps its collectives with products only if kernels start in the order given.
        # ZeRO-3's prefetching needs the opposite.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def get_native_precision() -> Precision:
    """bf16 if the device has instructions for it. Emulated bf16 is many times slower than fp32."""
    if torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = any(map(torch.cpu.get_capabilities().get, _CPU_BF16_CAPABILITIES))
    return "bf16" if has_bf16 else "fp32"


def default_precision() -> Precision:
    return get_native_precision() if torch.cuda.is_available() else "fp32"


def resolve_precision(train: TrainConfig) -> Precision:
    return get_native_precision() if train.precision == "native" else train.precision or default_precision()


def check_memory(config: Config, world_size: int, local_size: int) -> None:
    """Refuse a layout whose weights, gradients and optimizer state cannot fit, even with no activations."""
    parallel, on_gpu = config.parallel, torch.cuda.is_available()
    shards = world_size // (parallel.tensor * parallel.pipeline)
    weight_bytes = 2 if resolve_precision(config.train) == "bf16" else 4
    own_copy = 0 if parallel.zero == 3 and weight_bytes == 4 else 4  # the optimizer's, of the weights
    optimizer_bytes = 0 if parallel.offload and on_gpu else own_copy + 8
    per_weight = weight_bytes / (shards if parallel.zero == 3 else 1)
    per_trained = (weight_bytes / shards if parallel.zero > 1 else 4) + optimizer_bytes / shards
    # The vocabulary may not be known yet, and can only add to the need.
    parameters = replace(config.model, vocab_size=config.model.vocab_size or 0).parameter_count()
    trained = parameters - frozen_parameters(config)
    needed = (per_weight * parameters + per_trained * trained) / (parallel.tensor * parallel.pipeline)
    if on_gpu:
        where, available = "each GPU", torch.cuda.get_device_properties().total_memory
    else:
        where, available = "this machine", psutil.virtual_memory().total
        needed = local_size * (needed + _CPU_RANK_BYTES)
    if needed > available:
        raise ConfigError(
            f"{parameters:,} parameters on {world_size} rank(s) need at least {needed / GIB:,.0f} GiB on {where}, "
            f"which has {available / GIB:,.0f}: use a smaller model, or more GPUs with a higher parallel.tensor, "
            "parallel.pipeline or parallel.zero"
        )


def peak_flops(config: Config, device: torch.device) -> float:
    """One rank's best rate, whatever train.precision is."""
    if config.run.peak_tflops is not None:
        return config.run.peak_tflops * 1e12
    if device.type == "cuda":
        for name, tflops in PEAK_TFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return tflops * 1e12
    dtypes = [torch.float32, torch.bfloat16] if get_native_precision() == "bf16" else [torch.float32]
    return max(product_flops(dtype, device) for dtype in dtypes)


def product_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The rate of a large matrix product."""
    size = 4096 if device.type == "cuda" else 512
    x = torch.ones(size, size, dtype=dtype, device=device)
    multiply = product if device.type == "cpu" and is_preferred() else torch.mm
    return 2 * size**3 / min(timeit.repeat(lambda: multiply(x, x)[0, 0].item(), number=1, repeat=5))


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB
