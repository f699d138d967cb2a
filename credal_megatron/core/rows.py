"""The prompt and the reply of a row, by one rule for training, for every command, and for an export."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from .messages import (
    CALL_KEYS,
    MEDIA_KEYS,
    REASONING_KEYS,
    TOOLS,
    Message,
    Tool,
    add_reasoning,
    is_messages,
    is_reasoning_flag,
    read_history,
    read_messages,
    read_tool_calls,
    read_tools,
    remove_undeclared_nulls,
    split_reasoning,
)
from .passages import PassageSpan, format_passages, locate_passages, read_passages
from .values import (
    InvalidFieldError,
    decode_cell,
    embeds_text,
    has_content,
    is_filled,
    is_numpy_list,
    make_type_error,
    normalize_text,
    read_text,
    remove_contained_texts,
)

UNANSWERABLE = "unanswerable"

CHATS = ("messages", "conversations", "conversation")
INSTRUCTIONS = ("instruction", "prompt")
# In rows that also have a `question`, a `query` is usually its SQL answer. So only the first of these is read.
QUESTIONS = ("question", "user_input", "query")
PASSAGES = (
    *("passages", "passage", "context", "contexts", "documents", "document", "docs", "ctxs", "positive_ctxs"),
    *("retrieved_contexts", "retrieval_context", "retrieved_passages", "retrieved_documents", "retrieved_docs"),
    *("paragraphs", "paragraph", "article", "evidence", "search_results", "entity_pages", "chunks"),
    "source_documents",
    *(f"{stem}{gap}{n}" for stem in ("context", "passage", "document") for gap in ("", "_") for n in range(21)),
)
# These also hold metadata, a target or gold passages. They are passages only for a question that has no others.
FALLBACK_PASSAGES = ("reference_contexts", "knowledge", "story", "support")
COMPLETIONS = ("completion", "output", "response")
REPLIES = (*COMPLETIONS, "answers", "answer")
GOLD_ANSWERS = ("ground_truth", "ground_truths", "golden_answers", "gold_answers", "gold_answer", "reference_answer")
ANSWERS = (*REPLIES, *GOLD_ANSWERS)
OPTIONS = ("options", "choices")
SYSTEMS = ("system", "system_prompt", "system_message")
HISTORIES = ("history", "chat_history")
REQUESTS = (*CHATS, *INSTRUCTIONS, *QUESTIONS)
# All that the model reads besides the request itself.
PROMPT_PARTS = (*PASSAGES, *FALLBACK_PASSAGES, *SYSTEMS, *HISTORIES, *TOOLS, *OPTIONS, *MEDIA_KEYS)
_REPLY_PARTS = (*ANSWERS, "reference", *REASONING_KEYS, *CALL_KEYS)
FIELDS = (*REQUESTS, "input", "text", *PROMPT_PARTS, *_REPLY_PARTS, "chat_template_kwargs", "id")

_OPTION_STEMS = [word + gap for word in ("option", "choice", "answer", "ending", "op") for gap in ("", "_", " ")]
_OPTION_SERIES = [[stem + letter for letter in ascii_lowercase] for stem in ("", *_OPTION_STEMS)]
_OPTION_SERIES += [
    [f"{stem}{number}" for number, _ in enumerate(ascii_lowercase, first)] for stem in _OPTION_STEMS for first in (0, 1)
]
OPTION_COLUMNS = frozenset(name for series in _OPTION_SERIES for name in series)

_WORD_CHARACTER = r"[^\W\u0e00-\u0e7f\u3040-\ud7af]"  # in Thai and CJK text, no space ends a word
_INTEGER = re.compile(r"-?[1-9]\d*|0")
_PASSAGE_NAMES = frozenset(PASSAGES)
_ANSWER_LISTS = ("answers", "ground_truths", "golden_answers", "gold_answers")


class Fields:
    """A row's values by field name, with a record of which were used."""

    def __init__(self, values: dict[str, Any], mapped: frozenset[str] = frozenset(), is_csv: bool = False) -> None:
        """`mapped` names the fields that the user mapped to a column. With `is_csv`, every list is a string."""
        self.values, self.mapped, self.is_csv = values, mapped, is_csv
        self.filled = {name for name, value in values.items() if is_filled(value)}
        self.used: set[str] = set()
        self.unused_keys: list[str] = []  # inside messages and passages

    def has_any(self, *names: str) -> bool:
        """Whether the row has any of these fields, filled or not."""
        return not self.values.keys().isdisjoint(names)

    def find_filled(self, names: Sequence[str]) -> list[str]:
        """The filled fields among these synonyms, in order. A mapped one replaces those that are not."""
        if self.filled.isdisjoint(names):
            return []
        candidates = names if self.mapped.isdisjoint(names) else [name for name in names if name in self.mapped]
        return [name for name in candidates if name in self.filled]

    def get_first(self, names: Sequence[str]) -> Any:
        """The first filled value, or None. It is not recorded as used."""
        return next((self.values[name] for name in self.find_filled(names)), None)

    def use_value(self, name: str) -> Any:
        self.used.add(name)
        return self.values.get(name)

    def use_texts(self, names: Iterable[str]) -> list[str]:
        return [read_text(self.use_value(name), name) for name in names]

    def use_single(self, names: Sequence[str]) -> tuple[str, Any]:
        """The name and decoded value of the synonym that is filled. Synonyms with different values are an error."""
        values = {name: decode_cell(self.use_value(name)) for name in self.find_filled(names)}
        (name, value), *others = [pair for pair in values.items() if pair[1] != []] or [(names[0], None)]
        for other_name, other_value in others:
            if other_value != value:
                raise make_conflict_error(name, other_name)
        return name, value

    def reject_filled(self, names: Sequence[str], reason: str) -> None:
        for name in self.find_filled(names):
            if decode_cell(self.values[name]) != [] and not self._is_identifier(name):
                raise InvalidFieldError(f"'{name}' cannot be used, because {reason}. {format_ignore_hint(name)}")

    def use_passages(self) -> list[str]:
        """The passages of every field. One that an earlier field also has is not repeated."""
        passages: list[str] = []
        present_names = sorted(_PASSAGE_NAMES.intersection(self.values), key=PASSAGES.index)
        names = [name for name in self.find_filled(present_names) if not self._is_identifier(name)]
        if self.find_filled(QUESTIONS) and not any(has_content(self.values[name]) for name in names):
            names += self.find_filled(FALLBACK_PASSAGES) if self.mapped.isdisjoint(present_names) else []
        for name in names:
            value = self.use_value(name)
            is_verbatim = name == "context" and isinstance(value, str) and not self.is_csv
            try:
                texts = [read_text(value, name)] if is_verbatim else read_passages(value, name, self.unused_keys)
            except InvalidFieldError as error:
                raise InvalidFieldError(f"{error} {format_ignore_hint(name)}") from error
            earlier = {text.strip() for text in passages}
            passages += [text for text in texts if text.strip() not in earlier]
        return passages

    def _is_identifier(self, name: str) -> bool:
        """A number in a column such as `document` or `paragraph` is an index, and not a passage."""
        return name in PASSAGES and name != "context" and name not in self.mapped and str(self.values[name]).isdecimal()


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    passage_spans: list[PassageSpan] = field(default_factory=list)
    context: str | None = None  # the text that was added to the question: its passages, or else its `input`
    prompt_length: int = 0  # the number of leading messages that carry no loss, even if they are the assistant's
    answers: list[str] | None = None  # every gold answer; empty if there is none, and None if the row does not say
    needs_template: bool = True  # false for a bare prompt with its completion


