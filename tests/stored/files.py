"""File operations that the tests and write_release.py share."""

import json


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def summarize_weights(checkpoint):
    """Map each weight's name to its dimensions followed by its norm."""
    weights = {name: checkpoint.read(name) for name in checkpoint.names}
    return {name: [*weight.shape, weight.double().norm().item()] for name, weight in weights.items()}
