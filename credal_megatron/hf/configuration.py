"""What an export's config.json holds."""

import os
from dataclasses import field
from typing import Any, ClassVar, override

from transformers import PreTrainedConfig

from ..core.heads import HEADS
from ..core.rope_settings import check_rope
from .remote import AUTO_MAP, write_code

FORMAT_VERSION = 2
LANGUAGE_MODEL = "CredalForCausalLM"
CLASSIFIER = "CredalForSequenceClassification"
CHOOSER = "CredalForMultipleChoice"
FULL, SLIDING = "full_attention", "sliding_attention"

# Given this folder, `LlamaForCausalLM` and its like would only warn, and then run softmax. All of them look up
# `hidden_act`, so they stop here and quote it.
_ACTIVATION = "silu, in a model with credal attention: load it with AutoModelForCausalLM and trust_remote_code=True"


class CredalConfig(PreTrainedConfig):
    """A Llama-style model with credal attention. Fields that Llama and Qwen also have mean the same here.

    Args:
        unrotated_layers: The indices of layers without RoPE.
        qkv_bias: Whether the query, key and value projections have a bias.
        qk_norm: Whether each head's queries and keys are normalised before RoPE.
        attention: "credal", or "softmax" for the twin to compare with.
        evidence_offset: "none"; "head", a number for each head; or "query", which adds a linear function of the
            layer's normalised input. The twin has none.
        length_exponent: The offset also has this multiple of the log of the number of keys that a query sees.
        head_gating: Whether each head's output is scaled by its certainty, 1 − vacuity.
        causal: False for a bidirectional encoder, which only a classifier can be.
        choice_head: For a multiple-choice model, "random_set", "published" or "softmax".
        list_options: Whether such a model is shown all options, and reads their letters.
        taught_to_decline: Whether it was trained to know the questions that have no answer.
    """

    model_type = "credal"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]

    vocab_size: int = 32000
    hidden_size: int = 512
    intermediate_size: int = 1536
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int = 0  # by default, as many as there are heads
    head_dim: int = 0  # by default, the heads share hidden_size
    hidden_act: str = _ACTIVATION
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    rope_parameters: dict[str, Any] = field(default_factory=dict)
    sliding_window: int | None = None
    layer_types: list[str] = field(default_factory=list)
    unrotated_layers: list[int] = field(default_factory=list)
    qkv_bias: bool = False
    qk_norm: bool = False
    attention: str = "credal"
    evidence_offset: str = "head"
    length_exponent: float | int = 0.0
    head_gating: bool = False
    causal: bool = True
    choice_head: str | None = None
    list_options: bool = False
    taught_to_decline: bool = False
    credal_format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.credal_format_version > FORMAT_VERSION:
            raise ValueError(
                f"this model has credal format {self.credal_format_version}, and this code reads up to "
                f"{FORMAT_VERSION}: upgrade credal_megatron, or load it with trust_remote_code=True in a "
                "process that does not import credal_megatron.hf"
            )
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.unrotated_layers = list(self.unrotated_layers or [])
        if not self.layer_types:
            self.layer_types = [FULL if self.sliding_window is None else SLIDING] * self.num_hidden_layers
        if names := getattr(self, "architectures", None):  # FSDP2 renames the class that it wraps
            self.architectures = [name.removeprefix("FSDP") for name in names]
        if self.hidden_act == "silu":
            self.hidden_act = _ACTIVATION
        super().__post_init__(**kwargs | {"auto_map": dict(AUTO_MAP)})
        self.check()

    @property
    def classes(self) -> list[str]:
        """In the order of the logits. Empty unless this was saved as a classifier."""
        return [self.id2label[i] for i in range(self.num_labels)] if CLASSIFIER in (self.architectures or []) else []

    @property
    def has_vacuity(self) -> bool:
        return self.attention == "credal"

    def check(self) -> None:
        """Refuse what the model would otherwise ignore. `from_pretrained` sets overrides later, so models ask again."""
        layers = range(self.num_hidden_layers)
        rules = {
            "attention": (self.attention in ("credal", "softmax"), "credal or softmax"),
            "evidence_offset": (self.evidence_offset in ("none", "head", "query"), "none, head or query"),
            "length_exponent": (
                0 <= self.length_exponent <= (self.evidence_offset != "none"),
                "from 0 to 1, and 0 where evidence_offset is none",
            ),
            "head_gating": (not self.head_gating or self.has_vacuity, "false in the softmax twin"),
            "hidden_act": (self.hidden_act.partition(",")[0] == "silu", "silu"),
            "head_dim": (self.head_dim % 2 == 0, "even"),
            "num_key_value_heads": (
                self.num_attention_heads % self.num_key_value_heads == 0,
                "a divisor of num_attention_heads",
            ),
            "layer_types": (
                len(self.layer_types) == len(layers) and set(self.layer_types) <= {FULL, SLIDING},
                f"{FULL} or {SLIDING} for each of the {len(layers)} layers",
            ),
            "sliding_window": (
                SLIDING not in self.layer_types or (self.sliding_window or 0) > 0,
                f"1 or more where layer_types has {SLIDING}",
            ),
            "causal": (self.causal or SLIDING not in self.layer_types, "true where a layer has a sliding window"),
            "choice_head": (self.choice_head in (None, *HEADS), f"null or one of {', '.join(HEADS)}"),
            "unrotated_layers": (all(i in layers for i in self.unrotated_layers), "indices of layers"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {wanted}; got {getattr(self, name)!r}")
        check_rope(self.rope_parameters or {})

    @override
    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the config with the code that its `auto_map` names. A model's `save_pretrained` calls this."""
        write_code(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    @override
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing: the code is always saved, and transformers' own copying cannot follow it into `core`."""
