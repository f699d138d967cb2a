"""The devices that hold an export's weights."""

import copy
import logging

import psutil
import torch
from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

from ..errors import ConfigError
from ..hf import CredalConfig
from ..hf.modeling import model_class
from ..sizes import GIB

log = logging.getLogger(__name__)

WEIGHT_MEMORY_FRACTION = 0.9  # the rest is for activations and the KV cache


def compute_device_map(config: CredalConfig, dtype: torch.dtype) -> dict[str, int | str]:
    """Use the current GPU if the weights fit, else all GPUs. Layers that fit on no GPU are offloaded to the host."""
    with torch.device("meta"):
        model = model_class(config)(copy.deepcopy(config)).to(dtype)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    current_index = torch.cuda.current_device()
    if weight_bytes <= WEIGHT_MEMORY_FRACTION * get_free_gpu_bytes(current_index):
        return {"": current_index}  # checked first, because querying another GPU creates a CUDA context on it

    gpu_bytes = {index: get_free_gpu_bytes(index) for index in range(torch.cuda.device_count())}
    host_bytes = psutil.virtual_memory().available
    max_memory = {device: int(WEIGHT_MEMORY_FRACTION * x) for device, x in [*gpu_bytes.items(), ("cpu", host_bytes)]}
    layer_classes = list(model._no_split_modules)
    # Equal shards leave room on every GPU. They can overflow if the GPUs differ in free memory.
    for memory_limits in (get_balanced_memory(model, dict(max_memory), layer_classes), max_memory):
        device_map = infer_auto_device_map(model, memory_limits, layer_classes)
        if set(device_map.values()) <= gpu_bytes.keys():
            return dict(device_map)
    if "disk" in device_map.values() or not gpu_bytes.keys() & set(device_map.values()):
        raise ConfigError(
            f"The weights need {weight_bytes / GIB:,.1f} GiB in {dtype}, but only {sum(gpu_bytes.values()) / GIB:,.1f} "
            f"GiB are free on {len(gpu_bytes)} GPU(s) and {host_bytes / GIB:,.1f} GiB on the host. "
            "Use --dtype bf16, more GPUs, or --device cpu."
        )
    log.warning("The weights exceed the free GPU memory. Some layers are copied from the host for each forward pass.")
    return dict(device_map)


def get_free_gpu_bytes(index: int) -> int:
    """Includes the blocks that torch has cached and is not using."""
    free_bytes, _ = torch.cuda.mem_get_info(index)
    return free_bytes + torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
