"""Rows of every kind that people fine-tune on or ask about, as plain text, messages or texts to classify."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.messages import Message, Tool, find_answer_offset, is_messages, read_weight
from ..core.passages import PassageSpan, format_passages
from ..core.rows import (
    CHATS,
    COMPLETIONS,
    OPTION_COLUMNS,
    PASSAGES,
    REQUESTS,
    UNANSWERABLE,
    Fields,
    format_ignore_hint,
    make_conflict_error,
    read_conversation,
    read_gold_answers,
    read_plain_text,
    use_options,
)
from ..core.values import InvalidFieldError, convert_arrays, read_text
from ..errors import DataError
from .fields import (
    CLASS_FIELDS,
    FIRST_TEXTS,
    LABELS,
    LANGUAGE_FIELDS,
    OTHER_TEXTS,
    ROW_WEIGHTS,
    SECOND_TEXTS,
    UNSUPPORTED_CLASS_FIELDS,
    Columns,
    CsvRow,
    read_label,
    read_row_id,
    report_location,
)
from .formats import listed, plain
from .readers import read_rows
from .sources import Source, extensions, find_files

_PREFERENCE_LABEL = re.compile(r"true|false|-?\d+(\.\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    """Has one of `text`, `messages` and `texts`."""

    id: Any
    where: str
    columns: tuple[str, ...] = ()  # the row's own, for error messages
    text: str | None = None
    messages: list[Message] | None = None
    needs_template: bool = False  # all but plain text and a bare prompt with its completion do
    given: int = 0  # the first messages, which are part of the prompt even if the assistant's
    context: str | None = None  # the passages that a question is about, as the prompt has them
    passage_spans: Sequence[PassageSpan] = ()  # see `Prompter.find_passage_spans` for their tokens
    tools: Sequence[Tool] = ()
    answers: list[str] | None = None  # all gold answers, of a row that is a question and not a conversation
    texts: tuple[str, ...] = ()  # what a classifier reads: one text, or a pair
    label: str | None = None
    options: tuple[str, ...] = ()  # for a multiple-choice model, which has the question in `texts`
    choice: int | None = None  # the right one, counted from 0
    weight: int | str = 1  # 0 if the row is not to be learned; see `read_weight`
    unused_columns: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        """There is no text, or nothing is asked."""
        asked = [message["content"] for message in self.messages or [] if message["role"] == "user"]
        return not any(text.strip() for text in (self.text or "", *asked, *self.texts))

    @property
    def unanswerable(self) -> bool | None:
        """Whether its list of answers is empty, or says so in a word."""
        return None if self.answers is None else all(plain(text) == UNANSWERABLE for text in self.answers)

    @property
    def is_text(self) -> bool:
        """Plain text, which has no answer."""
        return self.text is not None

    @property
    def replies(self) -> list[int]:
        """The indices of the assistant's messages with content or calls and no weight of 0, after the first user's."""
        messages = self.messages or []
        asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), len(messages))
        return [
            i
            for i in range(max(asked, self.given), len(messages))
            if messages[i]["role"] == "assistant"
            and (messages[i]["content"].strip() or "tool_calls" in messages[i])
            and messages[i].get("weight") != 0
        ]

    def check_weights(self) -> None:
        """Raise `DataError` for a loss weight that training cannot apply."""
        if isinstance(self.weight, str):
            hint = format_ignore_hint(self.weight.split("'")[1])
            raise DataError(f"{self.where}: {self.weight}, and a row's loss weight must be 0 or 1. {hint}")
        for message in self.messages or []:
            if weight := message.get("weight"):
                cause = weight if isinstance(weight, str) else f"a {message['role']} message has the weight 1"
                raise DataError(
                    f"{self.where}: {cause}, and only whole assistant messages carry loss, with the weight 0 or 1. "
                    "Change or remove that key."
                )


class Labelled(NamedTuple):
    task: Task  # without its answer
    gold: list[str] | None  # empty if the question has no answer, and None if the row does not say
    passage: str  # what the question is about, which other rows may share
    others: dict[str, Any]


def read_tasks(
    source: str | Source,
    columns: dict[str, str] | None = None,
    answers: bool = True,
    text_column: str = "text",
    classify: bool = False,
) -> Iterator[Task]:
    """A task for each row. Without `answers`, none is read, and the messages end with the user's last turn."""
    mapping = columns_for(classify, columns, text_column)
    return (_task(row, number, where, mapping, answers) for number, (where, row) in enumerate(rows_of(source, mapping)))


