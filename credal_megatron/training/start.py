"""What a run starts from: random weights, a checkpoint, or a Hugging Face model that is imported into the run."""

__lazy_modules__ = ["credal_megatron.checkpoint.importing", "credal_megatron.checkpoint.pretrained"]

import hashlib
import json
import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ..checkpoint.blocks import WEIGHT, Shard
from ..checkpoint.description import CONFIG, ORIGIN, TOKENIZER, Description, Origin, model_identity
from ..checkpoint.finding import MANIFEST, find_checkpoint, holds_checkpoint, saved_checkpoints
from ..checkpoint.format import Checkpoint
from ..checkpoint.importing import describe_import, imported_settings, write_import
from ..checkpoint.initial import initialise
from ..checkpoint.options import Calibrating
from ..checkpoint.pretrained import Pretrained
from ..checkpoint.pruning import ReaderLease
from ..checkpoint.store import open_verified
from ..checkpoint.token_rows import TokenRows
from ..checkpoint.weight_map import CHOICE_HEAD, EMBEDDING, OUTPUT
from ..config import Config, ModelConfig, ObjectiveConfig, Request, Settings, finetuning_defaults
from ..core.rope_settings import compute_context_length
from ..data.packing import pack
from ..data.sampling import Samples
from ..data.tokenizer import Tokenizer
from ..errors import CheckpointError, ConfigError
from .freezing import frozen_weights
from .job import Job
from .run_dir import first_difference
from .run_record import find_config

log = logging.getLogger(__name__)
IMPORTED = "imported"
# A new run may well change these, to lengthen the context.
_FREE = ("model.window", "model.window_layers", "model.rope_theta", "model.rope_scaling")
_OFFSETS = ["none", "head", "query"]  # each can compute all that those before it can
# Defaults of continued pretraining.
_MAX_SEQ_LENGTH = 2048
_STEP_TOKENS = 2**13
_VALIDATION_TOKENS = 2**15
_WARMUP_STEPS = 10
_INSPECTED_SAMPLES = 256  # for the special tokens among their labels


