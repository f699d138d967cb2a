"""Hugging Face configs to our model settings, and back.

A config means what transformers makes of it. What transformers implements and we do not is refused by name.
"""

import logging
import re
from copy import deepcopy
from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, ROPE_INIT_FUNCTIONS, PreTrainedConfig

from ..config import ModelConfig
from ..core.rope_settings import ROPE_KEYS, compute_context_length
from ..errors import CheckpointError, ConfigError
from ..hf import CredalConfig
from ..hf.configuration import CHOOSER, CLASSIFIER, LANGUAGE_MODEL

log = logging.getLogger(__name__)
OURS = CredalConfig.model_type
_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", OURS)
# Settings that differ only in name: ours, and transformers'.
_RENAMED = {
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "context_length": "max_position_embeddings",
}
_ONLY_OURS = (
    "attention",
    "evidence_offset",
    "length_exponent",
    "head_gating",
    "causal",
    "unrotated_layers",
    "qkv_bias",
    "qk_norm",
    "choice_head",
    "list_options",
)
# The values that are supported. transformers honours the first group for every family, the second where it is a field.
_GLOBAL_RESTRICTIONS: dict[str, tuple[object, ...]] = {
    "is_causal": (True, None),
    "quantization_config": (None, {}),
    "transformers_weights": (None,),
}
_FIELD_RESTRICTIONS = {"hidden_act": ("silu", "swish"), "attention_bias": (False, None), "mlp_bias": (False, None)}
# They select code, kernels or outputs. With these removed, the comparison runs transformers' own class.
_RUNTIME_KEY = re.compile(r"_.*|auto_map|.*_implementation|return_dict|output_(attentions|hidden_states)")
_METADATA_KEY = re.compile(r"model_type|torch_dtype|rope_(theta|scaling)|is_llama_config|transformers\.js_config")


def read_config(raw: dict[str, Any], name: str) -> tuple[ModelConfig, PreTrainedConfig]:
    """The model in a config.json, as we describe it and as transformers does. A stock one has softmax attention."""
    family = str(raw.get("model_type"))
    if family not in _FAMILIES:
        raise CheckpointError(f"{name} has model_type {family}, and only {', '.join(_FAMILIES)} can be imported")
    if family == "mistral" and "layer_types" in raw:
        family = "ministral"  # as in AutoConfig
    config_class = CONFIG_MAPPING[family]
    field_names = {field.name for field in fields(config_class)}
    if family != OURS:
        _refuse_unsupported(raw, field_names, name)
        _log_ignored_keys(raw, field_names, name)
    try:
        settings = {key: deepcopy(x) for key, x in raw.items() if not _RUNTIME_KEY.fullmatch(key)}
        config = config_class.from_dict(settings | {"model_type": family})
    except Exception as error:  # its validators share no base class
        raise CheckpointError(f"transformers refuses the config of {name}: {' '.join(str(error).split())}") from error
    try:
        return _settings(config), config
    except ConfigError as error:
        raise CheckpointError(f"{name} cannot be imported: {error}") from error


def credal_config(model: ModelConfig, **extra: Any) -> CredalConfig:
    windows = model.windows
    if classes := dict(enumerate(model.class_names)):
        extra |= {"id2label": classes, "label2id": {name: number for number, name in classes.items()}}
    return CredalConfig(
        architectures=[CHOOSER if model.choice_head else CLASSIFIER if classes else LANGUAGE_MODEL],
        **{theirs: getattr(model, ours) for ours, theirs in _RENAMED.items()} | {"tie_word_embeddings": model.tied},
        **{key: getattr(model, key) for key in _ONLY_OURS}
        | {
            "evidence_offset": model.offset,
            "length_exponent": model.effective_length_exponent,
            "unrotated_layers": model.unrotated_layers or [],
        },
        head_dim=model.head_dim,
        rope_parameters={"rope_type": "default", "rope_theta": model.rope_theta} | (model.rope_scaling or {}),
        sliding_window=model.window if any(windows) else None,
        layer_types=["sliding_attention" if window else "full_attention" for window in windows],
        **extra,
    )


