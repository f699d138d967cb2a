"""A small credal model beside its softmax twin, with the same seeds and data: both validation curves.

    python tools/experiments/twin.py --data DIR --out DIR [--seeds 0 1 2] [--offsets none head query]

--data holds wikipedia_train.jsonl.gz and wikipedia_val.jsonl.gz, with a `text` field. Finished runs are
kept and unfinished ones resumed. The first credal model is left in OUT/export, calibrated on wikipedia_val.
Any other flag goes to `credal pretrain`.
"""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from common import CONFIGS, calibrated, credal, exported, parser_for, validation_losses
from matplotlib.figure import Figure

CONFIG = CONFIGS / "small.yaml"
type Curve = dict[int, float]


def train(model: str, seed: int, options: argparse.Namespace, flags: list[str]) -> Curve:
    run = options.out / f"{model}-{seed}"
    settings = {
        "config": CONFIG,
        "run.dir": run,
        "run.seed": seed,
        "objective.vacuity": "none",
        "data.train": options.data / "wikipedia_train.jsonl.gz",
        "data.validation": options.data / "wikipedia_val.jsonl.gz",
        "model.attention" if model == "softmax" else "model.evidence_offset": model,
    }
    arguments = [f"--{key}={value}" for key, value in settings.items()]
    credal("pretrain", *arguments, *flags)
    return validation_losses(run)


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps = list(curves["softmax"][0])
    for model, seeds in curves.items():
        label = model if model == "softmax" else f"credal, offset {model}"
        (line,) = losses.plot(steps, [statistics.mean(curve[step] for curve in seeds) for step in steps], label=label)
        for curve, twin in zip(seeds, curves["softmax"], strict=True):
            gaps.plot(steps, [100 * (curve[step] / twin[step] - 1) for step in steps], color=line.get_color(), lw=1)
    losses.set(xlabel="step", ylabel="validation loss, mean of seeds")
    gaps.set(xlabel="step", ylabel="% above the twin, each seed")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--offsets", nargs="+", choices=["none", "head", "query"], default=["head"])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options, flags = parser.parse_known_args()

    models = ["softmax", *options.offsets]
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {key: pool.submit(train, *key, options, flags) for key in product(models, options.seeds)}
    curves = {model: [runs[model, seed].result() for seed in options.seeds] for model in models}
    (options.out / "curves.json").write_text(json.dumps(curves))
    plot(curves, options.out / "curves.png")
    export = exported(options.out / f"{options.offsets[0]}-{options.seeds[0]}", options.out / "export")
    calibrated(export, options.data / "wikipedia_val.jsonl.gz")

    final = {model: [curve[max(curve)] for curve in seeds] for model, seeds in curves.items()}
    for model, losses in final.items():
        gap = statistics.mean(losses) / statistics.mean(final["softmax"]) - 1
        print(f"{model:8} {'  '.join(f'{loss:.4f}' for loss in losses)}  {gap:+.2%}")


if __name__ == "__main__":
    main()
