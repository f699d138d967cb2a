"""From the data settings to tokenized examples for fine-tuning, with an account of every row."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Config, DataConfig, ObjectiveConfig
from ..core.questions import Style
from ..errors import DataError
from .bundling import Bundles, keep_training_rows, select_holdout_groups
from .cache import cached
from .chat import default_template
from .choice_examples import teach_choices
from .choices import ChoiceColumns, read_choices
from .class_examples import teach_classes
from .classes import class_of
from .corpus import checked_vocab_size
from .corruption import FAMILIAR, UNFAMILIAR
from .example_files import FORMAT_VERSION, ExampleFile, describe, write_examples
from .fields import READING_VERSION, Columns
from .formats import listed, plain
from .prompts import Example, Prompter
from .sampling import Samples, TrainingSamples, evenly_spaced
from .sources import Source, list_training_sources, list_training_weights, list_validation_sources
from .tasks import Task, columns_for, read_tasks
from .tokenizer import Tokenizer
from .verdicts import Judged, judge, teach
from .workers import map_batches

logger = logging.getLogger(__name__)

PLACES_SHOWN = 3
_ROW_CHARS = 64  # what a row weighs in a batch beside its text, so that empty rows fill one too
_MAX_STRUCTURES = 1000  # of conversations, that are rendered before any tokenizing
_SURVEY = "survey.json"


@dataclass
class Counts:
    """Of one source. Every row is kept, too long, without an answer or label, empty, or of weight 0."""

    rows: int = 0
    kept: int = 0
    too_long: int = 0
    no_answer: int = 0
    no_label: int = 0
    empty: int = 0
    zero_weight: int = 0
    cut: int = 0  # of the kept ones: multiple-choice questions that lost their start
    examples: int = 0
    tokens_with_loss: int = 0
    tokens_without_loss: int = 0
    longest: int = 0  # the train.seq_length that would keep every row; 0 if none is too long
    too_long_at: list[str] = field(default_factory=list)
    no_answer_at: list[str] = field(default_factory=list)
    no_label_at: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)

    def left_out(self) -> list[str]:
        reasons = []
        if self.too_long:
            reasons.append(
                f"{self.too_long:,} too long (train.seq_length {self.longest} would keep all; "
                f"first at {'; '.join(self.too_long_at)})"
            )
        if self.no_answer:
            reasons.append(f"{self.no_answer:,} with no answer (first at {'; '.join(self.no_answer_at)})")
        if self.no_label:
            reasons.append(
                f"{self.no_label:,} with no label, or a -1 or - that model.classes does not name "
                f"(first at {'; '.join(self.no_label_at)})"
            )
        if self.zero_weight:
            reasons.append(f"{self.zero_weight:,} marked as not to be learned")
        return [*reasons, f"{self.empty:,} with no text or question"] if self.empty else reasons


@dataclass(frozen=True)
class Examples:
    train: list[ExampleFile]
    validation: list[ExampleFile]
    tokenizer: Tokenizer
    vocab_size: int
    source_paths: list[Path] = field(default_factory=list)  # the local input files, for `restrict_access`

    @property
    def report(self) -> dict[str, dict[str, Any]]:
        """The `Counts` of each source, by its name."""
        return {file.name: file.counts for file in (*self.train, *self.validation)}

    def get_excluded_validation_digest(self) -> str | None:
        """A digest of the training rows that are also in data.validation, or None if there are none."""
        if not self.validation:
            return None
        train, validation = (np.concatenate([x.groups for x in files]) for files in (self.train, self.validation))
        shared = np.intersect1d(train, validation)
        return hashlib.sha256(shared.tobytes()).hexdigest() if len(shared) else None

    def summary(self) -> list[str]:
        lines = []
        for name, stored in self.report.items():
            counts = Counts(**stored)
            tokens = "in" if self.train[0].style else f"with loss on {counts.tokens_with_loss:,} of their"
            lines.append(
                f"{name}: kept {counts.kept:,} of {counts.rows:,} rows, {tokens} "
                f"{counts.tokens_with_loss + counts.tokens_without_loss:,} tokens"
            )
            if counts.cut:
                lines.append(f"{name}: cut the start of {counts.cut:,} questions to fit train.seq_length")
            lines += [f"{name}: left out {reason}" for reason in counts.left_out()]
            if counts.unused_columns:
                lines.append(f"{name}: did not use the columns {listed(counts.unused_columns)}")
        return lines


def load_examples(
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int | None,
    seq_length: int,
    cache_dir: Path,
    objective: ObjectiveConfig,
    classes: Sequence[str] = (),
    style: Style | None = None,
) -> Examples:
    """Open every source, tokenizing it unless the cache has it. All ranks may call it at once.

    With `classes` the rows are a classifier's, and with a `style` they are multiple-choice questions.
    """
    train, validation = list_training_sources(data), list_validation_sources(data)
    if not train:
        raise DataError("There is nothing to fine-tune on. Set data.train to a file, folder or Hub data set.")
    vocab_size = checked_vocab_size(vocab_size, tokenizer)
    sources = [_Source(name, data, cache_dir, classes, style) for name in dict.fromkeys(train + validation)]
    files = _open_released_examples(sources, tokenizer, seq_length, objective) if data.legacy_files else {}
    if not files:
        prompter = Prompter(tokenizer, bool(data.rendered_chats))
        surveys = [source.survey(prompter) for source in sources]
        _check_mapping(sources[0].mapping, [column for survey in surveys for column in survey["columns"]])
        if not tokenizer.chat_template and any(survey["needs_template"] for survey in surveys):
            tokenizer = tokenizer.with_template(default_template(tokenizer))
            prompter = Prompter(tokenizer, bool(data.rendered_chats))
        files = {source.source: source.examples(prompter, seq_length, objective) for source in sources}
    verdicts = {int(verdict) for name in train for verdict in np.unique(files[name].verdicts)}
    if objective.has_verdicts and not {FAMILIAR, UNFAMILIAR} <= verdicts:
        if classes:
            raise DataError("objective.vacuity contrast found no row to corrupt. Raise objective.corrupted.")
        raise DataError(
            f"objective.vacuity is {objective.vacuity}, and data.train does not have questions of both kinds. "
            "`unanswerable` needs rows with an empty list of answers, and `contrast` enough rows with a context."
        )
    source_paths = [path for source in files for path in source.local_paths]
    train_files, validation_files = [files[source] for source in train], [files[source] for source in validation]
    return Examples(train_files, validation_files, tokenizer, vocab_size, source_paths)


def plan_examples(examples: Examples, config: Config) -> Samples:
    length, share = config.train.seq_length, config.data.share_prefixes
    validation = [Bundles(file, np.arange(len(file)), length, share) for file in examples.validation]
    allow_overlap = config.data.train_on_validation_rows
    holdouts = select_holdout_groups(examples.train, 0 if validation else config.data.holdout)
    if not allow_overlap:
        holdouts = keep_training_rows(examples.train, holdouts)
    validation_groups = np.unique(np.concatenate([*holdouts, *(file.groups for file in examples.validation)]))
    train = []
    for file, holdout in zip(examples.train, holdouts, strict=True):
        is_holdout = np.isin(file.groups, holdout)
        is_excluded = is_holdout if allow_overlap else np.isin(file.groups, validation_groups)
        if is_excluded.all():
            raise DataError(
                f"Every row of {file.name} is also in data.validation. Give other validation rows, or set "
                "data.train_on_validation_rows to true."
            )
        if shared_count := int((is_excluded & ~is_holdout).sum()):
            logger.info("%s: left out %s examples that are also validation rows", file.name, f"{shared_count:,}")
        train.append(Bundles(file, np.flatnonzero(~is_excluded), length, share))
        if is_holdout.any():
            validation.append(Bundles(file, np.flatnonzero(is_holdout), length, share))
    places = evenly_spaced([len(source) for source in validation], config.train.validation_samples)
    return Samples(
        TrainingSamples(train, list_training_weights(config.data), config.run.seed),
        [validation[source].sample(number, "validation") for source, number in places],
    )


def _check_mapping(mapping: Columns, found: list[str]) -> None:
    """A source may do without a mapped column, as sources differ. If all do, its name is mistyped."""
    for column in mapping.mapped.values():
        if column not in map(plain, found):
            raise DataError(
                f"No row has the column '{column}'. Correct data.columns or data.column; "
                f"the columns are {listed(list(dict.fromkeys(found)))}."
            )


class _Source:
    """A source of rows, and what the cache makes of it."""

    def __init__(
        self, source: Source, data: DataConfig, cache_dir: Path, classes: Sequence[str], style: Style | None
    ) -> None:
        self.source, self.name = source, source.name
        self._data, self._cache_dir, self._classes, self._style = data, cache_dir, classes, style
        self.mapping = ChoiceColumns(data.columns) if style else columns_for(bool(classes), data.columns, data.column)
        self._settings = [sorted((data.columns or {}).items()), data.column, *classes, *([style] if style else [])]
        self._key = [FORMAT_VERSION, READING_VERSION, *self._settings, data.rendered_chats]

    def find_released_entry(self, tokenizer: Tokenizer, seq_length: int, objective: ObjectiveConfig) -> Path:
        """The cache directory that version 0.1.0 would have written for this source."""
        statuses = ((path, os.stat(path)) for path in self.source.real_paths)
        identity = [(path, status.st_size, status.st_mtime_ns) for path, status in statuses] or self.source.location
        rules = [
            tokenizer.fingerprint,
            tokenizer.prefix,
            tokenizer.chat_template,
            sorted(tokenizer.named_tokens.items()),
        ]
        key = [1, [[2, identity, *self._settings], [*rules, _describe_verdicts(objective)], seq_length]]
        return self._cache_dir / f"examples-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}"

    def open_entry(self, directory: Path) -> ExampleFile:
        return ExampleFile(directory, self.name, judged_whole=bool(self._classes), style=self._style)

    def survey(self, prompter: Prompter) -> dict[str, Any]:
        """Read every row without tokenizing it. That is quick, and finds a bad one before the long work."""

        def build(folder: Path) -> None:
            counts, needs_template = Counts(), False
            columns: dict[str, None] = {}
            structures: set[int] = set()
            for task in self._usable(counts, columns):
                self._check_encoding(task, prompter, structures)
                counts.kept += 1
                needs_template |= task.needs_template
            if not counts.kept:
                fix = f"Check the files and data.columns; the columns are {listed(list(columns))}."
                raise self._nothing_left(counts, fix)
            (folder / _SURVEY).write_text(json.dumps({"needs_template": needs_template, "columns": list(columns)}))

        return json.loads(
            (
                cached(self._cache_dir, "rows", [self._key, _list_rules(prompter.tokenizer)], build, [self.source])
                / _SURVEY
            ).read_bytes()
        )

    def examples(self, prompter: Prompter, seq_length: int, objective: ObjectiveConfig) -> ExampleFile:
        def encode(rows: list[Judged]) -> tuple[list[Judged], list[list[Example]]]:
            if self._style:
                return rows, teach_choices([row.task for row in rows], prompter.tokenizer, self._style, seq_length)
            if self._classes:
                return rows, teach_classes([row.task for row in rows], prompter.tokenizer, self._classes, objective)
            return rows, teach(rows, prompter)

        def build(folder: Path) -> None:
            logger.info("Tokenizing %s", self.name)
            counts = Counts()
            columns: dict[str, None] = {}
            rows = judge(self._usable(counts, columns), objective)
            with closing(map_batches(encode, rows, _chars)) as batches:
                prefix = prompter.tokenizer.prefix
                written = write_examples(folder, (_fit(*batch, prefix, seq_length, counts) for batch in batches))
            if not counts.kept:
                raise self._nothing_left(counts, "Raise train.seq_length.")
            describe(folder, written, asdict(counts))

        key = [self._key, _list_rules(prompter.tokenizer), _describe_verdicts(objective), seq_length]
        return self.open_entry(cached(self._cache_dir, "examples", key, build, [self.source]))

    def _usable(self, counts: Counts, columns: dict[str, None]) -> Iterator[Task]:
        """The rows that have something to learn. The others are counted, and the columns of all are noted."""
        if self._style:
            tasks = read_choices(self.source, self._data.columns)
        else:
            tasks = read_tasks(
                self.source, self._data.columns, text_column=self._data.column, classify=bool(self._classes)
            )
        for task in tasks:
            counts.rows += 1
            columns.update(dict.fromkeys(task.columns))
            if not set(task.unused_columns).issubset(counts.unused_columns):
                counts.unused_columns = list(dict.fromkeys([*counts.unused_columns, *task.unused_columns]))
            task.check_weights()
            if not task.weight:
                counts.zero_weight += 1
            elif task.is_empty:
                counts.empty += 1
            elif (task.messages is not None and not task.replies) or (task.options and task.choice is None):
                counts.no_answer += 1
                counts.no_answer_at = [*counts.no_answer_at, task.where][:PLACES_SHOWN]
            elif self._classes and class_of(task, self._classes) is None:
                counts.no_label += 1
                counts.no_label_at = [*counts.no_label_at, task.where][:PLACES_SHOWN]
            else:
                yield task

    def _check_encoding(self, task: Task, prompter: Prompter, structures: set[int]) -> None:
        """Render the first conversation of each structure, since a template's errors mostly depend on that."""
        if task.text and self._data.rendered_chats is None and (token := prompter.find_chat_token(task.text)):
            raise DataError(
                f"{task.where}: the text has the special token {token}, as a rendered chat does. Set "
                "data.rendered_chats to true to encode special tokens as such, or to false to keep them as text."
            )
        if task.messages:
            structure = hash(
                (bool(task.tools), *((x["role"], *x, len(x.get("tool_calls", ()))) for x in task.messages))
            )
            if structure not in structures and len(structures) < _MAX_STRUCTURES:
                structures.add(structure)
                prompter.check_rendering(task)

    def _nothing_left(self, counts: Counts, fix: str) -> DataError:
        reasons = ", ".join([f"{counts.rows:,} rows", *counts.left_out()])
        return DataError(f"{self.name} has nothing to train on: {reasons}. {fix}")


