"""Choosing each next token, with transformers' warpers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ..hf.decoding import Choose, greedy
from ..hf.generation_settings import report_invalid_settings
from .options import Decoding

_WARPER_SETTINGS = ("top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def create_chooser(model: PreTrainedModel, options: Decoding) -> Choose:
    if options.greedy:
        return greedy
    settings = {name: getattr(model.generation_config, name) for name in _WARPER_SETTINGS}
    settings |= {"temperature": float(options.temperature), "top_p": options.top_p or settings["top_p"]}
    with report_invalid_settings():
        warpers = model._get_logits_processor(GenerationConfig(do_sample=True, **settings), device=model.device)
    generators: dict[int, torch.Generator] = {}  # one for each row, so that its text does not depend on the others

    def sample(logits: Tensor, rows: Sequence[int]) -> Tensor:
        scores = warpers(None, logits)
        for row in set(rows) - generators.keys():
            generator = generators[row] = torch.Generator(logits.device)
            generator.manual_seed(generator.seed() if options.seed is None else options.seed + row)
        pairs = zip(scores.softmax(-1), rows, strict=True)
        return torch.cat([torch.multinomial(weights, 1, generator=generators[row]) for weights, row in pairs])

    return sample
