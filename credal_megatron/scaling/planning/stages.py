"""What a rank of one pipeline stage holds, and how much passes through it."""

import math
from dataclasses import replace
from typing import NamedTuple

from ...checkpoint.weight_map import weight_map
from ...config import Config, ModelConfig
from ...sizes import chunk_layers, loss_chunk_tokens, packed_length, padded_rows

FP32 = 4  # bytes; gradients are summed and reduced in it, whatever the precision


class LayerWeights(NamedTuple):
    """Elements of each of a layer's weights in the whole model, by name, in the order of a forward pass."""

    sizes: dict[str, int]

    @staticmethod
    def of(model: ModelConfig) -> "LayerWeights":
        weights = weight_map(replace(model, layers=1))
        return LayerWeights({x.name: sum(map(math.prod, x.parts.values())) for x in weights if ".layers." in x.name})

    def on_rank(self, tensor_ranks: int) -> list[int]:
        return [size // tensor_ranks if ".linear_" in name else size for name, size in self.sizes.items()]


class Stage:
    """Sizes are of one rank and one micro-batch, before ZeRO divides anything."""

    def __init__(self, config: Config, ranks: int, number: int, layer: LayerWeights | None = None) -> None:
        """`config` has been through `on_ranks`."""
        model, train, parallel = config.model, config.train, config.parallel
        assert model.vocab_size is not None
        assert train.micro_batch_size is not None
        self.config, self.ranks, self.number = config, ranks, number
        self.first, self.last = number == 0, number == parallel.pipeline - 1
        self.chunks = chunk_layers(config)[number :: parallel.pipeline]
        self.layers = sum(self.chunks)
        self.data_ranks = ranks // (parallel.tensor * parallel.pipeline)  # context ranks share weights too
        self.micro_batches = train.global_batch_size * parallel.replica_size // (ranks * train.micro_batch_size)
        self.width = 2 if train.precision == "bf16" else FP32  # bytes of a weight or an activation

        self.tokens = packed_length(config) // parallel.context
        self.heads = model.heads // parallel.tensor
        self.vocabulary = padded_rows(model.vocab_size, parallel.tensor) // parallel.tensor
        # Elements of the activations.
        self.hidden = self.tokens * model.hidden_size
        self.residual = self.hidden // parallel.sequence_shards
        self.queries = self.tokens * self.heads * model.head_dim
        self.keys_and_values = 2 * self.tokens * model.kv_heads // parallel.tensor * model.head_dim
        self.inner = self.tokens * model.ffn_size // parallel.tensor
        self.logits = self.tokens * self.vocabulary * self.last
        self.loss_chunk = loss_chunk_tokens(self.tokens, model.hidden_size)

        self.layer_weights = (layer or LayerWeights.of(model)).on_rank(parallel.tensor)
        self.embedding = self.vocabulary * model.hidden_size
        self.tables = 1 if model.tied and self.first and self.last else self.first + self.last
        self.has_tied_copy = model.tied and self.first != self.last
        self.parameters = (
            self.layers * sum(self.layer_weights) + self.tables * self.embedding + self.last * model.hidden_size
        )
        self.largest_weight = max(*self.layer_weights, self.embedding * bool(self.tables))


def busiest_stages(config: Config, ranks: int, layer: LayerWeights | None = None) -> list[Stage]:
    """The two ends, and the second stage: no other has more layers than it, or more micro-batches in flight."""
    last = config.parallel.pipeline - 1
    return [Stage(config, ranks, number, layer) for number in sorted({0, min(1, last), last})]
