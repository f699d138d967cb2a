"""The wall time of every command, start-up included, on a usual input and on one ten times larger.

    python tools/benchmarks/commands.py [--only NAME...] [--scales 1 10] [--json]

The inputs and the tiny random models are made in a temporary folder. What a row needs from another command is made
first, and is not timed. Each row runs once, in a new process, with nothing in the data cache but for `resume`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import transformers
from rich.console import Console
from rich.table import Table

from credal_megatron.quiet import quiet_libraries

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
WORDS = " ".join(topics.values()).split()
DEADLINE_SECONDS = 600
type Command = list[object]  # the arguments of `python`


def credal(*arguments: object) -> Command:
    return ["-m", "credal_megatron", *arguments]


def run(command: Command, folder: Path, code: int = 0) -> float:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules")}
    words, started = [sys.executable, *map(str, command)], time.perf_counter()
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    if done.returncode != code:
        sys.exit(f"{' '.join(words)} ended with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - started


class Inputs:
    """Each is made when it is first asked for. The commands that run an export all have the usual model."""

    def __init__(self, root: Path, scale: int) -> None:
        self.folder, self.scale = root / str(scale), scale
        self.folder.mkdir(exist_ok=True)
        self._usual = self if scale == 1 else Inputs(root, 1)

    def text(self, count: int) -> Path:
        return self._rows("text", ({"text": _words(row, 200)} for row in range(count * self.scale)))

    def questions(self, count: int) -> Path:
        """A random model is always wrong, so the verdicts are made up too."""
        numbers = range(count * self.scale)
        rows = ({"question": _words(n, 30), "answer": _words(-n - 1, 5), "right": n % 2 == 0} for n in numbers)
        return self._rows("questions", rows)

    @cached_property
    def stock(self) -> Path:
        folder, backend = self.folder / "stock", tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(topics.values(), 2048, show_progress=False, special_tokens=["</s>"])
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
        shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 2048}
        config = transformers.LlamaConfig(**shape, num_hidden_layers=4 * self.scale, eos_token_id=0)
        transformers.set_seed(0)
        with quiet_libraries():  # saving imports DeepSpeed, which writes to stdout
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
        return folder

    @property
    def tokenizer(self) -> Path:
        return self._usual._made("tokenizer", "prepare", self._usual.text(200))

    @property
    def checkpoint(self) -> Path:
        return self._made("imported", "import", self.stock)

    @property
    def export(self) -> Path:
        return self._usual._made("exported", "export", self._usual.checkpoint)

    def pretraining(self, more_steps: int = 0) -> Command:
        steps = 10 * self.scale + more_steps
        return credal("pretrain", "--data.train", self.text(500), "--train.steps", steps, "--run.dir", "pretrained")

    def resuming(self) -> Command:
        if not (self.folder / "pretrained").exists():
            run(self.pretraining(), self.folder)
        return self.pretraining(more_steps=1)

    def finetuning(self) -> Command:
        settings = ["--model.init_from", self._usual.checkpoint, "--train.seq_length=256"]
        return credal("finetune", *settings, "--data.train", self.questions(300))

    def answering(self, command: str, *options: object) -> Command:
        export = shutil.copytree(self.export, self.folder / f"{command}-export")  # calibrating changes it
        return credal(command, export, "--data", self.questions(100), "--max-new-tokens=16", *options)

    def _rows(self, name: str, rows: Iterable[dict]) -> Path:
        lines = [json.dumps(row) + "\n" for row in rows]
        if not (path := self.folder / f"{name}-{len(lines)}.jsonl").exists():
            path.write_text("".join(lines))
        return path

    def _made(self, name: str, command: str, source: Path) -> Path:
        """A row that writes to the same name saves the work."""
        if not (path := self.folder / name).exists():
            run(credal(command, source, "--out", path), self.folder)
        return path


def _words(seed: int, count: int) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


ATTENTION = """import sys, torch
from credal_megatron import credal_attention
credal_attention(*torch.randn(3, int(sys.argv[1]), 8, 1024, 64))"""
LOAD = """import sys
from credal_megatron.inference import load
load(sys.argv[1]).generate("A class is", max_new_tokens=int(sys.argv[2]))"""
TRANSFORMERS = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
model(torch.ones(int(sys.argv[2]), 512, dtype=torch.long), output_vacuity=True)"""
PLAN = ["plan", "--config", CONFIGS / "70b.yaml", "--gpu=h100"]
PROFILE = ["profile", "--out=profile", "--ranks=1", "--layouts=data", "--scaling=strong", "--zero", "--lengths"]

