"""The paper's Table 1: an encoder's mean last-layer vacuity on familiar data, on random data, and on nonsense.

    python tools/experiments/ood_table.py --seed N [--json] [--out DIR]

ID is one fixed pattern for each class, with a tenth of its tokens replaced. OOD is uniform over the same tokens, and
nonsense is uniform over tokens that training never shows. Our model trains on ID rows and on shuffles and splices of
them. The paper's exact model, with no offset and no extra loss, trains on the ID rows alone. Any other flag goes to
`credal finetune`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from common import CONFIGS, credal, read_rows
from sklearn.metrics import roc_auc_score

CONFIG = CONFIGS / "ood_table.yaml"
MODELS = {"ours": [], "paper": ["--model.evidence_offset=none", "--objective.vacuity=none"]}
SETS = ("id", "ood", "nonsense")
CLASSES, LENGTH, TOKENS, NOISE = 4, 32, 64, 0.1  # as many tokens again are never trained on
TRAINING_ROWS, TEST_ROWS = 10_000, 1_000


def write_data(folder: Path, seed: int) -> np.ndarray:
    """Write the training rows, the three test sets in one file, and a tokenizer. Returns the ID test set's labels."""
    generator = np.random.default_rng(seed)
    patterns = generator.integers(TOKENS, size=(CLASSES, LENGTH))

    def uniform(count: int) -> np.ndarray:
        return generator.integers(TOKENS, size=(count, LENGTH))

    def familiar(count: int) -> tuple[np.ndarray, np.ndarray]:
        labels = generator.integers(CLASSES, size=count)
        return np.where(generator.random((count, LENGTH)) < NOISE, uniform(count), patterns[labels]), labels

    def row(tokens: np.ndarray, **others: int) -> str:
        return json.dumps({"text": " ".join(f"t{token}" for token in tokens), **others}) + "\n"

    training = zip(*familiar(TRAINING_ROWS), strict=True)
    (folder / "train.jsonl").write_text("".join(row(tokens, label=int(label)) for tokens, label in training))
    held_out, labels = familiar(TEST_ROWS)
    (folder / "test.jsonl").write_text(
        "".join(map(row, [*held_out, *uniform(TEST_ROWS), *TOKENS + uniform(TEST_ROWS)]))
    )

    words = ["<unk>", "</s>", *(f"t{token}" for token in range(2 * TOKENS))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder / "tokenizer")
    return labels


def train_and_score(folder: Path, name: str, flags: list[str]) -> list[dict[str, Any]]:
    run, export, scores = folder / name, folder / f"{name}-export", folder / f"{name}-scores.jsonl"
    data = ["--data.train", folder / "train.jsonl", "--data.tokenizer", folder / "tokenizer"]
    credal("finetune", "--config", CONFIG, "--run.dir", run, *data, *flags)
    credal("export", run, "--out", export)
    credal("score", export, "--data", folder / "test.jsonl", "--out", scores, "--batch-size", 250)
    return read_rows(scores)


def figures(scores: list[dict[str, Any]], labels: np.ndarray) -> dict[str, float]:
    vacuity, probability, answers = (
        np.array([row[key] for row in scores]).reshape(len(SETS), -1)
        for key in ("vacuity", "max_probability", "answer")
    )
    found = dict(zip(SETS, vacuity.mean(1), strict=True))
    for other, name in enumerate(SETS[1:], 1):
        found[f"{name}_ratio"] = found[name] / found["id"]
        for key, score in (("auroc", vacuity), ("max_probability_auroc", -probability)):
            found[f"{name}_{key}"] = roc_auc_score(np.repeat([0, 1], TEST_ROWS), score[[0, other]].flatten())
    found["accuracy"] = (answers[0].astype(int) == labels).mean()
    return {key: float(x) for key, x in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the data and of the training")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--out", type=Path, help="a new or empty folder in which to keep the data, runs and exports")
    options, flags = parser.parse_known_args()
    if options.out and any(options.out.glob("*")):
        parser.error(f"{options.out} is not empty: give --out a new folder")

    with tempfile.TemporaryDirectory() as temporary:
        folder = options.out or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        labels, flags = write_data(folder, options.seed), [f"--run.seed={options.seed}", *flags]
        ours, paper = (figures(train_and_score(folder, name, flags + own), labels) for name, own in MODELS.items())
    if options.json:
        print(json.dumps({"seed": options.seed, **ours, "paper": paper}))
    else:
        print(
            f"{'':32}{'ours':>8}{'paper':>8}", *(f"{key:32}{ours[key]:8.4f}{paper[key]:8.4f}" for key in ours), sep="\n"
        )


if __name__ == "__main__":
    main()
