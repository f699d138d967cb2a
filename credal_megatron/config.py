"""Every setting of a training run, with its default, checked once.

Field docstrings are the text of `credal pretrain --help` and `credal finetune --help`. This module imports
nothing heavy, so a mistake is reported at once.
"""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import combinations
from typing import Any, Literal, get_args

from .errors import ConfigError
from .model_config import EvidenceOffset as EvidenceOffset
from .model_config import ModelConfig, require

# Not `type` statements: jsonargparse reads these at run time.
VacuityTerm = Literal["evidence", "error", "wrong_token", "contrast", "unanswerable"]
Precision = Literal["fp32", "bf16"]

type Settings = dict[str, Any]  # by section.key

# In pretraining from model.init_from, their defaults depend on that model.
SOURCE_DEPENDENT_KEYS = (
    *("train.lr", "train.warmup_steps", "train.seq_length", "train.global_batch_size", "train.validation_samples"),
    *("objective.vacuity", "objective.weight"),
)
MAX_MICRO_BATCH_TOKENS = 2**24
_AUTO_MICRO_BATCH_TOKENS = 4096
_BATCH_SIZE = "train.global_batch_size"
# A resume resets these, in this order of preference, if the run's values do not fit its ranks or stated settings.
_LAYOUT_KEYS = (
    "train.micro_batch_size",
    *(f"parallel.{name}" for name in ("interleave", "context", "pipeline", "tensor", "zero")),
)


@dataclass
class RunConfig:
    """Where the run lives and how long it may take."""

    dir: str = "runs/tiny"
    """Holds checkpoints, metrics and the resolved config. A run here is resumed, with its own settings."""
    seed: int = 0
    """Fixes the initial weights and the order of the data, in every layout."""
    time_limit_minutes: float | None = None
    """Save and exit once the job has run this long."""
    timeout_minutes: float = 20.0
    """How long a rank waits for the others before it gives up."""
    peak_tflops: float | None = None
    """One device's peak rate, for MFU. Default: the data sheet's for known GPUs, else a timed product."""
    trace_step: int | None = None
    """Write a torch profiler trace of this step to the folder traces. The first steps are slower than the rest."""


@dataclass
class DataConfig:
    """What to train and validate on."""

    train: list[str] | str | None = None
    """Raw files, folders, globs, hf://datasets/OWNER/NAME, or token files. In a list, a weight may precede each
    source, as in '[0.7, a, 0.3, b]'. Default: Python's own docs."""
    weights: list[float] | None = None
    """Share of the samples from each source of `train`. Default: in proportion to their tokens."""
    validation: list[str] | str | None = None
    """Sources to validate on. Default: the `holdout` of each training source."""
    foreign: list[str] | str | None = None
    """Text of a kind that the model should find unfamiliar, for pretraining's `objective.vacuity: contrast`."""
    holdout: float = 0.01
    """Without `validation`, this share of each source (of a corpus, its end) is kept from training. 0 turns it off."""
    column: str = "text"
    """The field of a row that holds its text."""
    columns: dict[str, str] | None = None
    """For fine-tuning, your names for the usual fields, such as '{prompt: query, completion: reply}'.
    '{ignore: "a,b"}' excludes the columns a and b."""
    share_prefixes: bool = False
    """In fine-tuning, read once what neighbouring rows begin with, such as a passage. They then share a step."""
    rendered_chats: bool | None = None
    """For `text` rows that contain special tokens: true encodes them as tokens, false as text. Default: an error."""
    train_on_validation_rows: bool = False
    """Also train on a file that both `train` and `validation` name and, in fine-tuning, on rows that are in
    `validation` or in another source's `holdout`."""
    continue_reading: bool = True
    """Where model.init_from was trained on a source of `train`, begin with the samples that it did not read."""
    add_bos: bool = True
    """In pretraining, begin each document with what the starting model's tokenizer puts before a text, such as BOS."""
    legacy_files: bool = False
    """Read files as version 0.1.0 did: a directory's validation and test files too. Its runs resume with this."""
    tokenizer: str | None = None
    """A SentencePiece model, folder or Hugging Face name. Default: the token files' own, or a new one."""
    cache_dir: str | None = None
    """Where raw sources are tokenized, once. Default: .credal_cache beside run.dir."""


