"""Two devices on a CPU: tensors report `cpu:0` or `cpu:1`, and operations on both raise as they do on CUDA."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


def get_index(tensor):
    """None for a host tensor."""
    return getattr(tensor.untyped_storage(), "mock_device_index", None)


def set_index(tensor, index):
    tensor.untyped_storage().mock_device_index = index
    return tensor


class MockDevices(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == Tensor.device.__get__:
            return function(*args) if args[0].is_meta else torch.device("cpu", get_index(args[0]))
        if function in (Tensor.to, Tensor.cpu):
            return copy_to_device(function(*args, **kwargs), find_target_index(function, args, kwargs))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        indices = {get_index(x) for x in tensors if x.ndim or get_index(x) is not None}
        if function in (Tensor.__getitem__, Tensor.__setitem__):  # host indices are valid for any device
            indices = indices - {None} | {get_index(args[0])}
        elif function is torch.autograd.grad:
            indices = {get_index(x) for x in tree_leaves(args[1])}
        assert len(indices) <= 1, f"{function} got tensors on the devices {indices}"
        index = torch.device(kwargs["device"]).index if kwargs.get("device") else next(iter(indices), None)
        result = function(*args, **kwargs)
        if function.__name__ != "__get__":
            tree_map_only(Tensor, lambda x: set_index(x, index), result)
        return result


def find_target_index(function, args, kwargs):
    if function is Tensor.cpu:
        return None
    for value in (*args[1:], kwargs.get("device")):
        if isinstance(value, Tensor):
            return get_index(value)
        if isinstance(value, str | torch.device):
            return torch.device(value).index
    return get_index(args[0])


def copy_to_device(tensor, index):
    return tensor if get_index(tensor) == index else set_index(tensor.clone(), index)
