"""Tiny random models of transformers' real classes, saved as people have them."""

import json
from functools import cache

import tokenizers
import torch
import transformers

VOCABULARY = 389  # odd, and larger than the tokenizer's
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# Fixed, because token counts are asserted and Python's own documentation changes with its version.
_TOKENIZER_TEXT = """The class of an object is the type that defines its attributes, and a class is an object too.
When a function is called, each argument is bound to a name, and the return statement gives the caller a value.
An exception that no handler catches ends the program. A module is imported once, and its value is cached.
Strings and tuples are immutable sequences, while the value of a list or a dictionary can be changed in place."""
_STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _STRETCHED
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
FAMILIES = {
    "llama2": ("Llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("Llama", {"rope_parameters": _LLAMA3}),
    "smollm2": ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "rope_theta": 1e5}),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    "mistral": ("Mistral", {"sliding_window": 11, "head_dim": 16}),
    "qwen2": ("Qwen2", {"rope_parameters": {"rope_type": "yarn"} | _STRETCHED} | _LATE_WINDOW),
    "qwen3": ("Qwen3", {"head_dim": 12, "tie_word_embeddings": True, "rms_norm_eps": 1e-3}),
}


@cache
def _backend():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([_TOKENIZER_TEXT] * 2, 380, special_tokens=["<s>", "</s>", "<|turn|>", "<|end|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def save_stock(folder, family="llama3", dtype=torch.float32, template=TEMPLATE, shard="5GB", **changes):
    """Returns the model, in fp32. No weight is left at a value, such as a bias of 0, that would hide its loss."""
    name, settings = FAMILIES[family]
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "max_position_embeddings": 256}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    shape |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = getattr(transformers, f"{name}Config")(**json.loads(json.dumps(shape | settings | changes)))
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    for key, parameter in model.named_parameters():
        parameter.data = torch.randn_like(parameter).mul(0.2).add("norm" in key).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer.from_str(_backend()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    ).save_pretrained(folder)
    return model.float()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