class Start:
    """Every rank makes one, and calls its methods in the order in which they stand here."""

    def __init__(self, config: Config, request: Request, job: Job) -> None:
        """With `model.init_from`, the model settings that `request` leaves open are that model's."""
        self._job = job
        self._import: Callable[[], None] | None = None
        self.model = config.model
        self.folder: Path | None = None  # has the weights, unless they are random or the run has a checkpoint
        self.origin: Origin | None = None
        self.defaults: Settings = {}  # those that suit the weights
        self._before: Description | None = None
        self._lease: ReaderLease | None = None  # the source run may still be training, and pruning
        self._source: Checkpoint | None = None
        run, name = Path(config.run.dir), config.model.init_from
        given = {key: getattr(config.model, key) for key in request.stated}
        # Rank 0 decides, since nodes may see different files, or the same ones at different moments.
        kind, place, digest = json.loads(job.share("start", json.dumps(job.rank or self._decide(run, name, given))))
        if kind == "random":
            return
        if kind != "resume":
            self.folder = run / IMPORTED if kind == "import" else Path(str(name)).expanduser() / place
            self._lease = ReaderLease(self.folder)
        if kind == "checkpoint" and _digest(self.folder) != digest:
            raise CheckpointError(f"{self.folder} is missing here, or is not rank 0's: give every node the same files")
        config_path = self.folder / CONFIG if self.folder else find_config(run)
        self._before = before = Description(config_path.parent if config_path else find_checkpoint(run))
        self.origin = before.origin
        if name or before.model.init_from:
            self.model = replace(before.model, **given)
            if given.get("rope_scaling") and "context_length" not in given and self.model.context_length:
                self.model.check()
                self.model.context_length = compute_context_length(self.model.context_length, self.model.rope_scaling)
            if self.folder and not request.finetune:
                self.defaults = derive_defaults(replace(config, model=self.model), request.settings, before)
            if "context_length" not in given:
                seq_length = self.defaults.get("train.seq_length", config.train.seq_length)
                self.model.context_length = max(self.model.context_length or 0, seq_length)
            self.model.vocab_size = self.model.vocab_size or before.model.vocab_size
        if self.model.classes is None:
            self.model = replace(self.model, classes=before.model.classes)
        if self.model.choice_head is None and before.model.choice_head:
            self.model = replace(self.model, choice_head=before.model.choice_head)
        if self.folder:
            _check_model(self.model, before, str(name))

    @property
    def resumed(self) -> bool:
        return self._before is not None and self.folder is None

    def objective(self, given: ObjectiveConfig, finetune: bool) -> ObjectiveConfig:
        """With the default filled in. A run that is resumed keeps what it had, whatever the default is now."""
        if given.vacuity is not None:
            return given
        if self._before and self.resumed and self.model.attention == "credal":
            return replace(given, vacuity=self._before.objective.get("vacuity") or "none")
        if "objective.vacuity" in self.defaults:  # a config file can state null
            return replace(given, vacuity=self.defaults["objective.vacuity"])
        return given.with_default(self.model.attention == "credal" and not finetune)

    def tokenizer(self, given: Tokenizer) -> Tokenizer:
        """With the weights' own settings, such as BOS. `given` can bring a chat template and appended pieces."""
        if self._before and given.loaded_from == self._before.folder / TOKENIZER:
            return given
        own = self._before and self._before.tokenizer()
        if not own:
            given.prefix = []  # it may be a pretrained model's, but these weights have never seen BOS
            return given
        if not own.is_extended_by(given):
            raise CheckpointError(
                f"{self.folder or 'the run'} has a different tokenizer: leave out data.tokenizer, or name one that "
                "only appends pieces to it"
            )
        return given.with_defaults_from(own)

    def list_source_paths(self) -> list[Path]:
        """The local files of model.init_from, for a run that reads them."""
        if not (self.folder and self.model.init_from):
            return []
        path = Path(self.model.init_from).expanduser()
        return [*(self.folder if holds_checkpoint(path) else path).glob("*.safetensors")]

    def import_weights(self) -> None:
        """The long part of an import, left until the settings and the data are known to be sound."""
        if self._import:
            self._import()
        self._job.meet("imported")

    def open_source(self) -> Checkpoint | None:
        """The verified checkpoint with the initial weights, unless they are random. Needs the process group."""
        self._source = open_verified(self.folder) if self.folder else None
        return self._source

    def check_frozen_tokens(self, config: Config, samples: Samples, tokenizer: Tokenizer | None) -> None:
        """A token whose row of the output layer is untrained and frozen could never be generated."""
        model = config.model
        name = EMBEDDING if model.tied else OUTPUT
        is_frozen = any(weight.name == name for weight in frozen_weights(config))
        if not (self._source and tokenizer and is_frozen) or model.classes or model.choice_head:
            return
        labels: set[int] = set()
        for index in range(min(samples.train.per_epoch, _INSPECTED_SAMPLES)):
            labels.update(pack([samples.train[index]], config.train.seq_length, model.outputs).labels.tolist())
        rows, backend = self._get_token_rows(self._source, name), tokenizer.backend()
        appended_ids = sorted(label for label in labels if label >= rows.row_count)
        special_ids = sorted(labels & {tokenizer.eos_id, *backend.get_added_tokens_decoder()})
        if untrained_ids := appended_ids or rows.find_duplicates(special_ids):
            tokens = ", ".join(backend.id_to_token(token_id) or str(token_id) for token_id in untrained_ids[:5])
            raise ConfigError(
                f"data.train has the label(s) {tokens}, which {model.init_from} was never trained to predict, and "
                f"train.freeze covers {name}: append '!{name}' to train.freeze"
            )

    def fill(self, shards: list[Shard], config: Config) -> None:
        source = self._source
        if source is None:
            return initialise(shards, config.model, config.run.seed)
        names = set(source.names)
        new: tuple[str, ...] = ()
        if self._before and config.model.class_names != self._before.model.class_names:
            log.info("The output layer is new, with a row for each class")
            new = (OUTPUT,)
        elif self._before and config.model.choice_head != self._before.model.choice_head:
            new = (CHOICE_HEAD,)
        initialise([x for x in shards if x.placement.name.startswith(new)], config.model, config.run.seed)
        shards = [x for x in shards if not x.placement.name.startswith(new)]
        if self._before and config.model.vocab_size != self._before.model.vocab_size:
            grown_names = (EMBEDDING,) if config.model.classes else (EMBEDDING, OUTPUT)
            for shard in shards:
                if shard.placement.name in grown_names:
                    self._get_token_rows(source, shard.placement.name).fill_grown_shard(shard)
            shards = [x for x in shards if x.placement.name not in grown_names]
        # Offsets that the source lacks stay at 0, where they change nothing.
        source.fill([x for x in shards if x.placement.name in names or "offset" not in x.placement.name], (WEIGHT,))
        self._lease = None

    def _get_token_rows(self, source: Checkpoint, name: str) -> TokenRows:
        assert self._before
        assert self._before.model.vocab_size
        return TokenRows(source, name, self._before.model.vocab_size, self._before.model.hidden_size)

    def _decide(self, run: Path, name: str | None, given: dict) -> tuple[str, str, str | None]:
        """The kind of start and, for a checkpoint, its place within `name` and what tells it from any other."""
        if saved_checkpoints(run):
            return "resume", "", None
        if not name:
            return "random", "", None
        path = Path(name).expanduser()
        if holds_checkpoint(path):
            folder = find_checkpoint(path)
            return "checkpoint", str(folder.relative_to(path)), _digest(folder)
        self._prepare_import(name, run / IMPORTED, given)
        return "import", "", None

    def _prepare_import(self, name: str, folder: Path, given: dict) -> None:
        source = Pretrained(name)
        model = imported_settings(source, *map(given.get, ("attention", "evidence_offset", "length_exponent")))
        done = Description(folder) if (folder / MANIFEST).exists() else None
        if done and (done.model, done.origin) == (model, source.origin):
            return
        if (folder / ORIGIN).exists():  # an earlier start's, which never saved a step
            shutil.rmtree(folder)
        folder.mkdir(exist_ok=True)
        describe_import(folder, source, model)

        def write() -> None:
            log.info("Importing %s into %s", name, folder)
            write_import(folder, source, model, Calibrating())
            torch.cuda.empty_cache()

        self._import = write


