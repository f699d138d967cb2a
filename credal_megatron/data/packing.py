"""Samples laid end to end as one sequence of documents that never see each other."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from .choice_examples import shuffle_options
from .corruption import FAMILIAR, NO_VERDICT, UNFAMILIAR
from .example_files import Bundle
from .sampling import Sample

NO_LABEL = -100


class Packed(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray  # the next token; NO_LABEL where `real` is false, or that token carries no loss
    positions: np.ndarray  # within the document
    bounds: np.ndarray  # where each document begins, and then the length
    real: np.ndarray  # whether a token of the same document follows: not at its end, nor at padding
    verdicts: np.ndarray
    branches: np.ndarray  # [N,4]: the span of the tokens that a document borrows from an earlier one, and its own
    places: np.ndarray  # for a multiple-choice head, the option or question that each token is read for, or -1
    questions: np.ndarray  # [N,2]: each one's number of options, and the right one


class _Part(NamedTuple):
    """A run of tokens. The last is only a label, and takes no position."""

    ids: np.ndarray
    targets: np.ndarray  # the ids again, as labels
    verdicts: np.ndarray | int  # at each position
    begins: np.ndarray = np.empty(0, np.int64)  # where a new document does, inside the run
    borrowed: int = 0  # the tokens before these, which are the first of the last run that borrowed none
    read: int = 0  # how many of its last positions a multiple-choice head reads, as one place
    question: tuple[int, int] | None = None  # of `Packed.questions`, if one begins here


def pack(samples: Sequence[Sample], length: int, vocab_size: int) -> Packed:
    """`length` tokens: the samples, and then padding, which is a document of its own."""
    tokens, labels, real = np.zeros(length, np.int64), np.full(length, NO_LABEL), np.zeros(length, bool)
    verdicts, bounds, used = np.full(length, NO_VERDICT), [np.array([0, length])], 0
    positions, branches, lender = np.arange(length), [], 0
    places, place, questions = np.full(length, -1), 0, []
    for part in (part for sample in samples for part in _parts(sample, vocab_size)):
        own = slice(used, used + len(part.ids) - 1)
        tokens[own], labels[own], real[own], verdicts[own] = part.ids[:-1], part.targets[1:], True, part.verdicts
        ends = used + part.begins - 1
        labels[ends], real[ends], verdicts[ends] = NO_LABEL, False, NO_VERDICT
        bounds += [used + part.begins, np.array([own.stop])]
        if part.borrowed:
            positions[own] += part.borrowed
            branches.append((lender, lender + part.borrowed, own.start, own.stop))
        else:
            lender = own.start
        places[own.stop - part.read : own.stop], place = place, place + bool(part.read)
        questions += [part.question] if part.question else []
        used = own.stop
    edges = np.unique(np.concatenate(bounds))
    positions -= np.repeat(edges[:-1], np.diff(edges))
    spans, asked = np.array(branches, np.int64).reshape(-1, 4), np.array(questions, np.int64).reshape(-1, 2)
    return Packed(tokens, labels, positions, edges, real, verdicts, spans, places, asked)


def _question_parts(sample: Bundle) -> Iterator[_Part]:
    """Each stem, and then its branches. A branch's labels give the likelihood of its option."""
    assert sample.file.style is not None
    for example in sample.examples:
        ids, spans, answer = shuffle_options(sample.file, example, sample.epoch)
        branched = sample.file.style.branched
        stem = int(spans[0, 0]) - 1 if branched else len(ids)
        unlabelled, question = np.full(stem + 1, NO_LABEL), (len(spans), answer)
        yield _Part(np.append(ids[:stem], 0), unlabelled, NO_VERDICT, read=int(not branched), question=question)
        for start, stop in spans.tolist() if branched else []:
            branch = np.append(ids[start - 1 : stop], NO_LABEL)
            yield _Part(branch, branch, NO_VERDICT, borrowed=stem, read=stop - start)


def _parts(sample: Sample, vocab_size: int) -> Iterator[_Part]:
    if isinstance(sample, Bundle) and sample.file.style:
        yield from _question_parts(sample)
        return
    if isinstance(sample, Bundle):
        for example, borrowed in zip_longest(sample.examples, sample.borrowed, fillvalue=0):
            ids, loss = sample.file.read(example)
            verdicts = np.full(len(ids) - 1, NO_VERDICT)
            # A question's is at the last token before the answer, since any later one depends on the answer.
            answer_start = np.flatnonzero(~loss[:-1])[-1] + sample.file.reasoning_lengths[example]
            judged = slice(None) if sample.file.judged_whole else answer_start
            verdicts[judged] = sample.file.verdicts[example]
            yield _Part(
                ids[borrowed:], np.where(loss, ids, NO_LABEL)[borrowed:], verdicts[borrowed:], borrowed=borrowed
            )
        return
    ids, begins = sample.file.read(sample.start, sample.stop)
    if ids.min() < 0 or ids.max() >= vocab_size:  # a very large file was only sampled before the run
        raise DataError(
            f"{sample.file.name} holds token ids outside the vocabulary of {vocab_size} near token "
            f"{sample.start:,}: check data.tokenizer and model.vocab_size"
        )
    tail = sample.corruption.tail(ids[:-1]) if sample.corruption else ids[:0]
    if len(tail) and (tail.min() < 0 or tail.max() >= vocab_size):
        raise DataError(f"data.foreign holds token ids outside the vocabulary of {vocab_size}: check data.tokenizer")
    tail[: len(sample.file.document_prefix)] = sample.file.document_prefix[: len(tail)]
    kept = len(ids) - len(tail)
    yield _Part(ids[:kept], ids[:kept], FAMILIAR, begins[begins < kept])
    if len(tail):
        yield _Part(np.append(tail, 0), np.full(len(tail) + 1, NO_LABEL), UNFAMILIAR)
