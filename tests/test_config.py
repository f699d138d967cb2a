import ast
import inspect
import os
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from credal_megatron.arguments import parse_request
from credal_megatron.config import Config, ModelConfig, TrainConfig
from credal_megatron.errors import ConfigError
from credal_megatron.training.schedule import learning_rate, plan_ramp

CONFIGS = Path(__file__).parents[1] / "configs"


def parse(*arguments):
    return parse_request("credal pretrain", [str(x) for x in arguments]).config


@pytest.mark.parametrize(
    ("name", "parameters", "ranks"),
    # Less the offsets, one for each head, the first four are the published models' counts.
    [("135m", 134_515_008, 8), ("1b", 1_235_814_400, 8), ("8b", 8_030_261_248, 8), ("70b", 70_553_706_496, 64)],
)
def test_shipped_sizes(name, parameters, ranks):
    model = parse("--config", CONFIGS / f"{name}.yaml").on_ranks(ranks).model
    assert model.parameter_count() == parameters + model.layers * model.heads


def test_the_other_shipped_configs():
    assert parse("--config", CONFIGS / "tiny.yaml").model == ModelConfig()
    assert parse("--config", CONFIGS / "small.yaml").model.parameter_count() == pytest.approx(2.75e6, rel=0.01)
    assert parse("--config", CONFIGS / "175b.yaml").on_ranks(1024).model.parameter_count() == pytest.approx(
        175e9, rel=1e-3
    )


def test_flags_override_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes(b"\xef\xbb\xbftrain:\r\n  lr: 1e-4\r\n\r\n  steps: 7\r\ndata:\r\n  train: [a.txt, b.txt]\r\n")
    config = parse("--local_rank=0", "--config", path, "--train.steps", 9)
    assert (config.train.lr, config.train.steps, config.data.train) == (1e-4, 9, ["a.txt", "b.txt"])


def test_integer_settings_accept_scientific_notation(tmp_path):
    (tmp_path / "run.yaml").write_text("train:\n  steps: 1e5\n  seq_length: 2.048e3\n")
    flags = ["--train.warmup_steps", "2e3", "--checkpoint.every=1E+4", "--run.dir", "1e5"]
    config = parse("--config", tmp_path / "run.yaml", *flags)
    actual = [config.train.steps, config.train.seq_length, config.train.warmup_steps, config.checkpoint.every]
    assert list(map(repr, actual)) == ["100000", "2048", "2000", "10000"]
    assert config.run.dir == "1e5"


@pytest.mark.parametrize("blend", ["[0.7, a, 3, b]", "['0.7', a, '3', b]", "0.7 a 3 b"])
def test_megatron_blend_syntax(tmp_path, blend):
    (tmp_path / "run.yaml").write_text(f"data:\n  train: {blend}\n")
    for config in (parse("--data.train", blend), parse("--config", tmp_path / "run.yaml")):
        assert (config.data.train, config.data.weights) == (["a", "b"], [0.7, 3])


