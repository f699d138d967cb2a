"""The `core_attention` of a Megatron layer spec: credal, and its softmax twin."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, override

import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from ..core import credal_attention, softmax_attention
from ..core.gating import gate_heads
from .branches import BranchingDocuments, attend_branches
from .context import attend_across_ranks
from .masks import Visibility, packed_bounds, read_mask
from .offset import EvidenceOffsets
from .probe import Probe

# Settings that change what attention computes, with the value at which they change nothing.
_UNSUPPORTED = {
    "attention_dropout": 0.0,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "qk_clip": False,
    "flash_decode": False,
    "attention_cp_layout": "zigzag",
    "dynamic_context_parallel": False,
}
_SHORTEST_ROW = 128  # with shorter ones, a batch could have more rows than a GPU kernel takes


class SoftmaxCoreAttention(MegatronModule):
    """Fused softmax attention on Megatron's tensors, masks, packing and context parallelism."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        **_unused: Any,  # what only other kernels need, such as how they would communicate
    ) -> None:
        super().__init__(config)
        for name, neutral in _UNSUPPORTED.items():
            if (value := getattr(config, name)) != neutral:
                raise ValueError(f"credal attention has no {name}: set it to {neutral!r}, not {value!r}")
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups(required_pgs=["tp", "cp"])
        self.tp_group, self.cp_group = groups.tp, groups.cp
        self.layer_number = layer_number
        self.attn_mask_type = attn_mask_type
        self.scale = softmax_scale
        self.window = None
        if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number):
            before, after = config.window_size
            if after > 0:
                raise ValueError(f"credal attention's window only looks back: set window_size to ({before}, 0)")
            self.window = before + 1 if before >= 0 else None

    @override
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | EvidenceOffsets | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """[s,b,heads,d] -> [s,b,heads·d]; packed input may leave out the batch axis."""
        if isinstance(attention_bias, Tensor):
            raise ValueError("credal attention has no attention_bias: pass None")
        flat = query.ndim == 3
        if flat:
            query, key, value = (x.unsqueeze(1) for x in (query, key, value))
        value_size = value.size(-1)
        if value_size < key.size(-1):  # as in multi-latent attention
            value = F.pad(value, (0, key.size(-1) - value_size))
        # Megatron calls a decoding step unmasked, though it continues a causal sequence.
        decoding = len(query) < len(key) and _is_causal(self.attn_mask_type)
        causal = decoding or _is_causal(attn_mask_type or self.attn_mask_type)
        offset = None if attention_bias is None else attention_bias.values

        results = self._attend_all(query, key, value, offset, causal, attention_mask, packed_seq_params)
        output = self.finish(results).permute(2, 0, 1, 3)
        output = (output if value_size == value.size(-1) else output[..., :value_size]).flatten(2)
        return output.squeeze(1) if flat else output

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, **options: Any) -> Sequence[Tensor]:
        """The operation itself, on [B,H,S,...] tensors."""
        return [softmax_attention(q, k, v, **options)]

    def finish(self, results: Sequence[Tensor]) -> Tensor:
        """The output, given all that `attend` returned for this rank's queries."""
        return results[0]

    def _attend_all(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        offset: Tensor | None,
        causal: bool,
        attention_mask: Tensor | None,
        packed: PackedSeqParams | None,
    ) -> Sequence[Tensor]:
        ranks = self.cp_group.size()
        length, batch = len(key) * ranks, key.size(1)
        segments, visibility = [0, length], Visibility()
        if attention_mask is not None and ranks == 1:
            visibility = read_mask(attention_mask, batch, len(query), length, causal)
        if packed is not None:
            slots, bounds = packed_bounds(packed, length * batch)
            visibility = visibility._replace(bounds=sorted({*bounds, *(visibility.bounds or ())}))
            if packed.qkv_format == "thd":  # there, each document is split over the ranks by itself
                segments = slots

        def attend(q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, seen: Visibility) -> Sequence[Tensor]:
            given = q.size(1)
            rows, bounds = (given, None) if seen.bounds is None else _batch_for(seen.bounds, len(q) == len(k))
            tensors: list[Any] = [x if x is None else _in_rows(x.movedim(0, 2), rows) for x in (q, k, v, offset)]
            results = self.attend(
                *tensors,
                causal=causal,
                scale=self.scale,
                window=self.window,
                key_padding_mask=None if seen.real_keys is None else seen.real_keys.reshape(rows, -1),
                cu_seqlens=bounds,
            )
            return [_in_rows(x, given) for x in results]

        def attend_batch(q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, real: Tensor) -> Sequence[Tensor]:
            return attend(q, k, v, offset, Visibility(real))

        def attend_rows(rows: slice, k: Tensor, v: Tensor, bounds: list[int] | None) -> Sequence[Tensor]:
            return attend(query[rows], k, v, None if offset is None else offset[rows], Visibility(bounds=bounds))

        if ranks == 1:
            results = attend(query, key, value, offset, visibility)
        elif attention_mask is not None or (packed is not None and batch > 1):
            raise ValueError(
                "context parallelism needs attention_mask=None; give documents as packed_seq_params, in a batch of one"
            )
        else:
            results, whole = attend_across_ranks(
                attend_rows, key, value, segments, visibility.bounds, causal, self.cp_group
            )
            key, value = whole.unbind(1)
        if not isinstance(packed, BranchingDocuments) or packed.branches is None:
            return results
        return attend_branches(attend_batch, (query, key, value, offset), results, packed.branches)


class CredalCoreAttention(SoftmaxCoreAttention):
    """Credal attention. `observe` reads its vacuity and log α₀."""

    def __init__(self, *args: Any, length_exponent: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.length_exponent = length_exponent
        self.probe = Probe()

    @override
    def attend(self, q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, **options: Any) -> Sequence[Tensor]:
        return credal_attention(q, k, v, offset=offset, length_exponent=self.length_exponent, **options)

    @override
    def finish(self, results: Sequence[Tensor]) -> Tensor:
        return self.probe.pass_through(*results)


class GatedCoreAttention(CredalCoreAttention):
    """Credal attention in which a head counts as much as it is certain."""

    @override
    def finish(self, results: Sequence[Tensor]) -> Tensor:
        output, vacuity, log_alpha0 = results
        return super().finish([gate_heads(output, vacuity), vacuity, log_alpha0])


def _batch_for(bounds: list[int], square: bool) -> tuple[int, list[int] | None]:
    """Rows and bounds for packed documents. The fastest GPU kernel takes no bounds, and equal documents need none."""
    lengths = {stop - start for start, stop in pairwise(bounds)}
    if square and len(lengths) == 1 and min(lengths) >= _SHORTEST_ROW:
        return len(bounds) - 1, None
    return 1, bounds


def _in_rows(x: Tensor, rows: int) -> Tensor:
    """[B,H,S,...] with the same tokens, in the same order, in that many rows."""
    if len(x) == rows:
        return x
    return x.transpose(1, 2).reshape(rows, -1, x.size(1), *x.shape[3:]).transpose(1, 2)


def _is_causal(mask_type: AttnMaskType) -> bool:
    return "causal" in mask_type.name
