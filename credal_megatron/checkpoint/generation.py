"""generation_config.json, from the source model to the export."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from ..data.prompts import Prompter
from ..data.tokenizer import Tokenizer
from ..errors import CheckpointError, summary
from .description import Description
from .tensor_files import read_json

TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# They select caches, kernels and outputs that the exported model refuses, and change no generated token.
_RUNTIME_KEYS = {
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "compile_config",
    "continuous_batching_config",
    "output_attentions",
    "transformers_version",
}


def read_generation_settings(path: Path | None, config_path: Path, config: PreTrainedConfig) -> dict[str, Any]:
    """Without a generation_config.json at `path`, the settings are those in config.json, as in transformers."""
    stated = read_json(path or config_path)
    if path is None:
        stated = {key: x for key, x in stated.items() if key in vars(GenerationConfig())}
    settings = {key: getattr(config, key, None) for key in TOKEN_ID_KEYS} | stated
    unset_keys = {key for key in TOKEN_ID_KEYS if settings[key] == -1} | {key for key in settings if key[:1] == "_"}
    settings = {key: x for key, x in settings.items() if x is not None and key not in unset_keys | _RUNTIME_KEYS}
    try:
        GenerationConfig(**settings)
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"transformers refuses the generation settings in {path or config_path}: {summary(error)}"
        ) from error
    return settings


def create_generation_settings(description: Description, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The source model's settings, updated with the stop tokens, padding and context length of the run."""
    origin = description.origin
    settings = dict(origin.generation) if origin else {}
    if origin and origin.context_length and settings.get("max_length") == origin.context_length:
        settings["max_length"] = description.model.context_length
    if tokenizer is None:
        return settings

    stop_ids = Prompter(tokenizer).stop_ids
    source_ids = settings.get("eos_token_id", [])
    source_ids = source_ids if isinstance(source_ids, list) else [source_ids]
    eos_ids = list(dict.fromkeys([*source_ids, *stop_ids]))
    settings["eos_token_id"] = eos_ids if len(eos_ids) > 1 else eos_ids[0]
    if description.train:
        _allow_tokens(settings, set(stop_ids) - set(source_ids))
    if description.train or "pad_token_id" not in settings:
        settings["pad_token_id"] = tokenizer.pad_id
    return settings


def _allow_tokens(settings: dict[str, Any], token_ids: set[int]) -> None:
    """A model could never stop at a token that its source bans."""
    if "suppress_tokens" in settings:
        settings["suppress_tokens"] = [x for x in settings["suppress_tokens"] if x not in token_ids] or None
    if "bad_words_ids" in settings:
        sequences = [ids for ids in settings["bad_words_ids"] if len(ids) > 1 or token_ids.isdisjoint(ids)]
        settings["bad_words_ids"] = sequences or None
