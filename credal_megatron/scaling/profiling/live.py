"""The bytes of all live tensors: what CUDA's allocator reports, for tensors that are not on a GPU."""

import threading
import weakref
from typing import Any, override

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed. A kernel's own scratch is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: set[int] = set()
        self._lock = threading.RLock()  # gloo's threads free tensors too

    @override
    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if operation.is_view:
            return result
        for tensor in [result] if isinstance(result, torch.Tensor) else tree_leaves(result):
            if not isinstance(tensor, torch.Tensor) or tensor.device.type == "meta":
                continue
            if id(storage := tensor.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                self._change(storage.nbytes())
                weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False
        return result

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self._change(-size)

    def _change(self, size: int) -> None:
        with self._lock:
            self.now += size
            self.peak = max(self.peak, self.now)
