"""A whole credal model beside its softmax twin, on one device: a training step and a forward pass.

    python tools/benchmarks/model.py --config configs/1b.yaml --train.global_batch_size 8 [--json]

It takes the settings of `credal pretrain` and runs that command's own engine, with α₀ statistics on, on the first
batch of `data.train`, or else on random tokens with one document in each sample. A third contender adds pretraining's
default losses on vacuity. They take turns, `train.steps` times. Each ratio is a median, followed by its 95% interval.
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from engine import report, start

from credal_megatron.config import ObjectiveConfig
from credal_megatron.data.corpus import load_corpus
from credal_megatron.quiet import quiet_libraries
from credal_megatron.sizes import flops_per_token
from credal_megatron.training import hardware

with quiet_libraries():
    from credal_megatron.scaling.profiling.steps import WARM_UP_STEPS, Step, softmax_twin, take_turns


def ratio(times: list[float], others: list[float]) -> list[float]:
    """The number of rounds below the true median is binomial, with a standard deviation of √n / 2."""
    ratios = sorted(a / b for a, b in zip(times, others, strict=True))
    outside = max(int(len(ratios) / 2 - len(ratios) ** 0.5), 0)
    return [round(x, 3) for x in (statistics.median(ratios), ratios[outside], ratios[-1 - outside])]


def main() -> None:
    request, config, job = start("model.py", sys.argv[1:])
    with tempfile.TemporaryDirectory() as cache_directory:
        corpus = load_corpus(config.data, config.model.vocab_size, Path(cache_directory)) if config.data.train else None
        build_step = partial(Step, device=job.device, corpus=corpus)
        credal, twin = build_step(config), build_step(softmax_twin(config))
        defaults = ObjectiveConfig().with_default(pretrains_credal=True)
        with_losses = build_step(replace(config, objective=defaults), engine=credal.engine)

    figures = {}
    for name, training, steps in (("training", True, [twin, credal, with_losses]), ("forward", False, [twin, credal])):
        turns = [partial(step, training) for step in steps]
        take_turns(turns, WARM_UP_STEPS)
        softmax, ours, *more = take_turns(turns, config.train.steps)
        figures[f"{name}_tokens_per_second"] = round(credal.tokens / statistics.median(ours))
        figures[f"{name}_over_softmax"] = ratio(ours, softmax)
        if more:
            figures["vacuity_losses_over_none"] = ratio(more[0], ours)
    flops = flops_per_token(config.model, credal.keys_seen)
    figures["mfu"] = round(figures["training_tokens_per_second"] * flops / hardware.peak_flops(config, job.device), 3)
    job.finish()
    report(request, figures)


if __name__ == "__main__":
    main()
