"""From messages and text to token ids, by one rule for training and for inference."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import tokenizers

from ..core.messages import Message, Tool, find_answer_offset
from ..core.passages import find_token_spans
from .chat import ChatTemplate, is_think_block_open
from .corruption import NO_VERDICT
from .fields import report_location
from .tasks import Task
from .tokenizer import Tokenizer

type Encode = Callable[[list[str]], list[list[int]]]


class Example(NamedTuple):
    ids: list[int]
    loss: list[bool]  # whether the model is taught to predict each of them
    verdict: int = NO_VERDICT  # on its last question
    cut: bool = False  # whether a multiple-choice question lost its start
    reasoning_length: int = 0  # the tokens between the last prompt and the answer; the verdict follows them


class Prompter:
    """Messages go through the chat template. Without one, a lone user message is raw text."""

    def __init__(self, tokenizer: Tokenizer, rendered_chats: bool = False) -> None:
        """With `rendered_chats`, `examples` encodes the special tokens in plain text as such."""
        self.tokenizer, self._rendered_chats = tokenizer, rendered_chats

    def text(self, text: str) -> list[int]:
        return self._encode_raw([text])[0]

    def prompt(self, messages: list[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The ids after which the assistant's reply begins. Raises `InvalidFieldError` if the template drops input."""
        if self._is_raw(messages, tools):
            return self.text(messages[0]["content"])
        return self._chat.encode([self._chat.prompt(messages, tools)])[0]

    def find_passage_spans(self, task: Task) -> list[tuple[int, int]]:
        """For each passage, its `(start, stop)` indices in `prompt(task.messages, task.tools)`."""
        if not task.messages or not task.passage_spans:
            return []
        with report_location(task.where):
            if not self._is_raw(task.messages, task.tools):
                render = partial(self._chat.prompt, tools=task.tools)
                return find_token_spans(task.messages, task.passage_spans, render, self._chat.get_offsets)
            return find_token_spans(task.messages, task.passage_spans, lambda x: x[0]["content"], self._get_raw_offsets)

    def check_rendering(self, task: Task) -> None:
        """Raise `DataError` if the template rejects or drops any part of the conversation."""
        messages = task.messages or []
        for turn in task.replies:
            if not self._is_raw(messages[:turn], task.tools):
                self._render(messages[: turn + 1], task)

    def find_chat_token(self, text: str) -> str | None:
        """A special token which shows that `text` has been through a chat template already."""
        match = self._chat_token_pattern.search(text)
        return match[0].strip() if match else None

    def count_reasoning_tokens(self, example: Example) -> int:
        """The number of tokens of the last reply that precede its answer: a think block and the whitespace after it."""
        start = len(example.loss) - example.loss[::-1].index(False)
        decode = partial(self._backend.decode, skip_special_tokens=False)
        is_opened = is_think_block_open(decode(example.ids[max(start - 16, 0) : start]))
        reply = example.ids[start:]
        if not (offset := find_answer_offset(decode(reply), is_opened)):
            return 0
        return bisect_right(range(1, len(reply)), offset, key=lambda count: len(decode(reply[:count])))

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: EOS, and the template's end of turn if that is another."""
        ends = [self._chat.end_of_turn] if self.tokenizer.chat_template else []
        return list(dict.fromkeys([self.tokenizer.eos_id, *ends]))

    def examples(self, tasks: list[Task]) -> list[list[Example]]:
        """What each task teaches. Every reply follows exactly the ids that `prompt` gives for it.

        A conversation is one example, unless the template rewrites earlier turns as it goes on.
        """
        found: list[list[Example]] = [[] for _ in tasks]
        documents, raw, chat = [], [], []
        for examples, task in zip(found, tasks, strict=True):
            if task.messages is None:
                documents.append((examples, task.text or ""))
                continue
            for turn in task.replies:
                if self._is_raw(task.messages[:turn], task.tools):
                    raw.append((examples, task.messages[0]["content"], task.messages[turn]["content"]))
                else:
                    chat.append((examples, *self._render(task.messages[: turn + 1], task)))

        eos = [self.tokenizer.eos_id]
        for (examples, _), ids in zip(documents, self._encode_documents([text for _, text in documents]), strict=True):
            given = max(len(self.tokenizer.prefix), 1)
            _add_turn(examples, ids[:given], ids[given:])
        for examples, prompt, reply in _encode_turns(raw, self.tokenizer.encode):
            _add_turn(examples, self.tokenizer.prefix + prompt, reply + eos)
        for examples, prompt, reply in _encode_turns(chat, self._chat.encode) if chat else ():
            _add_turn(examples, prompt, reply)
        return found

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._backend)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return self.tokenizer.backend()

    @cached_property
    def _text_backend(self) -> tokenizers.Tokenizer:
        backend = self.tokenizer.backend()
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _chat_token_pattern(self) -> re.Pattern[str]:
        """A turn marker anywhere. Other special tokens only at either end: `<s>` and `</s>` are also HTML."""
        named_tokens = self.tokenizer.named_tokens
        special = {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}
        special = (special - {named_tokens.get("unk_token"), named_tokens.get("mask_token")}) | {
            named_tokens["eos_token"]
        }
        markers = [x for x in special - set(named_tokens.values()) if x in (self.tokenizer.chat_template or "")]
        any_token = "|".join(map(re.escape, special))
        return re.compile("|".join([rf"\A\s*(?:{any_token})", rf"(?:{any_token})\s*\Z", *map(re.escape, markers)]))

    def _is_raw(self, messages: list[Message], tools: Sequence[Tool]) -> bool:
        return not (self.tokenizer.chat_template or tools) and [message["role"] for message in messages] == ["user"]

    def _encode_raw(self, texts: list[str]) -> list[list[int]]:
        return [self.tokenizer.prefix + ids for ids in self.tokenizer.encode(texts)]

    def _get_raw_offsets(self, text: str) -> list[tuple[int, int]]:
        return [(0, 0)] * len(self.tokenizer.prefix) + self._text_backend.encode(text, add_special_tokens=False).offsets

    def _encode_documents(self, texts: list[str]) -> list[list[int]]:
        """Each starts with the prefix and ends with a stop token, and a rendered chat has neither twice."""
        prefix, eos = self.tokenizer.prefix, [self.tokenizer.eos_id]
        if not self._rendered_chats:
            return [ids + eos for ids in self._encode_raw(texts)]
        stop_ids, documents = self.stop_ids, []
        for ids in self._chat.encode([text.rstrip("\n") for text in texts]):
            documents.append(prefix * (ids[: len(prefix)] != prefix) + ids + eos * (not ids or ids[-1] not in stop_ids))
        return documents

    def _render(self, messages: list[Message], task: Task) -> tuple[str, str]:
        chat = self._chat
        with report_location(task.where):
            prompt = chat.prompt(messages[:-1], task.tools)
            return prompt, chat.reply(messages, prompt, task.tools)


