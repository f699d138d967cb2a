"""A rank's peak of live tensors."""

from typing import NamedTuple

from ...sizes import bucket_elements
from .gathering import LIMITS, gathering
from .stages import FP32, Stage


class Memory(NamedTuple):
    """Bytes at the moment of the peak."""

    weights: float
    optimizer: float
    gradients: float
    activations: float
    buffers: float


class _Zero(NamedTuple):
    """The bytes that DeepSpeed needs besides the weights and the optimizer's state."""

    gradients: float  # once every weight has had a backward pass
    at_first: float  # before the step's first
    bucket: float  # during a backward pass
    reducing: float  # more, while gradients are summed or reduced
    remaining: float = 0.0  # the share of a pass's activations that is alive when that first happens
    finishing: float = 0.0  # in place of that, after the step's last pass
    idle_bucket: float = 0.0  # between backward passes
    gathered: float = 0.0  # at the end of a forward pass


def peak_memory(stage: Stage, on_gpu: bool) -> Memory:
    """The highest of a few moments. On a GPU some operations are fused, and keep less than on a CPU."""
    config, parallel, share = stage.config, stage.config.parallel, stage.parameters / stage.data_ranks
    zero = (_zero_1, _zero_2, _zero_3)[parallel.zero - 1](stage)
    weights = stage.width * (share if parallel.zero == 3 else stage.parameters)
    copies = 2 if parallel.zero == 3 and stage.width == FP32 else 3  # Adam's moments, and fp32 weights of its own
    optimizer = 0 if parallel.offload and on_gpu else copies * FP32 * share
    # Two stages sum a tied weight's gradient apart. Within one stage, its two parts meet at the end of the pass.
    tied_sum = stage.has_tied_copy * FP32 * stage.embedding
    table = stage.width * stage.embedding * (config.model.tied and parallel.pipeline == 1)

    passes, each = _in_flight(stage, on_gpu)
    recomputed = _layer(stage, on_gpu) * config.train.recompute
    working = stage.width * (2 * stage.inner + stage.hidden + stage.residual) + recomputed
    # The gradients that exist when a backward pass begins and, with the other passes in flight, when it ends.
    begun, ends = zero.gradients, [(zero.gradients, passes - 1)]
    if passes == stage.micro_batches * parallel.interleave:  # every forward pass comes before any backward pass
        begun = zero.at_first
        one_chunk = zero.at_first + (zero.gradients - zero.at_first) / parallel.interleave
        ends = [(one_chunk, passes - 1), (zero.gradients, passes - 1 - (parallel.interleave - 1) * parallel.pipeline)]
    # A table too large for a bucket is reduced by itself, while no layer is being recomputed.
    at_table = not table and stage.largest_weight == stage.embedding > bucket_elements(config.model)
    left = zero.remaining * (each + recomputed * (not at_table))
    moments = [
        (begun, passes * each + _loss(stage), zero.idle_bucket + zero.gathered),
        (begun, passes * each + working, zero.bucket + zero.gathered + table),
        *((gradients, others * each + left, zero.bucket + zero.reducing) for gradients, others in ends),
        (zero.gradients, 0, zero.bucket + max(zero.finishing, (3 + (parallel.zero == 3)) * table)),
    ]
    gradients, activations, buffers = max(moments, key=sum)
    return Memory(weights, optimizer, gradients + tied_sum, activations, buffers)


def _zero_1(stage: Stage) -> _Zero:
    whole, summing = stage.parameters, FP32 * stage.largest_weight
    if stage.width < FP32 and not stage.config.parallel.offload:
        return _Zero(FP32 * whole, FP32 * whole, 0, summing)
    bucket = FP32 * bucket_elements(stage.config.model)
    # Gradients move into the bucket, which frees them if it takes them all.
    own = FP32 * _own(stage) * (FP32 * whole > bucket)
    return _Zero(FP32 * whole, 0, bucket, summing, finishing=own, idle_bucket=bucket * (stage.micro_batches > 1))


