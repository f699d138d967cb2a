"""What is explained for a row: the figure that `credal score` reports, as a function of the row's embeddings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...hf.choosing import as_batch
from ...hf.outputs import CredalChoiceOutput
from ..answers import pick, replies
from ..export import Encoded, Export
from ..options import Decoding


@dataclass(frozen=True)
class Subject:
    # Of embeddings [B,T,H] laid out as a row: this one, or a reference before it is prepared. The answer is fixed.
    quantity: Callable[[Encoded, Tensor], Tensor]
    fields: dict[str, Any] = field(default_factory=dict)  # of the explanation: the answer, and its intervals
    added: int = 0  # tokens that are put after the row


def embed(network: PreTrainedModel, ids: list[int]) -> Tensor:
    """In fp32 whatever the model's type, since points on a path lie too close together for a narrower one."""
    return network.get_input_embeddings()(torch.tensor(ids, dtype=torch.long, device=network.device)).float()


def subject_of(
    network: PreTrainedModel, export: Export, row: Encoded, quantity: str | None, decoding: Decoding
) -> Subject:
    if export.picker:
        return _picked(network, row, quantity)
    if row.task.is_text:
        return Subject(lambda _, x: _vacuity(network, x, slice(-1)))  # the last token predicts nothing
    ((_, reply),) = replies(network, export, {0: row.ids}, decoding, 1)
    answer = embed(network, reply.reasoning_ids + reply.readings.tokens[:-1].tolist())

    def while_answering(_: Encoded, x: Tensor) -> Tensor:
        # A think block is context, and only the positions that predict the answer are measured.
        return _vacuity(network, torch.cat([x, answer.expand(len(x), -1, -1)], 1), slice(-len(reply.readings), None))

    return Subject(while_answering, {"answer": reply.answer}, len(answer))


def _picked(network: PreTrainedModel, row: Encoded, quantity: str | None) -> Subject:
    ((_, made),) = pick(network, {0: row}, 1)
    if row.question is None:
        return Subject(lambda _, x: _vacuity(network, x, slice(None)), {"answer": made.text})
    fields = {name: made.fields[name] for name in ("choice", "belief", "plausibility", "pignistic", "cut_tokens")}
    fields |= {"answer": made.text, "options": list(row.task.options), "parts": row.question.text_ids}

    def run(layout: Encoded, x: Tensor) -> CredalChoiceOutput:
        """The layout fixes the positions, which tokens see which, and the options whose likelihood the head reads."""
        assert layout.question is not None
        batch = {name: one.expand(len(x), -1) for name, one in as_batch([layout.question], x.device).items()}
        return network(**batch, inputs_embeds=x.to(network.dtype), output_vacuity=quantity == "vacuity")

    def width(layout: Encoded, x: Tensor) -> Tensor:
        return run(layout, x)["width"][:, fields["choice"]]

    def vacuity(layout: Encoded, x: Tensor) -> Tensor:
        return run(layout, x)["vacuity"][:, -1].mean((1, 2))

    return Subject(width if quantity == "width" else vacuity, fields)


def _vacuity(network: PreTrainedModel, x: Tensor, positions: slice) -> Tensor:
    output = network.model(inputs_embeds=x.to(network.dtype), use_cache=False, output_vacuity=True)
    return output.vacuity[:, -1, :, positions].mean((1, 2))
