"""Putting an export's weights on their devices."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from ..checkpoint.export_files import open_weights
from ..devices import DTYPES, device_at_hand
from ..errors import CheckpointError, ConfigError, UserError, summary
from ..hf.calibration import type_name
from ..hf.fingerprint import fingerprint
from ..hf.modeling import model_class
from .export import Export
from .placement import compute_device_map

log = logging.getLogger(__name__)


def load_network(export: Export, device: str | torch.device | None, dtype: str | torch.dtype | None) -> PreTrainedModel:
    """Without `device`, a model that exceeds one GPU is split. A calibration for another model is refused."""
    main_device = _choose_device(device)
    dtype = dtype or (export.calibration.dtype if export.calibration else None)
    dtype = _choose_dtype(dtype, main_device, export.config.dtype)
    can_split = device is None and main_device.type == "cuda"
    with running(f"The model does not fit on {main_device}. Use --dtype bf16, or leave out --device to use all GPUs."):
        network = _load_weights(export, compute_device_map(export.config, dtype) if can_split else main_device, dtype)
        if export.calibration:
            with export.refusing("Run `credal calibrate` again"):
                export.calibration.check(fingerprint(network, export.transformers_tokenizer))
            for message in export.calibration.list_warnings(network):
                log.warning(message)
    return network


def _load_weights(
    export: Export, device_map: dict[str, int | str] | torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    open_weights(export.folder).verify_checksums()
    try:
        network, report = model_class(export.config).from_pretrained(
            export.folder,
            config=export.config,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot read the weights in {export.folder} ({summary(error)}). Copy or export the model again."
        ) from error
    # transformers would only warn, and run with random weights in their place.
    misfits = [*report["missing_keys"], *report["unexpected_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if misfits:
        raise CheckpointError(
            f"The weights in {export.folder} do not match its config.json, as at {min(misfits)}. Export it again."
        )
    return network


@contextmanager
def running(out_of_memory: str = "The GPU ran out of memory. Lower --batch-size.") -> Iterator[None]:
    """Report what can go wrong while a model runs."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(out_of_memory) from error
    except FloatingPointError as error:
        raise UserError(
            "The model's output is not finite. Use --dtype fp32; if that fails too, export it again."
        ) from error


def _choose_device(wanted: str | torch.device | None) -> torch.device:
    if wanted is None:
        return device_at_hand()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if str(wanted) not in known:
        raise ConfigError(f"There is no device '{wanted}' here. Set --device to one of: {', '.join(known)}.")
    return torch.device(wanted)


def _choose_dtype(
    wanted: str | torch.dtype | None, device: torch.device, stored_dtype: torch.dtype | None
) -> torch.dtype:
    if wanted is None:
        # Most CPUs only emulate the narrow types.
        return stored_dtype if stored_dtype and device.type == "cuda" else torch.float32
    for name, dtype in DTYPES.items():
        if wanted in (name, dtype, type_name(dtype)):
            return dtype
    raise ConfigError(f"The type '{wanted}' is not supported. Set --dtype to one of: {', '.join(DTYPES)}.")