def _zero_2(stage: Stage) -> _Zero:
    bucket, share = bucket_elements(stage.config.model), stage.parameters / stage.data_ranks
    filled, remaining = _first_bucket(stage)
    largest = stage.largest_weight
    reducing: float
    if stage.width == FP32:
        reducing = _own(stage) + max(filled, largest) if stage.parameters > bucket else stage.parameters
        return _Zero(FP32 * _own(stage), 0, FP32 * bucket, FP32 * reducing, remaining)
    # What is reduced is first joined, unless it is all one rank's, and then widened.
    reducing = (stage.width + FP32) * filled
    if largest > bucket:
        part = FP32 * min(largest, share) if share > bucket else (stage.width + FP32) * min(largest, bucket + share)
        reducing = stage.width * largest + part
    return _Zero(FP32 * share, 0, stage.width * bucket, reducing, remaining)


def _zero_3(stage: Stage) -> _Zero:
    bucket, whole, width = bucket_elements(stage.config.model), stage.parameters, stage.width
    filled, remaining = _first_bucket(stage)
    persistent, _, held = gathering(stage)
    in_layer, tied = max(stage.layer_weights), stage.config.model.tied
    reduced = max(filled, in_layer if tied else stage.largest_weight)
    # Past a bucket's size it is reduced in place: beside its bf16 original or, in fp32, the next weight's gradient.
    reducing = (FP32 + 2 * (reduced > bucket)) * reduced
    kept = FP32 * whole / stage.data_ranks
    reducing += width * stage.embedding * (tied and whole > bucket)
    if stage.data_ranks == 1:  # there is nothing to gather
        return _Zero(kept, kept, FP32 * bucket, reducing, remaining, idle_bucket=FP32 * bucket)
    # What has been reduced has been let go, and prefetching fills the room again.
    reducing += width * max(min(whole - reduced, LIMITS.live + in_layer * (reduced == in_layer)), persistent)
    # Weights that are gathered together are copied once more.
    fetching = held + min(LIMITS.prefetch + stage.largest_weight, whole)
    gathered = width * min(held + LIMITS.prefetch, whole)
    return _Zero(kept, kept, FP32 * bucket, reducing, remaining, width * fetching, FP32 * bucket, gathered)


def _own(stage: Stage) -> float:
    """Elements of the weights that lie in a rank's partition, wholly or in part."""
    return min(stage.parameters / stage.data_ranks + stage.largest_weight, stage.parameters)


def _first_bucket(stage: Stage) -> tuple[int, float]:
    """The elements in it, and the share of a backward pass that is left when it is reduced."""
    chunk = stage.parameters // stage.config.parallel.interleave
    filled = min(bucket_elements(stage.config.model), chunk)
    return filled, 1 - filled / chunk


def _in_flight(stage: Stage, on_gpu: bool) -> tuple[int, float]:
    """The most forward passes of a chunk that wait for their backward pass, and what each keeps."""
    parallel = stage.config.parallel
    layer = stage.width * stage.residual if stage.config.train.recompute else _layer(stage, on_gpu)
    later = parallel.pipeline - stage.number - 1
    ahead = later if parallel.interleave == 1 else 2 * later + (parallel.interleave - 1) * parallel.pipeline
    passes = min(ahead + 1, stage.micro_batches * parallel.interleave)
    # Each chunk has a group of passes waiting. More count as the longest chunk's, and fewer as the shortest's.
    more = passes - parallel.interleave * parallel.pipeline
    layers = parallel.pipeline * stage.layers + more * (max if more > 0 else min)(stage.chunks)
    return passes, layers / passes * layer + stage.width * stage.residual


def _layer(stage: Stage, on_gpu: bool) -> float:
    """What one layer keeps for its backward pass."""
    model, width, context = stage.config.model, stage.width, stage.config.parallel.context
    copies = 2 + (model.offset != "none") + model.head_gating + (context > 1)
    attention = width * (copies * stage.queries + context * stage.keys_and_values)
    attention += model.qk_norm * width * (stage.queries + stage.keys_and_values // 2)
    attention += FP32 * stage.tokens * stage.heads * (4 if model.attention == "credal" else 1)
    unfused_rope = 0 if on_gpu else 2 * FP32 * stage.tokens * model.head_dim
    return 4 * width * stage.residual + attention + 3 * width * stage.inner + unfused_rope  # two norms, in and out


def _loss(stage: Stage) -> float:
    """The last norm, one chunk of logits, and the gradients that the forward pass takes from them."""
    logits = min(stage.loss_chunk, stage.tokens) * stage.vocabulary
    return stage.last * stage.width * (stage.residual + 2 * stage.hidden + logits + stage.embedding)
