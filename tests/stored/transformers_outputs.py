"""Computes an export's outputs through the transformers API.

As a script, it runs the exports' remote code with credal_megatron blocked, and prints the outputs as JSON:

    python transformers_outputs.py EXPORT_DIRECTORY...
"""

import json
import sys
from pathlib import Path

import torch
import transformers

# Keyed by the name of the export directory.
AUTO_CLASSES = {
    "chat": "AutoModelForCausalLM",
    "classifier": "AutoModelForSequenceClassification",
    "choice": "AutoModelForMultipleChoice",
}
CHOICE_FIELDS = ("belief", "plausibility", "pignistic", "width")


def load_export(export_directory, trust_remote_code):
    auto_class = getattr(transformers, AUTO_CLASSES[export_directory.name])
    model = auto_class.from_pretrained(export_directory, trust_remote_code=trust_remote_code)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory, trust_remote_code=trust_remote_code)
    return model, tokenizer


def read_prompts(export_directory):
    """The rows of RELEASE/rows/NAME.score.jsonl as `answer` takes them, for the export RELEASE/exports/NAME."""
    name = export_directory.name
    lines = (export_directory.parents[1] / "rows" / f"{name}.score.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    if name == "chat":
        return [row["question"] for row in rows if "question" in row]
    if name == "classifier":
        return [(row["text"], row["text_pair"]) for row in rows]
    return rows


def encode_prompt(model, tokenizer, prompt):
    if isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    if isinstance(prompt, tuple):
        return tokenizer(*prompt, return_tensors="pt")
    return model.encode(tokenizer, [prompt])


@torch.no_grad()
def compute_forward_outputs(model, tokenizer, prompt):
    inputs = encode_prompt(model, tokenizer, prompt)
    output = model(**inputs, output_vacuity=True)
    # A language model's last position depends on all the others, and is much smaller to store.
    logits = output.logits[:, -1] if output.logits.ndim == 3 else output.logits
    tensors = {"input_ids": inputs["input_ids"], "logits": logits}
    tensors |= {name: output[name] for name in ("vacuity", "log_alpha0", *CHOICE_FIELDS) if name in output}
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def compute_outputs(export_directory, trust_remote_code):
    model, tokenizer = load_export(export_directory, trust_remote_code)
    prompts = read_prompts(export_directory)
    return {
        "forward": compute_forward_outputs(model, tokenizer, prompts[0]),
        "answer": model.answer(tokenizer, prompts),
    }


if __name__ == "__main__":
    sys.modules["credal_megatron"] = None  # Any import of the package now raises ImportError.
    print(json.dumps({path: compute_outputs(Path(path), trust_remote_code=True) for path in sys.argv[1:]}))
