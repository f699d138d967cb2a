"""Train a multiple-choice model with each head, calibrate it on dev rows, and compare the heads on test rows.

    python tools/experiments/choices.py --data DIR --out DIR [--config configs/medqa.yaml]

--data holds train, dev and test files, such as train.jsonl.gz. Whatever is finished is kept, and an unfinished run is
resumed. The default head's model is left in OUT/export. Any other flag goes to `credal finetune`.
"""

from pathlib import Path

import numpy as np
from common import CONFIGS, calibrated, credal, evaluated, parser_for, shown

from credal_megatron.inference.bootstrap import Bootstrap

CONFIG = CONFIGS / "arc_easy.yaml"
HEADS = ("random_set", "softmax", "published")
SCORES = {"max_probability": "low probability", "width": "width", "together": "the two together"}


def evaluate(export: Path, data: Path, out: Path) -> dict:
    report, lines = evaluated(export, data, out)
    return report | {"right": np.array([not x["wrong"] for x in lines])}


def print_table(reports: dict[str, dict]) -> None:
    rows = {"rows": [f"{x['rows']:,}" for x in reports.values()]}
    for name in ("accuracy", "repaired", "rescaled", "width"):
        rows[name] = [shown(x["quality"][name]) for x in reports.values()]
    for figure, title, sign in (("auroc", "AUROC of", ""), ("auroc_gain", "gain of", "+")):
        for score, name in list(SCORES.items())[bool(sign) :]:
            rows[f"{title} {name}"] = [shown(x["errors"].get(score, {}).get(figure), sign) for x in reports.values()]
    print(f"| | {' | '.join(reports)} |\n|{'---|' * (len(reports) + 1)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    if {"random_set", "softmax"} <= reports.keys():
        gaps = reports["random_set"]["right"].astype(float) - reports["softmax"]["right"]
        print(f"\nAccuracy of random_set less softmax: {shown(Bootstrap(np.arange(len(gaps)), 0)(np.mean, gaps), '+')}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS)
    parser.add_argument("--risk", type=float, default=0.2, help="to calibrate for, if the dev rows support it")
    parser.add_argument("--dtype", help="to calibrate and evaluate in")
    parser.add_argument("--other", type=Path, help="questions from elsewhere, to test the default head's model on too")
    options, flags = parser.parse_known_args()
    files = {name: min(options.data.glob(f"{name}.*"), default=None) for name in ("train", "dev", "test")}
    if missing := [name for name, file in files.items() if file is None]:
        parser.error(f"{options.data} has no {missing[0]} file")

    reports = {}
    for head in options.heads:
        run, export = options.out / head, options.out / ("export" if head == HEADS[0] else f"{head}-export")
        if not (export / "config.json").exists():
            own = ["--run.dir", run, "--data.train", files["train"], "--model.choice_head", head]
            credal("finetune", "--config", options.config, *own, *flags)
            credal("export", run, "--out", export)
        dtype = ["--dtype", options.dtype] if options.dtype else []
        calibrated(export, files["dev"], *dtype, risk=options.risk if head == HEADS[0] else None)
        reports[head] = evaluate(export, files["test"], options.out / f"{head}-test")
    if options.other:
        out = options.out / f"other-{options.other.parent.name}-{options.other.name.partition('.')[0]}"
        reports["random_set on --other"] = evaluate(options.out / "export", options.other, out)
    print_table(reports)


if __name__ == "__main__":
    main()
