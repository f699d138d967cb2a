"""Pretrain on Wikipedia, and see whether the model knows text that is unlike it.

    python tools/experiments/wikipedia.py --data DIR --out DIR [--models default softmax paper] [--seed N]

--data holds wikipedia_train, wikipedia_val, ood_shakespeare and ood_german, each .jsonl.gz with a `text` field. The
first half of each of the last three, and the standard library's modules from a to l, are for choosing settings:
only the rest is scored here. The first half of wikipedia_val also calibrates. Finished work is kept, and the default
model is left in OUT/export. Any other flag goes to `credal pretrain`.
"""

import argparse
import json
import random
import sysconfig
from pathlib import Path

import torch
from common import CONFIGS, calibrated, credal, evaluated, exported, halves, parser_for, validation_losses, write_rows
from sklearn.metrics import roc_auc_score

from credal_megatron.inference import load

MODELS = {
    "default": [],
    "softmax": ["--model.attention=softmax"],
    "paper": ["--config", CONFIGS / "paper.yaml"],
    "no-objective": ["--objective.vacuity=none"],
    "length": ["--model.length_exponent=1"],
    "gated": ["--model.head_gating=true"],
}
SCORES = ("uncertainty", "vacuity", "max_probability", "perplexity")
TOKENS = 128  # in every passage, so that length gives nothing away
PASSAGES = 200


def passages(texts: list[str], tokenizer, most: int = PASSAGES) -> list[str]:
    cut = [ids[i : i + TOKENS] for ids in tokenizer.encode(texts) for i in range(0, len(ids) - TOKENS + 1, TOKENS)]
    return [tokenizer.decode(ids) for ids in random.Random(0).sample(cut, min(most, len(cut)))]


def held_out_sets(data: Path, tokenizer) -> dict[str, list[str]]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[m-z]*.py"))
    draw = random.Random(0)
    noise = [tokenizer.decode(draw.choices(range(tokenizer.vocab_size), k=2 * TOKENS)) for _ in range(PASSAGES)]
    texts = {
        "familiar": halves(data / "wikipedia_val.jsonl.gz")[1],
        "shakespeare": halves(data / "ood_shakespeare.jsonl.gz")[1],
        "german": halves(data / "ood_german.jsonl.gz")[1],
        "python": [path.read_text(encoding="utf-8") for path in modules],
        "random": noise,
    }
    return {name: passages(each, tokenizer) for name, each in texts.items()}


def write_texts(path: Path, texts: list[str]) -> Path:
    return write_rows(path, ({"text": text} for text in texts))


def wrong_token_auroc(export: Path, texts: list[str]) -> dict[str, float]:
    """How well each token's figures tell that the likeliest next token is not the true one."""
    model = load(export, uncalibrated=True)
    credal_attention, columns = model.network.config.attention == "credal", []
    for ids in map(torch.tensor, model.export.tokenizer.encode(texts)):
        with torch.no_grad():
            output = model.network(ids[None, :-1].to(model.network.device), output_vacuity=credal_attention)
        top = output.logits[0].log_softmax(-1).max(-1)
        figures = [top.indices.cpu() != ids[1:], -top.values.cpu()]
        columns.append(torch.stack(figures + ([output.vacuity[0, -1].mean(0).cpu()] if credal_attention else [])))
    wrong, *scores = torch.cat(columns, 1)
    return {name: roc_auc_score(wrong, x) for name, x in zip(("max_probability", "vacuity"), scores, strict=False)}


def measure(name: str, options: argparse.Namespace, flags: list[str]) -> dict:
    run, data = options.out / name, options.data
    export, report = options.out / ("export" if name == "default" else f"{name}-export"), options.out / f"{name}-report"
    settings = ["--config", CONFIGS / "wikipedia.yaml", "--run.dir", run, "--run.seed", options.seed]
    credal("pretrain", *settings, "--data.train", data / "wikipedia_train.jsonl.gz", *MODELS[name], *flags)
    tokenizer = load(exported(run, export), uncalibrated=True).export.tokenizer
    known = passages(halves(data / "wikipedia_val.jsonl.gz")[0], tokenizer, 2 * PASSAGES)
    calibrated(export, write_texts(options.out / "calibration.jsonl", known), risk=0.05)
    sets = held_out_sets(data, tokenizer)
    familiar, *others = (write_texts(options.out / f"{kind}.jsonl", texts) for kind, texts in sets.items())
    return {
        "validation_loss": validation_losses(run).popitem()[1],
        "wrong_token": wrong_token_auroc(export, sets["familiar"]),
        "foreign": evaluated(export, familiar, report, *(f"--foreign={path}" for path in others))[0]["foreign"],
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["default", "softmax"])
    parser.add_argument("--seed", type=int, default=3)
    options, flags = parser.parse_known_args()

    for name in options.models:
        found = measure(name, options, flags)
        (options.out / f"{name}.json").write_text(json.dumps(found, indent=1))
        print(
            f"{name}: validation loss {found['validation_loss']:.4f}; AUROC on",
            *(Path(x).stem for x in found["foreign"]),
        )
        for score in SCORES:
            values = [each["scores"].get(score, {}).get("auroc", {}).get("value") for each in found["foreign"].values()]
            if None not in values:
                wrong = f"  wrong token {found['wrong_token'][score]:.3f}" if score in found["wrong_token"] else ""
                print(f"  {score:16}", *(f"{value:.3f}" for value in values), wrong, flush=True)


if __name__ == "__main__":
    main()
