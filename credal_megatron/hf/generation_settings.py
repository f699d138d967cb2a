"""Applying generation_config.json to our decoding loop, with transformers' logits processors and stop criterion."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, StopStringCriteria

# The settings that change a greedy reply, each with a value that disables it, as None does.
_NEUTRAL_VALUES: dict[str, Any] = {
    "stop_strings": [],
    "sequence_bias": [],
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
}


class GenerationSettingsError(ValueError):
    """transformers rejects a value in generation_config.json."""


def get_generation_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return the enabled settings of `model.generation_config` that change a greedy reply."""
    if not model.can_generate():
        return {}
    values = {name: getattr(model.generation_config, name) for name in _NEUTRAL_VALUES}
    return {name: value for name, value in values.items() if value not in (None, _NEUTRAL_VALUES[name])}


def get_stop_strings(settings: Mapping[str, Any]) -> tuple[str, ...]:
    stop_strings = settings.get("stop_strings", ())
    return (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)


@contextmanager
def report_invalid_settings() -> Iterator[None]:
    """Some processors validate their arguments only when they are first called."""
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        raise GenerationSettingsError(f"generation_config.json is invalid: {' '.join(str(error).split())}") from error


class BatchConstraints:
    """Each row has its own processors, so that padding and the other rows cannot change its reply."""

    @report_invalid_settings()
    def __init__(
        self,
        model: PreTrainedModel,
        settings: Mapping[str, Any],
        prompts: Mapping[int, list[int]],
        stop_ids: Collection[int],
        max_new_tokens: int,
        stop_criterion: StopStringCriteria | None,
    ) -> None:
        self.forces_eos = "forced_eos_token_id" in settings
        self._stop_criterion = stop_criterion
        self._token_ids = {row: torch.tensor([prompt], device=model.device) for row, prompt in prompts.items()}

        config = GenerationConfig(**settings, eos_token_id=sorted(stop_ids) or None, use_cache=True)
        model._prepare_special_tokens(config, device=model.device)
        if config.min_new_tokens:  # takes precedence in transformers' `generate`
            config.min_length = None
        self._processors = {}
        for row, token_ids in self._token_ids.items():
            prompt_length = token_ids.size(1)
            config.max_length = prompt_length + max_new_tokens
            self._processors[row] = model._get_logits_processor(config, prompt_length, token_ids, device=model.device)

    @report_invalid_settings()
    def process_logits(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """`logits` is [len(rows), V]. A repetition penalty depends on their sign, so they must not be normalized."""
        pairs = zip(rows, logits.split(1), strict=True)
        return torch.cat([self._processors[row](self._token_ids[row], row_logits) for row, row_logits in pairs])

    def append_tokens(self, tokens: Tensor, rows: Sequence[int]) -> set[int]:
        """Return the rows in which the new token completes a stop string."""
        for row, token in zip(rows, tokens.view(-1, 1, 1), strict=True):
            self._token_ids[row] = torch.cat([self._token_ids[row], token], dim=1)
        if self._stop_criterion is None:
            return set()
        return {row for row in rows if self._stop_criterion(self._token_ids[row], None)}


@report_invalid_settings()
def create_stop_criterion(
    settings: Mapping[str, Any], load_tokenizer: Callable[[], PreTrainedTokenizerBase]
) -> StopStringCriteria | None:
    stop_strings = get_stop_strings(settings)
    return StopStringCriteria(load_tokenizer(), list(stop_strings)) if stop_strings else None
