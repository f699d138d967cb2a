"""Whether a run trains a language model, a classifier or a multiple-choice model."""

import logging
from dataclasses import replace
from pathlib import Path

from ..config import Config, ModelConfig, Settings, finetuning_defaults
from ..data.classes import find_classes, is_labelled, is_multiple_choice
from ..data.formats import listed
from ..errors import ConfigError

log = logging.getLogger(__name__)


def choose_task(config: Config, finetune: bool, resumed: bool, cache_dir: Path) -> ModelConfig:
    """The model with the classes or the head that were named or inherited, or else that the rows call for."""
    model, classes, head = config.model, config.model.class_names, config.model.choice_head
    if finetune and model.classes is None and not head and not resumed:
        if is_multiple_choice(config.data, cache_dir):
            head = "random_set"
            log.info("The rows have options. If those columns mean something else, set model.classes to '[]'")
        elif is_labelled(config.data, cache_dir):
            classes = find_classes(config.data, cache_dir)
            log.info("The rows have labels and no answers. To learn their text instead, set model.classes to '[]'")
    model = replace(model, classes=[*classes] or None, choice_head=head)
    if model.list_options and not head:
        raise ConfigError("model.list_options is for a multiple-choice model, and this is not one: set it to false")
    if not classes and not head:
        if not model.causal:
            raise ConfigError("a language model with model.causal false would see its labels: set it to true")
        if finetune and not model.init_from:
            raise ConfigError("fine-tuning a language model needs model.init_from: name a model to start from")
        if finetune:
            log.info("Training a language model")
        return model
    setting, kind = ("choice_head", "a multiple-choice model") if head else ("classes", "a classifier")
    if not finetune:
        raise ConfigError(f"a model with model.{setting} is {kind}: train it with `credal finetune`")
    if config.data.share_prefixes:
        raise ConfigError(f"data.share_prefixes is for a language model, and this is {kind}: set it to false")
    if head and config.objective.terms:
        raise ConfigError("a multiple-choice head trains the vacuity by itself: set objective.vacuity to none")
    if "unanswerable" in config.objective.terms:
        raise ConfigError("objective.vacuity unanswerable is for questions: give a classifier contrast")
    if head:
        log.info("Training a multiple-choice model with the %s head", head)
    else:
        log.info("Training a %s classifier of %s", "causal" if model.causal else "bidirectional", listed(classes))
    if not model.init_from and config.train.lr == finetuning_defaults().train.lr:
        log.warning("The default train.lr is for pretrained weights, and these are random: try 1e-3, and more epochs")
    return model


def derive_task_defaults(model: ModelConfig, settings: Settings) -> Settings:
    """A multiple-choice sample holds dozens of questions, and a new head needs many steps in its one epoch."""
    smallest_batch = {"train.global_batch_size": 1, "train.micro_batch_size": 1}
    return smallest_batch if model.choice_head and not smallest_batch.keys() & settings.keys() else {}