def format_ignore_hint(name: str) -> str:
    return f"To leave that column out, set --columns (or data.columns) to '{{ignore: {name}}}'."


def make_conflict_error(name: str, other_name: str) -> InvalidFieldError:
    return InvalidFieldError(
        f"'{name}' and '{other_name}' differ, and only one can be used. {format_ignore_hint(other_name)}"
    )


def make_fields(row: Mapping[str, Any]) -> Fields:
    """For a row without a column mapping."""
    return Fields({str(column).strip().casefold(): value for column, value in row.items()})


def read_plain_text(fields: Fields) -> str | None:
    """The row's `text`, or None if the row is a prompt."""
    prompt_fields = (*REQUESTS, "input", *ANSWERS)
    if "text" in fields.mapped and fields.mapped.isdisjoint(prompt_fields):
        return fields.use_texts(["text"])[0]
    if not fields.has_any("text") or not fields.filled.isdisjoint(prompt_fields):
        return None
    fields.reject_filled(
        (*PASSAGES, *SYSTEMS, *HISTORIES, *TOOLS), "the row is plain `text`, with no question and no answer"
    )
    return fields.use_texts(["text"])[0]


def read_conversation(fields: Fields, with_answers: bool) -> Conversation:
    """Without `with_answers`, no answer is read, and the messages end before the assistant's last reply."""
    fields.reject_filled(MEDIA_KEYS, "the model reads only text")
    template_arguments = decode_cell(fields.use_value("chat_template_kwargs")) or {}
    if not isinstance(template_arguments, dict) or any(map(has_content, template_arguments.values())):
        fields.reject_filled(["chat_template_kwargs"], "the chat template gets no arguments from a row")
    chat_name, chat, request_names = _read_chat(fields)
    history_name, history = fields.use_single(HISTORIES)
    conversation = Conversation(read_history(history, fields.unused_keys) if history else [])
    conversation.messages += chat
    if chat_name in ("prompt", "input"):
        conversation.prompt_length = len(conversation.messages)
    _add_request(conversation, fields, request_names, chat_name if chat else None, with_answers)
    _add_system_message(conversation, fields)
    tools_name, tools = fields.use_single(TOOLS)
    if tools:
        conversation.tools, conversation.needs_template = read_tools(tools, tools_name), True
    if with_answers:
        _add_reply(conversation, fields, chat_name or history_name)
    else:
        fields.used.update(_REPLY_PARTS)
        _remove_reply(conversation)
    if conversation.tools:
        remove_undeclared_nulls(conversation.messages, conversation.tools)
    return conversation


