"""One process as any rank of a job of any size, on tensors that have a shape and no content."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..config import Config
from ..mcore.model import start_megatron


class _FakeFloats(TorchDispatchMode):
    """New floating-point tensors are fake. Tokens, masks and bounds stay real, since the host decides by them."""

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    @override
    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if tensors and not any(isinstance(x, FakeTensor) for x in tensors):
            return operation(*args, **kwargs)
        if operation is torch.ops.aten._local_scalar_dense.default:  # a finite loss or norm, and no overflow
            return 1.0 if args[0].is_floating_point() else 0
        with self._fake:
            result = operation(*args, **kwargs)
        is_new_integer = not tensors and isinstance(result, FakeTensor) and not result.is_floating_point()
        return operation(*args, **kwargs) if is_new_integer else result


@contextmanager
def fake_rank(config: Config, rank: int, ranks: int) -> Iterator[None]:
    """Collectives return at once."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        start_megatron(config)
        with (
            patch.dict("os.environ", RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0"),
            # DeepSpeed moves the model to the device that it is already on, which fake parameters do not survive.
            patch.object(torch.nn.Module, "to", lambda module, *_: module),
            # With many threads, a CPU's layers take few blocks, and attention one call that reads no value.
            patch.object(torch, "get_num_threads", lambda: 64),
            _FakeFloats(),
        ):
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
