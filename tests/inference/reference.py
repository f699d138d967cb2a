"""What transformers alone gives: one row at a time, measured with no cache and no padding."""

from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Measured(NamedTuple):
    own: torch.Tensor  # probabilities
    top: torch.Tensor
    vacuity: torch.Tensor


def geometric_mean(values):
    return values.log().mean().exp().item()


def rounded(row, rel):
    """Equal to a row whose figures are close, and whose other fields are the same."""
    return {name: pytest.approx(x, rel=rel) if isinstance(x, float) else x for name, x in row.items()}


class Reference:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)

    def prompt(self, text, system=None):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": text})
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids

    def generate(self, prompt, **options):
        ids = torch.tensor([prompt])
        return self.network.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    @torch.no_grad()
    def measure(self, given, scored):
        output = self.network(torch.tensor([given + scored]), use_cache=False, output_vacuity=True)
        predicting = slice(len(given) - 1, -1)
        probabilities = output.logits[0, predicting].double().softmax(-1)
        own = probabilities[range(len(scored)), scored]
        return Measured(own, probabilities.amax(-1), output.vacuity[0, -1, :, predicting].mean(0))
