"""A training run, from a request to the loop. All that can be refused is checked before any long work."""

import hashlib
import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..checkpoint.blocks import MOMENTS, WEIGHT
from ..checkpoint.description import CONFIG, TOKENIZER, describe
from ..checkpoint.finding import holds_checkpoint
from ..checkpoint.format import Checkpoint, Progress
from ..checkpoint.store import CheckpointStore
from ..config import Config, Request, replace_settings
from ..core.questions import Style
from ..data.checksums import verify_checksums
from ..data.class_examples import tokenizer_for_rows
from ..data.corpus import Corpus, load_corpus
from ..data.examples import Examples, load_examples
from ..data.prepare import list_tokenizer_paths
from ..data.sampling import Samples
from ..data.tokenizer import load_tokenizer
from ..disk import restrict_access
from ..errors import CheckpointError, DataError, RunError
from ..mcore.model import start_megatron
from . import hardware, run_dir
from .continuation import compute_last_step, plan_data, resume_continuation, start_continuation
from .freezing import frozen_parameters
from .health import roll_back_if_lr_lowered
from .job import Job
from .lease import read_owner
from .loop import Trainer, is_validation_pending
from .run_dir import RunDirectory, identity
from .run_record import RunRecord, has_progress
from .start import Start
from .stopping import StopRequest
from .task import choose_task, derive_task_defaults
from .zero import ZeroEngine

log = logging.getLogger(__name__)
_MARK_WAIT_SECONDS = 5  # for a network file system to show rank 0's file


def run_training(request: Request, job: Job) -> dict[str, Any]:
    """Run this rank's part. Returns the last step's metrics, and whether the run is finished."""
    config = _resolve_config(request, job)
    run = Path(config.run.dir)
    stop = StopRequest(run, config.run.time_limit_minutes)
    directory = RunDirectory(run, job.abort) if job.rank == 0 else None
    _check_shared_directory(job, run, directory)

    start = Start(config, request, job)
    config = replace(config, model=start.model, objective=start.objective(config.objective, request.finetune))
    cache = Path(config.data.cache_dir or run.absolute().parent / ".credal_cache").expanduser()
    with job.run_rank_zero_first("task"):
        model = choose_task(config, request.finetune, start.resumed or bool(request.inherited), cache)
    request = replace(request, derived_defaults=start.defaults | derive_task_defaults(model, request.settings))
    config = _resolve_config(request, job)
    config = replace(config, model=model, objective=start.objective(config.objective, request.finetune))
    _check_settings(config, job, directory)
    # Other ranks then find a shared cache complete. One rank of each node, under flock, builds a node-local one.
    with job.run_rank_zero_first("corpus"):
        corpus = _load_data(config, start, request, cache)
        _compare_with_stored_data(corpus, run, start, job)
    if corpus.tokenizer and not start.resumed:
        corpus.tokenizer.check_exportable()
    config = replace(config, model=replace(config.model, vocab_size=corpus.vocab_size))
    _check_settings(config, job, directory, corpus)
    samples = plan_data(corpus, config)
    _check_same_inputs(job, config, corpus)
    if directory:  # the weights and the tokenizer derive from these files
        source_paths = [*corpus.source_paths, *list_tokenizer_paths(config.data.tokenizer), *start.list_source_paths()]
        restrict_access(run, source_paths)
    start.import_weights()

    job.start_process_group()
    start_megatron(config)
    settings = asdict(config)

    def describe_checkpoint(checkpoint_directory: Path) -> None:
        describe(checkpoint_directory, settings, corpus.tokenizer, start.origin)
        continuation.write(checkpoint_directory)

    store = CheckpointStore(run, config.checkpoint, identity(config, corpus), describe_checkpoint, job.gather)
    if directory:
        roll_back_if_lr_lowered(run, config.train.lr)
    checkpoint = store.latest()
    progress = checkpoint.progress if checkpoint else Progress()
    if checkpoint:
        _check_fits(checkpoint, identity(config, corpus))
        continuation = resume_continuation(checkpoint, config, corpus, samples)
    else:
        continuation = start_continuation(start.open_source(), config, corpus, samples)
        if job.rank == 0:
            start.check_frozen_tokens(config, samples, corpus.tokenizer)
    continuation.apply(samples, config.run.seed)
    steps = compute_last_step(config.train, samples, progress)
    if progress.step > steps or (progress.step == steps and not is_validation_pending(job, run, steps)):
        length = "train.epochs" if config.train.epochs else "train.steps"
        log.info("%s is already at step %d: raise %s, or use a new run.dir", run, progress.step, length)
        return {"finished": True, "step": progress.step}
    if directory:
        directory.begin(config, request.automatic, corpus, start.origin, progress.step)
    config = replace(config, train=replace(config.train, steps=steps, epochs=None))
    _announce(config, job, samples, progress)

    engine = ZeroEngine(config)
    if checkpoint:
        checkpoint.fill(engine.shards, (WEIGHT, *MOMENTS))
    else:
        start.fill(engine.shards, config)
    engine.restore(progress.updates)
    return Trainer(config, engine, samples, store, job, continuation.ramp).train(progress, stop)


