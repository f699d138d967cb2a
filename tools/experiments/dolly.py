"""Fine-tune SmolLM2-135M-Instruct on one rank, on two pipeline stages and as its softmax twin, and export it.

    python tools/experiments/dolly.py --data DIR --out DIR

--data holds train.jsonl.gz, with Dolly's fields. Finished runs are kept and unfinished ones resumed. The pipeline's
model is left in OUT/export, calibrated on the validation rows. Any other flag goes to `credal finetune`.
"""

from pathlib import Path

from common import CONFIGS, calibrated, credal, exported, parser_for, read_rows, validation_losses, write_rows

from credal_megatron.arguments import parse_request
from credal_megatron.data.examples import load_examples, plan_examples
from credal_megatron.data.prompts import Prompter
from credal_megatron.data.tasks import read_tasks
from credal_megatron.data.tokenizer import load_tokenizer

CONFIG = CONFIGS / "dolly.yaml"
RUNS = {"softmax": ["--model.attention=softmax"], "credal": [], "credal-pp2": ["--parallel.pipeline=2"]}


def validation_rows(run: Path, data: Path) -> list[dict]:
    config = parse_request("dolly", ["--config", str(run / "config.yaml")], finetune=True).config
    tokenizer, cache = load_tokenizer(run / "tokenizer"), run.parent / ".credal_cache"
    examples = load_examples(config.data, tokenizer, None, config.train.seq_length, cache, config.objective)
    samples = plan_examples(examples, config).validation
    held = [sample.file.read(number)[0].tolist() for sample in samples for number in sample.examples]
    taught = Prompter(tokenizer).examples(list(read_tasks(str(data))))
    return [row for row, own in zip(read_rows(data), taught, strict=True) if own and own[0].ids in held]


def main() -> None:
    options, flags = parser_for(__doc__).parse_known_args()
    data, losses = options.data / "train.jsonl.gz", {}
    for name, own in RUNS.items():
        run = options.out / name
        credal("finetune", "--config", CONFIG, "--run.dir", run, "--data.train", data, *own, *flags)
        losses[name] = validation_losses(run)
    export = exported(options.out / "credal-pp2", options.out / "export")
    held = write_rows(options.out / "calibration.jsonl", validation_rows(options.out / "credal-pp2", data))
    calibrated(export, held, "--correct=f1:0.3", "--max-new-tokens=48")
    for name, curve in losses.items():
        gap = curve[max(curve)] / losses["softmax"][max(curve)] - 1
        print(f"{name:11} {'  '.join(f'step {step}: {loss:.4f}' for step, loss in curve.items())}  {gap:+.2%}")


if __name__ == "__main__":
    main()
