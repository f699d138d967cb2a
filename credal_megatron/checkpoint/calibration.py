"""Evidence offsets that let a softmax model keep its behaviour under credal attention.

A softmax model never had a reason to care about the level of its scores, and credal attention reads that level as
evidence. Each head gets an offset at which its mean vacuity on some text is small.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ..config import ModelConfig
from ..core.precision import use_full_fp32_matmuls
from ..core.rope import rotations
from ..devices import device_at_hand
from ..errors import CheckpointError, summary
from ..hf import CredalForCausalLM
from .families import credal_config
from .offsets import Readings, choose_offsets
from .passages import Passages
from .pretrained import Pretrained
from .streaming import streamed_model
from .weight_map import HF_OUTPUT

log = logging.getLogger(__name__)
# With this offset the +1 vanishes: attention is softmax, and log α₀ is the scores' log-sum-exp plus the offset.
_SOFTMAX_OFFSET = 2.0**15
_SAME_LOSS = 1e-2  # the mean gap between two fp32 implementations of one model is far smaller
_CHECKED_TOKENS = 1024  # in fp32 the original may need memory that is quadratic in this
_RANDOM_TOKEN_COUNT = 128
_ROPE_TOLERANCE = 1e-4
_LOGIT_ROWS = 256


@dataclass
class Calibration:
    offsets: Tensor  # [layers, heads]
    # The rest is measured on text that the offsets were not fitted to.
    perplexity_before: float
    perplexity_after: float
    vacuity: float


@torch.no_grad()
@use_full_fp32_matmuls()
def calibrate(source: Pretrained, passages: Passages, vacuity: float | None, length_exponent: float) -> Calibration:
    """Three passes through the model, each with one layer in memory. Without `vacuity`, the offsets are 0."""
    fitting, held_out = (ids.to(device_at_hand()) for ids in passages)
    log.info("Measuring each head's evidence on %s tokens", f"{fitting.numel():,}")
    softmax, readings = _read_heads(source, held_out, fitting, length_exponent)
    before = _losses(softmax, held_out, source)
    _check_against_original(source, held_out[:1, :_CHECKED_TOKENS], before[:1, : _CHECKED_TOKENS - 1])
    # The length term puts the highest vacuity on an input's first tokens, so short inputs get the weight of long ones.
    lengths = torch.arange(1, fitting.size(1) + 1, device=fitting.device).repeat(len(fitting))
    readings = readings._replace(sensitivity=readings.sensitivity / lengths**length_exponent)
    offsets = choose_offsets(readings, vacuity).cpu() if vacuity else torch.zeros(readings.log_evidence.shape[:2])

    log.info("Running the credal model")
    credal = _streamed(source, offsets, length_exponent).model(held_out, use_cache=False, output_vacuity=True)
    after = _losses(credal, held_out, source)
    found = Calibration(offsets, math.exp(before.mean()), math.exp(after.mean()), credal.vacuity.mean().item())
    log.info(
        f"Perplexity on held-out text: {found.perplexity_before:.3f} before, {found.perplexity_after:.3f} after "
        f"({found.perplexity_after / found.perplexity_before - 1:+.2%}), with a mean vacuity of {found.vacuity:.4f}"
    )
    return found


@torch.no_grad()
@use_full_fp32_matmuls()
def check_softmax_import(source: Pretrained) -> None:
    """Compare with transformers on random tokens, for an import that needs no calibration."""
    generator = torch.Generator().manual_seed(0)
    token_count = min(_RANDOM_TOKEN_COUNT, source.config.max_position_embeddings)
    ids = torch.randint(source.config.vocab_size, (1, token_count), generator=generator).to(device_at_hand())
    model = streamed_model(CredalForCausalLM, credal_config(source.model), source.read)
    _check_against_original(source, ids, _losses(model.model(ids, use_cache=False), ids, source))


def _check_against_original(source: Pretrained, ids: Tensor, losses: Tensor) -> None:
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(source.config)]
    try:
        original = streamed_model(model_class, source.config, source.files.read).model
        output = original(ids, use_cache=False)
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        raise CheckpointError(
            f"transformers cannot run {source.name} ({summary(error)}): check its config.json"
        ) from error
    _check_rope_against_original(source, original.rotary_emb)
    gap = (_losses(output, ids, source) - losses).abs().mean()
    if not gap <= _SAME_LOSS:
        raise CheckpointError(
            f"{source.name} computes something else here than in transformers (the losses differ by {gap:.2g}), "
            "so it cannot be imported"
        )


def _check_rope_against_original(source: Pretrained, rotary_embedding: nn.Module) -> None:
    """The lowest frequencies matter only at distances beyond the compared passage."""
    model, position = source.model, torch.ones(1, 1, dtype=torch.long, device=device_at_hand())
    expected = torch.stack(rotary_embedding(position.float(), position))[..., : model.head_dim // 2]
    actual = rotations(position, model.head_dim, model.rope_theta, model.rope_scaling)
    if not torch.allclose(actual, expected, rtol=_ROPE_TOLERANCE, atol=0):
        raise CheckpointError(
            f"{source.name} computes something else here than in transformers (the RoPE frequencies differ), "
            "so it cannot be imported"
        )


def _read_heads(source: Pretrained, held_out: Tensor, fitting: Tensor, length_exponent: float) -> tuple[Any, Readings]:
    """The output of our model run as softmax on both, and what its heads did on the second."""
    shape, ids = source.model, torch.cat([held_out, fitting])
    model = _streamed(source, torch.full((shape.layers, shape.heads), _SOFTMAX_OFFSET), length_exponent)
    sensitivities = [_watch(layer, shape) for layer in model.model.layers]
    output = model.model(ids, use_cache=False, output_vacuity=True)
    places = torch.arange(1, ids.size(1) + 1, device=ids.device)
    keys = torch.stack([places.clamp(max=window or len(places)) for window in shape.windows])
    readings = (output.log_alpha0 - _SOFTMAX_OFFSET - keys[:, None].log(), torch.stack([x() for x in sensitivities], 1))
    return output, Readings(*(x[len(held_out) :].permute(1, 2, 0, 3).flatten(2) for x in readings))


def _watch(layer: nn.Module, shape: ModelConfig) -> Callable[[], Tensor]:
    """After the layer has run, the result gives its `Readings.sensitivity`, [B,H,S]."""
    attention: Any = layer.credal_attn
    seen: dict[str, Tensor] = {}

    def after_values(_module: nn.Module, _inputs: object, values: Tensor) -> None:
        # Over all earlier tokens, which is near enough in a layer with a window.
        means = values.cumsum(1) / torch.arange(1, values.size(1) + 1, device=values.device)[:, None]
        seen["means"] = means.unflatten(2, (shape.kv_heads, 1, -1))

    def before_projection(projection: Any, inputs: tuple[Tensor]) -> None:
        moves = (inputs[0].unflatten(2, (shape.kv_heads, -1, shape.head_dim)) - seen.pop("means")).flatten(2, 3)
        by_head = projection.weight.unflatten(1, (shape.heads, -1)).transpose(0, 1)
        moves = moves.transpose(1, 2)
        seen["moves"] = (moves @ (by_head.mT @ by_head) * moves).sum(-1)

    def after_layer(_module: nn.Module, _inputs: object, output: tuple[Tensor, ...]) -> None:
        seen["moves"] /= output[0].square().sum(-1)[:, None].clamp(min=torch.finfo().tiny)

    attention.v_proj.register_forward_hook(after_values)
    attention.o_proj.register_forward_pre_hook(before_projection)
    layer.register_forward_hook(after_layer)
    return lambda: seen["moves"]


def with_offsets(source: Pretrained, offsets: Tensor) -> Callable[[str], Tensor]:
    """Reads the weights of the credal model, under our names for them."""
    dtype = source.read("model.norm.weight").dtype

    def read(name: str) -> Tensor:
        if name.endswith("evidence_offset.bias"):
            return offsets[int(name.split(".")[2])].to(dtype)
        if name.endswith("evidence_offset.weight"):
            return torch.zeros(source.model.heads, source.model.hidden_size, dtype=dtype)
        return source.read(name)

    return read


def _streamed(source: Pretrained, offsets: Tensor, length_exponent: float) -> Any:
    model = replace(source.model, attention="credal", evidence_offset="head", length_exponent=length_exponent)
    return streamed_model(CredalForCausalLM, credal_config(model), with_offsets(source, offsets))


def _losses(output: Any, ids: Tensor, source: Pretrained) -> Tensor:
    """[rows, tokens − 1], for as many rows as `ids` has."""
    head = source.read(HF_OUTPUT).to(ids.device).float()
    hidden, labels = output.last_hidden_state[: len(ids), :-1].flatten(0, 1), ids[:, 1:].flatten()
    chunks = zip(hidden.split(_LOGIT_ROWS), labels.split(_LOGIT_ROWS), strict=True)
    return torch.cat([F.cross_entropy(x @ head.T, y, reduction="none") for x, y in chunks]).view(len(ids), -1)