def read_choice_question(fields: Fields) -> tuple[str, str]:
    """A multiple-choice question with all that precedes it, and its passages. Truncation removes the start first."""
    fields.reject_filled((*CHATS, *HISTORIES, *TOOLS, *MEDIA_KEYS), "a multiple-choice model reads one question")
    request_names = _find_request_names(fields)
    *instructions, question = _use_distinct_texts(fields, request_names) or [""]
    passages = fields.use_passages()
    other_names = [name for name in ("text", "premise", "hypothesis", "input") if name in fields.filled]
    other_texts = [text for text in fields.use_texts(other_names) if text != question and text not in passages]
    context = "\n\n".join(filter(None, map(str.strip, [format_passages(passages), *other_texts])))
    parts = [*fields.use_texts(fields.find_filled(SYSTEMS)), *instructions, context]
    return "\n\n".join([*filter(None, map(str.strip, parts)), question]) if question else "", context


def find_option_columns(values: Mapping[str, Any]) -> list[str]:
    """Such as A, B, C or option_1, option_2, among these plain names."""
    if OPTION_COLUMNS.isdisjoint(values):
        return []
    series = next((names for names in _OPTION_SERIES if names[0] in values and names[1] in values), [])
    count = 0
    for number, name in enumerate(series):
        if name in values and number <= count + 1:  # one gap is a missing option; beyond it, a column is unrelated
            count = number + 1
    return series[:count]


def has_option_columns(fields: Fields, answer_names: Sequence[str]) -> bool:
    """Columns such as a, b or answer1, answer2 also hold operands and other right answers. The answer tells."""
    if not (columns := find_option_columns(fields.values)):
        return False
    answer = normalize_text(str(fields.get_first(answer_names))).strip("().:")
    letters = list(ascii_lowercase[: len(columns)])
    if columns[0].startswith("answer"):
        return answer in [*letters, *map(str, range(len(columns) + 1))]
    return answer in letters or columns != ["a", "b"]


def use_options(fields: Fields) -> tuple[str, Any]:
    """The name and value of a language model's options, from one field or from a column each."""
    name, value = fields.use_single(OPTIONS)
    if value or not has_option_columns(fields, ANSWERS):
        return name, value
    columns = find_option_columns(fields.values)
    options = [fields.use_value(column) for column in columns]
    while options and not is_filled(options[-1]):
        options.pop()
    return ",".join(columns), options