def test_a_source_with_a_numeric_name_is_not_a_blend_weight(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024").mkdir()
    assert parse("--data.train", "[2024, a]").data.train == ["2024", "a"]


@pytest.mark.parametrize("finetune", [False, True])
def test_help_describes_every_setting(finetune, capsys):
    with pytest.raises(SystemExit):
        parse_request("credal", ["--help"], finetune)
    help_text = "".join(capsys.readouterr().out.split())
    for section in vars(Config()).values():
        statements = ast.parse(inspect.getsource(type(section))).body[0].body
        for statement, following in pairwise([*statements, None]):
            if isinstance(statement, ast.AnnAssign):
                assert "".join(following.value.value.split()) in help_text, statement.target.id


@pytest.mark.parametrize("source", ["2024", "a[1].jsonl", "hf://datasets/a/b?subset=c&split=d", "notes: 1.txt"])
def test_a_source_stays_text_and_a_saved_config_reads_back(tmp_path, source):
    config = parse("--data.train", source, "--run.dir", "007")
    assert (config.data.train, config.run.dir) == (source, "007")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    assert parse("--config", tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model.layerz 3", "unknown setting model.layerz: did you mean model.layers"),
        ("--train.steps many", "train.steps: Expected type: int"),
        ("--train.steps 1.5e0", "train.steps: Expected type: int"),
        pytest.param("--train.lr " + "9" * 400, "--train.lr: a number has 400 digits", id="long number"),
        ("--data.train [1,a,2,b] --data.weights [1,2]", "set data.weights to null"),
        ("--data.train [1,a,-2,b]", "one positive number for each"),
        ("--train.precision fp16", "train.precision"),
        ("--train.lr 0", "train.lr is 0.0: it must be above 0"),
        ("--train.lr .nan", "train.lr"),
        ("--data.train a b", r"write a list as '\[a, b\]'"),
        ("--data.train a --data.weights [1,2]", "one positive number for each"),
        ("--data.train []", "data.train is empty"),
        ("--config absent.yaml", "absent.yaml"),
        ("--parallel.zero 0", "1, 2 or 3"),
        ("--parallel.zero 3 --parallel.pipeline 2", "ZeRO-3 cannot run with a pipeline"),
        ("--parallel.tensor 4", "must divide model.kv_heads"),
        ("--parallel.pipeline 5", "more than model.layers"),
        ("--parallel.interleave 2", "needs a pipeline"),
        ("--parallel.tensor 2", "does not divide the 1 rank"),
        ("--train.micro_batch_size 5", "multiple of 5"),
        ("--train.seq_length 100000000", "past the limit"),
        ("--train.steps null", "one of train.steps and train.epochs"),
        ("--model.unrotated_layers [4]", "numbered 0 to 3"),
        ("--model.window_layers [1]", "needs model.window"),
        ('--model.rope_scaling {"rope_type":"llama3","factor":2}', "needs high_freq_factor"),
        ('--data.columns {"prompt":"q"}', "is for fine-tuning"),
        ("--model.attention softmax --objective.vacuity error", "no vacuity"),
    ],
)
def test_bad_flags(arguments, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        parse(*arguments.split()).on_ranks(1)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"model:\n  layerz: 3", "did you mean model.layers"),
        (b"modl:\n  layers: 3", "unknown setting modl.layers"),
        (b"model: [\n", "not valid YAML"),
        (b"model:\n  attention:\n", "model.attention has no value"),
        (b"model: 3", "model is a section"),
        (b"model:\n  layers: 2\nmodel:\n  heads: 2", "model.* twice"),
        pytest.param(b"run: {}\nmodel: " + b"[" * 2000 + b"]" * 2000, "bad.yaml, line 2: .* nested", id="deep"),
        pytest.param(
            "".join(["a0: &a0 []\n", *(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000))]).encode(),
            r"bad.yaml, line \d+: .* nested",
            id="deep through aliases",
        ),
        pytest.param(b"train:\n  steps: " + b"7" * 5000, "bad.yaml, line 2: .* 5,000 digits", id="long number"),
        (b"", "sections of settings"),
        ("train:\n  steps: 3".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_bytes(text)
    with pytest.raises(ConfigError, match=message) as refusal:
        parse("--config", tmp_path / "bad.yaml")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "ranks", "size"),
    [
        ("", 1, 16),
        ("", 4, 4),
        ("--train.seq_length 1000", 1, 4),
        ("--train.seq_length 9000", 1, 1),
        ("--parallel.pipeline 2", 4, 4),
    ],
)
def test_the_default_micro_batch(arguments, ranks, size):
    assert parse(*arguments.split()).on_ranks(ranks).train.micro_batch_size == size


