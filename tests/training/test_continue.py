"""A resume keeps the run's settings, and a new run from trained weights gets defaults that suit them."""

import json
import os
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from credal_megatron.arguments import parse_request
from credal_megatron.checkpoint.blocks import Shard
from credal_megatron.checkpoint.format import Checkpoint, Part, Progress, write_manifest
from credal_megatron.checkpoint.token_rows import TokenRows
from credal_megatron.checkpoint.weight_map import EMBEDDING, OUTPUT
from credal_megatron.config import SOURCE_DEPENDENT_KEYS, Config, ModelConfig, TrainConfig, replace_settings
from credal_megatron.errors import ConfigError, RunError
from credal_megatron.training import hardware
from credal_megatron.training.continuation import Continuation
from credal_megatron.training.freezing import build_flop_counter, frozen_weights
from credal_megatron.training.run_dir import RunDirectory, identity
from credal_megatron.training.run_record import RunRecord
from credal_megatron.training.start import derive_defaults
from tests.models import VOCABULARY, save_stock
from tests.runs import Run, assert_identical

STORED_SETTINGS = {
    "train.lr": 1e-4,
    "train.micro_batch_size": 16,
    "train.precision": "bf16",
    "checkpoint.keep": 10,
    "parallel.tensor": 2,
    "parallel.zero": 3,
    "model.layers": 6,
    "data.train": ["a.txt", "b*.txt"],
    "data.weights": [3.0, 1.0],
}


