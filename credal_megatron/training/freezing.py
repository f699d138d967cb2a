"""Which weights `train.freeze` keeps as they are, and the computation that this saves."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

from ..checkpoint.weight_map import EMBEDDING, Weight, weight_map
from ..config import Config, as_list
from ..errors import ConfigError
from ..sizes import attention_flops, flops_per_token

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def frozen_weights(config: Config) -> list[Weight]:
    """Patterns apply in order, and one that begins with ! takes weights out again."""
    if not config.train.freeze:
        return []
    weights = weight_map(replace(config.model, vocab_size=config.model.vocab_size or 0))
    names = [weight.name for weight in weights]
    frozen: set[str] = set()
    for pattern in as_list(config.train.freeze):
        matches = {name for name in names if _matches(name, pattern.removeprefix("!"))}
        if not matches:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names)
            raise ConfigError(f"train.freeze has {pattern!r}, which matches no weight. They are: {', '.join(kinds)}")
        frozen = frozen - matches if pattern.startswith("!") else frozen | matches
    if len(frozen) == len(names):
        raise ConfigError("train.freeze leaves no weight to train: narrow it, or add a pattern that begins with !")
    return [weight for weight in weights if weight.name in frozen]


def frozen_parameters(config: Config) -> int:
    return sum(map(_count_parameters, frozen_weights(config)))


def build_flop_counter(config: Config) -> Callable[[float], float]:
    """`flops_per_token` as a function of the mean key count, without the gradients that frozen weights do not need."""
    model, frozen_names = config.model, {weight.name for weight in frozen_weights(config)}
    weights = weight_map(model)
    # The backward pass ends at the first trained weight.
    first_trained_index = next(index for index, weight in enumerate(weights) if weight.name not in frozen_names)
    saved_flops, forward_only_layer_count = 0, 0
    for index, weight in enumerate(weights):
        if weight.name == EMBEDDING and not model.tied:  # a lookup has no FLOPs
            continue
        needs_input_gradient = index > first_trained_index or weight.name == EMBEDDING  # as the output layer
        skipped_gradient_count = (weight.name in frozen_names) + (not needs_input_gradient)
        saved_flops += 2 * skipped_gradient_count * _count_parameters(weight)
        forward_only_layer_count += "linear_proj" in weight.name and not needs_input_gradient

    def count_flops(key_count: float) -> float:
        saved_attention_flops = forward_only_layer_count * attention_flops(model, key_count) * 2 / 3
        return flops_per_token(model, key_count) - saved_flops - saved_attention_flops

    return count_flops


def _count_parameters(weight: Weight) -> int:
    return sum(map(math.prod, weight.parts.values()))


def _matches(name: str, pattern: str) -> bool:
    """A shell pattern, in which {2..5} stands for any of those numbers."""
    if found := _RANGE.search(pattern):
        before, after = pattern[: found.start()], pattern[found.end() :]
        numbers = [number for number in re.findall(r"\b\d+\b", name) if int(found[1]) <= int(number) <= int(found[2])]
        # Whole numbers only: in `layers.{0..1}*`, the 1 is not the start of 12.
        return any(_matches(name, before + number + after) for number in numbers)
    return fnmatchcase(name, pattern)
