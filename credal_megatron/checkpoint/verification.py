"""Checks that an export's files compute what the Megatron model does, with one layer in memory at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..config import Config, ModelConfig, TrainConfig
from ..core.precision import use_full_fp32_matmuls
from ..devices import device_at_hand
from ..errors import CheckpointError
from ..hf import CredalConfig
from ..hf.modeling import model_class
from ..quiet import quiet_libraries
from .streaming import stream, streamed_model
from .tensor_files import TensorFiles
from .weight_map import EMBEDDING, OUTPUT

with quiet_libraries():  # Megatron logs warnings on import
    from megatron.core import parallel_state

    from ..mcore.model import LanguageModel, start_megatron, transformer_config

TOLERANCE = 1e-4
_TOKENS = 96
_WINDOW = 40


@torch.no_grad()
@use_full_fp32_matmuls()
def verify_export(folder: Path, model: ModelConfig, read: Callable[[str], Tensor]) -> dict[str, float]:
    """The worst relative error in a layer's output, in its vacuity, and in the logits. `read` gives Megatron's weights.

    Each exported layer is given the input that Megatron's had, so rounding does not pile up with depth.
    """
    config = CredalConfig.from_pretrained(folder)
    if config.sliding_window != (model.window if any(model.windows) else None):
        raise CheckpointError(f"the export has the window {config.sliding_window}, and the model {model.window}")
    if config.sliding_window:  # short enough for the probe to feel which layers have it
        config.sliding_window = min(config.sliding_window, _WINDOW)
        model = replace(model, window=config.sliding_window)
    assert model.vocab_size is not None
    assert model.context_length is not None
    device, generator = device_at_hand(), torch.Generator().manual_seed(0)
    tokens = torch.randint(model.vocab_size, (_TOKENS,), generator=generator).to(device)
    # Spread over the whole context, since RoPE scaling changes only what turns slowly.
    positions = torch.arange(_TOKENS, device=device) * max(model.context_length // _TOKENS, 1)
    expected, logits = _run_megatron(model, read, tokens, positions)

    errors = {"hidden": 0.0, "logits": 0.0} | ({"vacuity": 0.0} if model.attention == "credal" else {})

    def compare(kind: str, where: str, found: Tensor, wanted: Tensor) -> None:
        error = ((found - wanted).norm() / wanted.norm().clamp(min=torch.finfo().tiny)).item()
        if not error <= TOLERANCE:
            raise CheckpointError(
                f"the export differs from the Megatron model by {error:.1e} in {where}, where {TOLERANCE} is allowed; "
                "nothing was written"
            )
        errors[kind] = max(errors[kind], error)

    def check_layer(module: nn.Module, _inputs: object, output: Any) -> Any:
        number = list(exported.model.layers).index(module)
        hidden, *readings = expected[number]
        compare("hidden", f"layer {number}'s output", output[0][0], hidden)
        for found, wanted in zip(output[1:], readings, strict=False):
            compare("vacuity", f"layer {number}'s vacuity", found, wanted)
        return hidden[None], *output[1:]

    paths = {path.name: path for path in folder.iterdir()}
    files = TensorFiles(paths.get, "the export", config.tie_word_embeddings)
    exported = streamed_model(model_class(config), config, files.read)
    for layer in exported.model.layers:
        layer.register_forward_hook(check_layer)
    output = (exported.model if model.choice_head else exported)(
        tokens[None],
        attention_mask=torch.ones_like(tokens)[None],  # or positions that jump would mark packed documents
        position_ids=positions[None],
        use_cache=False,
        output_vacuity="vacuity" in errors,
    )
    if model.choice_head:
        hidden = output.last_hidden_state[0]
        found = _probe_head(exported.choice_head, hidden, exported.lm_head(hidden) if model.outputs else None, model)
        compare("logits", "the options' intervals", found, logits)
    else:
        compare("logits", "the logits", output.logits[0], logits[-1] if model.classes else logits)
    return errors


def _probe_head(head: nn.Module, hidden: Tensor, logits: Tensor | None, model: ModelConfig) -> Tensor:
    """The intervals of made-up questions, in which each token stands for an option or, without logits, a question."""
    counts = [4] * (len(hidden) if logits is None else len(hidden) // 4)
    likelihood = (hidden if logits is None else logits[:, : model.outputs]).log_softmax(1).amax(1, keepdim=True)
    evidence = hidden[:, torch.arange(model.vacuities) % hidden.size(1)]
    return torch.stack(head(hidden, evidence, likelihood, torch.ones_like(likelihood), counts)[:4])


def _run_megatron(
    model: ModelConfig, read: Callable[[str], Tensor], tokens: Tensor, positions: Tensor
) -> tuple[list[tuple[Tensor, ...]], Tensor]:
    """Each layer's output, vacuity and log α₀, and the logits or what `_probe_head` gives."""
    # Untied, because the embedding is gone by the time the output layer runs.
    config = Config(model=replace(model, tie_embeddings=False), train=TrainConfig(precision="fp32"))
    layers: list[tuple[Tensor, ...]] = []

    def record(layer: Any, _inputs: object, output: tuple[Tensor, ...]) -> None:
        probe = getattr(layer.self_attention.core_attention, "probe", None)
        layers.append((output[0][:, 0], *(probe.take() if probe else ())))

    with _one_rank(config):
        with torch.device("meta"):
            megatron = LanguageModel(
                config.model, replace(transformer_config(config), use_cpu_initialization=True), None
            )
        decoder, heads = megatron.decoder, [getattr(megatron, name, None) for name in ("output_layer", "choice_head")]
        stream(
            megatron.eval(),
            [megatron.embedding, *decoder.layers, decoder.final_layernorm, *filter(None, heads)],
            lambda name: read(EMBEDDING if name == OUTPUT and model.tied else name),
        )
        for layer in decoder.layers:
            layer.register_forward_hook(record)
            if model.attention == "credal":
                layer.self_attention.core_attention.probe.listening = True
        hidden = megatron.hidden_states(tokens, positions, torch.tensor([0, len(tokens)]))
        logits = megatron.logits(hidden) if model.outputs else None
        if model.choice_head:
            return layers, _probe_head(megatron.choice_head, hidden[:, 0], logits, model)
    assert logits is not None
    return layers, logits[:, : model.outputs]


@contextmanager
def _one_rank(config: Config) -> Iterator[None]:
    if dist.is_initialized():
        raise CheckpointError("export runs in a process of its own: call it outside the training job")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        start_megatron(config)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
