"""What is measured at each token, and the few numbers that a read-out sees of a whole answer or text.

A stored read-out is only weights for these numbers: changing them needs a new calibration format.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

# An answer's features begin with this many from the output probabilities, max probability first. The heads follow.
PROBABILITY_FEATURES = 11
_DECLINING = 9


@dataclass(frozen=True)
class Readings:
    """For each of T tokens, what the model showed at the position that predicted it. On the CPU."""

    tokens: Tensor  # [T]
    log_probability: Tensor  # [T]: of the token itself
    top_log_probability: Tensor  # [T]
    entropy: Tensor  # [T]
    declining: Tensor  # [T]: the probability of a token with which the model begins to decline a question
    vacuity: Tensor  # [T, layers, heads]; no layers for a softmax model

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice | Tensor) -> "Readings":
        return Readings(*(x[part] for x in vars(self).values()))

    def split(self, lengths: Sequence[int]) -> list["Readings"]:
        return [Readings(*part) for part in zip(*(x.split(lengths) for x in vars(self).values()), strict=True)]

    @staticmethod
    def join(parts: Sequence["Readings"]) -> "Readings":
        return Readings(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def max_probability(self) -> float:
        return self.top_log_probability.double().mean().exp().item()

    @property
    def last_layer_vacuity(self) -> float | None:
        return self.vacuity[:, -1].double().mean().item() if self.vacuity.numel() else None


def log_probabilities(logits: Tensor) -> Tensor:
    """[T,V] in fp32, and finite: no NaN reaches a sampler or a file."""
    result = logits.float().log_softmax(-1)
    if not result.amin().isfinite():
        raise FloatingPointError("the model's output is not finite")
    return result


def read(log_probs: Tensor, tokens: Tensor, vacuity: Tensor | None, declining_ids: Sequence[int] = ()) -> Readings:
    """From `log_probs` [T,V], `tokens` [T] and `vacuity` [T,layers,heads]."""
    probs = log_probs.exp()
    declining = probs[:, list(declining_ids)].sum(-1)
    own, entropy = log_probs.gather(1, tokens[:, None])[:, 0], -probs.mul_(log_probs).sum(-1)
    figures = torch.stack([own, log_probs.amax(-1), entropy, declining]).cpu()
    # A copy, since a view would keep the vacuity of the whole batch alive.
    heads = torch.empty(len(tokens), 0, 0) if vacuity is None else vacuity.to("cpu", torch.float32, copy=True)
    return Readings(tokens.cpu(), figures[0], figures[1], figures[2], figures[3], heads)


def answer_features(readings: Readings, declined: bool) -> Tensor:
    """The first token is kept apart from the mean, because it is where the model commits itself."""
    surprise, entropy = -readings.top_log_probability.double(), readings.entropy.double()
    # Sure answers crowd near 0, and a logarithm spreads them out.
    sizes = [surprise.mean(), surprise[0], surprise.max(), surprise.sum(), entropy.mean(), entropy[0], entropy.max()]
    declining = readings.declining[0].double().logit(1e-5)
    others = torch.tensor([len(readings) ** -0.5, declined, declining, declined * declining], dtype=torch.float64)
    evidence = _log_evidence(readings)
    return torch.cat([torch.stack(sizes).add(1e-4).log(), others, evidence[0], evidence.mean(0)])


def with_width(features: Tensor, width: float, trained: bool) -> Tensor:
    """A multiple-choice answer's features. It cannot be declined, so its width takes the place of that probability.

    A width that was trained to find errors also takes the first place, which a read-out falls back on.
    """
    places = [0, _DECLINING] if trained else [_DECLINING]
    return features.index_fill(0, torch.tensor(places), math.log(width + 1e-4))


def width_and_surprise(features: Tensor) -> Tensor:
    """[..., 2] of those features: the logarithms of the width and of the answer's negative log-probability."""
    return features[..., [_DECLINING, 1]]


def select_prompt_features(features: Tensor) -> Tensor:
    """[..., F] of `answer_features` to those of the first token, which do not depend on the rest of the answer."""
    head_count = (features.size(-1) - PROBABILITY_FEATURES) // 2
    return features[..., [1, 5, *range(PROBABILITY_FEATURES, PROBABILITY_FEATURES + head_count)]]


def text_features(readings: Readings) -> Tensor:
    """The tokens' mean log-probability and the top tokens' come first. Last is the share of repeated pairs."""
    figures = torch.stack([readings.log_probability, readings.top_log_probability, readings.entropy], 1)
    means = torch.cat([figures.double(), _log_evidence(readings)], 1).mean(0)
    pairs = list(pairwise(readings.tokens.tolist()))
    return torch.cat([means, means.new_tensor([1 - len(set(pairs)) / len(pairs) if pairs else 0])])


def _log_evidence(readings: Readings) -> Tensor:
    """[T, layers × heads]: the log of each head's mean evidence per key. Beyond the clamp, fp32 holds only noise."""
    return -readings.vacuity.flatten(1).double().clamp(1e-30, 1 - 1e-4).logit()
