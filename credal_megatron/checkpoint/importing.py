"""A Hugging Face model as a checkpoint of ours, written a layer at a time."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from ..config import EvidenceOffset, ModelConfig
from ..data.sources import Source
from ..disk import sync_tree
from ..errors import ConfigError
from ..staging import require_empty, staged
from .blocks import Shard
from .calibration import calibrate, check_softmax_import, with_offsets
from .description import describe, model_identity
from .export_files import check_output_directory
from .families import OURS
from .finding import MANIFEST
from .format import Part, Progress, write_manifest
from .options import Calibrating
from .passages import read_passages
from .pretrained import Pretrained
from .weight_map import weight_map

# With 0, the vacuity of a head that attends to one key grows with the input's length, and perplexity with it.
_LENGTH_EXPONENT = 1.0


@dataclass(frozen=True)
class Imported:
    out: str
    parameters: int
    seconds: float
    # On text that the offsets were not fitted to. None if the attention stayed as it was.
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    vacuity: float | None = None


def import_model(
    model: str,
    out: Path,
    *,
    revision: str | None = None,
    tokenizer: str | None = None,
    evidence_offset: EvidenceOffset | None = None,
    length_exponent: float | None = None,
    data: str | None = None,
    column: str = Calibrating.column,
    seq_length: int = Calibrating.seq_length,
    vacuity: float = Calibrating.vacuity,
) -> Imported:
    """Make a softmax model credal, or take one of our exports as it is."""
    started = time.perf_counter()
    options = Calibrating(data, column, seq_length, vacuity)
    check_output_directory(out)
    require_empty(out)
    source = Pretrained(model, revision, tokenizer)
    data_paths = Source(data).local_paths if data else []
    with staged(out, last=MANIFEST, sources=[*source.local_paths, *data_paths]) as folder:
        settings = imported_settings(source, evidence_offset=evidence_offset, length_exponent=length_exponent)
        if settings == source.model and (
            options != Calibrating()
            or evidence_offset not in (None, settings.offset)
            or length_exponent not in (None, settings.length_exponent)
        ):
            raise ConfigError(f"{model} is credal already, and keeps its offsets: leave out the options for them")
        describe_import(folder, source, settings)
        figures = write_import(folder, source, settings, options)
    return Imported(str(out), settings.parameter_count(), time.perf_counter() - started, **figures)


def imported_settings(
    source: Pretrained,
    attention: Literal["credal", "softmax"] | None = None,
    evidence_offset: EvidenceOffset | None = None,
    length_exponent: float | None = None,
) -> ModelConfig:
    """A softmax model takes what is asked for, or else becomes credal. A credal one stays as it is."""
    if source.model.attention == "credal":
        return source.model
    model = replace(
        source.model,
        attention=attention or "credal",
        evidence_offset=evidence_offset or "head",
        length_exponent=_LENGTH_EXPONENT if length_exponent is None else length_exponent,
    )
    model.check()
    return replace(model, length_exponent=model.effective_length_exponent)


def describe_import(folder: Path, source: Pretrained, model: ModelConfig) -> None:
    describe(folder, {"model": asdict(model)}, source.tokenizer, source.origin)


def write_import(folder: Path, source: Pretrained, model: ModelConfig, options: Calibrating) -> dict[str, float]:
    """The weights, each in the type that it came in, and then the manifest. A change of attention is calibrated."""
    read: Callable[[str], Tensor] = source.read
    figures = {}
    if model.attention != source.model.attention:
        passages = read_passages(options, source.tokenizer, model)
        try:
            vacuity = None if model.offset == "none" else options.vacuity
            calibration = calibrate(source, passages, vacuity, model.effective_length_exponent)
        except torch.OutOfMemoryError as error:
            raise ConfigError("calibration ran out of GPU memory: lower --seq-length") from error
        figures = asdict(calibration)
        read = with_offsets(source, figures.pop("offsets"))
    elif source.config.model_type != OURS:
        check_softmax_import(source)
    layers = groupby(weight_map(model), lambda weight: weight.name.split(".")[:3])
    parts = [
        Part.of((Shard.whole(x.name, x.join(read), x.rows) for x in weights), number, copy=False).write(folder)
        for number, (_, weights) in enumerate(layers)
    ]
    sync_tree(folder)
    identity = {"tokenizer": source.tokenizer and source.tokenizer.fingerprint} | model_identity(model)
    write_manifest(folder, Progress(), identity, parts)
    return figures
