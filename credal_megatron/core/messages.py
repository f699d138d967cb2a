"""Messages, tool calls and tool schemas, from the OpenAI and ShareGPT forms to the one that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .values import (
    InvalidFieldError,
    decode_cell,
    has_content,
    is_filled,
    make_type_error,
    read_text,
    remove_contained_texts,
)

# Always `role` and a str `content`. Optionally `reasoning_content`, `tool_calls`, `tool_call_id`, `name` and `weight`.
type Message = dict[str, Any]
type Tool = dict[str, Any]

THINK_START, THINK_END = "<think>", "</think>"
THINK_TAGS = {THINK_START: THINK_END, "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "chain_of_thought", "cot", "complex_cot")
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")
TOOLS = ("tools", "functions")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss", "train", "trainable", "training", "step_loss_mask")
MASK_KEYS = ("mask", "masked")  # true means no loss

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"prompter": "user", "chatgpt": "assistant", "ai": "assistant"}
_ROLES |= dict.fromkeys(("function", "observation", "tool_response", "function_response", "ipython"), "tool")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose value is the call
_ROLES |= dict.fromkeys(_CALL_ROLES, "assistant")
_CONTENT_KEYS = ("content", "value", "refusal")
_REPLY_KEYS = ("tool_call_id", "name")
_LOSS_KEYS = (*WEIGHT_KEYS, *MASK_KEYS, "loss_mask", "train_detail", "train_details")
_BASIC_KEYS = frozenset(("role", "from", "content", "value"))
_PART_KINDS = dict.fromkeys((None, "text", "input_text", "output_text"), "text")
_PART_KINDS |= {"reasoning": "reasoning", "thinking": "reasoning", "tool_call": "call", "tool_use": "call"}
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_REASONING_FLAGS = {*_BOOLEANS, "on", "off", "enabled", "disabled", "0", "1", "auto", "none"}
_REASONING_FLAGS |= {"minimal", "low", "medium", "high"}
_THINK_BLOCK = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_OPENED_THINK_BLOCK = re.compile(r".*?</think>\s*", re.DOTALL)


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value)


def read_messages(value: Any, field: str, unused_keys: list[str]) -> list[Message]:
    """Appends `FIELD.KEY` to `unused_keys` for each filled key of a message that is not read."""
    value = decode_cell(value) or []
    if not is_messages(value):
        raise make_type_error(value, field, "a list of messages, each with a role and content")
    return [_read_message(message, field, unused_keys) for item in value for message in _split_tool_results(item)]


def _split_tool_results(item: dict[str, Any]) -> list[dict[str, Any]]:
    """A tool message for each `tool_result` part of Anthropic's format, and then `item` with its other parts."""
    if not isinstance(parts := item.get("content"), list):
        return [item]
    results = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_result"]
    other_parts = [part for part in parts if part not in results]
    messages = [
        {"role": "tool", "content": "", "tool_call_id": result.get("tool_use_id")}
        | {key: value for key, value in result.items() if key not in ("type", "tool_use_id")}
        for result in results
    ]
    return [*messages, item | {"content": other_parts}] if other_parts or not results else messages


