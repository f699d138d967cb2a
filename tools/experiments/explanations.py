"""How accurate explanations are, what they cost beside Captum's, and whether their top token matters.

    python tools/experiments/explanations.py EXPORT --data DIR --out DIR

EXPORT is a multiple-choice model, and DIR has its train, dev and test.jsonl.gz. Every finished row is kept in OUT.
"""

import json
import random
import re
import resource
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import override

import torch
from captum.attr import IntegratedGradients
from common import credal, parser_for, read_rows, shown, write_rows
from torch import Tensor

from credal_megatron.inference import Explanation, load
from credal_megatron.inference.explaining.cases import Case, make_cases
from credal_megatron.inference.explaining.explainer import ZERO_POWER, points_at_once
from credal_megatron.inference.explaining.files import explain_file
from credal_megatron.inference.explaining.folder import LINES
from credal_megatron.inference.explaining.integration import Function, Line, refine
from credal_megatron.inference.explaining.references import references_of
from credal_megatron.inference.explaining.rows import Rows
from credal_megatron.inference.explaining.settings import LEAST_BUDGET, REFERENCES, Settings
from credal_megatron.inference.explaining.subjects import embed, subject_of
from credal_megatron.inference.export import Export
from credal_megatron.inference.model import Model
from credal_megatron.inference.options import BATCH_SIZE, Decoding, Running

RESIDUAL = 0.001
STEPS = sorted(size << power for size in (4, 6) for power in range(11))
PARTS = ("residuals", "captum", "masking", "time")


class Experiment:
    def __init__(self, export: Path, data: Path, split: str, longest: int | None, out: Path) -> None:
        self.export, self.train, self.out = export, data / "train.jsonl.gz", out
        self.rows = read_rows(data / f"{split}.jsonl.gz")
        random.Random(0).shuffle(self.rows)
        if longest:
            opened = Export(export)
            self.rows = [row for row in self.rows if len(opened.encode(opened.task(row, 0)).ids) <= longest]

    def inputs(self, count: int, kind: str) -> tuple[str, str | None]:
        """The files of the rows and of their references."""
        rows = write_rows(self.out / f"rows_{count}.jsonl", self.rows[:count])
        pairs = write_rows(self.out / f"pairs_{count}.jsonl", map(vaguer, self.rows[:count]))
        return str(rows), {"training": str(self.train), "pair": str(pairs)}.get(kind)

    def explained(self, name: str, count: int, settings: Settings) -> tuple[dict, list[Explanation]]:
        (rows, references), out = self.inputs(count, settings.reference), self.out / f"{name}_{count}"
        summary = explain_file(self.export, rows, out, settings, Running(dtype="fp32"), reference_data=references)
        return summary, list(map(Explanation.from_row, read_rows(out / LINES)))

    def residuals(self, count: int, kinds: list[str]) -> None:
        print("| reference | converged | median residual | maximum | median evaluations | median shift |")
        for kind in kinds:
            summary, made = self.explained(kind, count, one_path(kind))
            cells = [
                f"{summary['converged']} of {count}",
                *(f"{summary[f'{x}_residual']:.5f}" for x in ("median", "max")),
            ]
            cells += [median(x.evaluations for x in made), f"{median(x.preparation_shift for x in made):.3f}"]
            print("", kind, *cells, "", sep=" | ", flush=True)

    def captum(self, count: int, kinds: list[str]) -> None:
        """The rows take the kinds of reference in turn. Captum is charged only for its last try, and we for all."""
        model = load(self.export, dtype="fp32")
        made = {kind: self.explained(kind, count, one_path(kind))[1] for kind in kinds}
        print("| reference | row | our passes | residual | least budget | Captum's steps | residual | all its tries |")
        for number, kind in zip(range(count), cycle(kinds)):
            rows, references = (model.export.tasks(x) if x else () for x in self.inputs(count, kind))
            case, ours = make_cases(Rows(model.export), rows, references, one_path(kind))[number], made[kind][number]
            passes, tries = ours.evaluations + 1 + (kind != "zero"), 0  # one finds the answer, and one the shift
            for steps in STEPS:
                measure = partial(captum_residual, model, case, kind, steps)
                residual, tries = kept(self.out / "captum" / f"{kind}_{number}_{steps}.json", measure), tries + steps
                if residual <= RESIDUAL or steps >= 2 * passes:
                    break
            theirs = steps if residual <= RESIDUAL else f"> {steps}"
            least = kept(self.out / "least" / f"{kind}_{number}.json", partial(least_budget, model, case, kind))
            cells = kind, ours.id, passes, f"{ours.residual:.5f}", least, theirs, f"{residual:.5f}", tries
            print("", *cells, "", sep=" | ", flush=True)

    def masking(self, count: int, budget: int, cases: int) -> None:
        summary, made = self.explained(f"masking_{budget}", count, Settings(masking_test=True, budget=budget))
        masking = summary["masking"]
        print(f"masking advantage at a budget of {budget}: {shown(masking)}")
        print(f"{masking['converged']} of those {masking['rows']} rows converged", flush=True)
        both = zip(made, self.explained("zero", cases, one_path("zero"))[1], strict=False)
        same = [x.masking.token == y.masking.token for x, y in both if y.converged and y.masking]
        print(f"the top token is that of a converged explanation in {sum(same)} of {len(same)} rows")

    def time(self) -> None:
        """The default command, on the first question of at most 15 words."""
        row = next(row for row in self.rows if len(row["question"].split()) <= 15)

        def measure() -> dict:
            out, started = self.out / f"time_{time.time_ns()}", time.perf_counter()
            credal("explain", self.export, "--data", write_rows(self.out / "short.jsonl", [row]), "--out", out)
            used, (line,) = resource.getrusage(resource.RUSAGE_CHILDREN), read_rows(out / LINES)
            figures = {"seconds": time.perf_counter() - started, "cpu_seconds": used.ru_utime + used.ru_stime}
            return figures | {"tokens": len(line["tokens"])} | {x: line[x] for x in ("evaluations", "converged")}

        print(kept(self.out / "time.json", measure))