@dataclass
class TrainConfig:
    """Batches, optimizer and schedule."""

    steps: int | None = 200
    """Optimizer steps. Raise it to continue a finished run: the learning rate warms up from its current value."""
    epochs: float | None = None
    """Passes over the training data, in place of `steps`. They are rounded up to a whole step."""
    seq_length: int = 128
    """Tokens in a sample. In pretraining from model.init_from, the default is its context length, up to 2,048."""
    global_batch_size: int = 16
    """Samples in an optimizer step, over all ranks. In pretraining from model.init_from, the default is lowered to
    8,192 tokens, and rounded up to suit the ranks."""
    micro_batch_size: int | None = None
    """Samples in one forward pass. Default: the most that divide the batch, up to 4,096 tokens."""
    precision: Literal[Precision, "native"] | None = None
    """Of weights and activations; gradient sums and Adam are fp32. `native` is bf16 if the device has instructions
    for it, and otherwise fp32. Default: `native` on a GPU, fp32 on a CPU."""
    lr: float = 3e-3
    """Peak learning rate. In pretraining from model.init_from, the default is 2e-5 or, for a run, a tenth of its
    rate if that is higher."""
    offset_lr: float | None = None
    """Peak rate of each head's evidence offset, which is in nats. Default: `lr`, at which fine-tuning leaves it be."""
    head_lr: float = 1e-2
    """Peak rate of the multiple-choice heads `random_set` and `softmax`, which start at zero."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up: cosine decay, or a stable rate and then a linear decay."""
    warmup_steps: int = 20
    """Steps of linear warm-up. In pretraining from model.init_from, the default is 10."""
    decay_fraction: float = 0.2
    """For `wsd`, the share of the steps that decay."""
    min_lr_ratio: float = 0.1
    """The last learning rate, as a share of the peak."""
    weight_decay: float = 0.1
    """AdamW's decay, on matrices only."""
    adam_beta1: float = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: float = 0.95
    """Decay of Adam's second moment."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    clip: float = 1.0
    """Largest gradient norm. 0 turns clipping off."""
    freeze: list[str] | str | None = None
    """Patterns of weights that stay as they are, such as '[embedding.*, "decoder.layers.{0..9}.*"]'."""
    recompute: bool = False
    """Keep only each layer's input, and compute the rest again in the backward pass."""
    deterministic: bool = False
    """Use only GPU kernels that give the same bits on every run. They are slower. A CPU always does."""
    validate_every: int = 50
    """Steps between validations; the last step is always validated. 0 means only then."""
    validation_samples: int = 256
    """The most samples in a validation. In pretraining from model.init_from, the default is lowered to 32,768
    tokens."""
    max_skipped_steps: int = 5
    """A step with a non-finite loss or gradient is skipped. This many in a row end the run."""


@dataclass
class ParallelConfig:
    """How the work is split. The ranks left over are data parallel."""

    tensor: int = 1
    """Ranks that share each layer's heads and matrices."""
    sequence: bool = True
    """With tensor parallelism, also split norms and residuals along the sequence."""
    pipeline: int = 1
    """Pipeline stages. They need not divide the layers."""
    interleave: int = 1
    """Model chunks on each pipeline stage."""
    context: int = 1
    """Ranks that share each sequence."""
    zero: int = 1
    """ZeRO stage: 1 shards the optimizer, 2 also gradients, 3 also weights."""
    offload: bool = False
    """Keep the optimizer's state in host memory."""

    @property
    def replica_size(self) -> int:
        """Ranks that work on the same samples."""
        return self.tensor * self.pipeline * self.context

    @property
    def sequence_shards(self) -> int:
        """Parts in which the tensor-parallel ranks hold the residual stream."""
        return self.tensor if self.sequence else 1

    @property
    def virtual_stages(self) -> int | None:
        """`interleave` as Megatron takes it."""
        return self.interleave if self.interleave > 1 else None

    @property
    def micro_batch_group(self) -> int:
        """The interleaved schedule moves micro-batches in groups of one for each stage."""
        return self.pipeline if self.interleave > 1 else 1


