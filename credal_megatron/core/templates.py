"""Rendering with any chat template, so that every message, tool and tool call reaches the prompt."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

from .messages import THINK_END, THINK_START, Message, Tool, dump_json, format_reasoning
from .values import InvalidFieldError

# Arguments: the messages, the tools or None, and `add_generation_prompt`.
type Render = Callable[[list[Message], list[Tool] | None, bool], str]
# For each message: its role, whether it has content, and its number of tool calls.
type Structure = tuple[tuple[str, bool, int], ...]

_PROBE = "credalprobe"
_USER = {"role": "user", "content": "?"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WORD = re.compile(r"(?<![\w/])\w+")  # not /no_think and similar switches, which a template consumes
_TOOLS_FORMAT = """\
You can call these tools:
<tools>
{schemas}
</tools>
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>."""


class TemplateAdapter:
    """Finds what a template supports by rendering probes, and writes anything else into the messages' content."""

    def __init__(self, render: Render) -> None:
        self._render = render
        # These depend only on the template and their arguments, so each is computed once.
        self._supports_role = lru_cache(self._probe_role)
        self._drops_system_after_call = lru_cache(self._probe_system_after_call)
        self._supports_tools = lru_cache(self._probe_tools)
        self._get_call_format = lru_cache(self._probe_call_format)
        self._get_reasoning_key = lru_cache(self._probe_reasoning_key)
        self._find_dropped = lru_cache(4096)(self._probe_structure)

    def render_prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The text after which the reply begins. Raises `InvalidFieldError` if the template omits any input."""
        adapted, native_tools = self.adapt_messages(messages, tools)
        prompt = self._render(self._format_calls(adapted, bool(native_tools)), native_tools, True)
        structure = tuple((x["role"], bool(x["content"].strip()), len(x.get("tool_calls", ()))) for x in adapted)
        dropped = self._find_dropped(structure, bool(native_tools))
        for number, message in enumerate(adapted, 1):
            # Templates remove the reasoning of earlier turns by design.
            content = message["content"]
            text = content.rpartition(THINK_END)[2] if message["role"] == "assistant" else content
            if not contains_text(prompt, text):
                dropped = dropped or f"part of message {number} ({message['role']})"
        for name in (tool["function"]["name"] for tool in tools):
            if not contains_text(prompt, name):
                dropped = dropped or f"the tool {name!r:.40}"
        if dropped:
            raise InvalidFieldError(f"the chat template drops {dropped}. Change the row, or use another template.")
        return prompt

    def render_conversation(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The text of a conversation that ends with the assistant's reply."""
        adapted, native_tools = self.adapt_messages(messages, tools)
        return self._render(self._format_calls(adapted, bool(native_tools)), native_tools, False)

    def adapt_messages(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[list[Message], list[Tool] | None]:
        """The messages and tools in terms that the template supports."""
        has_tools = bool(tools) and self._supports_tools()
        if tools and not has_tools:
            description = _TOOLS_FORMAT.format(schemas="\n".join(map(dump_json, tools)))
            if messages and messages[0]["role"] in ("system", "developer"):
                messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{description}"}, *messages[1:]]
            else:
                messages = [{"role": "system", "content": description}, *messages]
        adapted: list[Message] = []
        previous_role = ""
        for message in messages:
            converted = self._adapt_message(message, has_tools)
            # A converted message joins the user's adjacent one, since many templates need alternating roles.
            is_adjacent = bool(adapted) and adapted[-1]["role"] == converted["role"] == "user"
            if is_adjacent and not previous_role == message["role"] == "user":
                converted = converted | {"content": f"{adapted.pop()['content']}\n\n{converted['content']}"}
            adapted.append(converted)
            previous_role = message["role"]
        return self._preserve_system_message(adapted, has_tools), list(tools) if has_tools else None

    def _preserve_system_message(self, messages: list[Message], has_tools: bool) -> list[Message]:
        """Mistral's templates prepend it to the last user message, but omit it once a tool call follows that."""
        index = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        has_call = any("tool_calls" in message for message in messages[index:])
        if not (index and has_call and messages[0]["role"] == "system" and self._drops_system_after_call(has_tools)):
            return messages
        merged = messages[index] | {"content": f"{messages[0]['content']}\n\n{messages[index]['content']}"}
        return [*messages[1:index], merged, *messages[index + 1 :]]

    def _adapt_message(self, message: Message, has_tools: bool) -> Message:
        role, content = message["role"], message["content"]
        if role == "user" or (role == "assistant" and len(message) == 2):
            return message
        if role != "assistant":
            if self._supports_role(role, has_tools):
                return message
            if role == "tool":
                return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
            return {"role": "system" if self._supports_role("system", has_tools) else "user", "content": content}
        message = dict(message)
        if "tool_calls" in message and not self._get_call_format(has_tools):
            calls = [f"<tool_call>\n{dump_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [content, *calls]))
        if reasoning := message.pop("reasoning_content", None):
            if key := self._get_reasoning_key(has_tools):
                message[key] = reasoning
            else:
                message["content"] = format_reasoning(reasoning) + message["content"]
        return message

    def _format_calls(self, messages: list[Message], has_tools: bool) -> list[Message]:
        return [
            _format_call_message(message, *self._get_call_format(has_tools)) if "tool_calls" in message else message
            for message in messages
        ]

    def _try_render(self, messages: list[Message], has_tools: bool) -> str | None:
        tools = [_make_probe_tool()] if has_tools else None
        try:
            return self._render(messages, tools, messages[-1]["role"] != "assistant")
        except Exception:  # a template is a program, and can reject a probe with any exception
            return None

    def _renders_probe(self, messages: list[Message], has_tools: bool) -> bool:
        return f"{_PROBE}x" in (self._try_render(messages, has_tools) or "")

    def _probe_role(self, role: str, has_tools: bool) -> bool:
        """A template that raises an error for `system` or `tool` gets that role, so that the user sees its error."""
        message = _make_probe_message(role, f"{_PROBE}x", 0)
        messages = [message, _USER]
        if role == "tool":
            messages = [_USER, self._adapt_message(_make_probe_message("assistant", "", 1), has_tools), message]
        prompt = self._try_render(self._format_calls(messages, has_tools), has_tools)
        return role != "developer" if prompt is None else f"{_PROBE}x" in prompt

    def _probe_system_after_call(self, has_tools: bool) -> bool:
        messages = [_make_probe_message("system", f"{_PROBE}x", 0), _USER, _make_probe_message("assistant", "", 1)]
        prompt = self._try_render(self._format_calls(messages, has_tools), has_tools)
        return prompt is not None and f"{_PROBE}x" not in prompt

    def _probe_tools(self) -> bool:
        return f"{_PROBE}tool" in (self._try_render([_USER], has_tools=True) or "")

    def _probe_call_format(self, has_tools: bool) -> tuple[bool, ...]:
        """The last two arguments of `_format_call_message` with which the template renders calls, or ()."""
        message = _make_probe_message("assistant", "", 1, f"{_PROBE}x")
        for call_format in product((False, True), repeat=2):
            if self._renders_probe([_USER, _format_call_message(message, *call_format)], has_tools):
                return call_format
        return ()

    def _probe_reasoning_key(self, has_tools: bool) -> str | None:
        reply = {"role": "assistant", "content": "."}
        keys = (key for key in _REASONING_KEYS if self._renders_probe([_USER, reply | {key: f"{_PROBE}x"}], has_tools))
        return next(keys, None)

    def _probe_structure(self, structure: Structure, has_tools: bool) -> str | None:
        """Uses a unique text for each item, since a short real text can also occur elsewhere in the prompt."""
        messages = [
            _make_probe_message(role, f"{_PROBE}{number}x" * has_content, call_count, f"{_PROBE}{number}call")
            for number, (role, has_content, call_count) in enumerate(structure, 1)
        ]
        prompt = self._try_render(self._format_calls(messages, has_tools), has_tools)
        for number, (role, has_content, call_count) in enumerate(structure, 1):
            if prompt is not None and has_content and f"{_PROBE}{number}x" not in prompt:
                return f"message {number} ({role})"
            if prompt is not None and prompt.count(f"{_PROBE}{number}call") < call_count:
                return f"a tool call of message {number}"
        return None


def contains_text(rendered: str, text: str) -> bool:
    """Whether `rendered` has `text`, or at least its words: a template may trim it, or escape it as JSON."""
    if text.strip() in rendered:
        return True
    words = set(_WORD.findall(text)) - set(_WORD.findall(rendered.replace("\\n", " ")))
    return all(word in rendered for word in words)


def map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with `function` applied to each string and key."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {map_strings(key, function): map_strings(item, function) for key, item in value.items()}
    return [map_strings(item, function) for item in value] if isinstance(value, list | tuple) else value


def iterate_strings(value: Any) -> Iterator[str]:
    """Each string and key of a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from iterate_strings(item)


def is_allowed_token(token: str, message: Message) -> bool:
    """Whether a special token spelled out in `message` is that token. Only an assistant's think tags are."""
    return message.get("role") == "assistant" and token in (THINK_START, THINK_END)


def _format_call_message(message: Message, has_null_content: bool, has_string_arguments: bool) -> Message:
    """Some templates render calls only if `content` is None, or if `arguments` is a JSON string."""
    calls = message["tool_calls"]
    if has_string_arguments:
        calls = [x | {"function": x["function"] | {"arguments": dump_json(x["function"]["arguments"])}} for x in calls]
    return message | {"tool_calls": calls, "content": message["content"] or (None if has_null_content else "")}


def _make_probe_message(role: str, content: str, call_count: int, argument: str = "a") -> Message:
    call = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": argument}}}
    message: Message = {"role": role, "content": content}
    if role == "tool":
        message |= {"tool_call_id": "call00001", "name": "f"}
    return message | {"tool_calls": [call] * call_count} if call_count else message


def _make_probe_tool() -> Tool:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": f"{_PROBE}tool", "description": "f", "parameters": parameters}}