def write_run(directory, settings, automatic=None, working_directory=None):
    """A run directory that has trained for one step."""
    directory.mkdir()
    config = replace_settings(Config(), settings | {"run.dir": str(directory)})
    (directory / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    (directory / "metrics.jsonl").write_text('{"step": 1}\n')
    RunRecord(automatic=automatic or {}, working_directory=working_directory).write(directory)
    return config


def parse_resume(directory, *arguments, finetune=False):
    return parse_request("credal", [f"--run.dir={directory}", *map(str, arguments)], finetune, resume=True)


def read_settings(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text())


@pytest.mark.parametrize("finetune", [False, True])
def test_a_resume_changes_only_the_stated_settings(tmp_path, finetune):
    stored = write_run(tmp_path / "run", STORED_SETTINGS)
    assert parse_resume(tmp_path / "run", finetune=finetune).config == stored

    (tmp_path / "change.yaml").write_text("checkpoint: {keep: 3}")  # equal to the default, and still stated
    request = parse_resume(
        tmp_path / "run", "--config", tmp_path / "change.yaml", "--train.epochs=2", finetune=finetune
    )
    assert request.config == replace_settings(stored, {"checkpoint.keep": 3, "train.epochs": 2, "train.steps": None})


def write_checkpoint(run_directory, step):
    (directory := run_directory / f"checkpoints/step-{step:08d}").mkdir(parents=True)
    shutil.copy(run_directory / "config.yaml", directory)
    write_manifest(directory, Progress(step), {}, [])
    return directory


def test_a_truncated_config_is_completed_from_a_verified_checkpoint(tmp_path):
    expected = write_run(run_directory := tmp_path / "run", STORED_SETTINGS)
    text = (config_path := run_directory / "config.yaml").read_text()
    write_checkpoint(run_directory, 1)
    (write_checkpoint(run_directory, 2) / "config.yaml").write_text(text.replace("keep: 10", "keep: 11"))
    for length in (0, text.index("0\n  overlap"), text.index("data:"), text.index("objective:")):
        config_path.write_text(text[:length])
        assert parse_resume(run_directory).config == expected

    config_path.write_text(
        text.replace("  keep: 10\n", "").replace("  steps: 200\n", "").replace("epochs: null", "epochs: 2")
    )
    assert parse_resume(run_directory).config == replace_settings(expected, {"train.epochs": 2, "train.steps": None})
    config_path.write_text(text.replace("every: 100", "every: 7").partition("0\n  overlap")[0])
    with pytest.raises(RunError, match=r"run/config\.yaml lacks"):
        parse_resume(run_directory)

    shutil.rmtree(run_directory / "checkpoints")
    config_path.write_text(text.replace("  keep: 10\n", ""))
    with pytest.raises(RunError, match=r"run/config\.yaml lacks checkpoint\.keep"):
        parse_resume(run_directory)


def test_a_damaged_run_record_is_reported(tmp_path):
    write_run(tmp_path / "run", {})
    write_checkpoint(tmp_path / "run", 1)
    (tmp_path / "run/run.json").write_text("")
    with pytest.raises(RunError, match=r"run\.json is missing or damaged.*model\.init_from"):
        parse_resume(tmp_path / "run", finetune=True)


def test_a_resume_compares_init_from_as_a_path_and_names_the_stated_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hf").mkdir()
    config = write_run(tmp_path / "run", {"model.init_from": "hf"})
    RunRecord(identity(config), "hf").write(tmp_path / "run")
    monkeypatch.setattr("credal_megatron.training.run_dir.acquire_lease", lambda *_: "job")
    directory = RunDirectory(tmp_path / "run", pytest.fail)
    for spelling in ("./hf/", str(tmp_path / "hf")):
        directory.check(replace_settings(config, {"model.init_from": spelling}))
    with pytest.raises(RunError, match=r"model\.init_from hf, not other"):
        directory.check(replace_settings(config, {"model.init_from": "other"}))
    with pytest.raises(RunError, match=r"leave out data\.validation"):
        directory.check(replace_settings(config, {"data.validation": "a.txt"}))


def test_a_released_run_keeps_its_settings_and_its_behaviour(tmp_path):
    write_run(tmp_path / "run", {})
    (tmp_path / "run/config.yaml").write_text("train: {steps: 9, lr: 1.0e-4, micro_batch_size: 16}\ndata: {train: a}")
    (tmp_path / "run/run.json").write_text(json.dumps({"credal_run_version": 1, "identity": {}, "init_from": None}))
    config = parse_resume(tmp_path / "run").on_ranks(2)
    assert (config.train.steps, config.train.lr, config.train.micro_batch_size) == (9, 1e-4, 8)
    assert (config.data.add_bos, config.data.train_on_validation_rows, config.model.length_exponent) == (False, True, 0)


def test_an_inherited_layout_is_reset_only_where_it_does_not_fit(tmp_path):
    def get_layout(rank_count, *flags):
        config = parse_resume(tmp_path / "run", *flags).on_ranks(rank_count)
        return config.parallel.tensor, config.parallel.pipeline, config.parallel.zero, config.train.micro_batch_size

    write_run(tmp_path / "run", STORED_SETTINGS)
    assert get_layout(2) == (2, 1, 3, 16)
    assert get_layout(1) == (1, 1, 3, 16)
    assert get_layout(4) == (2, 1, 3, 8)
    assert get_layout(4, "--parallel.pipeline=2") == (2, 2, 1, 16)
    with pytest.raises(ConfigError, match="does not divide the 1 rank"):
        get_layout(1, "--parallel.tensor=2")


def test_automatic_settings_are_derived_again(tmp_path):
    automatic = {"train.micro_batch_size": None, "train.precision": None, "train.global_batch_size": 16}
    write_run(tmp_path / "run", {"train.micro_batch_size": 1, "train.precision": "bf16"}, automatic)
    for flags in ([], ["--config", tmp_path / "run/config.yaml"]):
        request = parse_resume(tmp_path / "run", *flags)
        train = request.on_ranks(3).train
        assert (train.precision, train.global_batch_size, train.micro_batch_size) == (None, 18, 6)
        assert request.automatic == automatic
    assert parse_resume(tmp_path / "run", "--train.precision=bf16").config.train.precision == "bf16"


def test_relative_paths_are_resolved_from_another_working_directory(tmp_path):
    write_run(tmp_path / "run", STORED_SETTINGS | {"data.tokenizer": "owner/name"}, working_directory=str(tmp_path))
    for name in ("a.txt", "b1.txt"):
        (tmp_path / name).touch()
    data = parse_resume(tmp_path / "run").config.data
    assert (data.train, data.tokenizer) == ([f"{tmp_path}/a.txt", f"{tmp_path}/b*.txt"], "owner/name")


def test_a_run_without_progress_is_replaced_by_a_command_with_other_data(tmp_path):
    stored = write_run(tmp_path / "run", STORED_SETTINGS)
    (tmp_path / "run/metrics.jsonl").unlink()
    assert parse_resume(tmp_path / "run").config == stored
    assert parse_resume(tmp_path / "run", "--data.train=c.txt").config.model == Config().model


def test_a_run_is_resumed_with_only_its_directory_on_other_ranks(new_run, documents, tmp_path):
    for suffix in (".bin", ".idx"):
        (tmp_path / f"private{suffix}").write_bytes(documents.with_suffix(suffix).read_bytes())
        (tmp_path / f"private{suffix}").chmod(0o600)
    run = new_run(data__train=tmp_path / "private", checkpoint__every=1, checkpoint__keep=0, train__lr=1e-4)
    del run.settings["train.micro_batch_size"], run.settings["train.precision"]
    run.train()
    expected = read_settings(run)
    assert os.stat(run.folder).st_mode & 0o077 == 0

    run.settings = {"run.dir": run.folder, "train.steps": 6}
    changes = [line for line in run.train(2).log.splitlines() if "is now" in line]
    assert changes == ["train.steps was 4 and is now 6"]
    expected["train"] |= {"steps": 6, "micro_batch_size": 4}
    assert read_settings(run) == expected
    assert len(run.checkpoints()) == 6

    rates = run.column("lr")  # step 4 ended the first schedule at 1e-5, where the second has 4e-5
    assert rates[3:5] == pytest.approx([1e-5, 1.5e-5])


def test_a_ramp_is_resumed_exactly(new_run):
    first = new_run("first", model__layers=1, train__steps=2, checkpoint__every=3, checkpoint__keep=0)
    first.train()
    first.train(train__steps=8)
    assert first.column("lr")[:5] == pytest.approx([3e-3, 3e-4, 4.5e-4, 6e-4, 7.5e-4])

    second = new_run("second", model__layers=1, train__steps=8)
    shutil.copytree(first.folder, second.folder, ignore=shutil.ignore_patterns("step-*[68]", ".l*"))
    assert "Resuming from step 3" in second.train().log
    assert_identical(first, second)


def omit_continuation_file():
    Continuation.write = lambda self, checkpoint_directory: None


@pytest.mark.parametrize("is_released", [False, True])
def test_a_new_run_continues_with_unread_samples(new_run, is_released):
    # The weights stay constant, so the losses identify the samples.
    settings = {"train__lr": 1e-12, "objective__vacuity": "none", "model__layers": 1}
    first = new_run("first", train__steps=3, checkpoint__every=1, **settings)
    first.train(patch=omit_continuation_file if is_released else None)
    checkpoint_directory = first.folder / "checkpoints/step-00000001"
    second = new_run("second", model__init_from=checkpoint_directory, train__steps=2, run__seed=9, **settings)
    second.train()
    assert second.column("loss") == pytest.approx(first.column("loss")[1:], rel=1e-6)


def test_pretrained_weights_get_gentle_defaults_and_new_rows_for_appended_pieces(tmp_path):
    stock = save_stock(tmp_path / "stock", "llama3", num_hidden_layers=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "stock")
    tokenizer.add_tokens([f"<new{index}>" for index in range(VOCABULARY + 3 - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path / "extended")
    (tmp_path / "text.txt").write_text(f"the class of an object is {tokenizer.decode([VOCABULARY + 1])}" * 700)
    run = Run(tmp_path / "run", None)
    run.settings = {
        "run.dir": run.folder,
        "model.init_from": tmp_path / "stock",
        "data.train": tmp_path / "text.txt",
        "data.tokenizer": tmp_path / "extended",
        "train.steps": 1,
    }
    run.refuses("<new", "'!output_layer.weight'", train__freeze="output_layer.*")
    run.train(2, parallel__tensor=2)

    settings = read_settings(run)
    assert (settings["train"]["lr"], settings["train"]["seq_length"]) == (2e-5, 256)
    assert (settings["objective"]["vacuity"], settings["model"]["vocab_size"]) == ("none", VOCABULARY + 3)
    state = run.state(["weight"])
    for name, module in ((EMBEDDING, stock.model.embed_tokens), (OUTPUT, stock.lm_head)):
        expected = torch.cat([module.weight, module.weight.mean(0).expand(3, -1)])
        torch.testing.assert_close(state[name, "weight"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("source_rate", "source_terms", "overrides", "expected"),
    [
        (3e-3, ["wrong_token", "contrast"], {}, (3e-4, ["contrast", "wrong_token"], 0.5, 2048, 4)),
        (1e-4, "unanswerable", {"train.seq_length": 8192}, (2e-5, "none", None, 8192, 1)),
        (1e-6, "error", {"objective.vacuity": "evidence"}, (1e-6, ["error"], None, 2048, 4)),
    ],
)
def test_defaults_from_a_run(source_rate, source_terms, overrides, expected):
    source = SimpleNamespace(train={"lr": source_rate}, objective={"vacuity": source_terms, "weight": 0.5})
    defaults = derive_defaults(Config(model=ModelConfig(context_length=32768)), overrides, source)
    keys = ("train.lr", "objective.vacuity", "objective.weight", "train.seq_length", "train.global_batch_size")
    assert tuple(map(defaults.get, keys)) == (pytest.approx(expected[0]), *expected[1:])
    assert defaults.keys() <= set(SOURCE_DEPENDENT_KEYS)


def test_only_nearly_equal_rows_count_as_untrained(tmp_path):
    weight = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)) + 5
    weight[40:] = weight[40] + 0.01 * weight[:10].sin()
    part = Part.of([Shard.whole(EMBEDDING, weight, 1)], 0, copy=False).write(tmp_path)
    write_manifest(tmp_path, Progress(), {}, [part])
    assert TokenRows(Checkpoint(tmp_path), EMBEDDING, 50, 16).find_duplicates([0, 39, 41, 49]) == [41, 49]


@pytest.mark.parametrize("freeze", [None, ["embedding.*", "decoder.layers.{0..2}.*"], ["*", "!*.1.mlp.*"]])
def test_flop_count_matches_the_profiled_matmuls(freeze):
    model = ModelConfig(attention="softmax", vocab_size=256, tie_embeddings=True)
    config = Config(model=model, train=TrainConfig(freeze=freeze))
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    stock_config = LlamaConfig(vocab_size=256, num_hidden_layers=4, tie_word_embeddings=True, **shape)
    stock = AutoModelForCausalLM.from_config(stock_config, attn_implementation="eager")
    for weight in frozen_weights(config):
        for name in weight.parts:
            stock.get_parameter(name.replace("credal_attn", "self_attn")).requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        stock(torch.zeros(1, 64, dtype=torch.long)).logits.sum().backward()
    assert build_flop_counter(config)(64) == pytest.approx(counter.get_total_flops() / 64, rel=0.005)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the capabilities are a CPU's")
@pytest.mark.parametrize(("has_bf16", "expected_precision", "expected_rate"), [(True, "bf16", 3), (False, "fp32", 1)])
def test_native_precision_and_peak_rate(monkeypatch, has_bf16, expected_precision, expected_rate):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    rates = {torch.float32: 1, torch.bfloat16: 3 if has_bf16 else 0.02}
    monkeypatch.setattr(hardware, "product_flops", lambda dtype, device: rates[dtype])
    assert hardware.resolve_precision(TrainConfig(precision="native")) == expected_precision
    for precision in ("fp32", "bf16"):
        assert hardware.peak_flops(Config(train=TrainConfig(precision=precision)), torch.device("cpu")) == expected_rate