@dataclass
class CheckpointConfig:
    """When to save and what to keep."""

    every: int = 100
    """Steps between saves; the last step is always saved. 0 means only then."""
    interval_minutes: float = 30.0
    """Also save when this long has passed since the last save. 0 turns that off."""
    keep: int = 3
    """How many of the newest checkpoints to keep. 0 keeps all."""
    overlap: bool = True
    """Write in the background, from a copy in host memory, while training goes on."""


@dataclass
class ObjectiveConfig:
    """Losses that give vacuity a meaning."""

    vacuity: VacuityTerm | list[VacuityTerm] | Literal["none"] | None = None
    """One term, a list, or `none`. In the last layer, `wrong_token` makes it follow the chance of a wrong next token,
    `contrast` raises it on corrupted input, and `unanswerable` on questions labelled so. Over all layers, `evidence`
    lowers it and `error` fits it to that chance. Default: wrong_token and contrast in pretraining from random weights,
    the terms of model.init_from in continued pretraining, and none in fine-tuning."""
    weight: float | None = None
    """Their weight beside the task's loss. Default: 0.03 with `wrong_token`, and otherwise 0.1."""
    corrupted: float = 0.015
    """For `contrast`, the share of the tokens, or in fine-tuning of the rows, that is corrupted."""

    @property
    def terms(self) -> set[str]:
        return {str(x) for x in (self.vacuity if isinstance(self.vacuity, list) else [self.vacuity]) if x} - {"none"}

    @property
    def strength(self) -> float:
        """`weight`, with its default."""
        return self.weight if self.weight is not None else 0.03 if "wrong_token" in self.terms else 0.1

    @property
    def has_verdicts(self) -> bool:
        """Whether the data says, of some tokens, if the last layer's vacuity should be high or low."""
        return bool(self.terms & {"contrast", "unanswerable"})

    @property
    def reads_last_layer(self) -> bool:
        return self.has_verdicts or "wrong_token" in self.terms

    @property
    def reads_all_layers(self) -> bool:
        return bool(self.terms & {"evidence", "error"})

    def with_default(self, pretrains_credal: bool) -> "ObjectiveConfig":
        if self.vacuity is not None:
            return self
        return replace(self, vacuity=["wrong_token", "contrast"] if pretrains_credal else "none")