def _use_distinct_texts(fields: Fields, names: Iterable[str]) -> list[str]:
    """A field that another one embeds is left out, and reported as unused."""
    texts = {name: fields.use_texts([name])[0] for name in names}
    distinct_texts = remove_contained_texts(texts.values())
    fields.used -= {name for name, text in texts.items() if text not in distinct_texts}
    return distinct_texts


def _is_request_in_chat(texts: list[str], messages: list[Message]) -> bool:
    """Whether the request columns repeat the chat, as in many data sets, and are not its next turn."""
    contents = [message["content"] for message in messages if message["role"] != "assistant"]
    chat_text = normalize_text(" ".join(contents))
    if not all(normalize_text(text) in chat_text for text in texts):
        return False
    return any(
        embeds_text(content, text) or content.rstrip().endswith((f"\n{text.strip()}", f": {text.strip()}"))
        for content in contents
        for text in (*texts, " ".join(texts))
    )


def _find_request_names(fields: Fields) -> list[str]:
    """A mapped `prompt` or chat is the whole request, so it replaces the request fields that are not mapped."""
    names = [name for name in INSTRUCTIONS if name in fields.filled] + fields.find_filled(QUESTIONS)[:1]
    return names if fields.mapped.isdisjoint(("prompt", *CHATS)) else [name for name in names if name in fields.mapped]


def _read_chat(fields: Fields) -> tuple[str | None, list[Message], list[str]]:
    """The field that holds a list of messages, if any, those messages, and the other request fields."""
    request_names = _find_request_names(fields) + ["input"] * ("input" in fields.filled)
    is_replaced = "prompt" in fields.mapped and fields.mapped.isdisjoint(CHATS)
    name, value = (CHATS[0], None) if is_replaced else fields.use_single(CHATS)
    chat = read_messages(value, name, fields.unused_keys) if value is not None else []
    chat_name = name if chat else None
    for prompt_name in [name for name in request_names if name in ("prompt", "input")]:
        stored = fields.values[prompt_name]
        value = decode_cell(stored) if prompt_name == "prompt" or fields.is_csv else stored
        if is_messages(value) and stored != "[]":
            prompt = read_messages(fields.use_value(prompt_name), prompt_name, fields.unused_keys)
            request_names.remove(prompt_name)
            if not chat:
                chat_name, chat = prompt_name, prompt
            elif any(message not in chat for message in prompt):
                raise make_conflict_error(name, prompt_name)
    return chat_name, chat, request_names


def _add_request(
    conversation: Conversation, fields: Fields, names: list[str], chat_name: str | None, with_answers: bool
) -> None:
    """Add the user's message that the row's columns make up. A chat may have it already."""
    messages = conversation.messages
    texts = dict(zip(names, fields.use_texts(names), strict=True))
    user_texts = [message["content"] for message in messages if message["role"] == "user"]
    passages = fields.use_passages()
    if "text" in fields.filled and not _is_rendered_row(fields, [*texts.values(), *user_texts[-1:]]):
        text = fields.use_texts(["text"])[0]
        if texts or user_texts:
            passages += [text] * (text not in passages)
        else:
            texts["input"] = text
    options = _format_options(fields, with_answers)
    if chat_name:
        if not texts or _is_request_in_chat(list(texts.values()), messages):
            return _add_to_chat(conversation, passages, options)
        texts = {name: text for name, text in texts.items() if not _is_request_in_chat([text], messages)}
        if messages[-1]["role"] == "user" or (with_answers and not fields.has_any(*ANSWERS)):
            raise make_conflict_error(chat_name, next(iter(texts)))

    is_question = not texts.keys().isdisjoint(QUESTIONS) or (
        fields.has_any(*QUESTIONS) and not fields.has_any(*INSTRUCTIONS) and not texts.keys() & {"input"}
    )
    input_text = texts.pop("input", "")
    distinct_texts = _use_distinct_texts(fields, texts)
    question = next((texts[name] for name in QUESTIONS if texts.get(name) in distinct_texts), "")
    before = [text for text in distinct_texts if text != question]
    after = [input_text] if input_text and input_text not in passages else []
    if not before and not question:
        before, after = after, []
    block = format_passages(passages)
    if question:
        after.append(f"Question: {question}" if before or block or after else question)
    content = "\n\n".join(filter(None, [*before, block, *after])) if before or question or not is_question else ""
    if content and passages:
        conversation.passage_spans = locate_passages(passages, len(messages), sum(len(x) + 2 for x in before))
    conversation.context = block or (input_text if distinct_texts else "") or None
    is_bare = len(before + after) == 1 and not (block or options or messages or "instruction" in texts)
    conversation.needs_template = not is_bare or (not texts and fields.has_any("instruction"))
    messages.append({"role": "user", "content": f"{content}\n{options}" if options and content else content})


