"""A score for each row, in order and in bounded memory, whatever kinds of rows are mixed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from transformers import PreTrainedModel

from ..core.features import Readings
from ..hf.classifying import Classification
from ..hf.replies import Reply
from ..hf.verdicts import on_reply, on_text
from .answers import pick, replies
from .export import Encoded, Export
from .network import running
from .options import Decoding
from .results import ChoiceScore, Score
from .texts import read_texts

# Reply for a prompt or a text to classify, Readings for plain text, and None for a skipped row.
type Outcome = Reply | Readings | None

CHUNK_TOKENS = 1 << 19
_ROW_TOKENS = 128  # what a row weighs in a chunk beyond its tokens, so that empty ones fill it too


def run_rows[T](
    network: PreTrainedModel,
    export: Export,
    rows: Iterable[Encoded],
    options: Decoding,
    batch_size: int,
    keep: Callable[[Encoded, Outcome], T],
) -> Iterator[T]:
    """What `keep` makes of each row, a chunk at a time. It is called at once, as every token's readings are large."""
    for chunk in _chunks(rows):
        outcomes = _in_any_order(network, export, chunk, options, batch_size)
        found = {place: keep(chunk[place], outcome) for place, outcome in outcomes}
        yield from (found[place] for place in range(len(chunk)))


def score(export: Export, row: Encoded, outcome: Outcome) -> Score:
    name, kind = plain_id(row.task.id), ChoiceScore if export.choice_head else Score
    if outcome is None:
        return kind(id=name, skipped=row.skipped)
    if isinstance(outcome, Reply):
        figures = on_reply(outcome, export.for_questions)
        figures["answer"] = figures.pop("withheld") or figures["answer"] or ""
        tokens = row.ids if isinstance(outcome, Classification) else outcome.readings
        return kind(id=name, scored_tokens=len(tokens), **figures)
    return Score(id=name, scored_tokens=len(outcome), **on_text(outcome, export.for_text))


def _chunks(rows: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    """Consecutive rows, as many as are held and sorted at a time."""
    chunk, held = [], 0
    for row in rows:
        chunk.append(row)
        held += len(row.ids) + _ROW_TOKENS
        if held >= CHUNK_TOKENS:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _in_any_order(
    network: PreTrainedModel, export: Export, rows: Sequence[Encoded], options: Decoding, batch_size: int
) -> Iterator[tuple[int, Outcome]]:
    prompts, texts = {}, {}
    for place, row in enumerate(rows):
        if row.skipped:
            yield place, None
        elif row.task.messages:
            prompts[place] = row.ids
        else:
            texts[place] = row.ids
    yield from replies(network, export, prompts, options, batch_size)
    with running():
        if export.picker:
            yield from pick(network, {place: rows[place] for place in texts}, batch_size)
        else:
            yield from read_texts(network, texts, export.tokenizer.prefix, batch_size)


def plain_id(given: object) -> str | int | float:
    """A row's id, as text where it is neither that nor a JSON number: Parquet has dates, and strict JSON no NaN."""
    return given if isinstance(given, str | int) or (isinstance(given, float) and math.isfinite(given)) else str(given)