def read_history(value: Any, unused_keys: list[str]) -> list[Message]:
    """Alpaca's earlier turns, or a list of messages."""
    pairs = decode_cell(value) or []
    if is_messages(pairs):
        return read_messages(pairs, "history", unused_keys)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise make_type_error(value, "history", "a list of [question, answer] pairs")
    return [
        {"role": role, "content": read_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _read_message(item: dict[str, Any], field: str, unused_keys: list[str]) -> Message:
    source_role = item.get("role") or item.get("from")
    role_name = str(source_role).strip().casefold()
    if role_name not in _ROLES:
        raise InvalidFieldError(f"unknown role {source_role!r:.40}. Use system, user, assistant or tool.")
    if item.keys().isdisjoint((*_CONTENT_KEYS, *CALL_KEYS)):
        raise make_type_error(item, field, "a message with a role and content")
    role = _ROLES[role_name]
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": []}
    contents = [item[key] for key in _CONTENT_KEYS if item.get(key) not in (None, "")]
    if any(content != contents[0] for content in contents):
        raise InvalidFieldError(f"a message in '{field}' has different texts in {_CONTENT_KEYS}. Keep one of them.")
    for content in contents[:1]:
        _collect_parts(content, role_name, field, parts)
    message: Message = {"role": role, "content": "".join(parts["text"])}

    other_values = {key: value for key, value in item.items() if key not in _BASIC_KEYS and has_content(value)}
    for key, value in other_values.items():
        if key in MEDIA_KEYS:
            raise InvalidFieldError(f"a message has '{key}', and the model reads only text. Remove the row.")
        if key in TOOLS:
            raise InvalidFieldError(f"a message has '{key}'. Move the schemas to the row's 'tools'.")
        if key in REASONING_KEYS and not is_reasoning_flag(value):
            parts["reasoning"].append(read_text(value, key))
        elif key in CALL_KEYS:
            parts["call"] += read_tool_calls(value, key)
        elif key in _REPLY_KEYS and role == "tool":
            message[key] = read_text(value, key)
        elif key not in _LOSS_KEYS and key != "refusal":
            unused_keys.append(f"{field}.{key}")
    if (parts["reasoning"] or parts["call"]) and role != "assistant":
        raise InvalidFieldError(f"a {role} message has reasoning or tool calls. Move them to an assistant message.")
    if parts["call"]:
        message["tool_calls"] = parts["call"]
    weight = _read_message_weight(other_values, contents[:1] if role == "assistant" else [])
    if weight is not None and weight != (role == "assistant"):
        message["weight"] = weight
    return add_reasoning(message, parts["reasoning"])


def is_reasoning_flag(value: Any) -> bool:
    """Whether a reasoning key holds a setting, such as "off" or "high", and no reasoning."""
    return isinstance(value, int | float) or (isinstance(value, str) and value.strip().casefold() in _REASONING_FLAGS)


def _read_message_weight(values: dict[str, Any], contents: list[Any]) -> Any:
    """See `read_weight`. Content parts may have weights too, if all have the same."""
    weight = read_weight(values, _LOSS_KEYS)
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    part_weights = {read_weight(part, _LOSS_KEYS) if isinstance(part, dict) else None for part in parts}
    if weight not in (None, 1) or part_weights <= {None, 1}:
        return weight
    return part_weights.pop() if len(part_weights) == 1 else "a message's content parts have different weights"


def _collect_parts(content: Any, role_name: str, field: str, parts: dict[str, list[Any]]) -> None:
    items = content if isinstance(content, list) else [content]
    if role_name in _CALL_ROLES:
        parts["call"] += read_tool_calls(content, "tool_calls")
    elif _ROLES[role_name] == "tool" and not isinstance(content, str) and not all(map(_is_typed_part, items or [0])):
        parts["text"].append(read_text(dump_json(content), field))
    else:
        for part in items:
            kind, value = _read_part(part, field)
            parts[kind] += read_tool_calls(value, "tool_calls") if kind == "call" else [value]


def _is_typed_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _read_part(part: Any, field: str) -> tuple[str, Any]:
    if not isinstance(part, dict):
        return "text", read_text(part, field)
    kind = _PART_KINDS.get(part.get("type") and str(part["type"]))
    value = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), part)
    if kind is None or (kind != "call" and value is part):
        raise make_type_error(part, field, "text")
    return kind, value if kind == "call" else read_text(value, field)