def _is_rendered_row(fields: Fields, request_texts: list[str]) -> bool:
    """Whether `text` is the other columns in a prompt format, as in Alpaca. It then includes the answer."""
    text, answer = fields.values["text"], fields.get_first(ANSWERS)
    if not isinstance(text, str) or not any(request.strip() in text for request in request_texts):
        return False
    if isinstance(answer, str) and answer.strip() not in text:
        return False
    if fields.find_filled(QUESTIONS) and not fields.find_filled((*CHATS, *INSTRUCTIONS)):
        raise InvalidFieldError(
            "'text' contains the question, so it may be a passage or the whole row in a prompt format. Say which, by "
            "setting --columns (or data.columns) to '{passages: text}' or '{ignore: text}'."
        )
    return True


def _add_to_chat(conversation: Conversation, passages: list[str], options: str) -> None:
    """Passages go into the first user message, so that every reply follows them. Options go into the last."""
    messages = conversation.messages
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not user_indices:
        return
    existing_spans = [_find_passage(messages[: user_indices[-1] + 1], text.strip()) for text in passages]
    if all(existing_spans):
        conversation.passage_spans = list(filter(None, existing_spans))
    else:
        first, conversation.context = messages[user_indices[0]], format_passages(passages)
        first["content"] = f"{conversation.context}\n\nQuestion: {first['content']}"
        conversation.passage_spans = locate_passages(passages, user_indices[0], 0)
    if options:
        messages[user_indices[-1]]["content"] += f"\n{options}"


def _find_passage(messages: list[Message], text: str) -> PassageSpan | None:
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and (start := message["content"].find(text)) >= 0:
            return PassageSpan(index, start, start + len(text))
    return None


def _format_options(fields: Fields, with_answers: bool) -> str:
    """One lettered line for each option."""
    name, value = use_options(fields)
    if not value:
        return ""
    options = value.get("text", list(value.values())) if isinstance(value, dict) else value
    if not isinstance(options, list) or len(options) > len(ascii_uppercase):
        raise make_type_error(value, name, "a list of at most 26 options")
    if with_answers:
        raise InvalidFieldError(
            f"a language model cannot be trained on multiple-choice rows. Write '{name}' into the "
            "question and the answer as text, or set model.choice_head and give only such rows."
        )
    return "\n".join(f"{letter}. {_read_item(x, name)}" for letter, x in zip(ascii_uppercase, options, strict=False))


def _read_item(item: Any, name: str) -> str:
    return read_text(item["text"] if isinstance(item, dict) and "text" in item else item, name)


def _add_system_message(conversation: Conversation, fields: Fields) -> None:
    messages = conversation.messages
    texts = remove_contained_texts(fields.use_texts(fields.find_filled(SYSTEMS)))
    texts = [x for x in texts if not any(m["role"] == "system" and embeds_text(m["content"], x) for m in messages)]
    if not texts:
        return
    system, spans = "\n\n".join(texts), conversation.passage_spans
    conversation.needs_template = True
    if messages[0]["role"] == "system":
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
        shift = len(system) + 2
        spans = [x if x.message_index else PassageSpan(0, x.start + shift, x.stop + shift) for x in spans]
    else:
        messages.insert(0, {"role": "system", "content": system})
        spans = [span._replace(message_index=span.message_index + 1) for span in spans]
        conversation.prompt_length += 1
    conversation.passage_spans = spans


