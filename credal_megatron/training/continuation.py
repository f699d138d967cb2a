"""What a run carries over from earlier jobs and runs: the data cursors at its step 0, and the learning-rate ramp."""

import json
import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..checkpoint.description import CONTINUATION, Description
from ..checkpoint.format import Checkpoint, Progress
from ..config import Config, TrainConfig, replace_settings
from ..data.corpus import Corpus
from ..data.cursors import Cursor, build_order, create_cursors
from ..data.examples import Examples, plan_examples
from ..data.sampling import Samples, TrainingSamples, plan_samples
from ..disk import write_whole
from .run_dir import complete_identity
from .schedule import Ramp, plan_ramp

log = logging.getLogger(__name__)
_ORDER_KEYS = (
    *("run.seed", "train.seq_length"),
    *(f"data.{name}" for name in ("weights", "holdout", "share_prefixes", "add_bos", "train_on_validation_rows")),
)


@dataclass
class Continuation:
    cursors: list[Cursor]  # one for each source, then those of earlier runs' other sources
    ramp: Ramp | None = None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Continuation | None":
        """None for an import, and for a checkpoint of version 0.1.0."""
        path = checkpoint.folder / CONTINUATION
        if not path.exists():
            return None
        content = json.loads(path.read_bytes())
        return cls([*map(Cursor.from_json, content["cursors"])], content["ramp"] and Ramp(*content["ramp"]))

    def write(self, checkpoint_directory: Path) -> None:
        write_whole(checkpoint_directory / CONTINUATION, json.dumps(asdict(self)))

    def apply(self, samples: Samples, seed: int) -> None:
        for index, source in enumerate(samples.train.sources):
            samples.train.orders[index] = build_order(self.cursors[index], source, f"{seed}/{index}")


def plan_data(corpus: Corpus | Examples, config: Config) -> Samples:
    return plan_examples(corpus, config) if isinstance(corpus, Examples) else plan_samples(corpus, config)


def compute_last_step(train: TrainConfig, samples: Samples, progress: Progress) -> int:
    """Earlier steps may have had another batch size."""
    if train.epochs is None:
        assert train.steps is not None
        return train.steps
    remaining_count = math.ceil(round(train.epochs * samples.train.per_epoch, 6)) - progress.samples
    return progress.step + math.ceil(remaining_count / train.global_batch_size)


def start_continuation(
    source: Checkpoint | None, config: Config, corpus: Corpus | Examples, samples: Samples
) -> Continuation:
    """For a run at step 0. `source` is model.init_from."""
    previous = _compute_final_cursors(source, config, corpus) if source and config.data.continue_reading else []
    cursors = _create_cursors(corpus, samples, config, previous)
    if any(cursor.epoch or cursor.sample_count for cursor in cursors[: len(corpus.train)]):
        log.info("model.init_from was trained on this data: continuing from its read position")
    return Continuation(cursors)


def resume_continuation(
    checkpoint: Checkpoint, config: Config, corpus: Corpus | Examples, samples: Samples
) -> Continuation:
    stored = Continuation.read(checkpoint) or start_continuation(None, config, corpus, samples)
    previous, current = (
        replace(train, steps=compute_last_step(train, samples, checkpoint.progress))
        for train in (TrainConfig(**Description(checkpoint.folder).train), config.train)
    )
    if current.steps is not None and current.steps <= checkpoint.progress.step:
        return stored
    return replace(stored, ramp=plan_ramp(checkpoint.progress.step, previous, stored.ramp, current))


def _create_cursors(
    corpus: Corpus | Examples, samples: Samples, config: Config, previous: list[Cursor]
) -> list[Cursor]:
    fingerprints = [file.fingerprint for file in corpus.train]
    return create_cursors(samples.train.sources, fingerprints, config.run.seed, config.train.seq_length, previous)


def _compute_final_cursors(source: Checkpoint, config: Config, corpus: Corpus | Examples) -> list[Cursor]:
    identity = complete_identity(source.identity)
    fingerprints = identity.get("data.train", [])
    if stored := Continuation.read(source):
        cursors = stored.cursors
    elif fingerprints == [file.fingerprint for file in corpus.train]:
        # Version 0.1.0 did not record the sizes of its sources, so they are computed from the same data.
        settings = {key: identity[key] for key in _ORDER_KEYS} | {"train.global_batch_size": 1, "data.validation": None}
        previous_config = replace_settings(config, settings)
        corpus = replace(corpus, validation=[])  # type: ignore[arg-type]
        cursors = _create_cursors(corpus, plan_data(corpus, previous_config), previous_config, [])
    else:
        return []
    seed, source_count = identity["run.seed"], len(fingerprints)
    sizes = [range(cursor.epoch_size) for cursor in cursors[:source_count]]
    blend = TrainingSamples(sizes, identity["data.weights"], seed)  # type: ignore[arg-type]  # it reads only lengths
    counts = blend.count_by_source(source.progress.samples)
    advanced = [cursors[index].advance(count, f"{seed}/{index}") for index, count in enumerate(counts)]
    return advanced + cursors[source_count:]
