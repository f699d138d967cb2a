"""Writes one release's stored files, and the numbers that this release computes from them. See README.md.

Run it with the release's own interpreter and libraries, and with the release installed or on PYTHONPATH:

    python tests/stored/write_release.py tests/stored/releases/COMMIT.tar.xz
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
import yaml
from files import read_jsonl, summarize_weights, write_jsonl

from credal_megatron import cli
from credal_megatron.checkpoint.format import Checkpoint

TIMEOUT_SECONDS = 600
CONTINUATION_STEP_COUNT = 3
HARDWARE_METRICS = ("tokens_per_second", "mfu", "memory_gib")
# TensorBoard's file names contain the host name. The others are locks and caches.
OMITTED_FILES = ("tensorboard", ".job", ".lock", ".credal_cache", "__pycache__")

COLORS = ["red", "green", "blue", "grey"]
ANIMALS = ["fox", "owl", "crab", "newt", "mole"]
VERBS = ["sees", "follows", "avoids", "feeds"]
LOCATIONS = ["river", "barn", "café", "hill", "pond"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TRAINING_SETTINGS = {
    "run.seed": 7,
    "run.peak_tflops": 1,
    "run.timeout_minutes": 2,
    "train.steps": 30,
    "train.seq_length": 48,
    "train.global_batch_size": 4,
    "train.micro_batch_size": 1,
    "train.precision": "fp32",
    "train.lr": 0.01,
    "train.warmup_steps": 2,
    # The continuation needs a rate at which an error in Adam's moments changes the next loss.
    "train.min_lr_ratio": 0.5,
    # With a smaller epsilon, Adam amplifies the rounding differences between CPUs.
    "train.adam_eps": 1e-4,
    "checkpoint.keep": 1,
}


def generate_sentence(rng):
    words = [rng.choice(choices) for choices in (COLORS, ANIMALS, VERBS, ANIMALS, LOCATIONS)]
    return "The {} {} {} the {} at the {}.".format(*words)


def generate_text_row(rng):
    return {"text": " ".join(generate_sentence(rng) for _ in range(rng.randint(1, 3)))}


def generate_chat_row(rng):
    sentence = generate_sentence(rng)
    return {"question": f"{sentence} Who?", "answer": sentence.split()[2]}


def generate_classifier_row(rng):
    sentence = generate_sentence(rng)
    label = {"red": "warm", "grey": "neutral"}.get(sentence.split()[1], "cold")
    return {"text": sentence, "text_pair": rng.choice(ANIMALS), "label": label}


def generate_choice_row(rng):
    sentence = generate_sentence(rng)
    animal = sentence.split()[2]
    options = [animal, *rng.sample([x for x in ANIMALS + LOCATIONS if x != animal], rng.randint(1, 3))]
    rng.shuffle(options)
    return {"question": sentence, "options": options, "answer": animal}


ROW_GENERATORS = {"chat": generate_chat_row, "classifier": generate_classifier_row, "choice": generate_choice_row}


def generate_rows(generate_row, row_count, seed):
    rng = random.Random(seed)
    return [generate_row(rng) for _ in range(row_count)]


def format_flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def run_command(*arguments):
    assert cli.main([str(argument) for argument in arguments]) == 0, arguments


def run_training(arguments, working_directory="."):
    command = [sys.executable, "-m", "credal_megatron", *arguments]
    subprocess.run(command, cwd=working_directory, check=True, timeout=TIMEOUT_SECONDS)


def record_training(arguments, run_directory):
    """Train in a copy of the release directory, and return `arguments` with the metrics of the last steps."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = shutil.copytree(".", Path(temporary_directory, "release"))
        run_training(arguments, working_directory)
        rows = read_jsonl(working_directory / run_directory / "metrics.jsonl")[-CONTINUATION_STEP_COUNT:]
    metrics = [{key: value for key, value in row.items() if key not in HARDWARE_METRICS} for row in rows]
    return {"arguments": arguments, "run_directory": run_directory, "metrics": metrics}


def record_continuation(command, run_directory):
    step_count = read_jsonl(Path(run_directory, "metrics.jsonl"))[-1]["step"] + CONTINUATION_STEP_COUNT
    arguments = [command, f"--config={run_directory}/config.yaml", f"--train.steps={step_count}"]
    return record_training(arguments, run_directory)


