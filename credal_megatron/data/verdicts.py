"""What fine-tuning teaches a question's vacuity: low if it can be answered, and high if it cannot."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..config import ObjectiveConfig
from ..core.messages import Message
from .corruption import FAMILIAR, NO_VERDICT, UNFAMILIAR
from .prompts import Example, Prompter
from .tasks import Task


class Judged(NamedTuple):
    task: Task
    verdict: int
    misplaced: list[Message] | None  # the same question, about another row's passage


def judge(tasks: Iterable[Task], objective: ObjectiveConfig) -> Iterator[Judged]:
    """The wrong passage is the one before. In a sorted file that is on the same subject, and so hard to tell apart."""
    terms, passage, before = objective.terms, "", ""
    for task in tasks:
        if task.context and task.context != passage:
            passage, before = task.context, passage
        verdict, misplaced = NO_VERDICT, None
        if task.unanswerable:
            verdict = UNFAMILIAR if "unanswerable" in terms else NO_VERDICT
        elif task.answers and objective.has_verdicts:
            verdict = FAMILIAR
            if "contrast" in terms and task.context and before:
                misplaced = _misplace(task, task.context, before, objective.corrupted)
        yield Judged(task, verdict, misplaced)


def teach(rows: list[Judged], prompter: Prompter) -> list[list[Example]]:
    """Each row's examples. A misplaced question has no reply to learn, only its verdict."""
    taught = prompter.examples([row.task for row in rows])
    for row, examples in zip(rows, taught, strict=True):
        if row.verdict != NO_VERDICT:
            reasoning_length = prompter.count_reasoning_tokens(examples[-1])
            examples[-1] = examples[-1]._replace(verdict=row.verdict, reasoning_length=reasoning_length)
        if row.misplaced:
            ids = [*prompter.prompt(row.misplaced, row.task.tools), prompter.tokenizer.eos_id]
            examples.append(Example(ids, [False] * len(ids), UNFAMILIAR))
    return taught


def _misplace(task: Task, own: str, other: str, share: float) -> list[Message] | None:
    messages = (task.messages or [])[:-1]
    index = task.passage_spans[0].message_index if task.passage_spans else len(messages) - 1
    chosen = zlib.crc32(messages[-1]["content"].encode()) < share * 2**32
    if not chosen or any(answer.casefold() in other.casefold() for answer in task.answers or []):
        return None
    messages[index] = messages[index] | {"content": messages[index]["content"].replace(own, other, 1)}
    return messages