def _refuse_unsupported(raw: dict[str, Any], field_names: set[str], name: str) -> None:
    restrictions = _GLOBAL_RESTRICTIONS | {key: x for key, x in _FIELD_RESTRICTIONS.items() if key in field_names}
    for key, supported_values in restrictions.items():
        if key in raw and raw[key] not in supported_values:
            raise CheckpointError(f"{name} has {key}: {raw[key]!s:.60} in its config.json, which is not supported")


def _log_ignored_keys(raw: dict[str, Any], field_names: set[str], name: str) -> None:
    if raw.get("auto_map"):
        log.warning("%s has code of its own in auto_map, which is never run: it is imported as a stock model", name)
    if raw.get("attention_dropout"):
        log.info("%s has attention_dropout, which training here does not apply", name)
    unknown_keys = [key for key, x in raw.items() if x and key not in field_names and not _RUNTIME_KEY.fullmatch(key)]
    if ignored_keys := [key for key in unknown_keys if not _METADATA_KEY.fullmatch(key)]:
        log.info("These keys in the config.json of %s are not used: %s", name, ", ".join(ignored_keys))


def _read_rope(config: PreTrainedConfig) -> tuple[float, dict[str, Any] | None]:
    """`rope_theta` and `rope_scaling`, reduced to the parameters that decide what transformers computes."""
    stated = {key: x for key, x in config.rope_parameters.items() if x is not None}
    theta, rope_type = stated.pop("rope_theta", None), str(stated.pop("rope_type", None))
    stated.pop("type", None)  # rope_type's old name, which transformers has read
    if not isinstance(theta, int | float):
        raise ConfigError(f"rope_theta must be a number; got {theta}")
    if rope_type != "default" and (fraction := stated.pop("partial_rotary_factor", 1)) != 1:
        raise ConfigError(f"RoPE with partial_rotary_factor {fraction} is not supported")
    if rope_type == "dynamic":  # it scales only beyond max_position_embeddings, which is the context here
        rope_type = "default"
    if rope_type not in ROPE_KEYS:
        raise ConfigError(f"rope_type must be one of {', '.join(ROPE_KEYS)} or dynamic; got {rope_type}")
    if rope_type == "yarn":
        stated.setdefault("factor", config.max_position_embeddings / stated["original_max_position_embeddings"])
        if stated.pop("mscale", None) and stated.pop("mscale_all_dim", None):
            _, stated["attention_factor"] = ROPE_INIT_FUNCTIONS["yarn"](config)
    scaling = {key: x for key, x in stated.items() if any(key in keys for keys in ROPE_KEYS[rope_type])}
    if ignored_keys := stated.keys() - scaling.keys():
        log.info("These RoPE parameters are not used, as in transformers: %s", ", ".join(sorted(ignored_keys)))
    return float(theta), None if rope_type == "default" else {"rope_type": rope_type} | scaling


def _settings(config: PreTrainedConfig) -> ModelConfig:
    family = config.model_type
    # Any other key of config.json is an attribute too, but the family's model does not read it.
    declared = {field.name: getattr(config, field.name, None) for field in fields(config)}
    theta, scaling = _read_rope(config)

    layers = range(config.num_hidden_layers)
    window = declared.get("sliding_window") or None
    kinds = declared.get("layer_types") or ["sliding_attention" for _ in layers]
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ConfigError(f"layer_types has {min(unknown)}, which is not supported")
    windowed = [layer for layer in layers if window and kinds[layer] == "sliding_attention"]

    settings = {ours: getattr(config, theirs) for ours, theirs in _RENAMED.items()}
    if family == OURS:
        settings |= {key: getattr(config, key) for key in _ONLY_OURS} | {"classes": config.classes or None}
    else:
        rotated = declared.get("no_rope_layers")  # despite its name, 1 stands for a layer with RoPE
        settings |= {
            "attention": "softmax",
            "unrotated_layers": [layer for layer in layers if rotated and not rotated[layer]],
            "qkv_bias": family == "qwen2",
            "qk_norm": family == "qwen3",
        }
    settings["unrotated_layers"] = settings["unrotated_layers"] or None
    model = ModelConfig(
        **settings,
        head_size=getattr(config, "head_dim", None),
        rope_theta=theta,
        rope_scaling=scaling,
        window=window if windowed else None,
        window_layers=windowed if 0 < len(windowed) < len(layers) else None,
    )
    model.check()
    if family != OURS:
        model.context_length = compute_context_length(config.max_position_embeddings, scaling)
    return model