def derive_defaults(config: Config, settings: Settings, source: Description) -> Settings:
    """The defaults of continued pretraining, for `SOURCE_DEPENDENT_KEYS`. `settings` take precedence."""
    train = config.train
    seq_length = settings.get("train.seq_length") or min(config.model.context_length or math.inf, _MAX_SEQ_LENGTH)
    finetuning_rate = finetuning_defaults().train.lr
    source_rate = source.train.get("lr", finetuning_rate)
    source_terms = ObjectiveConfig(source.objective.get("vacuity")).terms
    terms = source_terms - {"unanswerable"} | ({"contrast"} if config.data.foreign else set())
    defaults = {
        # A default schedule ends at a tenth of its peak.
        "train.lr": min(source_rate, max(source_rate / 10, finetuning_rate)),
        "train.warmup_steps": _WARMUP_STEPS,
        "train.seq_length": seq_length,
        "train.global_batch_size": min(Config().train.global_batch_size, math.ceil(_STEP_TOKENS / seq_length)),
        "train.validation_samples": min(train.validation_samples, math.ceil(_VALIDATION_TOKENS / seq_length)),
        "objective.vacuity": sorted(terms) if terms and config.model.attention == "credal" else "none",
    }
    if terms == source_terms and settings.get("objective.vacuity") is None:
        defaults["objective.weight"] = source.objective.get("weight")
    return defaults


def _digest(checkpoint: Path | None) -> str | None:
    """The manifest has every file's checksum."""
    manifest = checkpoint and checkpoint / MANIFEST
    return hashlib.sha256(manifest.read_bytes()).hexdigest() if manifest and manifest.is_file() else None


def _check_model(model: ModelConfig, source: Description, name: str) -> None:
    """A new run may change only what leaves the weights their use, and each change is logged."""
    stored, wanted = model_identity(source.model), model_identity(model)
    # Classes come with a new output layer, but a classifier has none to predict tokens with.
    free = [*_FREE, "model.causal", "model.head_gating", *(["model.classes"] if model.classes else [])]
    free += [] if source.model.choice_head else ["model.choice_head", "model.list_options"]
    free += ["model.vocab_size"] if wanted["model.vocab_size"] > stored["model.vocab_size"] else []
    untrained = not source.train and source.origin and source.origin.attention == "softmax"
    if model.attention == "softmax" and untrained:  # without its offsets, an import is the original again
        free += ["model.attention", "model.evidence_offset", "model.length_exponent"]
    elif _OFFSETS.index(model.offset) > _OFFSETS.index(source.model.offset):
        free.append("model.evidence_offset")
    if difference := first_difference(stored, {key: x for key, x in wanted.items() if key not in free}):
        raise CheckpointError(f"{name} has {difference}: leave that setting out, and it is taken from there")
    for key in free:
        if stored[key] != wanted[key]:
            log.info("%s was %s in %s and is now %s", key, stored[key], name, wanted[key])
