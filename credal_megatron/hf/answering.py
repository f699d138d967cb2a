"""`answer`: a model's replies, classes or choices with their uncertainty, withheld where its calibration says so."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..core.questions import Question, Style, encode_question
from ..core.rows import make_fields, read_choice_question
from ..core.sets import MAX_OPTIONS
from .calibrated import CalibratedModel
from .calibration import QuestionCalibration
from .choosing import as_batch, choose
from .classifying import classify
from .fingerprint import stop_ids
from .prompting import Prompt, encode_prompt, read_prompt
from .replies import Replier, Reply
from .verdicts import on_reply

MAX_NEW_TOKENS = 256


class AnsweringModel(CalibratedModel):
    def answer(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Iterable[Prompt],
        *,
        max_new_tokens: int | None = None,
        batch_size: int = 16,
        calibrated: bool = True,
    ) -> list[dict[str, Any]]:
        """Answer each prompt greedily, within the constraints of `generation_config`, or abstain.

        Args:
            tokenizer: The one that came with the model.
            prompts: Each is what the user says, a list of messages, or a row as for `credal score`, such as
                `{"question": ..., "passages": [...]}`.
            max_new_tokens: By default what the model was calibrated with, or else `generation_config`'s, or else 256.
            batch_size: The most prompts that are answered at once.
            calibrated: False ignores the calibration.

        Returns:
            For each prompt, `answer` (None if it is withheld), `uncertainty`, `abstained`, `calibrated` and the
            other fields of `credal score`. Only if `calibrated` is true is `uncertainty` a probability of error.
        """
        _check_batch(prompts, "prompt", batch_size)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError("max_new_tokens must be 1 or more")
        conversations = list(map(read_prompt, prompts))
        chats = [conversation.messages for conversation in conversations]
        calibration = self._calibration_for(tokenizer, chats, max_new_tokens) if calibrated else None
        if calibration:
            max_new_tokens = calibration.max_new_tokens
        max_new_tokens = max_new_tokens or self.generation_config.max_new_tokens or MAX_NEW_TOKENS
        ids = {row: encode_prompt(tokenizer, x.messages, x.tools) for row, x in enumerate(conversations)}
        for row, prompt in ids.items():
            if not 0 < len(prompt) < (context := self.config.max_position_embeddings):
                raise ValueError(f"prompt {row} has {len(prompt):,} tokens; it must have from 1 to {context - 1:,}")

        encode = partial(tokenizer.encode, add_special_tokens=False)
        replier = Replier(
            self,
            encode,
            tokenizer.backend_tokenizer.decode,
            tokenizer.backend_tokenizer.token_to_id,
            lambda: tokenizer,
            stop_ids(self, tokenizer),
            legacy_decoding=calibration is not None and calibration.legacy_decoding,
        )
        return _judged(replier.replies(ids, max_new_tokens, batch_size), calibration)


class ClassifyingModel(CalibratedModel):
    def answer(
        self,
        tokenizer: PreTrainedTokenizerBase,
        texts: Iterable[str | tuple[str, str]],
        *,
        batch_size: int = 16,
        calibrated: bool = True,
    ) -> list[dict[str, Any]]:
        """Classify each text or pair, or abstain. The result is a language model's, with `probabilities` added."""
        _check_batch(texts, "text", batch_size)
        ids, context = {}, self.config.max_position_embeddings
        for row, text in enumerate(texts):
            parts = [text] if isinstance(text, str) else text
            if not (_are_texts(parts) and len(parts) <= 2):
                raise ValueError(f"text {row} must be a text or a pair of texts, and not blank")
            ids[row] = tokenizer(*parts, split_special_tokens=True).input_ids
            if len(ids[row]) > context:
                raise ValueError(f"text {row} has {len(ids[row]):,} tokens; it may have at most {context:,}")
        calibration = self._calibration_for(tokenizer) if calibrated else None
        return _judged(classify(self, ids, batch_size), calibration)


class ChoosingModel(CalibratedModel):
    def answer(
        self,
        tokenizer: PreTrainedTokenizerBase,
        questions: Iterable[Mapping[str, Any]],
        *,
        batch_size: int = 16,
        calibrated: bool = True,
    ) -> list[dict[str, Any]]:
        """Choose among the `options` of each `question`, which may have a `context`, or abstain.

        The result is a language model's, with `choice`, `belief`, `plausibility`, `pignistic` and `width` added.
        """
        _check_batch(questions, "question", batch_size)
        encoded = {row: (self._encode(tokenizer, x, row), x["options"]) for row, x in enumerate(questions)}
        calibration = self._calibration_for(tokenizer) if calibrated else None
        return _judged(choose(self, encoded, batch_size), calibration)

    def encode(self, tokenizer: PreTrainedTokenizerBase, questions: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
        """The arguments of `forward`, for rows that each have a `question` and a list of `options`."""
        _check_batch(questions, "question")
        return as_batch([self._encode(tokenizer, x, row) for row, x in enumerate(questions)], self.device)

    def _encode(self, tokenizer: PreTrainedTokenizerBase, given: Mapping[str, Any], row: int) -> Question:
        question, options = map((given if isinstance(given, Mapping) else {}).get, ("question", "options"))
        if not (_are_texts([question]) and _are_texts(options) and 2 <= len(given["options"]) <= MAX_OPTIONS):
            raise ValueError(f"question {row} must have a `question` and a list of 2 to {MAX_OPTIONS} `options`")

        def encode(texts: list[str]) -> list[list[int]]:
            return tokenizer(texts, add_special_tokens=False, split_special_tokens=True).input_ids

        style = Style.of(self.config.choice_head, self.config.list_options)
        context, prefix = self.config.max_position_embeddings, tokenizer("").input_ids
        asked = read_choice_question(make_fields(given))[0]
        encoded = encode_question(asked, given["options"], encode, prefix, style, context)
        if len(encoded.ids) > context:
            raise ValueError(f"the options of question {row} leave it no room in a context of {context:,} tokens")
        return encoded


def _check_batch(rows: object, kind: str, batch_size: int = 1) -> None:
    if isinstance(rows, str | Mapping):
        raise ValueError(f"{kind}s must be a list: put a single {kind} in one")
    if batch_size < 1:
        raise ValueError("batch_size must be 1 or more")


def _are_texts(values: object) -> bool:
    return isinstance(values, list | tuple) and bool(values) and all(isinstance(x, str) and x.strip() for x in values)


def _judged(replies: Iterable[tuple[int, Reply]], calibration: QuestionCalibration | None) -> list[dict[str, Any]]:
    found = {row: on_reply(reply, calibration) for row, reply in replies}
    return [found[row] for row in sorted(found)]
