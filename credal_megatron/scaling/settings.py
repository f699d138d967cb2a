"""A pretraining run's settings, with what only its data or its device would settle filled in."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from ..config import Config, Precision, Request
from ..errors import ConfigError

ASSUMED_VOCABULARY = 4096
MOST_RANKS = 2**20
MOST_LAYERS = 1024
LAYOUT = (
    *(f"parallel.{name}" for name in ("tensor", "pipeline", "context", "interleave", "zero")),
    *("train.micro_batch_size", "train.recompute"),
)
_SHAPE = ("layers", "hidden_size", "ffn_size", "heads", "kv_heads", "vocab_size")


def check_model(request: Request) -> None:
    model = request.config.model
    if model.init_from and not request.stated.issuperset(_SHAPE):
        raise ConfigError(
            "model.init_from is not read here, so the model's shape is unknown: pass the config.yaml of a run or an "
            f"import, or set model.{', '.join(_SHAPE)}"
        )
    if model.classes or model.choice_head or not model.causal:
        raise ConfigError("this is for causal language models: leave out model.classes, choice_head and causal")
    if model.layers > MOST_LAYERS:
        raise ConfigError(f"model.layers is {model.layers:,}, past the limit of {MOST_LAYERS:,}")


def settled(request: Request, precision: Precision) -> tuple[Config, list[str]]:
    """The settings, and a note on each guess. `precision` is the device's default."""
    check_model(request)
    config, model, notes = request.config, request.config.model, []
    if model.vocab_size is None:
        notes.append(f"model.vocab_size is left to the tokenizer, and is taken to be {ASSUMED_VOCABULARY:,}.")
    return replace(
        config,
        model=replace(model, vocab_size=model.vocab_size or ASSUMED_VOCABULARY, init_from=None),
        train=replace(config.train, precision=get_explicit_precision(config) or precision),
        objective=config.objective.with_default(model.attention == "credal"),
    ), notes


def get_explicit_precision(config: Config) -> Precision | None:
    """None if `train.precision` leaves the choice to the device."""
    return None if config.train.precision == "native" else config.train.precision


def setting(config: Config, name: str) -> Any:
    return attrgetter(name)(config)


def layout_of(config: Config, ranks: int) -> dict[str, Any]:
    """The settings of `LAYOUT` under their short names, and the data-parallel ranks that they leave."""
    return {"data": ranks // config.parallel.replica_size} | {x.split(".")[1]: setting(config, x) for x in LAYOUT}


def check_ranks(option: str, ranks: int) -> None:
    if not 1 <= ranks <= MOST_RANKS:
        raise ConfigError(f"{option} is {ranks:,}: it must be from 1 to {MOST_RANKS:,}")