def read_labelled(
    source: str | Source, columns: dict[str, str] | None, others: Iterable[str], classify: bool = False
) -> Iterator[Labelled]:
    """Each row as it is put to a model, with what judges the reply. Every row must have the columns in `others`."""
    mapping = columns_for(classify, columns, others=others)
    for number, (where, row) in enumerate(rows_of(source, mapping)):
        task = _task(row, number, where, mapping, answers=classify)  # a classifier is never shown a task's label
        with report_location(where):
            if classify:
                gold = [task.label] if task.label else None
                passage = task.texts[0] if len(task.texts) > 1 else ""
            else:
                fields = mapping.read_fields(row if isinstance(row, Mapping) else {})
                # With options, the answer may be an index, a letter or the text.
                has_options = use_options(fields)[1]
                gold = None if has_options or task.is_text else read_gold_answers(fields)
                if gold is None and not has_options and not _is_reply_rejected(fields):
                    gold = _get_reference_replies(_task(row, number, where, mapping, answers=True), task)
                gold = gold and _normalize_gold(gold)
                passage = (task.context or "").strip()
            labelled = Labelled(task, gold, passage, mapping.read_other_values(row))
        yield labelled


def task_from_row(
    row: Mapping[str, Any] | str,
    number: int,
    columns: dict[str, str] | None = None,
    answers: bool = True,
    classify: bool = False,
) -> Task:
    return _task(convert_arrays(row), number, f"row {number}", columns_for(classify, columns), answers)


def columns_for(
    classify: bool, columns: dict[str, str] | None, text_column: str = "text", others: Iterable[str] = ()
) -> Columns:
    if classify:
        return Columns(columns, text_column, others, CLASS_FIELDS)
    return Columns(columns, text_column, others, LANGUAGE_FIELDS, OPTION_COLUMNS)


def rows_of(source: str | Source, mapping: Columns) -> Iterator[tuple[str, Any]]:
    for file in find_files(source):
        is_csv = extensions(file)[0] in (".csv", ".tsv")
        for where, row in read_rows(file, mapping.names):
            yield from _questions(CsvRow(row) if is_csv else row, where)


def read_row_weight(fields: Fields) -> int | str:
    """0 if the row is marked as not to be learned. See `read_weight`."""
    values = {name: fields.use_value(name) for name in fields.find_filled(ROW_WEIGHTS)}
    if _has_preference_label(fields):
        values["label"] = fields.use_value("label")
    weight = read_weight(values, tuple(values))
    return 1 if weight is None else weight


def _has_preference_label(fields: Fields) -> bool:
    """As in TRL's unpaired preferences. Any number counts, so that class indices are refused, not read as weights."""
    is_label = _PREFERENCE_LABEL.fullmatch(str(fields.values.get("label")).strip())
    return bool(is_label and fields.find_filled((*COMPLETIONS, *CHATS))) and not _has_ambiguous_label(fields)


def _has_ambiguous_label(fields: Fields) -> bool:
    """Beside an `output` or a mapped completion, which is often a class name, 0 may be that class's index."""
    is_zero = str(fields.values.get("label")).strip() in ("0", "0.0") and "label" not in fields.mapped
    return is_zero and ("output" in fields.filled or not fields.mapped.isdisjoint(COMPLETIONS))


def _is_reply_rejected(fields: Fields) -> bool:
    """Other weights of 0, such as `train: false`, do not say that the reply is wrong."""
    names = ["kto_tag", "label"] if _has_preference_label(fields) else ["kto_tag"]
    return read_weight(fields.values, tuple(fields.find_filled(names))) == 0


def _get_reference_replies(answered: Task, asked: Task) -> list[str] | None:
    """The answers to `asked`. `answered` is the same row with its replies."""
    if answered.answers is not None or not (answered.messages and asked.messages):
        return answered.answers
    replies = [answered.messages[i]["content"] for i in answered.replies if i >= len(asked.messages)]
    return [text for text in replies if text.strip()][:1] or None


def _normalize_gold(answers: list[str]) -> list[str]:
    """Without reasoning, and without the reply that means no answer."""
    return [answer for text in answers if plain(answer := text[find_answer_offset(text) :]) != UNANSWERABLE]