def _encode_turns(
    turns: list[tuple[list[Example], str, str]], encode: Encode
) -> list[tuple[list[Example], list[int], list[int]]]:
    """A reply is encoded after its prompt, because on its own it might gain a leading space."""
    prompts = encode([prompt for _, prompt, _ in turns])
    wholes = encode([prompt + reply for _, prompt, reply in turns])
    return [
        (examples, prompt, _after(prompt, whole) or _encode_apart(reply, encode))
        for (examples, _, reply), prompt, whole in zip(turns, prompts, wholes, strict=True)
    ]


def _encode_apart(reply: str, encode: Encode) -> list[int]:
    """For a reply whose start would merge with the prompt's last token, which generation cannot take back."""
    line, after_line, alone = encode(["\n", "\n" + reply, reply])
    return _after(line, after_line) or alone


def _after(start: list[int], ids: list[int]) -> list[int]:
    """Empty if `ids` does not begin with `start`."""
    return ids[len(start) :] if ids[: len(start)] == start else []


def _add_turn(examples: list[Example], prompt: list[int], reply: list[int]) -> None:
    loss = examples.pop().loss if examples and _after(examples[-1].ids, prompt) else []
    examples.append(Example(prompt + reply, loss + [False] * (len(prompt) - len(loss)) + [True] * len(reply)))
