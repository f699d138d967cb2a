"""Measuring given text, in windows where it is longer than the context."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from ..core.features import Readings, log_probabilities, read
from ..hf import CredalForCausalLM
from ..hf.batching import batches

LOGITS_AT_ONCE = 1 << 24


class _Window(NamedTuple):
    ids: list[int]
    first: int  # the tokens before this one are only context


def read_texts(
    network: CredalForCausalLM, texts: dict[int, list[int]], prefix: list[int], batch_size: int
) -> Iterator[tuple[int, Readings]]:
    """Each text's key and the readings of every token but the first, as soon as all its windows are done."""
    context = network.config.max_position_embeddings
    parts = {row: list(_windows(ids, prefix, context)) for row, ids in texts.items()}
    lengths = {(row, i): len(window.ids) for row, windows in parts.items() for i, window in enumerate(windows)}
    done: dict[int, dict[int, Readings]] = {row: {} for row in texts}
    for keys in batches(lengths, batch_size):
        measured = _measure(network, [parts[row][i] for row, i in keys])
        for (row, i), readings in zip(keys, measured, strict=True):
            done[row][i] = readings
            if len(done[row]) == len(parts[row]):
                yield row, Readings.join([part for _, part in sorted(done.pop(row).items())])


def _windows(ids: list[int], prefix: list[int], context: int) -> Iterator[_Window]:
    """Every token but the first is scored in exactly one. Each begins with `prefix`, as training's texts did."""
    yield _Window(ids[:context], 1)
    overlap = max(context // 4, 1)
    step = max(context - len(prefix) - overlap, 1)
    for start in range(context, len(ids), step):
        yield _Window(prefix + ids[start - overlap : start + step], len(prefix) + overlap)


@torch.inference_mode()
def _measure(network: CredalForCausalLM, batch: Sequence[_Window]) -> list[Readings]:
    # Padding on the right needs no mask: attention is causal, so no real token sees it.
    ids = pad_sequence([torch.tensor(window.ids) for window in batch], batch_first=True).to(network.device)
    output = network.model(ids[:, :-1], use_cache=False, output_vacuity=network.config.has_vacuity)
    step = max(LOGITS_AT_ONCE // network.config.vocab_size, 1)
    found: list[list[Readings]] = [[] for _ in batch]
    for row, window in enumerate(batch):
        end = len(window.ids) - 1
        for start in range(window.first - 1, end, step):
            part = slice(start, min(start + step, end))
            log_probs = log_probabilities(network.lm_head(output.last_hidden_state[row, part]))
            vacuity = None if output.vacuity is None else output.vacuity[row, ..., part].movedim(-1, 0)
            found[row].append(read(log_probs, ids[row, 1:][part].to(log_probs.device), vacuity))
    return [Readings.join(parts) for parts in found]
