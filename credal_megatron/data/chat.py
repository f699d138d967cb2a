"""Chat templates, rendered and tokenized as in transformers, except that what people wrote stays text."""

import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, override

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import tokenizers

from ..core.messages import THINK_END, THINK_START, Message, Tool, format_reasoning, get_reasoning_text, split_reasoning
from ..core.templates import TemplateAdapter, contains_text, is_allowed_token, iterate_strings, map_strings
from ..core.values import InvalidFieldError
from ..errors import DataError, summary
from .fields import report_location
from .tokenizer import Tokenizer

# What templates are told the date is, so that the same rows always give the same tokens. Llama 3 assumes it too.
TODAY = datetime(2024, 7, 26)

# Unicode sets these characters aside for a program's own use.
_GUARD = "\ufdd0\ufdd1"
_STAND_IN = "\ufdd2"

_EMPTY_THINK_BLOCK = re.compile(r"\A\s*(<think>\s*)?</think>\s*")

_DEFAULT_TEMPLATE = """\
{% for message in messages %}
{{ message['role'] | capitalize }}: {{ message['content'] }}{{ eos_token if message['role'] == 'assistant' }}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""


def default_template(tokenizer: Tokenizer) -> str:
    """`User: ...` and `Assistant: ...` lines, which need no new token."""
    if not tokenizer.prefix:
        return _DEFAULT_TEMPLATE
    start = tokenizer.backend().decode(tokenizer.prefix, skip_special_tokens=False)
    return "{{ " + repr(start) + " }}" + _DEFAULT_TEMPLATE


def is_think_block_open(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)


class ChatTemplate:
    """Rendered text has a guard inside each special token that a message spells out. Only `encode` reads it."""

    def __init__(self, tokenizer: Tokenizer, backend: tokenizers.Tokenizer) -> None:
        """`backend` is `tokenizer.backend()`, which is slow to copy."""
        self._tokenizer, self._backend = tokenizer, backend
        special = [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]
        special.append(tokenizer.named_tokens["eos_token"])
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        try:
            sources = [
                tokenizer.get_chat_template(has_tools) or default_template(tokenizer) for has_tools in (False, True)
            ]
            compiled = {source: _sandbox().from_string(source) for source in set(sources)}
        except jinja2.TemplateError as error:
            raise DataError(f"The tokenizer's chat template is broken ({summary(error)}). Repair it.") from error
        self._template, self._tool_template = (compiled[source] for source in sources)
        self._adapter = TemplateAdapter(self._render)

    def prompt(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        return self._adapter.render_prompt(*self._guard_input(messages, tools))

    def reply(self, messages: list[Message], prompt: str, tools: Sequence[Tool] = ()) -> str:
        """What the model should write after `prompt`: the last message, up to the token that ends its turn."""
        _, ending, suffix = self._reply_frame
        messages, tools = self._guard_input(messages, tools)
        message, is_opened = messages[-1], is_think_block_open(prompt)
        block, answer = split_reasoning(message["content"], is_opened)
        if answer.lstrip().startswith(THINK_START):
            raise InvalidFieldError(f"a reply has a {THINK_START} that is unclosed or repeated. Fix the row.")
        if "reasoning_content" in message:
            block = format_reasoning(message["reasoning_content"])
        reasoning = get_reasoning_text(block)
        if prompt.rstrip().endswith(THINK_END):
            if reasoning:
                raise InvalidFieldError("a reply has reasoning, and the chat template disables it. Remove one of them.")
            block = ""
        calls = [call["function"] for call in message.get("tool_calls", ())]
        texts = [reasoning, answer, *iterate_strings([(call["name"], call["arguments"]) for call in calls])]

        def is_valid(reply: str) -> bool:
            start_count, end_count = (reply.count(tag) - answer.count(tag) for tag in (THINK_START, THINK_END))
            max_count = 0 if prompt.rstrip().endswith(THINK_END) else 1
            return start_count + is_opened == end_count <= max_count and all(contains_text(reply, x) for x in texts)

        conversation = self._adapter.render_conversation(messages, tools)
        reply = conversation[len(prompt) :].removesuffix(suffix)
        if not (conversation.startswith(prompt) and is_valid(reply)):
            bare_message = {key: value for key, value in message.items() if key != "reasoning_content"}
            reply = self._assemble_reply([*messages[:-1], bare_message | {"content": answer}], tools, prompt, block)
            if not all(contains_text(reply, text) for text in texts):
                raise InvalidFieldError(
                    f"the chat template drops part of message {len(messages)} (assistant). "
                    "Give its content and each tool call a message of their own, or use another template."
                )
        return reply if self._special.search(ending) else reply + self._tokenizer.named_tokens["eos_token"]

    def _assemble_reply(self, messages: list[Message], tools: Sequence[Tool], prompt: str, block: str) -> str:
        """For a template that drops or adds a think block, or whose prompt is no prefix of the finished turn."""
        space, ending, suffix = self._reply_frame
        conversation = self._adapter.render_conversation(messages, tools)
        message = self._adapter.adapt_messages(messages, tools)[0][-1]
        header = prompt
        if is_think_block_open(prompt):
            header, _, whitespace = prompt.rpartition(THINK_START)
            if block.lstrip().startswith(THINK_START):
                block = block.lstrip().removeprefix(THINK_START).removeprefix(whitespace)
            block = block or f"\n{THINK_END}\n\n"
        elif prompt.rstrip().endswith(THINK_END):
            header = prompt.rpartition(THINK_END)[0].rstrip().removesuffix(THINK_START)
        if "tool_calls" not in message:
            opening = header[len(os.path.commonprefix([header, conversation])) :]  # noqa: RUF071
            body = message["content"].removeprefix(opening) + ending
        elif conversation.startswith(header):
            body = _EMPTY_THINK_BLOCK.sub("", conversation[len(header) :].removesuffix(suffix))
        else:
            raise InvalidFieldError("the chat template's prompt is no prefix of its tool call. Use another template.")
        return ("" if prompt[-1:].isspace() else space) + block + body

    @property
    def end_of_turn(self) -> int:
        token = self._special.search(self._reply_frame[1])
        return self.encode([token[0]])[0][-1] if token else self._tokenizer.eos_id

    def encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            (self._guarded_backend.encode(text, add_special_tokens=False) if _GUARD in text else encoding).ids
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def get_offsets(self, text: str) -> list[tuple[int, int]]:
        """The character range in `text` of each token that `encode` gives."""
        backend = self._guarded_backend if _GUARD in text else self._backend
        return backend.encode(text, add_special_tokens=False).offsets

    def _guard_input(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Tool]]:
        guarded_messages = map_strings(messages, self._guard)
        for message in guarded_messages:
            if _GUARD in message["content"]:
                for tag in (tag for tag in (THINK_START, THINK_END) if is_allowed_token(tag, message)):
                    message["content"] = message["content"].replace(self._guard(tag), tag)
        return guarded_messages, map_strings(tools, self._guard)

    def _render(self, messages: list[Message], tools: list[Tool] | None, add_generation_prompt: bool) -> str:
        try:
            return (self._tool_template if tools else self._template).render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=tools,
                documents=None,
                **self._tokenizer.named_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidFieldError(
                f"the chat template refuses these messages ({summary(error)}). Change them."
            ) from error

    def _guard(self, text: str) -> str:
        if not self._special.search(text):
            return text
        return re.sub(f"(?s)(?={self._special.pattern}).", lambda first: first[0] + _GUARD, text)

    @cached_property
    def _reply_frame(self) -> tuple[str, str, str]:
        """Around a reply: the spaces before it, what follows up to the first special token, and the rest."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
        with report_location("The tokenizer"):
            shown = self._render(messages, None, add_generation_prompt=False)
        before, found, after = shown.partition(_STAND_IN)
        if not found:
            raise DataError("The tokenizer's chat template leaves out the assistant's replies. Repair it.")
        cut = token.end() if (token := self._special.search(after)) else 0
        return before[len(before.rstrip(" ")) :], after[:cut], after[cut:]

    @cached_property
    def _guarded_backend(self) -> tokenizers.Tokenizer:
        """Looks for special tokens first, and only then takes the guards out."""
        parts = json.loads(self._backend.to_str())
        for token in parts["added_tokens"]:
            token["normalized"] &= not token["special"]
        unguard = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        parts["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [unguard, parts["normalizer"]]))}
        return tokenizers.Tokenizer.from_str(json.dumps(parts))


class _Generation(jinja2.ext.Extension):
    """Lets `{% generation %}` through. Replies are found in one way, whether or not a template marks them."""

    tags = {"generation"}  # noqa: RUF012

    @override
    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _sandbox() -> jinja2.Environment:
    """With the settings and helpers that templates written for transformers expect."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda format: TODAY.strftime(format))
    return sandbox