def _questions(row: Any, where: str) -> Iterator[tuple[str, Any]]:
    """The row itself, unless it is SQuAD's official file or one of its articles."""
    articles = row.get("data", [row]) if isinstance(row, dict) else None
    if not (articles and isinstance(articles, list) and isinstance(articles[0], dict) and _is_article(articles[0])):
        yield where, row
        return
    try:
        asked = [
            {"title": article.get("title"), "context": part["context"], **qa}
            for article in articles
            for part in article["paragraphs"]
            for qa in part["qas"]
        ]
        for number, question in enumerate(asked, 1):
            yield f"{where}, question {number}", question
    except (AttributeError, KeyError, TypeError) as error:
        raise DataError(f"{where}: a SQuAD article needs paragraphs, each with a context and qas. Fix it.") from error


def _is_article(row: dict[str, Any]) -> bool:
    parts = row.get("paragraphs")
    return isinstance(parts, list) and any(isinstance(part, dict) and "qas" in part for part in parts)


def _task(row: Any, number: int, where: str, mapping: Columns, answers: bool) -> Task:
    classify = mapping.known == CLASS_FIELDS
    with report_location(where):
        if isinstance(row, str):
            text = read_text(row, "text")
            return Task(number, where, texts=(text,)) if classify else Task(number, where, text=text)
        if is_messages(row):
            row = {"messages": row}
        if not isinstance(row, Mapping):
            raise InvalidFieldError(
                f"found {type(row).__name__} {row!r:.40} where an object or text should be. Fix the row."
            )
        fields, columns = mapping.read_fields(row), mapping.list_columns(row)
        contents = (_read_class_row if classify else _read_language_row)(fields, columns, answers)
        row_id, weight = read_row_id(fields, number), read_row_weight(fields)
        return Task(
            row_id, where, columns, **contents, weight=weight, unused_columns=mapping.find_unused(columns, fields)
        )


def _read_language_row(fields: Fields, columns: tuple[str, ...], answers: bool) -> dict[str, Any]:
    if not fields.has_any(*REQUESTS, "input", "text"):
        raise InvalidFieldError(
            f"a row of no known kind, with the columns {listed(columns)}. Give it messages, a prompt, an "
            "instruction, a question or text, or map your names to ours, as in '{prompt: query, completion: reply}'."
        )
    if (text := read_plain_text(fields)) is not None:
        return {"text": text}
    if answers and _has_ambiguous_label(fields):
        raise InvalidFieldError(
            "'label' is 0, which may be a class index or mark a rejected reply. Say which, by setting --columns "
            "(or data.columns) to '{ignore: label}' or '{label: label}'."
        )
    contents = vars(read_conversation(fields, answers))
    contents["given"] = contents.pop("prompt_length")
    return contents


def _read_class_row(fields: Fields, columns: tuple[str, ...], answers: bool) -> dict[str, Any]:
    text_count = sum(map(fields.has_any, (*OTHER_TEXTS, *SECOND_TEXTS))) + fields.has_any(*PASSAGES)
    if not fields.has_any(*FIRST_TEXTS) and text_count < 2:
        raise InvalidFieldError(
            f"no text to classify among the columns {listed(columns)}. Give it text, or a premise and a "
            "hypothesis, or map your names to ours, as in '{text: question, text_pair: sentence}'."
        )
    blank_text = {"text": ""} if fields.has_any(*FIRST_TEXTS) else {}
    texts = (_read_distinct_texts(fields, FIRST_TEXTS) or blank_text) | _read_distinct_texts(fields, SECOND_TEXTS)
    # A mapped pair is the whole input.
    if fields.mapped.isdisjoint(FIRST_TEXTS) or fields.mapped.isdisjoint(SECOND_TEXTS):
        fields.reject_filled(UNSUPPORTED_CLASS_FIELDS, "a classifier reads one text or a pair")
        other_texts = {"passages": format_passages(fields.use_passages())} | _read_distinct_texts(fields, OTHER_TEXTS)
        texts = {name: text for name, text in other_texts.items() if text and text not in texts.values()} | texts
    if len(texts) > 2:
        raise InvalidFieldError(
            f"a classifier reads one text or a pair, and the row has {listed(list(texts))}. "
            "Name the two to use in --columns (or data.columns), as in '{text: premise, text_pair: hypothesis}'."
        )
    label_names = fields.find_filled(LABELS)
    fields.used.update(label_names)
    labels = [read_label(fields.values[name]) for name in label_names] if answers else []
    if len(set(labels)) > 1:
        raise make_conflict_error(*label_names)
    return {"texts": tuple(texts.values()) or ("",), "label": labels[0] if labels else None}


def _read_distinct_texts(fields: Fields, names: tuple[str, ...]) -> dict[str, str]:
    filled_names = fields.find_filled(names)
    names_by_text = dict(zip(fields.use_texts(filled_names), filled_names, strict=True))
    return {name: text for text, name in names_by_text.items()}
