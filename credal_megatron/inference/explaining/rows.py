"""A row as tokens: the text of each, and which are the row's own and not the frame around it."""

from functools import cached_property

from ...data.prompts import Prompter
from ...data.tasks import Task
from ...hf.detokenizer import Detokenizer
from ..export import Encoded, Export
from .alignment import common_ends

MOST_TOKENS = 4096
MOST_CHARACTERS = 1_000_000  # so that a huge row is not tokenized only to be skipped


class Rows:
    def __init__(self, export: Export) -> None:
        self.export, self._tokenizer = export, export.tokenizer
        self._prompter = Prompter(export.tokenizer)

    def encode(self, task: Task) -> Encoded:
        """Unlike `score`, this cannot take a text in windows."""
        texts = (task.text or "", *task.texts, *task.options, *(message["content"] for message in task.messages or []))
        if sum(map(len, texts)) > MOST_CHARACTERS:
            return Encoded(task, [], f"it has more than {MOST_CHARACTERS:,} characters")
        row, most = self.export.encode(task), min(self.export.config.max_position_embeddings, MOST_TOKENS)
        if len(row.ids) > most:
            return Encoded(task, [], f"it has {len(row.ids):,} tokens, and at most {most:,} can be explained")
        return row

    def texts(self, ids: list[int]) -> list[str]:
        """Special tokens are spelled out. A character that takes several tokens belongs to the last of them."""
        detokenizer = Detokenizer(self._tokenizer.decode, [])
        return [self._special.get(token) or detokenizer.add(token) for token in ids]

    def own(self, row: Encoded) -> list[bool]:
        """The tokens of the text, or of what the user says and the tools reply."""
        if row.question:
            return [owner != 0 for owner in row.question.text_ids]
        if not row.task.messages:
            start = len(self._tokenizer.prefix)
            return [place >= start and token != self._tokenizer.eos_id for place, token in enumerate(row.ids)]
        own = [False] * len(row.ids)
        for turn, message in enumerate(row.task.messages):
            if message["role"] in ("user", "tool"):
                start, end = self._span(row, turn)
                own[start:end] = [True] * (end - start)
        return own

    def _span(self, row: Encoded, turn: int) -> tuple[int, int]:
        """What changes with a message's content. The text can begin or end like one stand-in, but not like both."""
        ends = []
        for stand_in in "a0":
            messages = list(row.task.messages or [])
            messages[turn] = messages[turn] | {"content": stand_in}
            ends.append(common_ends(row.ids, self._prompter.prompt(messages, row.task.tools)))
        start, end = map(min, zip(*ends, strict=True))
        return start, len(row.ids) - end

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self._tokenizer.backend().get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}