def test_fine_tuning_has_its_own_defaults_and_leaves_the_model_open():
    def request(*arguments):
        return parse_request("credal finetune", [str(x) for x in arguments], finetune=True)

    with pytest.raises(ConfigError, match=r"needs data\.train"):
        request("--model.init_from", "a")
    recipe = ["--config", CONFIGS / "dolly.yaml", "--data.train", "a", "--parallel.tensor", 3]
    by_epochs, by_steps = request(*recipe), request(*recipe, "--train.steps=7", "--model.attention", "credal")
    assert (by_epochs.config.train.steps, by_epochs.config.train.epochs) == (None, 1)
    assert (by_steps.config.train.steps, by_steps.config.train.epochs) == (7, None)
    assert by_steps.stated == {"init_from", "attention"}
    assert by_steps.config.train.weight_decay == 0 != parse().train.weight_decay
    assert parse("--config", CONFIGS / "tiny.yaml", "--train.epochs", 2).train.steps is None
    assert parse("--train.epochs", 2, "--config", CONFIGS / "tiny.yaml").train.epochs is None
    assert parse("--train.steps", 7, "--config", CONFIGS / "dolly.yaml").train.steps is None
    assert parse("--config", CONFIGS / "tiny.yaml", "--config", CONFIGS / "dolly.yaml").train.steps is None
    assert parse("--config", CONFIGS / "dolly.yaml", "--config", CONFIGS / "tiny.yaml").train.epochs is None


def test_a_config_from_a_pipe_and_what_is_printed(capsys):
    read, write = os.pipe()
    os.write(write, b"model: {init_from: somewhere, window: 9}")
    os.close(write)
    with pytest.raises(SystemExit):
        parse("--config", f"/dev/fd/{read}", "--print_config")
    os.close(read)
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["model"] == {"init_from": "somewhere", "window": 9}
    assert printed["train"].items() < asdict(TrainConfig()).items()
    assert "lr" not in printed["train"]  # as a --config file, it would override the default for trained weights


def test_schedules():
    train = replace(Config().train, steps=10, warmup_steps=2, lr=2.0, min_lr_ratio=0.25, decay_fraction=0.3)
    assert [learning_rate(step, train) for step in (1, 2, 6, 10)] == pytest.approx([1, 2, 1.25, 0.5])
    stable = replace(train, schedule="wsd")
    assert [learning_rate(step, stable) for step in range(1, 11)] == pytest.approx([1, *[2] * 6, 1.5, 1, 0.5])
    assert learning_rate(1, TrainConfig(steps=1, warmup_steps=0, schedule="wsd")) == TrainConfig().lr


def compute_resumed_rates(train, *resumes):
    """The rate of every step. Each resume is the step of its checkpoint and the settings that it changes."""
    rates, ramp = [], None
    for step, changes in resumes:
        rates += [learning_rate(index + 1, train, ramp) for index in range(len(rates), step)]
        ramp, train = plan_ramp(step, train, ramp, replace(train, **changes)), replace(train, **changes)
    return rates + [learning_rate(index + 1, train, ramp) for index in range(len(rates), train.steps)]


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
@pytest.mark.parametrize("warmup_steps", [0, 40])
@pytest.mark.parametrize(
    "resumes",
    [
        [(200, {"steps": 1000})],
        [(190, {"steps": 1000}), (193, {"steps": 2000}), (2000, {"steps": 9000})],
        [(100, {"lr": 1.5})],
        [(100, {"steps": 130})],
    ],
    ids=["extended", "extended repeatedly", "higher rate", "shortened"],
)
def test_a_changed_schedule_has_no_jump(schedule, warmup_steps, resumes):
    train = TrainConfig(steps=200, lr=1.0, warmup_steps=warmup_steps, schedule=schedule)
    rates = compute_resumed_rates(train, *resumes)
    last_step, changes = resumes[-1]
    final = replace(train, **changes)
    assert max(abs(after - before) for before, after in pairwise(rates)) < 0.051 * final.lr
    assert rates[-1] == pytest.approx(0.1 * final.lr)
    assert max(rates[last_step:]) > 0.5
    assert compute_resumed_rates(train, *resumes, (last_step + 2, {})) == rates


def test_a_lower_rate_applies_at_once():
    train = TrainConfig(steps=200, lr=1.0, schedule="wsd")
    assert compute_resumed_rates(train, (50, {"lr": 0.01}))[49:51] == pytest.approx([1, 0.01])
