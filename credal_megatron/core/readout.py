"""Applying a read-out. Each is plain numbers, so that it can be stored as JSON; `inference` fits them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .features import select_prompt_features

REACH = 5.0  # in standard deviations: a linear fit says nothing about features beyond it


def _tensor(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


@dataclass(frozen=True)
class Logistic:
    """The probability of a label."""

    centre: list[float]
    scale: list[float]
    weights: list[float]
    bias: float

    def __call__(self, features: Tensor) -> Tensor:
        """[..., F] to [...]."""
        standard = standardise(features, _tensor(self.centre), _tensor(self.scale))
        return (standard @ _tensor(self.weights) + self.bias).sigmoid()


def standardise(features: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    return ((features - centre) / scale).clamp(-REACH, REACH)


@dataclass(frozen=True)
class ByLength:
    """Standardises figures of texts. Their usual value and spread both depend on how many tokens they cover."""

    shortest: int
    longest: int
    centre: list[list[float]]  # [3,F]: coefficients of `length_basis`
    log_spread: list[list[float]]  # the same

    def __call__(self, figures: Tensor, lengths: Tensor) -> Tensor:
        basis = length_basis(lengths.clamp(self.shortest, self.longest))
        return (figures - basis @ _tensor(self.centre)) / (basis @ _tensor(self.log_spread)).exp()


def length_basis(lengths: Tensor) -> Tensor:
    n = lengths.double()
    return torch.stack([torch.ones_like(n), n.log(), n.rsqrt()], -1)


@dataclass(frozen=True)
class Distance:
    """The log of a squared Mahalanobis distance from familiar text, up to a constant."""

    standard: ByLength
    directions: list[list[float]]  # [k,F]: in which familiar text varies, each scaled by how much that excuses

    def __call__(self, features: Tensor, lengths: Tensor) -> Tensor:
        z = self.standard(features, lengths)
        return (z.square().sum(-1) - (z @ _tensor(self.directions).T).square().sum(-1)).clamp(min=1e-9).log()


@dataclass(frozen=True)
class OutlierDetector:
    """Whether a prompt is outside the calibration's distribution, by its length or by the model's response to it."""

    distance: Distance  # fitted at a constant length: a fit for each length would excuse unusually short prompts
    max_distance: float
    min_length: int  # in tokens
    max_length: int

    def __call__(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Answer features [..., F] and prompt lengths [...] to a mask [...]."""
        distances = self.distance(select_prompt_features(features), torch.ones_like(lengths))
        return (distances > self.max_distance) | (lengths < self.min_length) | (lengths > self.max_length)


@dataclass(frozen=True)
class Novelty:
    """How unlike familiar text a text is, from 0 to 1: a soft maximum of three signs, in standard deviations.

    Surprising tokens are the surest sign. An unsure model and a large distance count one deviation less, since
    familiar text has long tails in both; the distance finds what is easy to predict and yet odd.
    """

    distance: Distance
    standard: ByLength

    def __call__(self, features: Tensor, lengths: Tensor) -> Tensor:
        """[..., F] and [...] to [...]."""
        signs = self.standard(novelty_signs(features, self.distance(features, lengths)), lengths)
        return ((signs - _tensor([0, 1, 1])).logsumexp(-1) - 3).sigmoid()  # 0.5 at three deviations


def novelty_signs(features: Tensor, distances: Tensor) -> Tensor:
    return torch.stack([-features[..., 0], -features[..., 1], distances], -1)