@dataclass
class Config:
    """All the settings of a run."""

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)

    def __post_init__(self) -> None:
        _check_present(self)
        _check_ranges(self)
        if not self.model.init_from:  # or else the model is not known yet
            self.check_model()
        require((self.train.steps is None) != (self.train.epochs is None), "set one of train.steps and train.epochs")
        require(bool(self.run.dir), "run.dir is empty: name a folder")
        require(
            not self.objective.terms or self.model.attention == "credal",
            "softmax attention has no vacuity to train: set objective.vacuity to none",
        )
        require(self.data.train not in ("", []), "data.train is empty: name a source, or leave it out")
        sources = max(len(as_list(self.data.train)), 1)
        weights = self.data.weights
        require(
            weights is None or (len(weights) == sources and all(0 < w < math.inf for w in weights)),
            f"data.weights is {weights}: give one positive number for each of the {sources} in data.train",
        )
        tokens = self.train.seq_length * (self.train.micro_batch_size or 1)
        require(
            tokens <= MAX_MICRO_BATCH_TOKENS,
            f"a micro-batch of {tokens:,} tokens is past the limit of {MAX_MICRO_BATCH_TOKENS:,}: "
            "lower train.seq_length or train.micro_batch_size",
        )

    def check_model(self) -> None:
        self.model.check()
        _check_layout(self.model, self.parallel)

    def get_min_batch_size(self, world_size: int) -> int:
        """train.global_batch_size must be a multiple of this."""
        replica_count = max(world_size // self.parallel.replica_size, 1)
        return replica_count * self.parallel.micro_batch_group * (self.train.micro_batch_size or 1)

    def on_ranks(self, world_size: int) -> "Config":
        """Check the layout against the number of ranks, and choose the micro-batch size if it is open."""
        train, parallel = self.train, self.parallel
        require(
            world_size % parallel.replica_size == 0,
            f"parallel.tensor × pipeline × context is {parallel.replica_size}, which does not divide the "
            f"{world_size} rank(s) started: change the layout, or start a multiple of it "
            f"(deepspeed --num_gpus {parallel.replica_size} ...)",
        )
        replicas = world_size // parallel.replica_size
        group = parallel.micro_batch_group
        multiple = self.get_min_batch_size(world_size)
        require(
            train.global_batch_size % multiple == 0,
            f"train.global_batch_size is {train.global_batch_size}: make it a multiple of {multiple} "
            f"({replicas} data-parallel rank(s) × train.micro_batch_size {train.micro_batch_size or 1}"
            + (f" × {group} interleaved stages)" if group > 1 else ")"),
        )
        if train.micro_batch_size is not None:
            return self
        samples = train.global_batch_size // replicas
        most = max(1, min(_AUTO_MICRO_BATCH_TOKENS // train.seq_length, samples // parallel.pipeline))
        size = max(n for n in range(1, most + 1) if samples % (n * group) == 0)
        return replace(self, train=replace(train, micro_batch_size=size))


@dataclass
class Request:
    """A training command, parsed."""

    finetune: bool = False
    overrides: Settings = field(default_factory=dict)  # stated in flags and --config files
    inherited: Settings = field(default_factory=dict)  # from the run that is resumed
    inherited_automatic_keys: frozenset[str] = frozenset()
    derived_defaults: Settings = field(default_factory=dict)  # from model.init_from or the task, once they are known
    as_json: bool = False
    hostfile: str | None = None
    gpu_count: int | None = None  # how many of the hostfile's slots to use
    config: Config = field(init=False)

    def __post_init__(self) -> None:
        self.config = self._build_config(None)
        if self.gpu_count is not None:
            require(self.gpu_count > 0, f"--gpus is {self.gpu_count}: it must be above 0")
            require(bool(self.hostfile), "--gpus needs --hostfile: on one node, set CUDA_VISIBLE_DEVICES")
        data, terms = self.config.data, self.config.objective.terms
        if self.finetune:
            require(bool(data.train), "fine-tuning needs data.train: name a file of examples")
            require(not data.foreign, "data.foreign is for pretraining: fine-tuning contrasts with wrong passages")
        else:
            require(not data.columns, "data.columns is for fine-tuning: pretraining reads the one field data.column")
            require(not data.share_prefixes, "data.share_prefixes is for fine-tuning: set it to false")
            require("unanswerable" not in terms, "objective.vacuity unanswerable is for fine-tuning on questions")
            contrast = "contrast" in terms or self.config.objective.vacuity is None
            require(contrast or not data.foreign, "data.foreign needs objective.vacuity contrast")

    @property
    def settings(self) -> Settings:
        """Those that are not left to a default."""
        return self.inherited | self.overrides

    @property
    def stated(self) -> frozenset[str]:
        """The names of the model settings that are not left to model.init_from."""
        return frozenset(key.removeprefix("model.") for key in self.settings if key.startswith("model."))

    @property
    def automatic(self) -> Settings:
        """The settings that are derived from the layout or the device, as a resume must derive them again."""
        train = self.config.train
        requested = {"train.micro_batch_size": train.micro_batch_size, "train.precision": train.precision}
        settings: Settings = {key: value for key, value in requested.items() if value in (None, "native")}
        return settings | ({_BATCH_SIZE: train.global_batch_size} if self._has_automatic_batch_size() else {})

    def on_ranks(self, world_size: int) -> Config:
        """`Config.on_ranks`, after adapting the automatic and inherited settings to `world_size`."""
        return self._build_config(world_size)

    def _has_automatic_batch_size(self) -> bool:
        if _BATCH_SIZE in self.settings:
            return _BATCH_SIZE in self.inherited_automatic_keys - self.overrides.keys()
        return _BATCH_SIZE in self.derived_defaults or (
            bool(self.settings.get("model.init_from")) and not self.finetune
        )

    def _build_config(self, world_size: int | None) -> Config:
        """Resets as few inherited layout settings as possible."""
        resettable_keys = [key for key in _LAYOUT_KEYS if key in self.inherited and key not in self.overrides]
        errors = []
        for count in range(len(resettable_keys) + 1):
            for reset_keys in combinations(resettable_keys, count):
                settings = {key: value for key, value in self.settings.items() if key not in reset_keys}
                try:
                    config = replace_settings(get_defaults(self.finetune), self.derived_defaults | settings)
                    return self._round_batch_size(config, world_size).on_ranks(world_size) if world_size else config
                except ConfigError as error:
                    errors.append(error)
        raise errors[0]

    def _round_batch_size(self, config: Config, world_size: int) -> Config:
        size = config.train.global_batch_size
        if self._has_automatic_batch_size():
            size += -size % config.get_min_batch_size(world_size)
        return replace_settings(config, {_BATCH_SIZE: size})


def flatten_settings(config: Config) -> Settings:
    return {f"{name}.{key}": value for name, section in asdict(config).items() for key, value in section.items()}


def replace_settings(config: Config, settings: Settings) -> Config:
    """A `Config` checks itself, so this refuses what a run would."""
    sections: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    return replace(config, **{name: replace(getattr(config, name), **values) for name, values in sections.items()})


def get_defaults(finetune: bool) -> Config:
    return finetuning_defaults() if finetune else Config()


def finetuning_defaults() -> Config:
    """Gentle enough for any pretrained model, and long enough for most examples."""
    train = TrainConfig(
        steps=None, epochs=1, seq_length=2048, global_batch_size=8, lr=2e-5, warmup_steps=5, weight_decay=0.0
    )
    return Config(run=RunConfig(dir="runs/finetune"), train=train, objective=ObjectiveConfig(corrupted=0.1))


def as_list(sources: list[str] | str | None) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []


_RANGES = [
    (
        lambda x: 0 < x < math.inf,
        "above 0",
        """run.time_limit_minutes run.timeout_minutes run.peak_tflops model.layers model.hidden_size
        model.ffn_size model.heads model.kv_heads model.head_size model.vocab_size model.window
        model.rope_theta model.context_length model.norm_eps model.init_std train.steps train.epochs
        train.seq_length train.global_batch_size train.micro_batch_size train.lr train.offset_lr train.head_lr
        train.adam_eps train.validation_samples train.max_skipped_steps parallel.tensor parallel.pipeline
        parallel.interleave parallel.context run.trace_step""",
    ),
    (
        lambda x: 0 <= x < math.inf,
        "0 or more",
        """run.seed train.warmup_steps train.weight_decay train.clip train.validate_every checkpoint.every
        checkpoint.interval_minutes checkpoint.keep objective.weight""",
    ),
    (lambda x: 0 <= x < 1, "at least 0 and below 1", "data.holdout train.adam_beta1 train.adam_beta2"),
    (lambda x: 0 <= x <= 1, "from 0 to 1", "train.decay_fraction train.min_lr_ratio"),
    (lambda x: 0 < x <= 0.5, "above 0 and at most 0.5", "objective.corrupted"),
    (lambda x: x in (1, 2, 3), "1, 2 or 3", "parallel.zero"),
]


def _check_present(config: Config) -> None:
    """YAML reads a key with nothing after it as null, which the parser lets through for any type."""
    for section, settings in vars(config).items():
        for setting in fields(settings):
            require(
                getattr(settings, setting.name) is not None or type(None) in get_args(setting.type),
                f"{section}.{setting.name} has no value: give it one, or leave it out",
            )


def _check_ranges(config: Config) -> None:
    for holds, wanted, keys in _RANGES:
        for key in keys.split():
            section, name = key.split(".")
            value = getattr(getattr(config, section), name)
            require(value is None or holds(value), f"{key} is {value}: it must be {wanted}")


def _check_layout(model: ModelConfig, parallel: ParallelConfig) -> None:
    for name in ("heads", "kv_heads", "ffn_size"):
        require(
            getattr(model, name) % parallel.tensor == 0,
            f"parallel.tensor ({parallel.tensor}) must divide model.{name} ({getattr(model, name)})",
        )
    chunks = parallel.pipeline * parallel.interleave
    require(
        chunks <= model.layers,
        f"parallel.pipeline × parallel.interleave is {chunks}, more than model.layers ({model.layers}): "
        "use fewer stages",
    )
    require(
        parallel.interleave == 1 or parallel.pipeline > 1,
        "parallel.interleave needs a pipeline: raise parallel.pipeline or set parallel.interleave to 1",
    )
    require(
        parallel.zero < 3 or parallel.pipeline == 1,
        "ZeRO-3 cannot run with a pipeline: set parallel.zero to 1 or 2, or parallel.pipeline to 1",
    )
