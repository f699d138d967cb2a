"""What identifies a model, so that a calibration is never applied to another.

It is taken from the loaded objects and not from files, so it also sees adapters and training in memory.
"""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .configuration import CredalConfig
from .generation_settings import get_generation_settings

_WITHOUT_EFFECT = {"initializer_range", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "hidden_act"}
_PROBE = "  The 2 quick Foxes' café,\n\tnaïve ﬁn 你好 3.14159 "
_ELEMENTS_AT_ONCE = 1 << 22
_GLANCE = 64  # values from each tensor


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stop_ids(network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    ends = network.generation_config.eos_token_id if network.can_generate() else None
    return sorted({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})


def fingerprint(network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Plain data, under the names by which a refusal calls each part."""
    return {
        **network_fingerprint(network),
        "tokenizer": digest([tokenizer.get_vocab(), _habits(tokenizer)]),
        "chat template": digest(tokenizer.chat_template),
        "stop tokens": stop_ids(network, tokenizer),
        "generation settings": digest(_to_json_value(get_generation_settings(network))),
    }


def network_fingerprint(network: PreTrainedModel) -> dict[str, Any]:
    total = hashlib.sha256()
    for name, weight in sorted(network.named_parameters(), key=lambda item: item[0]):
        if weight.is_meta and name in network.all_tied_weights_keys:
            continue  # offloading unties it, and `named_parameters` lists a tied weight once
        total.update(json.dumps([name, _row_sums(_read_weight(network, name))]).encode())
    return {"weights": total.hexdigest(), **_settings(network.config)}


def glance(network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    """Cheap enough for every request: while it stays the same, the fingerprint is not taken again."""
    weights = [_readable(x).flatten()[:: max(x.numel() // _GLANCE, 1) | 1].tolist() for x in network.parameters()]
    edits = [(x.data_ptr(), x.is_inference() or x._version) for x in network.parameters()]
    words = [id(tokenizer), len(tokenizer), tokenizer.chat_template, _habits(tokenizer)]
    generation_settings = _to_json_value(get_generation_settings(network))
    return str([weights, edits, _settings(network.config), words, stop_ids(network, tokenizer), generation_settings])


def get_default_fingerprint() -> dict[str, Any]:
    """Return the config's part of the fingerprint at its defaults. A new field's default keeps the old behaviour."""
    return _settings(CredalConfig())


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    names = type(config).__annotations__.keys() & vars(config).keys() - _WITHOUT_EFFECT | {"classes"}
    return {f"config's {name}": json.loads(json.dumps(getattr(config, name))) for name in sorted(names)}


def _to_json_value(value: Any) -> Any:
    """Give a generation setting one form before and after it is saved. `sequence_bias` can have tuples as keys."""
    value = value.to_dict() if hasattr(value, "to_dict") else value
    value = sorted(value.items()) if isinstance(value, dict) else value
    return list(map(_to_json_value, value)) if isinstance(value, list | tuple) else value


def _habits(tokenizer: PreTrainedTokenizerBase) -> list:
    return [tokenizer(_PROBE).input_ids, tokenizer.bos_token, tokenizer.eos_token]


def _row_sums(weight: Tensor) -> list[int]:
    """Every value counts, yet this is one pass on the weight's own device, where a hash would copy it to the host.

    Sums of the bits as integers are exact in any order, and the same in every type that holds the same values.
    """
    rows = torch.atleast_2d(_readable(weight)).flatten(1)
    parts = rows.split(max(_ELEMENTS_AT_ONCE // max(rows.size(1), 1), 1))
    return torch.cat([part.float().contiguous().view(torch.int32).sum(1) for part in parts]).tolist()


def _read_weight(model: PreTrainedModel, name: str) -> Tensor:
    """An offloaded parameter is on the meta device, and accelerate's hook on its module has the values."""
    weight, (module_name, _, parameter_name) = model.get_parameter(name), name.rpartition(".")
    hook = getattr(model.get_submodule(module_name), "_hf_hook", None)
    offloaded_weights = getattr(hook, "weights_map", None) if weight.is_meta else None
    return weight if offloaded_weights is None else offloaded_weights[parameter_name].to(weight.dtype)


def _readable(weight: Tensor) -> Tensor:
    """A weight on the meta device has no values, and so matches nothing."""
    return torch.empty(0) if weight.is_meta else weight.detach()
