"""A prompt's token ids, by transformers' tokenizer. They are those that the `credal` commands give it."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.messages import Message, Tool, read_messages
from ..core.passages import find_token_spans
from ..core.rows import Conversation, make_fields, read_conversation, read_plain_text
from ..core.templates import TemplateAdapter, is_allowed_token, iterate_strings
from ..core.values import convert_arrays

type Messages = Sequence[Mapping[str, Any]]
type Prompt = str | Messages | Mapping[str, Any]

# What templates are told the date is, as in training. A prompt that changed daily could not stay calibrated.
TODAY = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def read_prompt(prompt: Prompt) -> Conversation:
    """From what the user says, a list of messages, or a row as `credal score` reads it."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Mapping | Sequence):
        raise ValueError("a prompt must be text, a row, or a list of messages that each have a role and content")
    row = convert_arrays(prompt if isinstance(prompt, Mapping) else {"messages": prompt})
    fields = make_fields(row)
    if read_plain_text(fields) is not None:
        raise ValueError("a row of plain `text` has no question to answer: use the key `prompt`, or `credal score`")
    conversation = read_conversation(fields, with_answers=False)
    is_answered = not isinstance(prompt, Mapping) and conversation.messages != read_messages(row["messages"], "", [])
    if is_answered or not [x for x in conversation.messages if x["role"] == "user"][-1]["content"].strip():
        raise ValueError("a prompt must end with something that the user says, or with a tool's reply")
    return conversation


def encode_prompt(tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Sequence[Tool] = ()) -> list[int]:
    render, tokenize = _get_encoder(tokenizer, messages, tools)
    return tokenize(render(messages)).input_ids


def find_passage_spans(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> list[tuple[int, int]]:
    """For each passage, its `(start, stop)` indices in the ids of `encode_prompt`."""
    render, tokenize = _get_encoder(tokenizer, conversation.messages, conversation.tools)

    def get_offsets(text: str) -> list[tuple[int, int]]:
        return tokenize(text, return_offsets_mapping=True).offset_mapping

    return find_token_spans(conversation.messages, conversation.passage_spans, render, get_offsets)


def _get_encoder(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Sequence[Tool]
) -> tuple[Callable[[list[Message]], str], Callable[..., Any]]:
    """The function that renders these messages as text, and the one that tokenizes that text."""
    if not tokenizer.chat_template and "default" in tokenizer.init_kwargs.get("credal_chat_templates", ()):
        raise ValueError("the export's chat_template.jinja is missing or empty: copy or export the model again")
    if not tokenizer.chat_template and len(messages) == 1 and not tools:
        return lambda messages: messages[0]["content"], partial(tokenizer, split_special_tokens=True)
    # Once the template is rendered, transformers cannot tell these from its own, and a user could forge a turn.
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    for item in (*messages, *tools):
        text = "\n".join(iterate_strings(item))
        for token in special_tokens:
            if token in text and not is_allowed_token(token, item):
                raise ValueError(f"a prompt spells out the special token {token}: remove it")
    render = partial(TemplateAdapter(partial(_apply_template, tokenizer)).render_prompt, tools=tools)
    return render, partial(tokenizer, add_special_tokens=False, split_special_tokens=False)


def _apply_template(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: list[Tool] | None, add_generation_prompt: bool
) -> str:
    template = _ASKS_THE_DATE.sub(lambda call: repr(TODAY.strftime(call[2])), tokenizer.get_chat_template(tools=tools))
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, add_generation_prompt=add_generation_prompt, tokenize=False
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template refuses a prompt: {error}") from error
