"""Lets megatron-core, which assumes CUDA, run on a machine without a GPU.

Inside Megatron's modules only, the name `torch` becomes a stand-in whose CUDA is the CPU. Faking CUDA
for the whole process would make DeepSpeed choose it too. With a GPU, nothing here has any effect.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, override

import torch

_PACKAGE = "megatron.core."
_CPU = torch.device("cpu")


class _Overlay(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: object) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, _module=module)

    @override
    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


class _DeviceType(type):
    @override
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    @override
    def __call__(cls, kind: Any, *index: Any) -> torch.device:
        return _CPU if str(kind).startswith("cuda") else torch.device(kind, *index)


def _get_rng_state(*_args: object, **_kwargs: object) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *_args: object, **_kwargs: object) -> None:
    torch.set_rng_state(state)


_FACTORIES = ("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros")
_TORCH = _Overlay(
    torch,
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
    device=_DeviceType("device", (), {}),
    cuda=_Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.manual_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
    ),
)
# Left alone, these would queue their work for a GPU that never starts, and ranks would drift apart.
_RNG_ACCESS = {"_get_cuda_rng_state": _get_rng_state, "_set_cuda_rng_state": _set_rng_state}


def _adapt(module: ModuleType) -> None:
    names = vars(module)
    if names.get("torch") is torch:
        names["torch"] = _TORCH
    names.update({name: function for name, function in _RNG_ACCESS.items() if name in names})


class _AdaptingLoader(SourceFileLoader):
    @override
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)


class _LaterImports:
    """Megatron imports many of its modules only when it first needs them."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _AdaptingLoader(name, spec.loader.path)
        return spec


def adapt_megatron() -> None:
    if torch.cuda.is_available():
        return
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE):
            _adapt(module)
    sys.meta_path.insert(0, _LaterImports)
    torch.Tensor.cuda = lambda self, *_args, **_kwargs: self  # type: ignore[method-assign]
