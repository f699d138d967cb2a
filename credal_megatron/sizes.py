"""Sizes that follow from the settings alone. Training builds by them, and the planner counts by them."""

import math

from .config import Config, ModelConfig

# Dense bf16 TFLOP/s from the vendor's data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
GIB = 2**30
BINS = 32  # of log α₀, which is never negative: [0,1), [1,2), ... and the last is open
_VOCAB_MULTIPLE = 64  # rows on each tensor-parallel rank, for the sake of fast matrix products
_BUCKET_ELEMENTS = 2**27
_MOST_LOSS_CHUNKS = 8  # each rounds the output layer's gradient once more


def flops_per_token(model: ModelConfig, keys_seen: float) -> float:
    """Forward and backward, counting only the keys that a token really sees, and no recomputation."""
    assert model.vocab_size is not None
    lookups = 0 if model.tied else model.vocab_size * model.hidden_size
    return 6 * (model.parameter_count() - lookups) + model.layers * attention_flops(model, keys_seen)


def attention_flops(model: ModelConfig, keys_seen: float) -> float:
    """Of one token in one layer, forward and backward."""
    return 12 * model.heads * model.head_dim * keys_seen


def padded_rows(rows: int, tensor_ranks: int) -> int:
    """Of the embedding or the output layer."""
    return rows + -rows % (_VOCAB_MULTIPLE * tensor_ranks)


def loss_chunk_tokens(tokens: int, hidden_size: int) -> int:
    """Tokens whose logits exist at once. With fewer than `hidden_size`, the weight's gradient is the larger tensor."""
    return max(-(-tokens // _MOST_LOSS_CHUNKS), hidden_size)


def packed_length(config: Config) -> int:
    """The tokens of a micro-batch, padded so that any sequence length splits evenly."""
    train, parallel = config.train, config.parallel
    assert train.micro_batch_size is not None
    multiple = (2 * parallel.context if parallel.context > 1 else 1) * parallel.sequence_shards
    tokens = train.seq_length * train.micro_batch_size
    return tokens + -tokens % multiple


def carried_rows(numbers: int, hidden_size: int) -> int:
    """Rows added to a pipeline's tensor to carry that many vacuities, each as two numbers."""
    return -(-2 * numbers // hidden_size)


def chunk_layers(config: Config) -> list[int]:
    """Layers as evenly as they go. The two ends also hold the vocabulary, so they get a spare layer last."""
    chunks = config.parallel.pipeline * config.parallel.interleave
    each, spare = divmod(config.model.layers, chunks)
    longer = {*[*range(1, chunks - 1), 0][:spare]}
    return [each + (chunk in longer) for chunk in range(chunks)]


def bucket_elements(model: ModelConfig) -> int:
    """DeepSpeed allocates whole buckets however small the model is."""
    return min(_BUCKET_ELEMENTS, 2 ** math.ceil(math.log2(model.parameter_count())))