def _open_released_examples(
    sources: list[_Source], tokenizer: Tokenizer, seq_length: int, objective: ObjectiveConfig
) -> dict[Source, ExampleFile]:
    """The examples that a run of version 0.1.0 trained on, or {} unless the cache has all of them.

    That version read some rows differently, and such a run must resume on the same samples.
    """
    with suppress(DataError):
        return {x.source: x.open_entry(x.find_released_entry(tokenizer, seq_length, objective)) for x in sources}
    return {}


def _describe_verdicts(objective: ObjectiveConfig) -> object:
    return objective.has_verdicts and [sorted(objective.terms), objective.corrupted]


def _list_rules(tokenizer: Tokenizer) -> list[object]:
    """All of a tokenizer that determines a row's ids, for a cache key."""
    templates = [tokenizer.chat_template, tokenizer.get_chat_template(has_tools=True)]
    return [tokenizer.fingerprint, tokenizer.prefix, templates, sorted(tokenizer.named_tokens.items())]


def _chars(row: Judged) -> int:
    """A conversation is tokenized once for each reply."""
    task = row.task
    said = sum(len(message["content"]) for message in task.messages or [])
    return _ROW_CHARS + len(task.text or "") + sum(map(len, task.texts + task.options)) + said * len(task.replies)


def _fit(
    rows: list[Judged], encoded: list[list[Example]], prefix: list[int], seq_length: int, counts: Counts
) -> list[list[Example]]:
    """The groups of examples that fit a sample: those of a row, or one window of a text."""
    groups = []
    for (task, _, misplaced), examples in zip(rows, encoded, strict=True):
        if misplaced and len(examples[-1].ids) - 1 > seq_length:  # the row itself may well fit
            examples.pop()
        size = max(len(example.ids) for example in examples) - 1
        if size <= seq_length:
            groups.append(examples)
        elif task.is_text and len(prefix) < seq_length:
            groups += [[window] for window in _windows(examples[0], prefix, seq_length)]
        else:
            counts.too_long += 1
            counts.longest = max(counts.longest, size)
            counts.too_long_at = [*counts.too_long_at, task.where][:PLACES_SHOWN]
            continue
        counts.kept += 1
    for example in (example for group in groups for example in group):
        counts.examples += 1
        counts.cut += example.cut
        counts.tokens_with_loss += sum(example.loss)
        counts.tokens_without_loss += example.loss.count(False)
    return groups


def _windows(text: Example, prefix: list[int], seq_length: int) -> Iterator[Example]:
    """A later window repeats the prefix and one token, so that each token of the text is predicted once."""
    yield Example(text.ids[: seq_length + 1], text.loss[: seq_length + 1])
    room = seq_length - len(prefix)
    for start in range(seq_length + 1, len(text.ids), room):
        new = text.ids[start : start + room]
        yield Example([*prefix, text.ids[start - 1], *new], [False] * (len(prefix) + 1) + [True] * len(new))
