"""A global batch through Megatron's pipeline schedule."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from ..config import Config
from ..data.corruption import FAMILIAR, UNFAMILIAR
from ..mcore import Alpha0Statistics, Alpha0Summary, Observation, observe, pipeline_seq_length
from ..mcore.model import LanguageModel
from ..mcore.options import choose
from .batches import MicroBatch
from .objective import Counts, vacuity_loss
from .zero import ZeroEngine


@dataclass
class Outcome:
    """Means over the global batch's labelled tokens, or its multiple-choice questions, the same on every rank."""

    tokens: int  # all real ones, with a label or not
    keys_seen: float
    loss_tokens: int
    loss: float
    figures: dict[str, float]  # the others that the task has
    alpha0: Alpha0Summary | None


class Passes:
    def __init__(self, engine: ZeroEngine, config: Config, length: int, device: torch.device) -> None:
        """`length` is that of a packed micro-batch."""
        self._engine, self._config, self._device = engine, config, device
        self._figures = _figure_names(config)
        megatron = engine.chunks[0].config
        self._statistics = Alpha0Statistics(megatron) if config.model.attention == "credal" else None
        self._needs_uncertainty = config.objective.reads_all_layers
        self._needs_last = config.objective.reads_last_layer
        self._needs_heads = config.model.choice_head in ("random_set", "softmax") and self._statistics is not None
        carries = self._needs_uncertainty or self._needs_heads
        self._length = pipeline_seq_length(megatron, length, self._needs_heads) if carries else length
        self._data = parallel_state.get_data_parallel_group(with_context_parallel=True)

    def run(self, batches: list[MicroBatch], training: bool) -> Outcome | None:
        """The forward passes and, in training, the backward ones. None if there is nothing to learn."""
        tokens, keys, *kinds = self._count(batches)
        counts = Counts(*kinds)
        if not any(counts):
            return None
        sums = torch.zeros(len(self._figures), device=self._device)

        def forward_step(remaining: Iterator[MicroBatch], chunk: LanguageModel) -> tuple[Tensor, Callable]:
            batch = next(remaining).to(self._device)
            return self._engine.forward(lambda: self._forward(chunk, batch, sums, counts)), _loss_as_it_is

        self._engine.begin(len(batches), training)
        with torch.set_grad_enabled(training):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(batches) for _ in self._engine.chunks],
                model=self._engine.chunks,
                num_microbatches=len(batches),
                seq_length=self._length,
                micro_batch_size=1,  # its samples are packed into one sequence
                forward_only=not training,
            )
        # Only last stages have a loss, and tensor-parallel ranks have the same one.
        dist.all_reduce(sums)
        means = dict(zip(self._figures, (x / self._config.parallel.tensor for x in sums.tolist()), strict=True))
        if not counts.labelled:
            means |= {name: math.nan for name in ("loss", "accuracy") if name in means}
        labelled = counts.labelled // (self._config.parallel.context if self._config.model.choice_head else 1)
        alpha0 = self._statistics.reduce() if self._statistics else None
        return Outcome(tokens, keys / tokens, labelled, means.pop("loss"), means, alpha0)

    def _forward(self, chunk: LanguageModel, batch: MicroBatch, sums: Tensor, counts: Counts) -> Tensor:
        watching: Any = nullcontext(Observation())
        if self._statistics is not None:
            counted = (batch.questions.read if batch.questions else batch.labels)[None] >= 0
            needs = self._needs_uncertainty, self._needs_last, self._needs_heads
            watching = observe(chunk, counted, self._statistics, *needs)
        with watching as seen:
            hidden = chunk.hidden_states(batch.tokens, batch.positions, batch.bounds, batch.branches)
        if not chunk.post_process:
            return hidden
        total, shares = (self._on_questions if batch.questions else self._on_tokens)(chunk, hidden, seen, batch, counts)
        sums += torch.stack([shares[name] for name in self._figures]).detach()
        # DeepSpeed averages gradients over the data ranks, where shares of one mean need the sum.
        # An infinite loss can have a finite gradient. Times 0 it is NaN, which makes every rank skip the step.
        return total * (self._data.size() + 0 * total.detach())

    def _on_tokens(
        self, chunk: LanguageModel, hidden: Tensor, seen: Observation, batch: MicroBatch, counts: Counts
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of what training minimises, and of each figure."""
        objective, labelled = self._config.objective, max(counts.labelled, 1)
        summed, token_losses = chunk.summed_loss(hidden, batch.labels, batch.scored)
        shares = {"loss": (total := summed / labelled)}
        if objective.terms:
            shares["vacuity_loss"] = vacuity_loss(objective, token_losses, seen, batch, counts)
            total = total + objective.strength * shares["vacuity_loss"]
        if self._config.model.classes:
            shares["accuracy"] = (chunk.predictions(hidden) == batch.labels).sum() / labelled
        return total, shares

    def _on_questions(
        self, chunk: LanguageModel, hidden: Tensor, seen: Observation, batch: MicroBatch, counts: Counts
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The same. Every context rank has each question, and counts it, so that each gets a share of its loss."""
        assert batch.questions is not None
        token_losses = torch.zeros_like(batch.labels, dtype=torch.float32)
        if self._config.model.has_output_layer:
            token_losses = chunk.token_losses(hidden, batch.labels, batch.scored)
        vacuity = None if seen.vacuity is None else seen.vacuity[0].flatten(0, 1)
        made = choose(chunk, hidden[:, 0], token_losses, vacuity, batch.questions)
        chosen = made.pignistic.argmax(1)
        figures = {name: getattr(made, name) for name in ("loss", "width_loss", "repaired", "rescaled")}
        figures |= {"accuracy": chosen == batch.questions.answers, "width": made.width.gather(1, chosen[:, None])}
        shares = {name: x.sum() / counts.labelled for name, x in figures.items()}
        return shares["loss"] + shares["width_loss"], shares

    def _count(self, batches: list[MicroBatch]) -> list[int]:
        """The global batch's real tokens, the keys that they see between them in an average layer, and its `Counts`."""
        lengths = torch.cat([batch.positions[batch.real] for batch in batches]) + 1
        if not self._config.model.causal:  # the first n odd numbers add up to the n² pairs of a document
            lengths = 2 * lengths - 1
        windows = Counter(self._config.model.windows)
        keys = sum(layers * int(lengths.clamp(max=window or 2**62).sum()) for window, layers in windows.items())
        labels, verdicts = torch.cat([x.labels for x in batches]), torch.cat([x.verdicts for x in batches])
        kinds = [int(kind.sum()) for kind in (labels >= 0, verdicts == FAMILIAR, verdicts == UNFAMILIAR)]
        kinds[0] = sum(len(x.questions.options) for x in batches if x.questions) or kinds[0]
        counts = torch.tensor([len(lengths), keys // windows.total(), *kinds], device=self._device)
        dist.all_reduce(counts, group=self._data)
        return counts.tolist()


def _loss_as_it_is(loss: Tensor) -> tuple[Tensor, int, dict]:
    """With three values, the schedule does not scale the loss by the micro-batches or context ranks."""
    return loss, 0, {}


def _figure_names(config: Config) -> list[str]:
    if config.model.choice_head:
        return ["loss", "accuracy", "width", "width_loss", "repaired", "rescaled"]
    return ["loss"] + ["accuracy"] * bool(config.model.classes) + ["vacuity_loss"] * bool(config.objective.terms)
