"""The bytes that a rank sends, if collectives go round a ring. A step's few losses, counts and norms are left out."""

from collections.abc import Iterator
from typing import NamedTuple

from ...sizes import BINS, bucket_elements, carried_rows
from .gathering import gathering
from .stages import FP32, Stage

KINDS = ("tensor", "context", "pipeline", "data", "embedding", "alpha0")

_STATISTICS_BYTES = 8 * (2 + BINS) + 4 * 2  # for each head: sums, a histogram and two extremes


class Flow(NamedTuple):
    kind: str
    bytes: float
    calls: float
    each_micro_batch: bool = True  # or else once a step
    overlaps: bool = False  # a GPU computes meanwhile


def ring_share(ranks: int) -> float:
    """Of a whole tensor, what each rank sends in an all-gather or a reduce-scatter. An all-reduce is one of each."""
    return (ranks - 1) / ranks


def flows(stage: Stage) -> list[Flow]:
    found = [*_tensor(stage), *_context(stage), *_pipeline(stage), *_data(stage), *_statistics(stage)]
    return [flow for flow in found if flow.bytes]


def bytes_per_step(stage: Stage) -> dict[str, float]:
    sent = dict.fromkeys(KINDS, 0.0)
    for flow in flows(stage):
        sent[flow.kind] += flow.bytes * (stage.micro_batches if flow.each_micro_batch else 1)
    return sent


def _tensor(stage: Stage) -> Iterator[Flow]:
    config, layers = stage.config, stage.layers
    model, ranks, sequence = config.model, config.parallel.tensor, config.parallel.sequence
    share, forwards = ring_share(ranks), 1 + config.train.recompute
    hidden = share * stage.hidden * stage.width
    # A block gathers its input and scatters its output, or all-reduces one. Backward, it does the reverse and, under
    # sequence parallelism, gathers the input again.
    waited, beside = layers * (4 * forwards + 2 * sequence) + 2 * (stage.first + stage.last), 4 * layers
    yield Flow("tensor", waited * hidden, waited / (2 - sequence))
    yield Flow("tensor", beside * hidden, beside / (2 - sequence), overlaps=True)

    # The gradients of weights that every rank holds, and what the offsets need of the other ranks' tokens.
    summed = [model.hidden_size] * 2 * sequence + [model.head_dim] * 2 * model.qk_norm
    summed += [model.heads] * (model.offset != "none")
    if model.offset == "query":
        scores = stage.tokens * model.heads
        summed += [model.heads * model.hidden_size, scores * (forwards + 1) // 2] if sequence else [scores]
    elements = layers * sum(summed) + stage.last * sequence * model.hidden_size
    yield Flow("tensor", 2 * share * elements * stage.width, layers * len(summed))

    # Each token's two numbers for the cross-entropy from every rank, and its vacuities.
    vacuities = config.objective.reads_last_layer + config.objective.reads_all_layers
    calls = -(-stage.tokens // stage.loss_chunk) + vacuities
    yield Flow("tensor", stage.last * share * 2 * (ranks + vacuities) * stage.tokens * FP32, calls)


def _context(stage: Stage) -> Iterator[Flow]:
    calls = stage.layers * (2 + stage.config.train.recompute)
    yield Flow("context", calls * (stage.config.parallel.context - 1) * stage.keys_and_values * stage.width, calls)


def _pipeline(stage: Stage) -> Iterator[Flow]:
    sends, size = 2 * len(stage.chunks) - stage.first - stage.last, stage.config.model.hidden_size
    carried = carried_rows(stage.tokens, size) * size * stage.config.objective.reads_all_layers
    yield Flow("pipeline", sends * (stage.residual + carried) * stage.width, sends)


def _data(stage: Stage) -> Iterator[Flow]:
    zero, share = stage.config.parallel.zero, ring_share(stage.data_ranks)
    gradients = share * stage.parameters * FP32
    buckets = -(-stage.parameters // bucket_elements(stage.config.model))
    if zero == 3:
        gathered = gathering(stage)
        yield Flow("data", gradients, buckets)
        yield Flow(
            "data",
            share * gathered.each_micro_batch * stage.width,
            4 * stage.layers * gathered.each_micro_batch / stage.parameters,
        )
        yield Flow("data", share * gathered.each_step * stage.width, 1, each_micro_batch=False)
        return
    # DeepSpeed all-reduces the gradients, though each rank keeps only its own part.
    yield Flow("data", 2 * gradients, buckets, each_micro_batch=zero == 2)
    yield Flow("data", share * stage.parameters * stage.width, 2, each_micro_batch=False)
    if stage.has_tied_copy:
        # It is summed on one data rank, which exchanges it with the other end, and then takes one more backward pass.
        table = stage.embedding * FP32
        yield Flow("data", share * table * (3 if zero == 2 else 1), 2, each_micro_batch=False)
        yield Flow("embedding", table, 1, each_micro_batch=False)


def _statistics(stage: Stage) -> Iterator[Flow]:
    model = stage.config.model
    if model.attention == "credal":
        size = model.layers * model.heads * _STATISTICS_BYTES
        yield Flow("alpha0", 2 * ring_share(stage.ranks) * size, 2, each_micro_batch=False)
