"""What importing costs in perplexity, on text that it was not calibrated on.

    python tools/experiments/imported.py MODEL --data DIR --out DIR

--data is as for wikipedia.py, and the second half of each file is used. The import and its export are kept in OUT.
"""

import torch
import torch.nn.functional as F
from common import credal, exported, halves, parser_for
from transformers import AutoModelForCausalLM, AutoTokenizer

from credal_megatron.checkpoint.finding import holds_checkpoint
from credal_megatron.hf import CredalForCausalLM

# A file, and the number and length of its passages.
SETS = [("wikipedia_val", 128, 16), ("wikipedia_val", 8, 512), ("wikipedia_val", 2, 2048), ("wikipedia_val", 1, 8192)]
SETS += [(name, *size) for name in ("ood_shakespeare", "ood_german") for size in ((8, 512), (1, 8192))]


@torch.no_grad()
def measure(model, rows: torch.Tensor, **options) -> tuple[float, float]:
    """The perplexity, and the mean vacuity if it was asked for."""
    losses, vacuity = [], 0.0
    for ids in rows:
        output = model.model(ids[None], use_cache=False, **options)
        chunks = zip(output.last_hidden_state[0, :-1].split(512), ids[1:].split(512), strict=True)
        losses += [F.cross_entropy(model.lm_head(hidden), labels, reduction="none") for hidden, labels in chunks]
        vacuity += output.vacuity.mean().item() / len(rows) if options else 0
    return torch.cat(losses).mean().exp().item(), vacuity


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    options = parser.parse_args()

    if not holds_checkpoint(options.out / "imported"):
        credal("import", options.model, "--out", options.out / "imported")
    export = exported(options.out / "imported", options.out / "export")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    converted = CredalForCausalLM.from_pretrained(export, dtype=torch.float32)
    for name, count, length in SETS:
        ids = tokenizer("\n\n".join(halves(options.data / f"{name}.jsonl.gz")[1]), verbose=False).input_ids
        rows = torch.stack([part[:length] for part in torch.tensor(ids).tensor_split(count)])
        (before, _), (after, vacuity) = measure(original, rows), measure(converted, rows, output_vacuity=True)
        change = f"{after / before - 1:+.2%}"
        print(f"{name:16} {count} × {length:<5} {before:7.3f} {after:7.3f} {change}  U {vacuity:.4f}", flush=True)


if __name__ == "__main__":
    main()
