"""A tiny model, and its oracle: plain torch on the reference attention, one unpadded document at a time."""

import torch
import torch.nn.functional as F

from credal_megatron import reference_attention
from credal_megatron.hf import CredalConfig, CredalForCausalLM

VOCABULARY = 67
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


def randomise(model, seed=0):
    """Weights large enough that every part matters and vacuity varies."""
    generator = torch.Generator().manual_seed(seed)
    for name, x in model.named_parameters():
        x.data = 0.25 * torch.randn(x.shape, generator=generator) + ("norm" in name)
    return model.eval()


def tiny(seed=0, **settings):
    length_exponent = 0.0 if settings.get("evidence_offset") == "none" else 0.5
    defaults = SHAPE | {"evidence_offset": "query", "length_exponent": length_exponent}
    return randomise(CredalForCausalLM(CredalConfig(**defaults | settings)), seed)


def tokens(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def padded(lengths, side="left"):
    """Rows of these lengths, and the batch that holds them."""
    rows = [tokens(n, seed=i) for i, n in enumerate(lengths)]
    return rows, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def readings(output, row=0, columns=slice(None)):
    """What `plain` gives, from one row of a model's output."""
    return output.logits[row, columns], output.vacuity[row, ..., columns], output.log_alpha0[row, ..., columns]


def plain(model, ids):
    """Every position's logits [S,V], and the vacuity and log α₀ [layers, heads, S]."""
    config, weights = model.config, dict(model.named_parameters(remove_duplicate=False))

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt() * weights[f"{name}.weight"]

    def rotate(x):
        half = config.head_dim // 2
        angles = torch.arange(len(ids))[:, None] * config.rope_parameters["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x, found = weights["model.embed_tokens.weight"][ids], []
    for i, kind in enumerate(config.layer_types):
        layer, attention = f"model.layers.{i}.", f"model.layers.{i}.credal_attn."
        h = norm(x, layer + "input_layernorm")
        q, k, v = (
            linear(h, f"{attention}{n}_proj").view(1, len(x), -1, config.head_dim).transpose(1, 2) for n in "qkv"
        )
        if config.qk_norm:
            q, k = norm(q, attention + "q_norm"), norm(k, attention + "k_norm")
        offset = None
        if config.evidence_offset == "head":
            offset = weights[attention + "evidence_offset.bias"][:, None]
        elif config.evidence_offset == "query":
            offset = linear(h, attention + "evidence_offset").T
        window = config.sliding_window if kind == "sliding_attention" else None
        output, *both = reference_attention(
            rotate(q), rotate(k), v, config.causal, offset=offset, window=window, length_exponent=config.length_exponent
        )
        if config.head_gating:
            output = output * (1 - both[0][..., None])
        found.append(torch.cat(both))
        x = x + linear(output[0].transpose(0, 1).flatten(1), attention + "o_proj")
        h = norm(x, layer + "post_attention_layernorm")
        h = F.silu(linear(h, layer + "mlp.gate_proj")) * linear(h, layer + "mlp.up_proj")
        x = x + linear(h, layer + "mlp.down_proj")
    return linear(norm(x, "model.norm"), "score" if "score.weight" in weights else "lm_head"), *torch.stack(found, 1)