def record_new_run(command, settings):
    overrides = {"run.dir": "runs/new", "train.steps": CONTINUATION_STEP_COUNT}
    return record_training([command, *format_flags(TRAINING_SETTINGS | settings | overrides)], "runs/new")


def record_weights():
    summaries = {}
    for manifest_path in sorted(Path().rglob("manifest.json")):
        summaries[manifest_path.parent.as_posix()] = summarize_weights(Checkpoint(manifest_path.parent))
    return summaries


def write_pretraining_run(expected, settings):
    edge_cases = [{"text": "  Two  spaces,\ta tab,\na newline, 你好 🦊 and a literal </s>."}, {"text": " "}]
    write_jsonl(Path("rows/corpus.jsonl"), generate_rows(generate_text_row, 60, seed=1) + edge_cases)
    write_jsonl(Path("rows/raw.jsonl"), generate_rows(generate_text_row, 20, seed=2))
    # A single document, so that a test can compute the validation metrics from an export without packing.
    sentences = generate_rows(generate_sentence, 4, seed=3)
    write_jsonl(Path("rows/validation.jsonl"), [{"text": " ".join(sentences)}])
    run_command("prepare", "rows/corpus.jsonl", "--out", "prepared", "--vocab-size", 320)

    common_settings = {
        "run.dir": "runs/pretrain",
        "data.train": "[prepared, rows/raw.jsonl]",
        "data.weights": "[0.7, 0.3]",
        "data.validation": "rows/validation.jsonl",
        "model.layers": 2,
        "model.hidden_size": 16,
        "model.ffn_size": 24,
        "model.init_std": 0.2,
    }
    run_training(["pretrain", *format_flags(TRAINING_SETTINGS | common_settings | settings)])
    expected["continuations"]["pretrain"] = record_continuation("pretrain", "runs/pretrain")

    model_settings = yaml.safe_load(Path("runs/pretrain/config.yaml").read_text())["model"]
    new_run_settings = {f"model.{key}": value for key, value in model_settings.items() if value is not None}
    new_run_settings |= {"model.init_from": "runs/pretrain", "data.train": "prepared", "objective.vacuity": "none"}
    expected["new_runs"]["from_prepared"] = record_new_run("pretrain", new_run_settings)


def write_llama(output_directory):
    """A random Llama whose byte-level tokenizer has a BOS prefix, a chat template and an end-of-turn token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=335,
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    texts = [f"user\n{row['question']}assistant\n" for row in generate_rows(generate_chat_row, 100, seed=4)]
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(output_directory)

    rope_parameters = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 32}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        rope_parameters=rope_parameters | {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        tie_word_embeddings=True,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(output_directory)


def write_finetuning_runs(expected):
    with tempfile.TemporaryDirectory() as llama_directory:
        write_llama(llama_directory)
        run_command("import", llama_directory, "--out", "imported", "--data", "rows/corpus.jsonl", "--seq-length", 64)
    settings_by_name = {
        "chat": {"model.init_from": "imported", "train.freeze": "decoder.layers.0.mlp.*", "train.steps": 50},
        "classifier": {"model.init_from": "runs/pretrain", "model.causal": "false", "model.head_gating": "true"},
        "choice": {"model.init_from": "runs/pretrain"},
    }
    for name, settings in settings_by_name.items():
        write_jsonl(Path(f"rows/{name}.train.jsonl"), generate_rows(ROW_GENERATORS[name], 60, seed=5))
        paths = {"run.dir": f"runs/{name}", "data.train": f"rows/{name}.train.jsonl"}
        run_training(["finetune", *format_flags(TRAINING_SETTINGS | paths | settings)])
        expected["continuations"][name] = record_continuation("finetune", f"runs/{name}")
    new_run_settings = {"model.init_from": "imported", "data.train": "rows/chat.train.jsonl"}
    expected["new_runs"]["from_import"] = record_new_run("finetune", new_run_settings)


def score_rows(export_directory, rows, *flags):
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_path, output_path = Path(temporary_directory, "rows.jsonl"), Path(temporary_directory, "scores.jsonl")
        write_jsonl(data_path, rows)
        run_command("score", export_directory, "--data", data_path, "--out", output_path, *flags)
        return read_jsonl(output_path)


def label_calibration_rows(name, rows, scores):
    """Label the answers of highest vacuity as errors, so that the read-out has weights on the heads' evidence."""
    vacuities = sorted(score["vacuity"] for score in scores)
    error_vacuity, unanswerable_vacuity = (vacuities[int(fraction * len(rows))] for fraction in (0.55, 0.8))
    labeled_rows = []
    for row, score in zip(rows, scores, strict=True):
        is_error = score["vacuity"] > error_vacuity
        candidates = row.get("options") or score["probabilities"] or ["another answer"]
        answer = next(x for x in candidates if x != score["answer"]) if is_error else score["answer"]
        if name == "chat" and score["vacuity"] > unanswerable_vacuity:
            answer = "unanswerable"
        labeled_rows.append(row | {"label" if name == "classifier" else "answer": answer})
    return labeled_rows


