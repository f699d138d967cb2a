"""The kinds of RoPE that `rope` has. This loads no torch, so that a config's mistake is reported at once."""

from collections.abc import Mapping
from typing import Any

_SCALED = {"factor", "original_max_position_embeddings"}
ROPE_KEYS: dict[str, tuple[set[str], set[str]]] = {  # those that a type needs, and those that it may have
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": (_SCALED | {"low_freq_factor", "high_freq_factor"}, set()),
    "yarn": (_SCALED, {"attention_factor", "beta_fast", "beta_slow", "truncate"}),
}


def check_rope(parameters: Mapping[str, Any]) -> None:
    """Refuse `rope_parameters` that `rotations` would not wholly honour."""
    kind = str(parameters.get("rope_type"))
    if kind not in ROPE_KEYS:
        raise ValueError(f"rope_type must be one of {', '.join(ROPE_KEYS)}; got {kind}")
    needed, optional = ROPE_KEYS[kind]
    given = {key: x for key, x in parameters.items() if x is not None and key not in ("rope_type", "type")}
    for key in sorted({"rope_theta", *needed, *given}):
        if key not in {"rope_theta", *needed, *optional}:
            raise ValueError(f"RoPE of type {kind} cannot have {key}")
        if key != "truncate" and not (isinstance(value := given.get(key), int | float) and value > 0):
            raise ValueError(f"RoPE of type {kind} needs {key} above 0; got {value}")


def compute_context_length(context_length: int, rope_scaling: Mapping[str, Any] | None) -> int:
    """YaRN is enabled by adding `rope_scaling` to a config, whose `max_position_embeddings` usually stays as it was."""
    if not rope_scaling or rope_scaling["rope_type"] != "yarn":
        return context_length
    return max(context_length, int(rope_scaling["factor"] * rope_scaling["original_max_position_embeddings"]))