def _remove_reply(conversation: Conversation) -> None:
    messages = conversation.messages
    if not any(message["role"] == "user" for message in messages):
        conversation.messages = [{"role": "user", "content": ""}]
        return
    while messages[-1]["role"] == "assistant":
        messages.pop()


def _add_reply(conversation: Conversation, fields: Fields, chat_name: str) -> None:
    """The most explicit answer column is gold. Another reply is learned instead if it is consistent with that."""
    messages = conversation.messages
    groups = _group_answer_names(fields)
    reply, answers = _read_synonyms(fields, groups[0]) if groups else ([], None)
    reply_name = groups[0][0] if groups else ""
    for names in groups[1:]:
        other_reply = _read_synonyms(fields, names)[0]
        if _is_consistent(other_reply, answers or _get_contents(reply)):
            reply, reply_name = other_reply, names[0]
        elif groups[0][0] in REPLIES:
            raise make_conflict_error(groups[0][0], names[0])
        else:  # the response of an evaluated system, as in RAGAS's rows
            fields.used -= set(names)
    if reply and messages[-1]["role"] == "assistant" and len(messages) > conversation.prompt_length:
        if reply_name in fields.mapped:
            _remove_reply(conversation)
        elif not _is_consistent(messages, answers or _get_contents(reply)):
            raise make_conflict_error(chat_name, reply_name)
        else:
            reply = []
            if answers and groups[0][0] in COMPLETIONS:
                answers = list(dict.fromkeys([*_get_contents(messages), *answers]))
    conversation.messages += reply
    conversation.answers = answers
    conversation.needs_template |= bool(reply) and answers is None
    _add_tool_calls(conversation, fields)
    reasoning_names = [x for x in fields.find_filled(REASONING_KEYS) if not is_reasoning_flag(fields.values[x])]
    last = conversation.messages[-1]
    if last["role"] == "assistant" and (reasoning := fields.use_texts(reasoning_names)):
        conversation.messages[-1], conversation.needs_template = add_reasoning(last, reasoning), True


def _add_tool_calls(conversation: Conversation, fields: Fields) -> None:
    name, value = fields.use_single(CALL_KEYS)
    if not value:
        return
    messages, calls = conversation.messages, read_tool_calls(value, name)
    if messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    if any(call["function"] == calls[0]["function"] for x in messages for call in x.get("tool_calls", ())):
        fields.used.discard(name)  # the column summarizes the chat's calls
    elif "tool_calls" in messages[-1]:
        raise make_conflict_error("messages", name)
    else:
        messages[-1]["tool_calls"], conversation.needs_template = calls, True


def read_gold_answers(fields: Fields) -> list[str] | None:
    """The answers in a column that is more explicit than a completion or a chat's reply, or None."""
    groups = _group_answer_names(fields)
    return _read_synonyms(fields, groups[0])[1] if groups and groups[0][0] not in COMPLETIONS else None


def _group_answer_names(fields: Fields) -> list[list[str]]:
    """The filled answer fields as groups of synonyms, with the most explicit gold answers first."""
    # `reference` is RAGAS's gold answer. In other rows it is usually a citation.
    has_reference = "reference" in fields.mapped or fields.has_any("user_input")
    names = fields.find_filled((*ANSWERS, "reference") if has_reference else ANSWERS)
    groups = ((*GOLD_ANSWERS, "reference"), ("answers", "answer"), COMPLETIONS)
    return [filled_names for group in groups if (filled_names := [name for name in names if name in group])]


def _read_synonyms(fields: Fields, names: list[str]) -> tuple[list[Message], list[str] | None]:
    reply, answers = _read_reply(fields, names[0])
    for other_name in names[1:]:
        other_reply, other_answers = _read_reply(fields, other_name)
        if not _do_answers_overlap(answers or _get_contents(reply), other_answers or _get_contents(other_reply)):
            raise make_conflict_error(names[0], other_name)
        answers = answers and list(dict.fromkeys(answers + (other_answers or [])))
    return reply, answers


