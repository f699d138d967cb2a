"""The training engine's own step, on one batch and with no run directory."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ...checkpoint.initial import initialise
from ...config import Config, DataConfig, replace_settings
from ...data.corpus import Corpus
from ...data.sampling import plan_samples
from ...data.tokens import TokenFile, write_tokens
from ...errors import RunError
from ...training.batches import Batches
from ...training.passes import Passes
from ...training.zero import ZeroEngine

WARM_UP_STEPS = 2  # the first compiles kernels, and shows ZeRO-3 the order of the weights
_LEARNING_RATE = 1e-5


class Step:
    def __init__(
        self, config: Config, device: torch.device, engine: ZeroEngine | None = None, corpus: Corpus | None = None
    ) -> None:
        """Megatron's groups must exist. `engine` is another step's, of the same model and layout.

        The batch is the first of `corpus`, or else random tokens.
        """
        if engine is None:
            engine = ZeroEngine(config)
            initialise(engine.shards, config.model, config.run.seed)
            engine.restore(0)
        self.engine, self._device = engine, device
        config = replace(config, data=DataConfig(holdout=0))
        with tempfile.TemporaryDirectory() as folder:
            source = Batches(plan_samples(corpus or _random_corpus(config, Path(folder)), config), config)
            with closing(source.training(0)) as batches:  # type: ignore[type-var]
                self._batches = next(batches)
        self._passes = Passes(engine, config, source.length, device)
        self.tokens, self.keys_seen = 0, 0.0

    def __call__(self, training: bool = True) -> float:
        """The seconds that it took."""
        start = time.perf_counter()
        outcome = self._passes.run(self._batches, training)
        if outcome is None:
            raise RunError("no token of the batch has a label: raise train.seq_length")
        self.tokens, self.keys_seen = outcome.tokens, outcome.keys_seen
        if training and self.engine.step(_LEARNING_RATE) is None:  # a skipped step would be timed as a fast one
            raise RunError("the gradient is not finite on random tokens: lower model.init_std")
        wait_for(self._device)
        return time.perf_counter() - start


def softmax_twin(config: Config) -> Config:
    return replace_settings(
        config, {"model.attention": "softmax", "model.head_gating": False, "objective.vacuity": "none"}
    )


def take_turns(steps: Sequence[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Each one's times. The order reverses every round, so that a drift in speed meets them all alike."""
    times: list[list[float]] = [[] for _ in steps]
    for number in range(rounds):
        for step, own in list(zip(steps, times, strict=True))[:: 1 if number % 2 else -1]:
            own.append(step())
    return times


def median_ratio(times: list[float], others: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _random_corpus(config: Config, folder: Path) -> Corpus:
    """One long document, so that every sample has the most attention that its length allows."""
    size, tokens = config.model.vocab_size, config.train.global_batch_size * config.train.seq_length + 1
    assert size is not None
    ids = np.random.default_rng(0).integers(size, size=tokens)
    write_tokens(folder / "random", [(ids, np.array([tokens]))], size)
    return Corpus([TokenFile(folder / "random")], [], None, size)
