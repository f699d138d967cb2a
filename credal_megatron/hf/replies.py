"""From prompts to replies: the decoder's steps with their text, one by one and as a whole."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StopStringCriteria

from ..core.features import Readings, answer_features
from ..core.messages import THINK_TAGS
from .batching import batches
from .decoding import Choose, Step, StopReason, decode, greedy
from .detokenizer import Detokenizer
from .generation_settings import BatchConstraints, create_stop_criterion, get_generation_settings, get_stop_strings
from .prefill import family_lengths
from .reasoning import ReplyParts, find_opening_tag, split_reply

DECLINE = "unanswerable"  # what fine-tuning teaches a model to say when a question has no answer
_PROMPT_SUFFIX_LENGTH = 32  # tokens; enough for an opening think tag and the whitespace after it


@dataclass(frozen=True)
class Reply:
    """`pieces` and `readings` cover the tokens after a leading think block, or the last token if there are none."""

    pieces: list[str]  # the text that each token added
    readings: Readings
    stop_reason: StopReason
    taught_to_decline: bool = field(default=False, kw_only=True)
    prompt_length: int = field(default=0, kw_only=True)
    stop_strings: tuple[str, ...] = field(default=(), kw_only=True)
    reasoning: str | None = field(default=None, kw_only=True)  # the text inside the think block
    reasoning_ids: list[int] = field(default_factory=list, kw_only=True)  # the tokens before those of `readings`
    ended_in_reasoning: bool = field(default=False, kw_only=True)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def answer(self) -> str:
        """`text` without the stop string that ended it, and without surrounding whitespace."""
        match = re.search("|".join(map(re.escape, self.stop_strings)), self.text) if self.stop_strings else None
        return self.text[: match.start() if match else None].strip()

    @property
    def declined(self) -> bool:
        return self.answer.strip(".!\"'").casefold() == DECLINE

    @cached_property
    def features(self) -> Tensor:
        return answer_features(self.readings, self.declined)


@dataclass(frozen=True)
class Replier:
    network: PreTrainedModel
    encode: Callable[[str], list[int]]  # adds no special token
    decode: Callable[[Sequence[int]], str]  # shows no special token
    token_to_id: Callable[[str], int | None]
    load_tokenizer: Callable[[], PreTrainedTokenizerBase]  # called only if there are stop strings
    stop_ids: Collection[int]
    legacy_decoding: bool = False  # see `QuestionCalibration.legacy_decoding`

    def stream(self, prompt: list[int], max_new_tokens: int, choose: Choose) -> Iterator[tuple[list[str], Readings]]:
        """Yield the pieces and readings of `replies`, each as soon as it is known to be in the answer."""
        steps = self._generate_steps({0: prompt}, max_new_tokens, choose)
        pieces, readings = [], []
        for step, step_pieces in steps:
            pieces += step_pieces
            readings.append(step.readings)
            parts = self._split_reply(prompt, pieces)
            if parts.answer_pieces and (parts.is_final or step.stop_reasons[0]):
                yield parts.answer_pieces, Readings.join(readings[-len(parts.answer_pieces) :])
                break
        yield from ((step_pieces, step.readings) for step, step_pieces in steps)

    def replies(
        self, prompts: dict[int, list[int]], max_new_tokens: int, batch_size: int, choose: Choose = greedy
    ) -> Iterator[tuple[int, Reply]]:
        """Each prompt's key and its reply, a batch at a time."""
        room = min(max_new_tokens, self.network.config.max_position_embeddings)
        for rows in batches({row: length + room for row, length in family_lengths(prompts).items()}, batch_size):
            steps = self._generate_steps({row: prompts[row] for row in rows}, max_new_tokens, choose)
            yield from self._collect_replies(prompts, list(steps))

    def _generate_steps(
        self, prompts: dict[int, list[int]], max_new_tokens: int, choose: Choose
    ) -> Iterator[tuple[Step, list[str]]]:
        """The steps of one batch, each with the text that it adds to each of its rows."""
        detokenizers = {row: Detokenizer(self.decode, prompt) for row, prompt in prompts.items()}
        constraints = None
        if self._settings:
            arguments = prompts, self.stop_ids, max_new_tokens, self._stop_criterion
            constraints = BatchConstraints(self.network, self._settings, *arguments)

        def decode_piece(row: int, token: int, stop_reason: StopReason | None) -> str:
            piece = "" if token in self.stop_ids else detokenizers[row].add(token) or self._special_tags.get(token, "")
            return piece + detokenizers[row].rest() if stop_reason else piece

        steps = decode(self.network, prompts, self.stop_ids, self._declining_ids, max_new_tokens, choose, constraints)
        for step in steps:
            yield step, list(map(decode_piece, step.rows, step.readings.tokens.tolist(), step.stop_reasons))

    def _collect_replies(
        self, prompts: dict[int, list[int]], steps: list[tuple[Step, list[str]]]
    ) -> Iterator[tuple[int, Reply]]:
        readings = Readings.join([step.readings for step, _ in steps])
        pieces: dict[int, list[str]] = defaultdict(list)
        indices: dict[int, list[int]] = defaultdict(list)  # into `readings`
        index_counter = count()
        for step, texts in steps:
            for row, text, stop_reason in zip(step.rows, texts, step.stop_reasons, strict=True):
                pieces[row].append(text)
                indices[row].append(next(index_counter))
                if stop_reason:
                    row_readings = readings[torch.tensor(indices[row])]
                    yield row, self._create_reply(prompts[row], pieces[row], row_readings, stop_reason)

    def _create_reply(self, prompt: list[int], pieces: list[str], readings: Readings, stop_reason: StopReason) -> Reply:
        parts = self._split_reply(prompt, pieces)
        answer_pieces = parts.answer_pieces or [""]
        start_index = len(pieces) - len(answer_pieces)
        return Reply(
            answer_pieces,
            readings[start_index:],
            stop_reason,
            taught_to_decline=self.network.config.taught_to_decline,
            prompt_length=len(prompt),
            stop_strings=get_stop_strings(self._settings),
            reasoning=parts.reasoning,
            reasoning_ids=readings.tokens[:start_index].tolist(),
            ended_in_reasoning=not parts.answer_pieces,
        )

    def _split_reply(self, prompt: list[int], pieces: list[str]) -> ReplyParts:
        if self.legacy_decoding:
            return ReplyParts(None, list(pieces), is_final=True)
        suffix = (self._special_tags.get(token) or self.decode([token]) for token in prompt[-_PROMPT_SUFFIX_LENGTH:])
        return split_reply(find_opening_tag("".join(suffix)), pieces)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {} if self.legacy_decoding else get_generation_settings(self.network)

    @cached_property
    def _stop_criterion(self) -> StopStringCriteria | None:
        return create_stop_criterion(self._settings, self.load_tokenizer)

    @cached_property
    def _special_tags(self) -> dict[int, str]:
        """The think tags that are special tokens, which `decode` omits, by token id."""
        tags = () if self.legacy_decoding else (*THINK_TAGS, *THINK_TAGS.values())
        tag_ids = ((self.token_to_id(tag), tag) for tag in tags)
        return {token: tag for token, tag in tag_ids if token is not None and not self.decode([token])}

    @cached_property
    def _declining_ids(self) -> list[int]:
        """The word's first token that is more than a space. Templates differ on whether a space comes before it."""
        spellings = (self.encode(text) for text in (DECLINE, f" {DECLINE}"))
        visible = ([token for token in ids if self.decode([token]).strip()] for ids in spellings)
        return sorted({token for ids in visible for token in ids[:1]})