def _read_reply(fields: Fields, name: str) -> tuple[list[Message], list[str] | None]:
    """The messages that an answer field adds, and its gold answers if it is not a list of messages or calls."""
    stored = fields.use_value(name)
    value = decode_cell(stored)
    is_list_field = name in _ANSWER_LISTS
    may_be_encoded = fields.is_csv or is_messages(decode_cell(fields.values.get("prompt")))
    if value and is_messages(value) and (value is stored or may_be_encoded):
        return read_messages(value, name, fields.unused_keys), None
    if (is_list_field or value is stored) and _is_tool_calls(value):  # as in xLAM
        return [{"role": "assistant", "content": "", "tool_calls": read_tool_calls(value, name)}], None
    if isinstance(stored, str) and not is_list_field:
        value = _decode_answer(stored, value, name, fields.is_csv)
    if isinstance(value, list) and name in COMPLETIONS:
        raise _make_list_error(name, "write it as a string")
    if is_list_field and isinstance(value, str) and value.lstrip().startswith(("{", "['", '["')):
        raise make_type_error(value, name, 'JSON such as {"text": ["Paris"]}')
    if isinstance(value, dict) and name not in COMPLETIONS:
        value = _get_answer_texts(value)
    items = value if isinstance(value, list) else [value]
    answers = [text for item in items if (text := _read_item(item, name)).strip()]
    if not answers and not isinstance(value, list):
        return [], None
    return [{"role": "assistant", "content": answers[0] if answers else UNANSWERABLE}], answers


def _is_tool_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    return bool(calls) and all(isinstance(x, dict) and x.keys() & {"arguments", "function"} for x in calls)


def _decode_answer(stored: str, decoded: Any, name: str, is_csv: bool) -> Any:
    """An answer can itself be a literal in code, so only the forms that a CSV writer produces are decoded."""
    is_string_list = stored.startswith(("['", '["'))
    if not is_csv and name in COMPLETIONS:
        return stored
    if not is_csv or name in COMPLETIONS:
        return decoded if is_string_list and is_numpy_list(stored) else stored
    if isinstance(decoded, dict):
        return stored if _get_answer_texts(decoded) is decoded else decoded
    if not isinstance(decoded, list) or not decoded or is_numpy_list(stored) or (is_string_list and len(decoded) == 1):
        return decoded
    raise _make_list_error(name, "map 'completion' to it")


def _make_list_error(name: str, whole_value_fix: str) -> InvalidFieldError:
    return InvalidFieldError(
        f"'{name}' is a list, which may be alternative answers or one value. For alternatives, map 'answers' to its "
        f"column, as in --columns (or data.columns) '{{answers: {name}}}'. For one value, {whole_value_fix}."
    )


def _get_answer_texts(value: dict[str, Any]) -> Any:
    """From SQuAD's object or TriviaQA's."""
    if "text" in value:
        return value["text"]
    return [value["value"], *value["aliases"]] if "value" in value and isinstance(value.get("aliases"), list) else value


def _get_contents(messages: list[Message]) -> list[str]:
    return [split_reasoning(message["content"])[1] for message in messages[-1:]]


def _is_consistent(reply: list[Message], answers: list[str]) -> bool:
    """A boxed result is compared only if it and the answer are integers, since LaTeX has many spellings of a value."""
    contents = _get_contents(reply)
    if _do_answers_overlap(contents, answers):
        return True
    _, box, result = "".join(contents).rpartition("\\boxed{")
    return bool(box) and not all(_INTEGER.fullmatch(text) for text in (result.partition("}")[0], *answers))


def _do_answers_overlap(answers: list[str], other_answers: list[str]) -> bool:
    return any(_contains_answer(a, b) or _contains_answer(b, a) for a in answers for b in other_answers)


def _contains_answer(text: str, answer: str) -> bool:
    """As whole words and numbers: "not" does not contain "no", and neither 1914 nor 14.5 contains 14."""
    text, answer = normalize_text(text), normalize_text(answer)
    if text == answer or not answer or answer not in text:
        return text == answer
    return bool(re.search(rf"(?<!{_WORD_CHARACTER})(?<!\d[.,]){re.escape(answer)}(?!{_WORD_CHARACTER}|[.,]\d)", text))