# Each row's usual input, if it has one that can grow, and its command.
ROWS: dict[str, tuple[str, Callable[[Inputs], Command]]] = {
    "help": ("", lambda x: credal("--help")),
    "pretrain-help": ("", lambda x: credal("pretrain", "--help")),
    "config-error": ("", lambda x: credal("pretrain", "--train.steps=0")),
    "prepare": ("2,000 documents, a new tokenizer", lambda x: credal("prepare", x.text(2000), "--out=new")),
    "prepare-tokenizer": (
        "2,000 documents",
        lambda x: credal("prepare", x.text(2000), "--out=tokens", "--tokenizer", x.tokenizer),
    ),
    "pretrain": ("500 documents, 10 steps", Inputs.pretraining),
    "resume": ("that run, for one step", Inputs.resuming),
    "import": ("4 layers", lambda x: credal("import", x.stock, "--out=imported")),
    "finetune": ("300 rows, one epoch", Inputs.finetuning),
    "export": ("4 layers", lambda x: credal("export", x.checkpoint, "--out=exported")),
    "generate": (
        "64 tokens",
        lambda x: credal("generate", x.export, "--prompt=A class is", "--max-new-tokens", 64 * x.scale),
    ),
    "score": ("100 questions", lambda x: x.answering("score", "--out=scores.jsonl")),
    "calibrate": ("100 questions", lambda x: x.answering("calibrate", "--correct=column:right")),
    "evaluate": ("100 questions", lambda x: x.answering("evaluate", "--correct=column:right", "--out=report")),
    "explain": (
        "1 question",
        lambda x: credal("explain", x.export, "--data", x.questions(1), "--max-new-tokens=16", "--out=explained"),
    ),
    "plan": (
        "70B on 128 GPUs",
        lambda x: credal(*PLAN, "--gpus", 128 * x.scale, "--train.global_batch_size", 256 * x.scale),
    ),
    "profile": ("one point of 2 steps", lambda x: credal(*PROFILE, "--steps", 2 * x.scale)),
    "python-import": ("", lambda x: ["-c", "import credal_megatron"]),
    "python-attention": ("1 row of 1,024 tokens", lambda x: ["-c", ATTENTION, x.scale]),
    "python-load": ("64 tokens", lambda x: ["-c", LOAD, x.export, 64 * x.scale]),
    "python-transformers": ("1 row of 512 tokens", lambda x: ["-c", TRANSFORMERS, x.export, x.scale]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of the usual input")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    scales = sorted(set(options.scales))
    seconds: dict[str, dict[int, float]] = {name: {} for name in ROWS if name in options.only}
    with tempfile.TemporaryDirectory() as temporary:
        for scale in scales:
            inputs = Inputs(Path(temporary), scale)
            for name, times in seconds.items():
                usual, command = ROWS[name]
                if usual or scale == scales[0]:
                    times[scale] = round(run(command(inputs), inputs.folder, code=int(name == "config-error")), 2)
                    print(f"{name} × {scale}: {times[scale]} s", file=sys.stderr)

    title = f"Wall seconds on {len(os.sched_getaffinity(0))} core(s)"
    if options.json:
        rows = [{"name": name, "usual": ROWS[name][0], "seconds": times} for name, times in seconds.items()]
        json.dump({"setup": title, "rows": rows}, sys.stdout)
        return
    table = Table("row", "usual input", *(f"× {scale}" for scale in scales), title=title)
    for name, times in seconds.items():
        table.add_row(name, ROWS[name][0], *(f"{times[scale]:.2f}" if scale in times else "" for scale in scales))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
