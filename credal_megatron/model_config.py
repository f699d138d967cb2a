"""The settings that describe a model. Field docstrings are the text of `--help`, as in `config`."""

# Validating a config must not load torch.
__lazy_modules__ = ["credal_megatron.core.heads"]

import math
from dataclasses import dataclass
from typing import Any, Literal

from .core.heads import head_shapes
from .core.rope_settings import check_rope
from .errors import ConfigError

# Not `type` statements: `get_args` would return () for those.
EvidenceOffset = Literal["none", "head", "query"]
ChoiceHead = Literal["random_set", "published", "softmax"]


@dataclass
class ModelConfig:
    """A Llama-style transformer: RMSNorm, SwiGLU, RoPE and grouped-query attention."""

    attention: Literal["credal", "softmax"] = "credal"
    """`softmax` is the twin for comparisons: the same kernels and initial weights."""
    evidence_offset: EvidenceOffset = "head"
    """What is added to a query's scores: nothing, a number per head, or that plus a function of the input."""
    length_exponent: float = 0.0
    """The offset, unless it is `none`, also has this multiple of log(visible keys). Default for an import: 1."""
    head_gating: bool = False
    """Scale each head's output by its certainty, 1 − vacuity."""
    classes: list[str | int | float | bool] | None = None
    """A classifier's classes, in order; '[]' is a language model. Default: init_from's, or the rows' labels."""
    choice_head: ChoiceHead | None = None
    """Makes a multiple-choice model. Default: init_from's, or `random_set` if the rows have options."""
    list_options: bool = False
    """Show a multiple-choice model all options, and have it name a letter. Small models cannot learn that."""
    causal: bool = True
    """Hide later tokens. False makes a classifier a bidirectional encoder."""
    layers: int = 4
    """Number of transformer layers."""
    hidden_size: int = 128
    """Width of the residual stream."""
    ffn_size: int = 384
    """Inner width of the SwiGLU block."""
    heads: int = 4
    """Query heads."""
    kv_heads: int = 2
    """Key and value heads."""
    head_size: int | None = None
    """Width of a head. Default: hidden_size / heads."""
    vocab_size: int | None = None
    """Rows of the embedding, and the most pieces in a tokenizer trained here. Default: the tokenizer's."""
    tie_embeddings: bool = True
    """Use the embedding as a language model's output layer."""
    window: int | None = None
    """Keys that a query sees, itself included. Default: its whole document so far."""
    window_layers: list[int] | None = None
    """The layers that have the window, counted from 0. Default: all."""
    rope_theta: float = 10000.0
    """Base of the rotary position embedding."""
    rope_scaling: dict[str, Any] | None = None
    """Stretches RoPE, in transformers' terms: '{rope_type: linear, factor: 4}', or the types llama3 and yarn."""
    unrotated_layers: list[int] | None = None
    """Layers without RoPE, counted from 0."""
    context_length: int | None = None
    """The longest input that an export says it takes. Default: train.seq_length, or init_from's if longer."""
    qkv_bias: bool = False
    """Add a bias to the queries, keys and values."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's queries and keys."""
    norm_eps: float = 1e-5
    """Epsilon of RMSNorm."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""
    init_from: str | None = None
    """A run, checkpoint or Hugging Face model to start from. Model settings that you leave out are its own."""

    @property
    def head_dim(self) -> int:
        return self.head_size or self.hidden_size // self.heads

    @property
    def offset(self) -> EvidenceOffset:
        """The offset that the model really has: softmax has none."""
        return self.evidence_offset if self.attention == "credal" else "none"

    @property
    def effective_length_exponent(self) -> float:
        """The length term is part of the offset, so a model without an offset has none."""
        return 0.0 if self.offset == "none" else self.length_exponent

    @property
    def class_names(self) -> list[str]:
        """Empty for a language model."""
        return [str(name) for name in self.classes or []]

    @property
    def tied(self) -> bool:
        return self.tie_embeddings and not self.classes and self.has_output_layer

    @property
    def has_output_layer(self) -> bool:
        """The published head takes its place."""
        return self.choice_head != "published"

    @property
    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights of the multiple-choice head."""
        if not self.choice_head:
            return {}
        return head_shapes(self.choice_head, self.hidden_size, self.vacuities)

    @property
    def vacuities(self) -> int:
        """How many a token has: one for each head of each layer."""
        return self.layers * self.heads if self.attention == "credal" else 0

    @property
    def outputs(self) -> int:
        """Rows of the output layer."""
        assert self.vocab_size is not None
        return (len(self.class_names) or self.vocab_size) if self.has_output_layer else 0

    @property
    def windows(self) -> list[int | None]:
        """Each layer's window."""
        windowed = range(self.layers) if self.window_layers is None else self.window_layers
        return [self.window if layer in windowed else None for layer in range(self.layers)]

    def check(self) -> None:
        require(
            0 <= self.length_exponent <= 1, f"model.length_exponent is {self.length_exponent}: it must be from 0 to 1"
        )
        require(
            not self.head_gating or self.attention == "credal",
            "softmax attention has no certainty to scale its heads by: set model.head_gating to false",
        )
        require(
            self.heads % self.kv_heads == 0, f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})"
        )
        require(
            self.head_size is not None or self.hidden_size % self.heads == 0,
            f"model.heads ({self.heads}) must divide model.hidden_size ({self.hidden_size}), "
            "unless model.head_size is set",
        )
        require(self.head_dim % 2 == 0, f"RoPE needs an even model.head_size, not {self.head_dim}")
        for name in ("window_layers", "unrotated_layers"):
            require(
                all(0 <= layer < self.layers for layer in getattr(self, name) or []),
                f"model.{name} is {getattr(self, name)}: the layers are numbered 0 to {self.layers - 1}",
            )
        require(self.window is not None or not self.window_layers, "model.window_layers needs model.window")
        require(
            self.causal or self.window is None,
            "model.window only looks back, and model.causal is false: set model.window and model.window_layers to null",
        )
        require(
            not any(isinstance(name, bool | float) for name in self.classes or []),
            f"model.classes reads as {self.classes}: put quotes around names such as yes, no, true and 0.5",
        )
        require(
            len(set(self.class_names)) == len(self.class_names) != 1,
            f"model.classes is {self.classes}: name two or more, each once",
        )
        require(
            not self.choice_head or (self.causal and not self.classes),
            "a model with model.choice_head is causal and has no classes: leave out model.causal and model.classes, "
            "and do not start from a classifier",
        )
        if self.rope_scaling is not None:
            require("rope_theta" not in self.rope_scaling, "model.rope_scaling has rope_theta: set model.rope_theta")
            try:
                check_rope(self.rope_scaling | {"rope_theta": self.rope_theta})
            except ValueError as error:
                raise ConfigError(str(error)) from error

    def parameter_count(self) -> int:
        assert self.vocab_size is not None
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        offset = {"none": 0, "head": 1, "query": 1 + self.hidden_size}[self.offset] * self.heads
        layer = (attention + 3 * self.ffn_size + 2) * self.hidden_size + offset
        layer += (self.qkv_bias * (self.heads + 2 * self.kv_heads) + 2 * self.qk_norm) * self.head_dim
        embeddings = self.vocab_size + (0 if self.tied else self.outputs)
        head = sum(map(math.prod, self.head_shapes.values()))
        return self.layers * layer + (embeddings + 1) * self.hidden_size + head


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ConfigError(message)
