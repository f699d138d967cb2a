"""Fine-tune on questions of which half have no answer, and see whether the model knows which.

    python tools/experiments/squad2.py --data DIR --out DIR [--twins] [--transfer FILE]

--data holds train_extra, calibration and test, each .jsonl.gz with SQuAD 2.0's fields and articles of its own. The
calibrated model is left in OUT/export, and finished work is kept. --twins also trains two softmax models, which more
than doubles the time: one on the same rows, and one on those that have an answer. --transfer names rows with Dolly's
fields, on which the read-out is tried as it is. Any other flag goes to `credal finetune`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from common import CONFIGS, calibrated, credal, evaluated, exported, parser_for, read_rows, shown, write_rows
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.preprocessing import StandardScaler

from credal_megatron.data.tasks import read_tasks
from credal_megatron.hf.batching import batches
from credal_megatron.hf.prefill import family_lengths, start
from credal_megatron.inference import load, metrics
from credal_megatron.inference.bootstrap import Bootstrap
from credal_megatron.inference.options import BATCH_SIZE
from credal_megatron.training.hardware import get_native_precision

ANSWERING = ["--max-new-tokens=12", f"--dtype={get_native_precision()}"]
TWIN = ["--model.attention=softmax", "--objective.vacuity=none"]
ONCE = ["--train.epochs=1"]  # the plain twin has only to learn the form of an answer
COVERAGE = np.array([30])  # percent
PROBED_LAYERS = [18, 21, 24, 27, 30]


def train(name: str, data: Path, options: argparse.Namespace, flags: list[str]) -> Path:
    run = options.out / name
    credal("finetune", "--config", CONFIGS / "squad2.yaml", "--run.dir", run, "--data.train", data, *flags)
    return exported(run, options.out / ("export" if name == "credal" else f"{name}-export"))


def has_no_answer(rows: list[dict]) -> np.ndarray:
    return np.array([not row["answers"]["text"] for row in rows])


def hidden_states(export: Path, data: Path) -> np.ndarray:
    """[layers, rows, width], at each prompt's last token."""
    kept = export.with_name(f"{export.name}-{data.name.partition('.')[0]}.npy")
    if not kept.exists():
        model, found = load(export, dtype=get_native_precision()), {}
        prompts = dict(enumerate(model.export.encode(task).ids for task in read_tasks(str(data), answers=False)))
        with torch.inference_mode():
            for rows in batches(family_lengths(prompts), BATCH_SIZE):
                begun = start(model.network, {row: prompts[row] for row in rows})
                states = model.network.model(*begun, output_hidden_states=True).hidden_states
                found |= zip(rows, torch.stack([states[i][:, -1] for i in PROBED_LAYERS], 1), strict=True)
        np.save(kept, torch.stack([found[row] for row in prompts], 1).float().cpu().numpy())
    return np.load(kept)


def probe(export: Path, calibration: Path, test: Path) -> np.ndarray:
    """A logistic regression, with the layer and penalty that do best on held-out passages of `calibration`."""
    rows, fits = read_rows(calibration), []
    for own, other in zip(hidden_states(export, calibration), hidden_states(export, test), strict=True):
        scaler, penalties = StandardScaler().fit(own), {"C": [1e-4, 1e-3, 1e-2, 1e-1]}
        search = GridSearchCV(LogisticRegression(max_iter=1000), penalties, scoring="roc_auc", cv=GroupKFold())
        search.fit(scaler.transform(own), has_no_answer(rows), groups=[row["context"] for row in rows])
        fits.append((search.best_score_, search.decision_function(scaler.transform(other))))
    return max(fits, key=lambda fit: fit[0])[1]


def compare(scores: dict[str, np.ndarray], rows: list[dict]) -> None:
    """Each score beside the first, on the same draws of passages."""
    estimate, labels = Bootstrap(np.array([row["context"] for row in rows]), 0), has_no_answer(rows)

    def answered(score: np.ndarray, labels: np.ndarray) -> float:
        return metrics.risks_at(score, labels, COVERAGE)[0]

    def gain(ours: np.ndarray, score: np.ndarray, labels: np.ndarray) -> float:
        return metrics.auroc(ours, labels) - metrics.auroc(score, labels)

    print(f"AUROC; the first score's lead; the share with no answer among the {COVERAGE[0]}% that are most trusted")
    for name, score in scores.items():
        figures = [estimate(metrics.auroc, score, labels), estimate(gain, next(iter(scores.values())), score, labels)]
        print(f"  {name:28}", *map(shown, [*figures, estimate(answered, score, labels)]), flush=True)


def show_errors(name: str, report: dict) -> None:
    figures = report["quality"] | report["abstention"]
    print(f"{name}, {report['rows']:,} rows:", *(f"{key} {shown(x)};" for key, x in figures.items()))
    for score, each in report["errors"].items():
        print(f"  wrong answers by {score:16} AUROC {shown(each['auroc'])}, gain {shown(each['auroc_gain'])}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--twins", action="store_true")
    parser.add_argument("--transfer", type=Path)
    options, flags = parser.parse_known_args()
    training, calibration, test = (options.data / f"{x}.jsonl.gz" for x in ("train_extra", "calibration", "test"))

    export = calibrated(train("credal", training, options, flags), calibration, *ANSWERING, risk=0.5)
    report, lines = evaluated(export, test, options.out / "report")
    show_errors("SQuAD", report)
    scores = {f"credal: {key}": np.array([x[key] for x in lines]) for key in ("unanswerable", "uncertainty", "vacuity")}
    if options.twins:
        scores["labelled twin: probe"] = probe(train("labelled", training, options, flags + TWIN), calibration, test)
        answerable = (row for row in read_rows(training) if row["answers"]["text"])
        plain = train(
            "plain", write_rows(options.out / "answerable.jsonl", answerable), options, [*ONCE, *flags, *TWIN]
        )
        lines = evaluated(plain, test, options.out / "plain-report", *ANSWERING)[1]
        scores["plain twin: max probability"] = -np.array([x["max_probability"] for x in lines])
    compare(scores, read_rows(test))

    if options.transfer:
        rows = read_rows(options.transfer)
        short = [x for x in rows if 0 < len(x["context"]) < 2500 and len(x["response"].split()) <= 20]
        asked = [{"context": x["context"], "question": x["instruction"], "answer": x["response"]} for x in short]
        data = write_rows(options.out / "transfer.jsonl", asked)
        show_errors("Transfer", evaluated(export, data, options.out / "transfer", "--correct=f1:0.3")[0])


if __name__ == "__main__":
    main()
