"""Check the promise of `credal calibrate` over many random splits of one file into calibration and test groups.

    python tools/experiments/guarantee.py EXPORT --data FILE --out DIR --risk 0.3 [--risk 0.4]

The model answers the rows once. What it showed is kept in OUT, so a stopped run resumes and a second one is quick.
The export is not changed.

`exceeded` is the share of splits whose error rate is above the risk; one that finds no threshold promises nothing,
answers nothing and exceeds nothing. The promise is about the population, and a test half adds noise of its own:
with a true rate just under the risk, it is over half the time. So the share is also given on all the rows that the
read-out was not fitted on, which are the population that the threshold's rows were drawn from.
"""

import argparse
import json
import pickle
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import batched
from pathlib import Path

import numpy as np

from credal_megatron.errors import UserError
from credal_megatron.hf.fingerprint import digest, fingerprint
from credal_megatron.inference.export import Export
from credal_megatron.inference.fitting import NoThreshold, fit_errors, split
from credal_megatron.inference.labels import read_rows
from credal_megatron.inference.network import load_network
from credal_megatron.inference.observations import Answers, grade, group_numbers, observe
from credal_megatron.inference.options import BATCH_SIZE, CONFIDENCE, Decoding, Labelling, Running, Target
from credal_megatron.inference.splits import shuffled

ROWS_PER_FILE = 256


def cached_answers(folder: Path, data: str, labelling: Labelling, running: Running, cache: Path) -> Answers:
    export = Export(folder, calibrated=False)
    rows = read_rows(export, data, labelling)
    if rows[0].is_text:
        raise UserError(f"{data} is plain text. Give questions with their answers.")
    split(group_numbers(rows), None)
    network = load_network(export, running.device, running.dtype)
    model = [fingerprint(network, export.transformers_tokenizer), str(network.dtype), asdict(running.decoding)]
    cache.mkdir(parents=True, exist_ok=True)
    seen = []
    for part in batched(rows, ROWS_PER_FILE):
        path = cache / f"{digest([model, [row.key for row in part]])[:16]}.pickle"
        if not path.exists():
            path.with_suffix(".partial").write_bytes(pickle.dumps(observe(network, export, part, running)))
            path.with_suffix(".partial").replace(path)
            print(f"answered {len(seen) + len(part):,} of {len(rows):,} rows", file=sys.stderr)
        seen += pickle.loads(path.read_bytes())
    return grade(rows, seen, labelling)


def trials(answers: Answers, target: Target, count: int, test_share: float) -> Iterator[tuple[float, float, float]]:
    """For each split that finds a threshold: the test rows' coverage and risk, and the risk on all unfitted rows."""
    for seed in range(count):
        groups = shuffled(answers.groups, seed)
        test = groups < test_share * (groups.max() + 1)
        parts = split(groups[~test], target)
        try:
            fit, promise = fit_errors(answers[~test], parts, target)
        except NoThreshold:
            continue
        unfitted = test.copy()
        unfitted[~test] = ~parts.fitting
        given = answers.given(fit.readout, promise)
        risks = [(answers.wrong & given)[rows].sum() / max(given[rows].sum(), 1) for rows in (test, unfitted)]
        yield given[test].mean(), *risks


def experiment(answers: Answers, target: Target, count: int, test_share: float) -> dict[str, float | None]:
    coverage, risk, population_risk = np.array(list(trials(answers, target, count, test_share))).reshape(-1, 3).T
    return asdict(target) | {
        "splits": count,
        "found_a_threshold": len(risk) / count,
        "exceeded": np.sum(risk > target.risk) / count,
        "exceeded_on_unfitted_rows": np.sum(population_risk > target.risk) / count,
        "mean_coverage": coverage.sum() / count,
        "mean_risk": risk.mean() if len(risk) else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--risk", type=float, action="append", required=True, help="may be repeated")
    parser.add_argument("--confidence", type=float, default=CONFIDENCE)
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--test-share", type=float, default=0.5, help="of the groups")
    for flag in ("--correct", "--group", "--device", "--dtype"):
        parser.add_argument(flag, help="as for `credal calibrate`")
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    given = parser.parse_args()
    if given.splits < 1 or not 0 < given.test_share < 1:
        parser.error("--splits must be 1 or more, and --test-share between 0 and 1")

    targets = [Target(risk, given.confidence) for risk in given.risk]
    running = Running(Decoding(given.max_new_tokens), given.batch_size, given.device, given.dtype)
    labelling = Labelling(None, given.correct, given.group)
    answers = cached_answers(given.export, given.data, labelling, running, given.out / "features")
    results = []
    for target in targets:
        results.append(experiment(answers, target, given.splits, given.test_share))
        print(json.dumps(results[-1]), flush=True)
        (given.out / "guarantee.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