def one_path(kind: str) -> Settings:
    """The defaults, but with one training row: in a mean over several, residuals would cancel."""
    return Settings(reference=kind, references=1 if kind == "training" else None, masking_test=kind == "zero")


def vaguer(row: dict) -> dict:
    """The same question without its two longest words."""
    question = row["question"]
    for word in sorted(dict.fromkeys(re.findall(r"\w+", question)), key=len)[-2:]:
        question = re.sub(rf"\b{word}\b", "something", question)
    return row | {"question": question}


def path_of(model: Model, case: Case, kind: str) -> tuple[Function, Tensor, Tensor, int]:
    """The function, the reference, the input, and how many points are evaluated at once."""
    network = model.network.requires_grad_(False)
    function = partial(subject_of(network, model.export, case.row, "width", Decoding()).quantity, case.row)
    (reference,), input = references_of(network, Rows(model.export), case, kind), embed(network, case.row.ids)
    return function, reference.embeddings, input, points_at_once(len(input), BATCH_SIZE)


def captum_residual(model: Model, case: Case, kind: str, steps: int) -> float:
    """By Captum's default rule, Gauss-Legendre."""
    function, reference, input, at_once = path_of(model, case, kind)
    options = {"n_steps": steps, "internal_batch_size": at_once, "return_convergence_delta": True}
    return IntegratedGradients(function).attribute(input[None], reference[None], **options)[1].abs().item()


def least_budget(model: Model, case: Case, kind: str) -> int | None:
    """Ours judged as Captum is: the first of the same sizes at which the residual is met, converged or not."""
    path, known = path_of(model, case, kind), {}

    class Remembering(Line):
        @override
        def _evaluate(self, places: Tensor) -> tuple[Tensor, Tensor]:
            if new := [place for place in places.tolist() if place not in known]:
                known.update(zip(new, zip(*super()._evaluate(places.new_tensor(new)), strict=True), strict=True))
            values, terms = zip(*(known[place] for place in places.tolist()), strict=True)
            return torch.stack(values), torch.stack(terms)

    for budget in (steps for steps in STEPS if LEAST_BUDGET <= steps <= Settings.budget):
        integral = refine(Remembering(*path, ZERO_POWER if kind == "zero" else 1), Settings.tolerance, budget)
        if integral.residual <= RESIDUAL:
            return integral.evaluations
    return None


def kept[T](path: Path, measure: Callable[[], T]) -> T:
    if not path.exists():
        write_rows(path, [measure()])
    return json.loads(path.read_text())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--longest", type=int, metavar="TOKENS", help="take only rows this short, with another --out")
    parser.add_argument("--kinds", nargs="+", default=REFERENCES, choices=REFERENCES)
    parser.add_argument("--cases", type=int, default=10, help="rows for each kind of reference")
    parser.add_argument("--masked", type=int, default=100, help="rows for the masking test")
    parser.add_argument("--masking-budget", type=int, default=Settings.budget)
    given = parser.parse_args()

    experiment = Experiment(given.export, given.data, given.split, given.longest, given.out)
    arguments = {"masking": (given.masked, given.masking_budget, given.cases), "time": ()}
    for part in given.parts:
        getattr(experiment, part)(*arguments.get(part, (given.cases, given.kinds)))


if __name__ == "__main__":
    main()
