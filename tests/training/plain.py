"""The oracle for training: one process, plain torch, the reference attention, and one document at a time."""

import math
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F

from credal_megatron import reference_attention
from credal_megatron.checkpoint.blocks import WEIGHT, Placement, Shard
from credal_megatron.checkpoint.initial import initialise
from credal_megatron.data.choice_examples import shuffle_options
from credal_megatron.data.corpus import load_corpus
from credal_megatron.data.sampling import plan_samples
from tests.core import brute

EMBEDDING = "embedding.word_embeddings.weight"


def initial_weights(config):
    m = config.model
    width, size = m.hidden_size, m.head_dim
    layer = {
        "input_layernorm.weight": ((width,), 1),
        "self_attention.linear_qkv.weight": (((m.heads + 2 * m.kv_heads) * size, width), 1),
        "self_attention.linear_proj.weight": ((width, m.heads * size), width),
        "pre_mlp_layernorm.weight": ((width,), 1),
        "mlp.linear_fc1.weight": ((2 * m.ffn_size, width), 2),
        "mlp.linear_fc2.weight": ((width, m.ffn_size), width),
    }
    if m.qkv_bias:
        layer["self_attention.linear_qkv.bias"] = ((m.heads + 2 * m.kv_heads) * size,), 1
    if m.qk_norm:
        layer |= {f"self_attention.{x}_layernorm.weight": ((size,), 1) for x in "qk"}
    if m.offset != "none":
        layer["self_attention.evidence_offset.bias"] = (m.heads,), 1
    if m.offset == "query":
        layer["self_attention.evidence_offset.weight"] = (m.heads, width), 1
    shapes = {f"decoder.layers.{i}.{name}": shape for i in range(m.layers) for name, shape in layer.items()}
    shapes |= {EMBEDDING: ((m.vocab_size, width), 1), "decoder.final_layernorm.weight": ((width,), 1)}
    features = 1 + width + m.layers * m.heads * (m.attention == "credal")
    heads = {
        "random_set": {"score": (features,), "doubt": (features + 2,)},
        "softmax": {"score": (features,)},
        "published": {"weight": (392, width), "bias": (392,)},
    }
    shapes |= {f"choice_head.{name}": (shape, 1) for name, shape in heads.get(m.choice_head, {}).items()}
    if m.classes or not (m.tie_embeddings or m.choice_head == "published"):
        shapes["output_layer.weight"] = (len(m.classes or range(m.vocab_size)), width), 1
    weights = {name: torch.empty(shape) for name, (shape, _) in shapes.items()}
    places = [
        Placement(name, shape, rows, 0, math.prod(shape) // rows, False, False)
        for name, (shape, rows) in shapes.items()
    ]
    initialise([Shard(place, 0, {WEIGHT: weights[place.name].view(-1)}) for place in places], m, config.run.seed)
    return weights


def forward(weights, m, tokens):
    """One document's logits [S,V], and its vacuity and log α₀ [layers, heads, S]."""
    hidden, *readings = states(weights, m, tokens)
    return hidden @ weights.get("output_layer.weight", weights[EMBEDDING]).T, *readings


def states(weights, m, tokens):
    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + m.norm_eps).rsqrt() * weights[name]

    def rotate(x):
        if i in (m.unrotated_layers or []):
            return x
        half = m.head_dim // 2
        angles = torch.arange(len(tokens))[:, None] * m.rope_theta ** (-torch.arange(half) / half)
        angles /= (m.rope_scaling or {"factor": 1})["factor"]  # only linear scaling
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x, readings = weights[EMBEDDING][tokens], []
    for i in range(m.layers):
        layer, attention = f"decoder.layers.{i}.", f"decoder.layers.{i}.self_attention."
        h = norm(x, layer + "input_layernorm.weight")
        mixed = h @ weights[attention + "linear_qkv.weight"].T + weights.get(attention + "linear_qkv.bias", 0)
        groups = mixed.view(len(x), m.kv_heads, -1, m.head_dim)
        q, k, v = (
            y.transpose(0, 1)[None] for y in (groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1])
        )
        if m.qk_norm:
            q, k = norm(q, attention + "q_layernorm.weight"), norm(k, attention + "k_layernorm.weight")
        window = m.window if m.window_layers is None or i in m.window_layers else None
        offset = torch.zeros(m.heads, 1)
        if m.offset != "none":
            offset = weights[attention + "evidence_offset.bias"][:, None]
        if m.offset == "query":
            offset = offset + weights[attention + "evidence_offset.weight"] @ h.T
        if m.offset != "none":
            key_counts = torch.arange(1, len(x) + 1).clamp(max=window or len(x)) if m.causal else torch.tensor(len(x))
            offset = offset + m.length_exponent * key_counts.log()
        output, vacuity, log_alpha0 = reference_attention(
            rotate(q), rotate(k), v, m.causal, offset=offset, window=window
        )
        if m.attention == "softmax":
            output = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=m.causal, enable_gqa=True)
        if m.head_gating:
            output = output * (1 - vacuity[..., None])
        readings.append(torch.cat([vacuity, log_alpha0]))
        x = x + output[0].transpose(0, 1).flatten(1) @ weights[attention + "linear_proj.weight"].T
        gate, value = (norm(x, layer + "pre_mlp_layernorm.weight") @ weights[layer + "mlp.linear_fc1.weight"].T).chunk(
            2, -1
        )
        x = x + (F.silu(gate) * value) @ weights[layer + "mlp.linear_fc2.weight"].T
    return norm(x, "decoder.final_layernorm.weight"), *torch.stack(readings, 1)