def _resolve_config(request: Request, job: Job) -> Config:
    """With the settings that depend on the ranks and the device filled in."""
    config = request.on_ranks(job.size)
    run_directory = str(Path(config.run.dir).expanduser())
    precision = hardware.resolve_precision(config.train)
    return replace_settings(config, {"run.dir": run_directory, "train.precision": precision})


def _check_settings(
    config: Config, job: Job, directory: RunDirectory | None, corpus: Corpus | Examples | None = None
) -> None:
    """Once before the data is read, and again with the vocabulary that it brings."""
    if directory:
        directory.check(config, corpus)
    config.check_model()
    hardware.check_memory(config, job.size, job.local_size)


def _load_data(config: Config, start: Start, request: Request, cache: Path) -> Corpus | Examples:
    run, data, size = Path(config.run.dir), config.data, config.model.vocab_size
    # Weights that exist already are tied to their tokenizer, so none is trained again.
    owner = start.folder or (run if has_progress(run) else None)
    is_unchanged = start.resumed and data.tokenizer == request.inherited.get("data.tokenizer")
    if (data.tokenizer is None or is_unchanged) and owner and (owner / TOKENIZER).exists():
        data = replace(data, tokenizer=str(owner / TOKENIZER))
    tokenizer = None
    if data.tokenizer and (request.finetune or start.folder):
        tokenizer = start.tokenizer(load_tokenizer(data.tokenizer))
        if start.folder and size and "vocab_size" not in request.stated:  # the embedding grows for appended pieces
            size = max(size, tokenizer.vocab_size)
    if not request.finetune:
        corpus = load_corpus(data, size, cache)
        return replace(corpus, tokenizer=tokenizer or (corpus.tokenizer and start.tokenizer(corpus.tokenizer)))
    if data.tokenizer is None and config.model.init_from:
        raise DataError(f"{config.model.init_from} came without a tokenizer: set data.tokenizer")
    head = config.model.choice_head
    tokenizer = tokenizer or start.tokenizer(tokenizer_for_rows(data, size, cache, bool(head)))
    style = Style.of(head, config.model.list_options) if head else None
    length, classes = config.train.seq_length, config.model.class_names
    examples = load_examples(data, tokenizer, size, length, cache, config.objective, classes, style)
    for line in examples.summary():
        log.info("%s", line)
    return examples


def _compare_with_stored_data(corpus: Corpus | Examples, run: Path, start: Start, job: Job) -> None:
    """Make the fingerprints comparable with those of this run or of model.init_from, and refuse an edited file."""
    if not isinstance(corpus, Corpus):
        return
    if has_progress(run) and (record := RunRecord.read(run)):
        corpus.adopt_fingerprints(record.identity.get("data.train", []))
        if job.rank == 0:
            verify_checksums(run, corpus.train)
    elif start.folder and holds_checkpoint(start.folder):
        corpus.adopt_fingerprints(Checkpoint(start.folder).identity.get("data.train", []))


def _check_fits(checkpoint: Checkpoint, wanted: dict[str, Any]) -> None:
    if difference := run_dir.first_difference(checkpoint.identity, wanted):
        raise CheckpointError(f"{checkpoint.folder} has {difference}: use the settings in its {CONFIG}")


def _check_shared_directory(job: Job, run: Path, directory: RunDirectory | None) -> None:
    job_id = job.share("job_id", directory.job_id if directory else "")
    deadline = time.monotonic() + _MARK_WAIT_SECONDS
    while read_owner(run) != job_id:
        if time.monotonic() > deadline:
            raise RunError(
                f"{run.absolute()} here is not rank 0's run.dir: put it on a file system that all nodes share"
            )
        time.sleep(0.2)
    job.meet("directory")


def _check_same_inputs(job: Job, config: Config, corpus: Corpus | Examples) -> None:
    """Ranks that differ in these would hang, or train on the wrong samples. Paths may differ between nodes."""
    foreign = corpus.foreign if isinstance(corpus, Corpus) else []
    files = [file.fingerprint for file in (*corpus.train, *corpus.validation, *foreign)]
    settings = [identity(config), asdict(config.train), config.parallel, config.checkpoint, config.objective]
    for name, value in (("data", files), ("settings", settings)):
        digest = hashlib.sha256(repr(value).encode()).hexdigest()
        if job.share(name, digest) != digest:
            raise RunError(f"the {name} here and on rank 0 differ: give every node the same command and files")
    job.meet("inputs")


def _announce(config: Config, job: Job, samples: Samples, progress: Progress) -> None:
    model, train, parallel = config.model, config.train, config.parallel
    log.info(
        f"{model.attention} model of {model.parameter_count():,} parameters, {train.precision}, on {job.size} "
        f"{job.device.type} rank(s): data {job.size // parallel.replica_size} × tensor {parallel.tensor} × "
        f"pipeline {parallel.pipeline} × context {parallel.context}, ZeRO-{parallel.zero}"
    )
    if train.freeze:
        log.info(f"{frozen_parameters(config):,} of the parameters are frozen")
    assert train.steps is not None
    log.info(
        f"{samples.train.per_epoch * train.seq_length:,} training tokens, "
        f"{train.steps * train.global_batch_size / samples.train.per_epoch:.2f} epoch(s); "
        f"{len(samples.validation)} validation sample(s)"
    )
    if progress.step:
        log.info("Resuming from step %d", progress.step)
