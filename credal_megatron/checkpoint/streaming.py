"""Running a model of any depth with one layer's weights in memory at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import device_at_hand


def stream(model: nn.Module, blocks: Iterable[nn.Module], read: Callable[[str], Tensor]) -> None:
    """Have each of these blocks of a model on the meta device read its weights, in fp32, only while it runs."""
    names = {module: name for name, module in model.named_modules()}
    device = device_at_hand()
    for block in blocks:
        slots = [
            (module, leaf, f"{names[module]}.{leaf}", placeholder)
            for module in block.modules()
            for leaf, placeholder in module.named_parameters(recurse=False)
        ]

        def load(*_: object, slots: list = slots) -> None:
            for module, leaf, name, placeholder in slots:
                values = read(name).to(device).float()
                if len(values) < len(placeholder):  # Megatron pads the vocabulary
                    values = nn.functional.pad(values, (0, 0, 0, len(placeholder) - len(values)))
                setattr(module, leaf, nn.Parameter(values, requires_grad=False))

        def unload(*_: object, slots: list = slots) -> None:
            for module, leaf, _name, placeholder in slots:
                setattr(module, leaf, placeholder)

        block.register_forward_pre_hook(load)
        block.register_forward_hook(unload)


def streamed_model(kind: type, config: object, read: Callable[[str], Tensor]) -> Any:
    """A transformers model of this class, stock or ours."""
    with torch.device("meta"):
        model = kind(config).eval()
    body = model.model
    if hasattr(body, "rotary_emb"):  # its frequencies are buffers, which no file holds
        body.rotary_emb = type(body.rotary_emb)(config).to(device_at_hand())
    heads = [module for module in model.children() if module is not body]
    stream(model, [body.embed_tokens, *body.layers, body.norm, *heads], read)
    return model
