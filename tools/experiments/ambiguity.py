"""Whether a classifier is unsure where people disagree.

    python tools/experiments/ambiguity.py --data DIR --out DIR [--development]

--data holds snli/train.jsonl.gz and chaosnli/snli.jsonl.gz. A fifth of the first's premises is kept from training,
and calibrates the model that is left in OUT/export. The second's rows have the entropy of 100 votes, on which nothing
is fitted: its even rows are for choosing settings, with --development, and its odd rows are reported. Any other flag
goes to `credal finetune`.
"""

import zlib

import numpy as np
from common import CONFIGS, calibrated, credal, evaluated, exported, parser_for, read_rows, shown, write_rows
from scipy.stats import spearmanr

from credal_megatron.inference.bootstrap import Bootstrap
from credal_megatron.training.hardware import get_native_precision

CLASSES = {"e": "entailment", "n": "neutral", "c": "contradiction"}


def spearman(score: np.ndarray, votes: np.ndarray) -> float:
    return spearmanr(score, votes).statistic


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--development", action="store_true")
    options, flags = parser.parse_known_args()

    out, parts = options.out, ([], [])
    for row in read_rows(options.data / "snli/train.jsonl.gz"):
        parts[zlib.crc32(row["premise"].encode()) % 5 == 0].append(row)
    if not (training := out / "train.jsonl").exists():
        write_rows(training, parts[0])
    credal("finetune", "--config", CONFIGS / "snli.yaml", "--run.dir", out / "run", "--data.train", training, *flags)
    export = exported(out / "run", out / "export")
    calibrated(export, write_rows(out / "calibration.jsonl", parts[1]), f"--dtype={get_native_precision()}")

    name = "development" if options.development else "test"
    voted = read_rows(options.data / "chaosnli/snli.jsonl.gz")[not options.development :: 2]
    pairs = [row["example"] | {"label": CLASSES[row["majority_label"]]} for row in voted]
    report, lines = evaluated(export, write_rows(out / f"{name}.jsonl", pairs), out / name)
    scores = {key: np.array([line[key] for line in lines]) for key in ("entropy", "uncertainty", "vacuity")}
    votes, estimate = np.array([row["entropy"] for row in voted]), Bootstrap(np.array([x["group"] for x in lines]), 0)
    print(f"{len(lines):,} rows, accuracy {shown(report['quality']['accuracy'])}")
    print("Spearman's correlation with the voters' entropy; its lead over softmax entropy")
    for key, score in scores.items():
        lead = estimate(lambda x, rival, y: spearman(x, y) - spearman(rival, y), score, scores["entropy"], votes)
        print(f"  {key:12}", shown(estimate(spearman, score, votes)), shown(lead))


if __name__ == "__main__":
    main()