def evaluate(weights, config, samples):
    """The mean loss, the mean loss on vacuity, the labelled tokens' vacuity and log α₀, and the corrupted tokens."""
    losses, vacuities, log_alpha0s, corrupted = [], [], [], []
    for sample in samples:
        ids, begins = sample.file.read(sample.start, sample.stop)
        if sample.corruption and len(tail := sample.corruption.tail(ids[:-1])):
            ids = ids[: -len(tail)]
            corrupted.append(forward(weights, config.model, torch.from_numpy(tail))[1])
        for start, stop in pairwise([0, *begins[begins < len(ids)], len(ids)]):
            document = torch.from_numpy(ids[start:stop])
            if len(document) > 1:
                logits, vacuity, log_alpha0 = forward(weights, config.model, document[:-1])
                losses.append(F.cross_entropy(logits, document[1:], reduction="none"))
                vacuities.append(vacuity)
                log_alpha0s.append(log_alpha0)
    loss, vacuity = torch.cat(losses), torch.cat(vacuities, -1)
    unfamiliar = torch.cat([vacuity[..., :0], *corrupted], -1)[-1].mean(0)
    extra = vacuity_losses(config, loss, vacuity, vacuity[-1].mean(0), unfamiliar)
    return loss.mean(), extra, vacuity.detach(), torch.cat(log_alpha0s, -1).detach(), sum(x.size(-1) for x in corrupted)


def evaluate_classes(weights, config, samples):
    """As `evaluate`, for a classifier, and then the accuracy."""
    logits, labels, vacuities, log_alpha0s, judged = [], [], [], [], ([], [])
    for sample in samples:
        for example in sample.examples:
            ids, taught = sample.file.read(example)
            found, vacuity, log_alpha0 = forward(weights, config.model, torch.from_numpy(ids[:-1]))
            judged[not taught[-1]].append(vacuity[-1].mean(0))
            if taught[-1]:
                logits.append(found[-1])
                labels.append(ids[-1])
                vacuities.append(vacuity[..., -1])
                log_alpha0s.append(log_alpha0[..., -1])
    logits, labels, vacuity = torch.stack(logits), torch.tensor(labels), torch.stack(vacuities, -1)
    familiar, unfamiliar = (torch.cat([torch.empty(0), *x]) for x in judged)
    loss = F.cross_entropy(logits, labels, reduction="none")
    extra = vacuity_losses(config, loss, vacuity, familiar, unfamiliar)
    others, accuracy = len(familiar) + len(unfamiliar) - len(labels), (logits.argmax(1) == labels).double().mean()
    return loss.mean(), extra, vacuity.detach(), torch.stack(log_alpha0s, -1).detach(), others, accuracy.item()


def choose(weights, m, ids, spans, answer):
    """As `brute.published`. Each option is a document of its own, with a copy of the stem."""
    head = {name.removeprefix("choice_head."): x for name, x in weights.items()}
    if m.choice_head == "published":
        return brute.published(head, states(weights, m, ids)[0][-1], len(spans), answer)
    options, stem = [], spans[0][0]
    for start, stop in spans:
        hidden, vacuity, _ = states(weights, m, torch.cat([ids[:stem], ids[start:stop]]))
        logits = hidden[stem - 1 : -1] @ weights.get("output_layer.weight", weights[EMBEDDING]).T
        heads = vacuity.flatten(0, 1).T[stem:, : None if m.attention == "credal" else 0]
        options.append((hidden[stem:], heads, -F.cross_entropy(logits, ids[start:stop], reduction="none")))
    return brute.by_options(head, options, answer)


