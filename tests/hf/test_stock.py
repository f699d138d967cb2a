"""With softmax attention, or so much evidence that the +1 vanishes, the model is the stock one."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from credal_megatron.hf import CredalConfig, CredalForCausalLM
from tests.hf.cases import SHAPE, WINDOWED, assert_close, padded, randomise

STRETCHED = {"rope_theta": 3000.0, "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "linear": {"rope_type": "linear", "rope_theta": 3000.0, "factor": 3.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED},
    "yarn": {"rope_type": "yarn", **STRETCHED},
    "tuned yarn": {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.3, "attention_factor": 0.9, **STRETCHED},
}
# name: (the stock type, what both configs take, what only the stock one takes, what only ours takes)
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}, {}, {}),
    **{name: ("llama", {"rope_parameters": rope}, {}, {}) for name, rope in ROPES.items()},
    "mistral": ("mistral", {"sliding_window": 11}, {}, {}),
    "qwen2": ("qwen2", WINDOWED, {"use_sliding_window": True}, {"qkv_bias": True}),
    "qwen3": ("qwen3", {}, {}, {"qk_norm": True}),
    "smollm3": ("smollm3", {}, {"no_rope_layers": [1, 0]}, {"unrotated_layers": [1]}),
}


@pytest.mark.parametrize("attention", ["softmax", "credal"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_same_logits_and_generations(family, attention):
    kind, both, theirs, ours = FAMILIES[family]
    shared = {"rms_norm_eps": 1e-3, "max_position_embeddings": 256, "bos_token_id": None, "eos_token_id": None}
    shared |= SHAPE | {"rope_parameters": {"rope_theta": 700.0}, "tie_word_embeddings": False} | both
    stock = randomise(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shared, **theirs)))
    model = CredalForCausalLM(CredalConfig(**shared, **ours, attention=attention)).eval()
    weights = {name.replace("self_attn", "credal_attn"): x for name, x in stock.state_dict().items()}
    if attention == "credal":
        weights |= {f"model.layers.{i}.credal_attn.evidence_offset.bias": torch.full((6,), 1e3) for i in range(2)}
    model.load_state_dict(weights)
    assert not list(model.buffers())

    _, ids = padded((200, 90))
    found, expected = (m(ids, (ids > 0).long()).logits[ids > 0] for m in (model, stock))
    assert_close(found, expected, 3e-4)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.generate(ids, attention_mask=(ids > 0).long(), **options).logits for m in (model, stock))
    assert_close(found, expected, 3e-4)
