"""A checkpoint as a Hugging Face folder, in one process and a tensor at a time."""

import copy
import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor

from ..config import ObjectiveConfig
from ..data.prompts import Prompter
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..devices import DTYPES
from ..errors import CheckpointError
from ..staging import staged
from .card import model_card
from .description import Description
from .export_files import CARD_FILE, CONFIG_FILE, GENERATION_FILE, check_output_directory
from .families import credal_config
from .finding import find_checkpoint
from .format import Checkpoint
from .generation import TOKEN_ID_KEYS, create_generation_settings
from .licenses import write_license_files
from .tensor_files import write_tensors
from .weight_map import EMBEDDING, weight_map

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    out: str
    step: int
    parameters: int
    dtype: str
    seconds: float
    errors: dict[str, float] | None  # the worst relative ones against the Megatron model; None if not verified


def export(
    checkpoint: Path, out: Path, *, dtype: str | None = None, tokenizer: str | None = None, verify: bool = True
) -> Exported:
    """`checkpoint` may be a run, for its newest. `out` appears whole or not at all."""
    started = time.perf_counter()
    stored = Checkpoint(find_checkpoint(checkpoint))
    about = Description(stored.folder)
    model, words = about.model, _tokenizer(about, tokenizer)
    check_output_directory(out)
    with staged(out, last=CONFIG_FILE, sources=[stored.folder, *stored.folder.glob("*.safetensors")]) as folder:
        stored.verify()
        # A trained model ran in its run's precision. An import has none, and each weight keeps its own type.
        dtype = dtype or about.train.get("precision")
        weights = weight_map(model)
        dtypes = {x.name: DTYPES[dtype] if dtype else stored.dtype(x.name) for x in weights}

        def read(name: str) -> Tensor:
            return _finite(stored.read(name).to(dtypes[name]), name)

        _write_settings(folder, about, words, dtypes[EMBEDDING])
        write_tensors(
            folder,
            {name: (shape, dtypes[weight.name]) for weight in weights for name, shape in weight.parts.items()},
            (part for weight in weights for part in weight.split(read(weight.name)).values()),
        )
        errors = None
        if verify:
            from .verification import verify_export  # here, or Python 3.12 would load Megatron for every command

            log.info("Verifying the export against the Megatron model")
            errors = verify_export(folder, model, read)
        if about.origin:
            write_license_files(folder, about.origin)
        (folder / CARD_FILE).write_text(model_card(about, stored.progress.step, words, errors), encoding="utf-8")
    name = next(key for key, x in DTYPES.items() if x == dtypes[EMBEDDING])
    return Exported(
        str(out), stored.progress.step, model.parameter_count(), name, time.perf_counter() - started, errors
    )


def _finite(weight: Tensor, name: str) -> Tensor:
    if not torch.stack(weight.aminmax()).isfinite().all():  # a NaN anywhere shows in both
        raise CheckpointError(f"{name} is not finite in {weight.dtype}: use --dtype fp32, or an earlier checkpoint")
    return weight


def _write_settings(folder: Path, about: Description, tokenizer: Tokenizer | None, dtype: torch.dtype) -> None:
    """The tokenizer, the configs and the model's code."""
    model = about.model
    tokenizer = tokenizer and _update_tokenizer(about, tokenizer)
    generation = create_generation_settings(about, tokenizer)
    if tokenizer and model.classes:
        assert model.context_length is not None
        tokenizer.export_for_classifier(folder, model.context_length)
    elif tokenizer:
        tokenizer.export(folder)
    if not model.classes and not model.choice_head:
        # `GenerationConfig.save_pretrained` would refuse a sampling setting without do_sample, which sources have.
        content = generation | {"transformers_version": transformers.__version__}
        (folder / GENERATION_FILE).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    token_ids = {key: generation.get(key) for key in TOKEN_ID_KEYS}
    declines = "unanswerable" in ObjectiveConfig(about.objective.get("vacuity")).terms
    credal_config(model, dtype=dtype, taught_to_decline=declines, **token_ids).save_pretrained(folder)


def _tokenizer(about: Description, name: str | None) -> Tokenizer | None:
    own = about.tokenizer()
    if name is None:
        if own is None:
            log.warning("The run had token files without a tokenizer, so the export has none: --tokenizer adds one")
        return own
    if own is not None:
        raise CheckpointError(f"{about.folder} has the tokenizer that it was trained with: leave out --tokenizer")
    given = load_tokenizer(name)
    given.check_exportable()
    if given.vocab_size > (about.model.vocab_size or 0):
        raise CheckpointError(f"{name} has {given.vocab_size:,} pieces, and the model only {about.model.vocab_size:,}")
    return given


def _update_tokenizer(description: Description, tokenizer: Tokenizer) -> Tokenizer:
    """A copy with the exported model's templates, pad token and context length."""
    model, origin = description.model, description.origin
    if model.classes or model.choice_head:
        tokenizer = tokenizer.with_template(None)
    result = copy.copy(tokenizer.with_pad_token(Prompter(tokenizer).stop_ids, is_imported=origin is not None))
    if max_length := result.export_settings.get("model_max_length"):
        has_source_context = origin is not None and origin.context_length in (None, model.context_length)
        if not has_source_context or max_length < description.train.get("seq_length", 0):
            result.export_settings = result.export_settings | {"model_max_length": model.context_length}
    return result
