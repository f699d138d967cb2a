"""An export's small files: enough to refuse a wrong folder or a bad row before any weight is read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.export_files import CONFIG_FILE, GENERATION_FILE
from ..checkpoint.tensor_files import read_json
from ..core.messages import Message
from ..core.questions import Question, Style
from ..data.choice_examples import encode_choice
from ..data.choices import choice_from_row, read_choices, read_labelled_choices
from ..data.fields import report_location
from ..data.prompts import Prompter
from ..data.tasks import Labelled, Task, read_labelled, read_tasks, task_from_row
from ..data.tokenizer import load_pretrained_tokenizer
from ..data.tokenizer_export import BACKEND_FILE, TEMPLATE_FILE, open_in_transformers
from ..data.tokenizer_export import CONFIG_FILE as TOKENIZER_CONFIG_FILE
from ..errors import CheckpointError, ConfigError, DataError, summary
from ..hf import CredalConfig
from ..hf.answering import MAX_NEW_TOKENS
from ..hf.calibration import CALIBRATION_FILE, Calibration, CalibrationError
from .options import Decoding, require_count
from .paths import check_paths

UNREADABLE_CALIBRATION_FIX = "Restore the file or upgrade credal_megatron, or delete it and calibrate again"

type Prompt = str | list[Message]


class Encoded(NamedTuple):
    task: Task
    ids: list[int]
    skipped: str | None = None  # why the model cannot take it
    question: Question | None = None  # for a multiple-choice model: which of the ids are what


class Export:
    def __init__(self, folder: str | os.PathLike, calibrated: bool = True) -> None:
        """Without `calibrated`, the folder's calibration is ignored."""
        self.folder = Path(folder).expanduser()
        self.config = _read_config(self.folder)
        self.classes, self.choice_head = self.config.classes, self.config.choice_head
        self.has_width = self.choice_head not in (None, "softmax")
        # What it is, if it writes no text.
        self.picker = "a multiple-choice model" if self.choice_head else "a classifier" if self.classes else None
        if not (self.folder / BACKEND_FILE).is_file():
            raise CheckpointError(f"{folder} has no {BACKEND_FILE}. Run `credal export` again, with --tokenizer.")
        self.tokenizer = load_pretrained_tokenizer(self.folder)
        if self.tokenizer.vocab_size > self.config.vocab_size:
            raise CheckpointError(f"The tokenizer in {folder} has more pieces than its model. Export it again.")
        self._prompter = Prompter(self.tokenizer)
        try:
            template_stop_ids = self._prompter.stop_ids
        except DataError as error:
            file_name = TEMPLATE_FILE if (self.folder / TEMPLATE_FILE).exists() else TOKENIZER_CONFIG_FILE
            raise CheckpointError(f"{self.folder / file_name}: {error}") from error
        generation = self.folder / GENERATION_FILE
        generation_settings = read_json(generation) if generation.is_file() else {}
        ends, self._max_new_tokens = generation_settings.get("eos_token_id"), generation_settings.get("max_new_tokens")
        self.stop_ids = {*template_stop_ids, *(ends if isinstance(ends, list) else [ends])} - {None}
        with self.refusing(UNREADABLE_CALIBRATION_FIX):
            self.calibration = self.read_calibration() if calibrated else None
        self.for_questions = self.calibration.questions if self.calibration else None
        self.for_text = self.calibration.text if self.calibration else None

    def read_calibration(self) -> Calibration | None:
        try:
            return Calibration.from_json((self.folder / CALIBRATION_FILE).read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CalibrationError(f"{CALIBRATION_FILE} cannot be read ({summary(error)})") from error

    @cached_property
    def transformers_tokenizer(self) -> Any:
        """What the exported model is given, and so what a calibration is tied to."""
        return open_in_transformers(str(self.folder))

    @cached_property
    def special_token_ids(self) -> dict[str, int]:
        added_tokens = self.tokenizer.backend().get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added_tokens.items() if token.special}

    @contextmanager
    def refusing(self, fix: str, where: str = "") -> Iterator[None]:
        try:
            yield
        except CalibrationError as error:
            cause = f"The calibration of {self.folder} does not apply{where}: {error}"
            raise ConfigError(f"{cause}. {fix}, or add --uncalibrated.") from error

    def tasks(self, source: str, columns: dict[str, str] | None = None) -> Iterator[Task]:
        """The rows as this model reads them, without their answers."""
        if self.choice_head:
            return read_choices(source, columns, answers=False)
        return read_tasks(source, columns, answers=False, classify=bool(self.classes))

    def task(self, row: Mapping[str, Any] | str, number: int, columns: dict[str, str] | None = None) -> Task:
        if self.choice_head:
            return choice_from_row(row, number, columns)
        return task_from_row(row, number, columns, answers=False, classify=bool(self.classes))

    def labelled(self, source: str, columns: dict[str, str] | None, others: Iterable[str]) -> Iterator[Labelled]:
        if self.choice_head:
            return read_labelled_choices(source, columns, others)
        return read_labelled(source, columns, others, bool(self.classes))

    def answer_length(self, options: Decoding) -> int:
        """The longest answer. Decoding that the calibration does not cover is refused."""
        if self.picker:
            if options.max_new_tokens not in (None, 1):
                raise ConfigError(f"{self.folder} is {self.picker}, which writes no text. Leave out --max-new-tokens.")
            return 1
        if self.for_questions is None:
            max_new_tokens = options.max_new_tokens or self._max_new_tokens or MAX_NEW_TOKENS
            require_count("max_new_tokens in generation_config.json", max_new_tokens)
            return max_new_tokens
        with self.refusing("Leave out --temperature"):
            if not options.greedy:
                raise CalibrationError("it was made for greedy answers")
        with self.refusing("Leave out --max-new-tokens"):
            self.for_questions.check_length(options.max_new_tokens or self.for_questions.max_new_tokens)
        return self.for_questions.max_new_tokens

    def encode_prompt(self, prompt: Prompt, system: str | None, raw: bool) -> list[int]:
        if self.picker:
            raise ConfigError(f"{self.folder} is {self.picker}, which writes no text. Use `credal score`.")
        if raw and (system or not isinstance(prompt, str)):
            raise ConfigError("--raw continues plain text, which has no messages. Leave out --raw, or --system.")
        with self.refusing("Leave out --raw"):
            if raw and self.for_questions and self.tokenizer.chat_template:
                raise CalibrationError("it was made with the chat template")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(messages, list) and any(isinstance(x, dict) and x.get("role") == "system" for x in messages):
            system = None  # it is only a default
        row = {"text": prompt} if raw else {"messages": messages, "system": system}
        encoded = self.encode(task_from_row(row, 0, answers=False), continued=True)
        if encoded.skipped:
            raise DataError(f"Cannot answer the prompt: {encoded.skipped}. Give another.")
        return encoded.ids

    def encode(self, task: Task, continued: bool = False) -> Encoded:
        """Messages as a prompt, and text as something to score or, if `continued`, as a prompt too."""
        if task.is_empty:
            return Encoded(task, [], "it is empty")
        context = self.config.max_position_embeddings
        if self.choice_head:
            style = Style.of(self.choice_head, self.config.list_options)
            question = encode_choice(task, self.tokenizer, style, context)
            if len(question.ids) > context:
                return Encoded(task, [], f"its options leave the question no room in a context of {context:,}")
            return Encoded(task, question.ids, question=question)
        if task.texts:
            # As in `answer`: a classifier that was trained in transformers may have no EOS after its texts.
            ids = self.transformers_tokenizer(*task.texts, split_special_tokens=True).input_ids
            if len(ids) > context:
                return Encoded(task, [], f"its {len(ids):,} tokens do not fit a context of {context:,}")
            return Encoded(task, ids)
        with report_location(task.where):
            ids = (
                self._prompter.prompt(task.messages, task.tools)
                if task.messages
                else self._prompter.text(task.text or "")
            )
        if task.messages and self.for_questions:
            with self.refusing("Prompt it as the calibration's rows did", "" if continued else f" to {task.where}"):
                self.for_questions.check_system(task.messages)
        if task.messages is None and not continued:
            return Encoded(task, ids, None if len(ids) > 1 else "it is one token, which nothing predicts")
        if len(ids) >= context:
            return Encoded(task, [], f"its {len(ids):,} tokens leave no room to answer in a context of {context:,}")
        return Encoded(task, ids, None if ids else "it has no tokens")


def _read_config(folder: Path) -> CredalConfig:
    check_paths(folder)
    path = folder / CONFIG_FILE
    settings = read_json(path)
    if settings.get("model_type") != CredalConfig.model_type:
        raise CheckpointError(
            f"{folder} is a model of type {settings.get('model_type')!r}, with no credal attention. "
            f"First run `credal import {folder} --out A`, then `credal export A --out B`."
        )
    try:
        return CredalConfig.from_dict(settings)
    except Exception as error:  # transformers' own checks of the fields share no base class
        raise CheckpointError(f"Cannot use {path} ({summary(error)}). Export the model again.") from error