def read_weight(values: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """None without any of `keys`, else 0 or 1. For a value that means neither, its key and value as text."""
    weights = []
    for key in keys:
        if has_content(values.get(key)):
            text = str(values[key]).strip().casefold()
            try:
                weight = _BOOLEANS[text] if text in _BOOLEANS else float(text)
            except ValueError:
                weight = -1
            if weight not in (0, 1):
                return f"'{key}' is {values[key]!r:.40}"
            weights.append(int(1 - weight if key in MASK_KEYS else weight))
    return min(weights, default=None)


def read_tool_calls(value: Any, field: str) -> list[dict[str, Any]]:
    calls = decode_cell(value)
    return [_read_tool_call(decode_cell(call), field) for call in (calls if isinstance(calls, list) else [calls])]


def _read_tool_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise make_type_error(call, field, "a call with a `name` and `arguments`")
    stored: Any = next((function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key)), {})
    if not isinstance(arguments := decode_cell(stored), dict):
        raise make_type_error(stored, "arguments", "a JSON object")
    normalized = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    read_text(dump_json(normalized), "tool_calls")
    return normalized | ({"id": read_text(call["id"], "id")} if is_filled(call.get("id")) else {})


def read_tools(value: Any, field: str) -> list[Tool]:
    """Each schema as `{"type": "function", "function": {...}}`."""
    schemas = decode_cell(value) or []
    tools = []
    for schema in map(decode_cell, schemas if isinstance(schemas, list) else [schemas]):
        function = schema.get("function") or schema if isinstance(schema, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise make_type_error(schema, field, "a list of JSON schemas, each with a `name`")
        function = {key: item for key, item in function.items() if (key, item) != ("type", "function")}
        if "input_schema" in function:  # Anthropic's name
            function["parameters"] = function.pop("input_schema") or function.get("parameters")
        tools.append({"type": "function", "function": _remove_nulls(function)})
    read_text(dump_json(tools), field)
    return tools


def _remove_nulls(schema: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, with null values."""
    if isinstance(schema, dict):
        return {key: _remove_nulls(item) for key, item in schema.items() if item is not None or key == "default"}
    return [_remove_nulls(item) for item in schema] if isinstance(schema, list) else schema


def remove_undeclared_nulls(messages: list[Message], tools: list[Tool]) -> None:
    """Remove the null arguments that Arrow copied from calls of other tools, in place."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        schema = parameters.get(function["name"])
        if isinstance(schema, dict) and isinstance(declared := schema.get("properties", {}), dict):
            arguments = function["arguments"].items()
            function["arguments"] = {key: item for key, item in arguments if item is not None or key in declared}


def dump_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidFieldError(f"a tool, call or reply is not JSON ({error}). Fix the row.") from error


def split_reasoning(content: str, is_opened: bool = False) -> tuple[str, str]:
    """The leading think block with the whitespace around it, and the rest. `is_opened`: the prompt has `<think>`."""
    block = (_OPENED_THINK_BLOCK if is_opened else _THINK_BLOCK).match(content) if THINK_END in content else None
    return (block[0], content[block.end() :]) if block else ("", content)


def find_answer_offset(reply: str, is_opened: bool = False) -> int:
    """The index at which the answer starts, after a leading block in any of `THINK_TAGS`. 0 without a block."""
    for start_tag, end_tag in THINK_TAGS.items():
        if end_tag in reply and (is_opened or reply.lstrip().startswith(start_tag)):
            return len(reply) - len(reply.partition(end_tag)[2].lstrip())
    return 0


def get_reasoning_text(block: str) -> str:
    return block.strip().removeprefix(THINK_START).removesuffix(THINK_END).strip()


def format_reasoning(reasoning: str) -> str:
    return f"{THINK_START}\n{reasoning.strip()}\n{THINK_END}\n\n"


def add_reasoning(message: Message, reasoning_texts: list[str]) -> Message:
    """`message` with each distinct text once in `reasoning_content`, including a think block in its content."""
    if not reasoning_texts:
        return message
    block, answer = split_reasoning(message["content"])
    texts = [message.get("reasoning_content", ""), *reasoning_texts, block]
    texts = [get_reasoning_text(text) if THINK_START in text or THINK_END in text else text for text in texts]
    reasoning = "\n\n".join(remove_contained_texts(texts))
    return message | {"content": answer, "reasoning_content": reasoning} if reasoning else message
