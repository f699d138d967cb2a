"""A loaded export: what `load` returns."""

# These load scipy, which only `explain` needs.
__lazy_modules__ = [
    "credal_megatron.inference.explaining.cases",
    "credal_megatron.inference.explaining.explainer",
    "credal_megatron.inference.explaining.rows",
]

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ..data.tasks import Task
from ..errors import ConfigError, DataError
from . import answers
from .explaining.cases import make_cases, settle
from .explaining.explainer import Explainer
from .explaining.results import Explanation
from .explaining.rows import Rows
from .explaining.settings import Settings
from .export import Export, Prompt
from .network import load_network
from .options import BATCH_SIZE, Decoding, Running, require_count
from .results import Generation, Score, Token
from .scoring import run_rows, score


class Model:
    def __init__(self, export: Export, device: str | torch.device | None, dtype: str | torch.dtype | None) -> None:
        self.export = export
        self.network = load_network(export, device, dtype)

    def generate(self, prompt: Prompt, *, system: str | None = None, raw: bool = False, **options: Any) -> Generation:
        """Answer a prompt, or the last user turn of a conversation.

        Args:
            prompt: What the user says, or a list of messages, each with a `role` and `content`.
            system: A system message to put first, unless the conversation has one.
            raw: Continue the text as it is, without the chat template.
            options: `max_new_tokens`, `temperature` (0, the default, is greedy), `top_p` and `seed`.
        """
        return self.generate_all([prompt], system=system, raw=raw, **options)[0]

    def stream(
        self, prompt: Prompt, *, system: str | None = None, raw: bool = False, **options: Any
    ) -> Iterator[Token]:
        """The tokens of `generate`, each as soon as it is chosen."""
        if self.export.for_questions:
            raise ConfigError(
                "A calibrated model judges an answer once it is whole, so it cannot stream one. "
                "Use generate, or load it with uncalibrated=True."
            )
        ids = self.export.encode_prompt(prompt, system, raw)
        return answers.stream(self.network, self.export, ids, Decoding(**options))

    def generate_all(
        self,
        prompts: Iterable[Prompt],
        *,
        system: str | None = None,
        raw: bool = False,
        batch_size: int = BATCH_SIZE,
        **options: Any,
    ) -> list[Generation]:
        """`generate` for each prompt, in batches. Prompt number i is sampled with `seed` + i."""
        _check_batch(prompts, batch_size)
        ids = {row: self.export.encode_prompt(prompt, system, raw) for row, prompt in enumerate(prompts)}
        replies = answers.replies(self.network, self.export, ids, Decoding(**options), batch_size)
        found = {row: answers.generation(reply, self.export) for row, reply in replies}
        return [found[row] for row in ids]

    def score(
        self,
        rows: Iterable[Mapping[str, Any] | str],
        *,
        columns: dict[str, str] | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> list[Score]:
        """A score for each row, in order. A string is plain text. `columns` maps our field names to the rows'."""
        _check_batch(rows, batch_size)
        options = Decoding(max_new_tokens)
        encoded = list(map(self.export.encode, self._tasks(rows, columns)))  # a bad row shows before the model runs
        return list(run_rows(self.network, self.export, encoded, options, batch_size, partial(score, self.export)))

    def explain(
        self,
        rows: Iterable[Mapping[str, Any] | str],
        *,
        reference_rows: Iterable[Mapping[str, Any] | str] | None = None,
        columns: dict[str, str] | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = BATCH_SIZE,
        **options: Any,
    ) -> list[Explanation]:
        """For each row, the tokens that its width or vacuity comes from. Rely on one only if it `converged`.

        Args:
            rows: As for `score`.
            reference_rows: Training rows, or for pairs one row for each of `rows`.
            options: `quantity`, `method`, `reference`, `references`, `tolerance`, `budget`, `masking_test` and `seed`.
        """
        for given in (rows, reference_rows):
            _check_batch(given, batch_size)
        settings, reader = settle(Settings(**options), self.export), Rows(self.export)
        settings.check_rows(reference_rows is not None)
        running = Running(Decoding(max_new_tokens), batch_size)
        self.export.answer_length(running.decoding)
        references = self._tasks(() if reference_rows is None else reference_rows, columns)
        cases = make_cases(reader, self._tasks(rows, columns), references, settings)
        return list(map(Explainer(self.network, reader, settings, running), cases))

    def _tasks(self, rows: Iterable[Mapping[str, Any] | str], columns: dict[str, str] | None) -> Iterator[Task]:
        return (self.export.task(row, number, columns) for number, row in enumerate(rows))


def _check_batch(rows: object, batch_size: int) -> None:
    require_count("--batch-size", batch_size)
    if isinstance(rows, str | Mapping):  # its characters or keys would each be taken for a row
        raise DataError(f"A list of rows is needed, and this is one {type(rows).__name__}. Put it in a list.")