def write_calibration(name, flags):
    export_directory = f"exports/{name}"
    rows = generate_rows(ROW_GENERATORS[name], 120, seed=6)
    rows = label_calibration_rows(name, rows, score_rows(export_directory, rows, *flags))
    # `credal evaluate` must recognize these rows by the digests in calibration.json.
    write_jsonl(Path(f"rows/{name}.evaluate.jsonl"), rows[:12])
    datasets = [(rows, flags)]
    if name == "chat":
        datasets.append((generate_rows(generate_text_row, 40, seed=7), []))
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_path = Path(temporary_directory, "rows.jsonl")
        for dataset_rows, dataset_flags in datasets:
            write_jsonl(data_path, dataset_rows)
            run_command("calibrate", export_directory, "--data", data_path, "--risk", 0.3, *dataset_flags)


def record_evaluation(name):
    with tempfile.TemporaryDirectory() as output_directory:
        run_command("evaluate", f"exports/{name}", "--data", f"rows/{name}.evaluate.jsonl", "--out", output_directory)
        report = json.loads(Path(output_directory, "report.json").read_text())
        return {"warning_count": len(report["warnings"]), "scores": read_jsonl(Path(output_directory, "scores.jsonl"))}


def write_exports(expected):
    for name, generate_row in ROW_GENERATORS.items():
        export_directory = f"exports/{name}"
        run_command("export", f"runs/{name}", "--out", export_directory)
        flags = ["--max-new-tokens", "4"] if name == "chat" else []
        write_calibration(name, flags)
        rows = generate_rows(generate_row, 8, seed=8)
        if name == "chat":
            rows += [*generate_rows(generate_text_row, 3, seed=9), {"text": "zq 1234 zq 1234 ### 你好 zq 1234"}]
        write_jsonl(Path(f"rows/{name}.score.jsonl"), rows)
        scores = score_rows(export_directory, rows)
        assert {score["abstained"] for score in scores} == {False, True}, f"{name}: all rows have one `abstained` value"
        expected["exports"][name] = {
            "calibrated_scores": scores,
            "uncalibrated_flags": ["--uncalibrated", *flags],
            "uncalibrated_scores": score_rows(export_directory, rows, "--uncalibrated", *flags),
            "evaluation": record_evaluation(name),
        }

    script = Path(__file__).with_name("transformers_outputs.py")
    command = [sys.executable, script, *(f"exports/{name}" for name in ROW_GENERATORS)]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"HF_MODULES_CACHE": cache_directory}
        stdout = subprocess.check_output(command, env=environment, timeout=TIMEOUT_SECONDS)
    for path, outputs in json.loads(stdout).items():
        expected["exports"][Path(path).name]["transformers"] = outputs


def filter_member(member):
    if any(Path(member.name).match(pattern) for pattern in OMITTED_FILES):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_release(archive_path):
    expected = {"continuations": {}, "new_runs": {}, "exports": {}}
    # The commands run on relative paths, so the files name no directory of the machine that wrote them.
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        Path("rows").mkdir()
        if "export" in cli.COMMANDS:
            model_settings = {"model.evidence_offset": "query", "model.qkv_bias": "true", "model.qk_norm": "true"}
            layout = {"parallel.context": 2, "parallel.zero": 3}
            # At the default fraction, the continuation would contain no corrupted sample.
            write_pretraining_run(expected, model_settings | layout | {"objective.corrupted": 0.2})
            write_finetuning_runs(expected)
            write_exports(expected)
        else:
            model_settings = {"model.tie_embeddings": "false", "model.window": 20}
            layout = {"parallel.tensor": 2, "parallel.pipeline": 2}
            write_pretraining_run(expected, model_settings | layout | {"objective.vacuity": "error"})
        expected["weights"] = record_weights()
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        with tarfile.open(archive_path, "x:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=filter_member)


if __name__ == "__main__":
    write_release(Path(sys.argv[1]).resolve())
