"""Keeping the intermediate results of elementwise work out of main memory."""

from collections.abc import Callable, Iterator
from functools import wraps

import torch
from torch import Tensor

_CACHED_ELEMENTS = 2**17  # in fp32, what stays in one core's cache

compiled_on_gpu = torch.compile(disable=not torch.cuda.is_available())  # on a CPU it takes longer than it saves


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each at a time: as many as a CPU's cache holds of the first."""
    rows = max(_CACHED_ELEMENTS * torch.get_num_threads() // tensors[0].shape[1:].numel(), 1)
    return zip(*(x.split(rows) for x in tensors), strict=True)


def row_by_row(function: Callable[..., None]) -> Callable[..., None]:
    """For a function that works in place and treats rows apart: compiled on a GPU, and run in `blocks` on a CPU."""
    compiled = compiled_on_gpu(function)

    @wraps(function)
    def run(*tensors: Tensor) -> None:
        for block in [tensors] if tensors[0].is_cuda else blocks(*tensors):
            compiled(*block)

    return run
