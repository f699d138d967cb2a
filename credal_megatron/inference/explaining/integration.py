"""Integrating a function's gradient along the line from a reference to an input.

Every evaluation gives the function's value too, so each piece between two points has an exact integral to be
held to. The values only judge the result: no attribution is ever adjusted to fit them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from .settings import MOST_DIFFERENCE

type Function = Callable[[Tensor], Tensor]  # from embeddings [B,T,H] to [B]

FIRST_POINTS = 17
# A quantity that hardly moves would meet any absolute tolerance, so the error is also held to this share of its moves.
MOST_RELATIVE_ERROR = 0.02


@dataclass(frozen=True)
class Integral:
    attributions: Tensor  # [T,H]
    coarse: Tensor  # the same from half of the points
    start: float  # the function at the reference
    end: float  # and at the input
    error: float  # the pieces' errors, added without their signs; the residual cannot exceed it
    allowed: float  # the most that the error may be
    evaluations: int

    @property
    def residual(self) -> float:
        return abs(self.attributions.double().sum().item() - (self.end - self.start))

    @property
    def difference(self) -> float:
        """Between the two resolutions, relative to the larger."""
        size = max(self.attributions.norm().item(), self.coarse.norm().item())
        return (self.attributions - self.coarse).norm().item() / size if size else 0.0

    @property
    def converged(self) -> bool:
        return self.error <= self.allowed and self.difference <= MOST_DIFFERENCE


class Line:
    """The points reference + t^power × (input − reference) that have been evaluated, in order of t.

    A power above 1 crowds them near the reference. That changes the variable of integration, and not the integral.
    """

    def __init__(self, function: Function, reference: Tensor, input: Tensor, at_once: int, power: int = 1) -> None:
        self._function, self._reference, self._input = function, reference, input
        self._at_once, self._power = at_once, power
        self.places, self.values, self.slopes = np.empty(0), np.empty(0), np.empty(0)
        self._terms: list[Tensor] = []  # each slope before it is summed, [T,H] on the CPU

    def add(self, places: np.ndarray) -> None:
        batches = [self._evaluate(part) for part in torch.from_numpy(places).split(self._at_once)]
        values, terms = map(torch.cat, zip(*batches, strict=True))
        order = np.append(self.places, places).argsort()
        self.places = np.append(self.places, places)[order]
        self.values = np.append(self.values, values.numpy())[order]
        self.slopes = np.append(self.slopes, terms.sum((1, 2), dtype=torch.float64).numpy())[order]
        known = [*self._terms, *terms]
        self._terms = [known[i] for i in order]

    def weighted(self, weights: np.ndarray) -> Tensor:
        """The attributions by a rule with these weights for the points."""
        total = torch.zeros_like(self._terms[0], dtype=torch.float64)
        for weight, term in zip(weights, self._terms, strict=True):
            if weight:
                total.add_(term, alpha=weight)
        return total

    def errors(self) -> np.ndarray:
        """For each piece, the spline's integral less the exact one."""
        return np.diff(CubicSpline(self.places, self.slopes).antiderivative()(self.places) - self.values)

    def roughness(self) -> np.ndarray:
        """For each piece, how much its ends' terms bend. Their sum can be smooth while they are not."""
        widths, bends = np.diff(self.places), np.zeros(len(self.places))
        for i in range(1, len(widths)):
            between = self._terms[i - 1].lerp(self._terms[i + 1], widths[i - 1] / (widths[i - 1] + widths[i]))
            bends[i] = (self._terms[i] - between).norm().item()
        return widths * (bends[:-1] + bends[1:])

    def allowed(self, tolerance: float) -> float:
        rounding = 1e-6 + 1e-4 * np.abs(self.values).max()
        return min(tolerance, float(MOST_RELATIVE_ERROR * np.abs(np.diff(self.values)).sum() + rounding))

    def integral(self, fine: np.ndarray, coarse: np.ndarray, tolerance: float) -> Integral:
        attributions, errors = self.weighted(fine), self.errors()
        start, end = self.values[[0, -1]].tolist()
        # Nothing, if the weights are the spline's. Another rule also answers for how far it is from that one.
        apart = abs(attributions.sum().item() - (end - start) - errors.sum())
        error = float(np.abs(errors).sum() + apart)
        return Integral(attributions, self.weighted(coarse), start, end, error, self.allowed(tolerance), len(fine))

    def _evaluate(self, places: Tensor) -> tuple[Tensor, Tensor]:
        t = places.to(self._input)[:, None, None]
        with torch.enable_grad():
            points = self._reference.lerp(self._input, t**self._power).requires_grad_()
            values = self._function(points)
            (gradients,) = torch.autograd.grad(values.sum(), points)
        if not values.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        terms = gradients * (self._input - self._reference) * self._power * t ** (self._power - 1)
        # Norms can overflow the gradient at an embedding of zero. If what is dropped matters, its piece misses.
        return values.detach().double().cpu(), terms.nan_to_num(0, 0, 0).cpu()


def refine(line: Line, tolerance: float, budget: int) -> Integral:
    """Integrated Gradients. The worst pieces are halved until both checks pass, or `budget` points are spent."""
    line.add(np.linspace(0, 1, min(FIRST_POINTS, budget)))
    while True:
        faults, allowed = np.abs(line.errors()), line.allowed(tolerance)
        if faults.sum() <= allowed:
            if (integral := _by_spline(line, tolerance)).converged:
                return integral
            faults, allowed = line.roughness(), 0
        middles = _middles(line.places, faults, allowed)[: budget - len(line.places)]
        if not len(middles):
            return _by_spline(line, tolerance)
        line.add(middles)


def sample(line: Line, tolerance: float, budget: int, rng: np.random.Generator) -> Integral:
    """Expected Gradients: the mean over random points. The two ends are evaluated only for the checks."""
    draws = rng.random(budget - 2)
    line.add(np.append(draws, [0, 1]))
    fine, coarse = (np.isin(line.places, part) / len(part) for part in (draws, draws[::2]))
    return line.integral(fine, coarse, tolerance)


def _middles(places: np.ndarray, faults: np.ndarray, allowed: float) -> np.ndarray:
    """Of the worst pieces, worst first: those that hold half of the fault, or fewer if that would be enough."""
    faults = np.where(np.diff(places) > 1e-6, faults, 0)  # fp32 cannot place points closer, as at a jump
    worst = np.argsort(-faults, kind="stable")
    left = faults[worst][::-1].cumsum()[::-1]
    chosen = worst[left > max(left[0] / 2, allowed if left[0] > allowed else np.inf)]
    return (places[chosen] + places[chosen + 1]) / 2


def _by_spline(line: Line, tolerance: float) -> Integral:
    count = len(line.places)
    half = np.union1d(np.arange(0, count, 2), [count - 1])
    coarse = np.zeros(count)
    coarse[half] = _weights(line.places[half])
    return line.integral(_weights(line.places), coarse, tolerance)


def _weights(places: np.ndarray) -> np.ndarray:
    """A spline is linear in its data, so one weight for each point serves every coordinate."""
    return CubicSpline(places, np.eye(len(places))).integrate(0, 1)