def evaluate_choices(weights, config, samples):
    """The two losses as `evaluate` gives them, no vacuity, and then the figures of metrics.jsonl."""
    losses, figures = [], []
    for sample in samples:
        for example in sample.examples:
            ids, spans, answer = shuffle_options(sample.file, example, sample.epoch)
            found, *own, repaired = choose(weights, config.model, torch.from_numpy(ids), spans, answer)
            chosen = found[2].argmax()
            losses.append(torch.stack(own))
            figures.append([chosen == answer, found[3, chosen].item(), repaired])
    means = dict(zip(("accuracy", "width", "repaired"), torch.tensor(figures).mean(0).tolist(), strict=True))
    return *torch.stack(losses).mean(0), torch.empty(0), torch.empty(0), 0, means


def vacuity_losses(config, loss, vacuity, familiar, unfamiliar):
    uncertainty = vacuity.mean((0, 1))
    extra = {
        "contrast": verdict_loss(familiar, unfamiliar),
        "wrong_token": F.binary_cross_entropy_with_logits(vacuity[-1].mean(0).logit() + 6, 1 - (-loss.detach()).exp()),
        "evidence": uncertainty.mean(),
        "error": F.binary_cross_entropy(uncertainty, 1 - (-loss.detach()).exp()),
    }
    return sum((extra[term] for term in config.objective.terms), torch.zeros(()))


def verdict_loss(familiar, unfamiliar):
    """From the last layer's mean vacuity at each kind of token."""
    kinds = [(x, torch.full_like(x, target)) for target, x in enumerate([familiar, unfamiliar]) if len(x)]
    return 0.3 * sum(F.binary_cross_entropy_with_logits(x.logit() + 3, target) for x, target in kinds) / 2


def train(config, frozen=(), samples=None, evaluate=evaluate):
    """Each step's figures, the validation loss, and the final weights and first moments.

    A weight is frozen if its name holds any of the texts in `frozen`.
    """
    t = config.train
    samples = samples or plan_samples(load_corpus(config.data, config.model.vocab_size, Path("unused")), config)
    weights = {
        name: x.requires_grad_(not any(text in name for text in frozen)) for name, x in initial_weights(config).items()
    }
    offsets = [x for name, x in weights.items() if name.endswith("offset.bias")]
    quick = {name: weights[name] for name in ("choice_head.score", "choice_head.doubt") if name in weights}
    vectors = [x for name, x in weights.items() if x.ndim == 1 and "offset" not in name and name not in quick]
    groups = [
        {"params": list(quick.values()), "weight_decay": 0, "lr": t.head_lr},
        {"params": offsets, "weight_decay": 0, "lr": t.offset_lr or t.lr},
        {"params": [x for x in weights.values() if x.ndim == 2], "weight_decay": t.weight_decay},
        {"params": vectors, "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, t.lr, (t.adam_beta1, t.adam_beta2), t.adam_eps)
    assert t.warmup_steps == 1
    cosine = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda i: t.min_lr_ratio + (1 - t.min_lr_ratio) * math.cos(math.pi / 2 * i / (t.steps - 1)) ** 2
    )
    steps = []
    for step in range(t.steps):
        batch = [samples.train[step * t.global_batch_size + i] for i in range(t.global_batch_size)]
        loss, extra, vacuity, log_alpha0, corrupted, *_ = evaluate(weights, config, batch)
        adam.zero_grad()
        (loss + (1 if config.model.choice_head else config.objective.strength) * extra).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), t.clip)
        adam.step()
        cosine.step()
        figures = {"loss": loss.item(), "vacuity_loss": extra.item(), "grad_norm": norm.item()}
        steps.append(
            figures | {"tokens": vacuity.size(-1) + corrupted, "vacuities": vacuity, "log_alpha0s": log_alpha0}
        )
    validation_loss = evaluate(weights, config, samples.validation)[0].item()
    moments = {name: adam.state[x]["exp_avg"] for name, x in weights.items() if x.requires_grad}
    return steps, validation_loss, {name: x.detach() for name, x in weights.items()}, moments
