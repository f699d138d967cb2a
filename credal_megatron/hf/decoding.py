"""The one decoding loop.

transformers' `generate` keeps a finished row in the batch until the longest has ended, draws for all rows from
one generator, and streams a single row through a thread. So the loop is ours, with its cache.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core.features import Readings, log_probabilities, read
from .generation_settings import BatchConstraints
from .prefill import start

# From logits or log-probabilities [rows, V] and those rows' numbers, to a token for each.
type Choose = Callable[[Tensor, Sequence[int]], Tensor]
type StopReason = Literal["end", "length", "context"]


class Step(NamedTuple):
    """One more token for each row that is still in the batch."""

    rows: list[int]
    readings: Readings
    stop_reasons: list[StopReason | None]  # set on a row's last step


def greedy(log_probs: Tensor, rows: Sequence[int]) -> Tensor:
    return log_probs.argmax(-1)


@torch.inference_mode()
def decode(
    network: PreTrainedModel,
    prompts: dict[int, list[int]],
    stop_ids: Collection[int],
    declining_ids: Sequence[int],
    max_new_tokens: int,
    choose: Choose,
    constraints: BatchConstraints | None = None,
) -> Iterator[Step]:
    """Continue a batch of prompts, which are keyed by their row numbers. A row leaves as soon as it has ended.

    `constraints` change which token is chosen. The readings stay those of the model's own distribution.
    """
    rows, device, context = list(prompts), network.device, network.config.max_position_embeddings
    ids, mask, positions, cache = start(network, prompts)

    stop_string_rows: set[int] = set()

    def stop_reason(row: int, token: int, count: int) -> StopReason | None:
        is_forced = constraints is not None and constraints.forces_eos and count == max_new_tokens
        if (token in stop_ids or row in stop_string_rows) and not is_forced:
            return "end"
        if count == max_new_tokens:
            return "length"
        return "context" if len(prompts[row]) + count >= context else None

    for count in range(1, max_new_tokens + 1):
        output = network(
            ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            logits_to_keep=1,
            output_vacuity=network.config.has_vacuity,
        )
        log_probs = log_probabilities(output.logits[:, -1]).to(device)
        if constraints is None:
            tokens = choose(log_probs, rows)
        else:
            tokens = choose(constraints.process_logits(output.logits[:, -1].to(device, torch.float32), rows), rows)
            stop_string_rows = constraints.append_tokens(tokens, rows)
        readings = read(log_probs, tokens, None if output.vacuity is None else output.vacuity[..., -1], declining_ids)
        reasons = [stop_reason(row, token, count) for row, token in zip(rows, readings.tokens.tolist(), strict=True)]
        yield Step(rows, readings, reasons)

        going = [place for place, reason in enumerate(reasons) if reason is None]
        if not going:
            return

        if len(going) < len(rows):
            rows, kept = [rows[place] for place in going], torch.tensor(going, device=device)
            tokens, mask, positions = tokens[kept], mask[kept], positions[kept]
            cache.batch_select_indices(kept.cpu())  # host indices are valid for layers on any device
        ids, positions = tokens[:, None], positions[:, -1:] + 1
        mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
