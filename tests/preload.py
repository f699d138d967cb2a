"""What the fork server imports on a CPU, so that no rank spends a second on it. Most are imported lazily otherwise."""

import gc
from importlib import import_module

for module_name in (
    "pytest",
    "tests.runs",
    "credal_megatron.checkpoint.importing",
    "credal_megatron.training.launch",
    "credal_megatron.training.run",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "docstring_parser",
    "megatron.core.extensions.transformer_engine_spec_provider",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "PIL.PngImagePlugin",
):
    import_module(module_name)
gc.freeze()  # or a rank's first full collection would copy every page of the server's heap
