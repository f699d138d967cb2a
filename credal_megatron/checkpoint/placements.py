"""Each parameter's name and place in the whole model, whatever the layout."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core import tensor_parallel
from torch import nn

from ..mcore.model import LanguageModel
from .blocks import Placement
from .weight_map import EMBEDDING, OUTPUT


def placements(chunks: Sequence[LanguageModel]) -> Iterator[tuple[nn.Parameter, Placement]]:
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            yield parameter, _place(chunk, name, parameter)


def _place(chunk: LanguageModel, name: str, parameter: nn.Parameter) -> Placement:
    module = chunk.get_submodule(name.rpartition(".")[0])
    rank, ranks = chunk.pg_collection.tp.rank(), chunk.pg_collection.tp.size()
    local = tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves the parameter itself empty
    tied_copy = name == OUTPUT and chunk.share_embeddings_and_output_weights

    shape: tuple[Any, ...]
    rows, split = 1, True
    if name in (EMBEDDING, OUTPUT):
        shape = (chunk.settings.vocab_size if name == EMBEDDING else chunk.settings.outputs, local[1])
    elif isinstance(module, tensor_parallel.ColumnParallelLinear):
        shape, rows = (local[0] * ranks, *local[1:]), 2 if "linear_fc1" in name else 1
    elif isinstance(module, tensor_parallel.RowParallelLinear):
        shape, rows = (local[0], local[1] * ranks), local[0]
    else:
        shape, split = local, False

    def global_number(match: re.Match[str]) -> str:
        return f"layers.{chunk.decoder.layers[int(match[1])].layer_number - 1}"

    name = EMBEDDING if tied_copy else re.sub(r"layers\.(\d+)", global_number, name)
    width = math.prod(local) // rows
    return Placement(name, shape, rows, width * rank * split, width, split, tied_copy or (not split and rank > 0))
