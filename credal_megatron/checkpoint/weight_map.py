"""Every weight of a model, under Megatron's name and transformers' names. Import and export both read this."""

# `credal plan` reads only the shapes, and must not load torch.
__lazy_modules__ = ["torch"]

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import ModelConfig

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
CHOICE_HEAD = "choice_head."
HF_EMBEDDING = "model.embed_tokens.weight"
HF_OUTPUT = "lm_head.weight"
HF_CLASSES = "score.weight"
STOCK_ATTENTION = "self_attn"
OUR_ATTENTION = "credal_attn"


class Weight(NamedTuple):
    """A tensor of Megatron's. It is one or more of transformers', each cut in `groups` pieces that take turns."""

    name: str
    parts: dict[str, tuple[int, ...]]  # transformers' names, with their shapes
    groups: int = 1
    rows: int = 1  # of its `Placement`

    def join(self, read: Callable[[str], Tensor]) -> Tensor:
        return torch.cat([read(name).unflatten(0, (self.groups, -1)) for name in self.parts], 1).flatten(0, 1)

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        pieces = whole.unflatten(0, (self.groups, -1)).split([x[0] // self.groups for x in self.parts.values()], 1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}


def weight_map(model: ModelConfig, attention: str = OUR_ATTENTION) -> list[Weight]:
    """In the order of a forward pass. `attention` is what transformers' class calls that module."""
    assert model.vocab_size is not None
    weights = [Weight(EMBEDDING, {HF_EMBEDDING: (model.vocab_size, model.hidden_size)})]
    for layer in range(model.layers):
        for weight in _layer(model, attention):
            parts = {f"model.layers.{layer}.{name}": shape for name, shape in weight.parts.items()}
            weights.append(weight._replace(name=f"decoder.layers.{layer}.{weight.name}", parts=parts))
    weights.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": (model.hidden_size,)}))
    output = Weight(OUTPUT, {HF_CLASSES if model.classes else HF_OUTPUT: (model.outputs, model.hidden_size)})
    weights += [output] if model.has_output_layer and not model.tied else []
    return weights + [Weight(CHOICE_HEAD + name, {CHOICE_HEAD + name: x}) for name, x in model.head_shapes.items()]


def _layer(model: ModelConfig, attention: str) -> list[Weight]:
    width, inner, head = model.hidden_size, model.ffn_size, model.head_dim
    sizes = {"q": model.heads * head, "k": model.kv_heads * head, "v": model.kv_heads * head}

    def qkv(kind: str, *inputs: int) -> Weight:
        parts = {f"{attention}.{x}_proj.{kind}": (size, *inputs) for x, size in sizes.items()}
        return Weight(f"self_attention.linear_qkv.{kind}", parts, groups=model.kv_heads)

    def offset(kind: str, *inputs: int) -> Weight:
        name = f"evidence_offset.{kind}"
        return Weight(f"self_attention.{name}", {f"{attention}.{name}": (model.heads, *inputs)})

    norms = [Weight(f"self_attention.{x}_layernorm.weight", {f"{attention}.{x}_norm.weight": (head,)}) for x in "qk"]
    return [
        Weight("input_layernorm.weight", {"input_layernorm.weight": (width,)}),
        qkv("weight", width),
        *([qkv("bias")] if model.qkv_bias else []),
        *(norms if model.qk_norm else []),
        *([offset("bias")] if model.offset != "none" else []),
        *([offset("weight", width)] if model.offset == "query" else []),
        Weight("self_attention.linear_proj.weight", {f"{attention}.o_proj.weight": (width, sizes["q"])}, rows=width),
        Weight("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (width,)}),
        Weight("mlp.linear_fc1.weight", {f"mlp.{x}_proj.weight": (inner, width) for x in ("gate", "up")}, rows=2),
        Weight("mlp.linear_fc2.weight", {"mlp.down_proj.weight": (width, inner)}, rows=width),
    ]
