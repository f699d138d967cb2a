import json
import runpy
import shlex
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from credal_megatron.arguments import parse_request
from credal_megatron.cli import main
from credal_megatron.config import Config, replace_settings
from credal_megatron.errors import ConfigError
from credal_megatron.scaling.machines import find_machine
from credal_megatron.scaling.planning.estimate import Estimate
from credal_megatron.scaling.settings import layout_of, settled

ROOT = Path(__file__).parents[2]
LLAMA_8B = ["--config", str(ROOT / "configs/8b.yaml"), "--gpu", "h100"]
CHECKS = runpy.run_path(str(ROOT / "tools/benchmarks/plan.py"))


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def run_by(made):
    """The settings that the plan's command gives a run."""
    words = shlex.split(made["command"])
    start = next(i for i, word in enumerate(words) if "pretrain" in word) + 1
    return parse_request("test", words[start:]).config


@pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")
def test_it_loads_no_torch():
    code = "import sys; from credal_megatron.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, "plan", *LLAMA_8B, "--gpus", "8"], capture_output=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(b"8,030,262,272 parameters on 8")  # Llama 3's 8,030,261,248, and 32 × 32 offsets
    assert done.stdout.splitlines()[-1].startswith(b"deepspeed --num_gpus 8 launch/pretrain.sh --config ")


def test_the_command_runs_the_best_layout_with_every_setting_kept(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awkward = "my data/it's $HOME; *.jsonl"
    made = plan(*LLAMA_8B, "--gpus", "32", "--data.train", awkward, "--hostfile", "our hosts")
    shown = subprocess.run(["sh", "-c", "printf '%s\\n' " + made["command"]], capture_output=True, text=True)
    words = shown.stdout.splitlines()
    assert words[:6] == ["credal", "pretrain", "--hostfile", "our hosts", "--gpus", "32"]
    config = parse_request("test", words[words.index("pretrain") + 1 :]).config.on_ranks(32)
    assert config.data.train == awkward
    assert layout_of(config, 32) == made["layouts"][0]["layout"]
    times = [row["step_seconds"] for row in made["layouts"]]
    assert times == sorted(times)
    assert all(row["memory_gib"] <= 0.9 * 79 for row in made["layouts"])


def test_the_search_finds_what_trying_everything_finds(plan):
    flags = [*LLAMA_8B[:2], "--train.seq_length", "1024", "--train.global_batch_size", "12"]
    config, _ = settled(parse_request("test", flags), "bf16")
    best = {}
    for tensor, pipeline, zero, interleave, micro, recompute in (
        (t, p, z, i, m, r)
        for t in (1, 2, 3, 6)
        for p in (1, 2, 3, 6)
        for z in (1, 2, 3)
        for i in (1, 2, 3, 4)
        for m in (1, 2, 3, 4, 6, 12)
        for r in (False, True)
    ):
        parallel = {"tensor": tensor, "pipeline": pipeline, "zero": zero, "interleave": interleave}
        changes = {f"parallel.{key}": x for key, x in parallel.items()}
        try:
            tried = replace_settings(config, changes | {"train.micro_batch_size": micro, "train.recompute": recompute})
            estimate = Estimate.of(tried.on_ranks(6), 6, find_machine("a100-40gb"))
        except ConfigError:
            continue
        if estimate.fits:
            best[tensor, pipeline, zero] = min(sum(estimate.seconds()), best.get((tensor, pipeline, zero), 1e9))
    rows = plan(*flags, "--gpus", "6", "--gpu", "a100-40gb")["layouts"]
    assert len(best) > 5
    assert any(row["layout"]["interleave"] > 1 for row in rows)
    assert {
        tuple(row["layout"][x] for x in ("tensor", "pipeline", "zero")): row["step_seconds"] for row in rows
    } == best


def test_a_layout_flag_stays_and_the_config_files_layout_does_not(plan):
    made = plan(*LLAMA_8B, "--gpus", "8", "--parallel.zero=2", "--train.recompute", "true")
    assert {(row["layout"]["zero"], row["layout"]["recompute"]) for row in made["layouts"]} == {(2, True)}
    assert len({row["layout"]["tensor"] for row in made["layouts"]}) > 1
    assert made["configured"]["layout"]["tensor"] == 4
    assert "--parallel.zero" not in shlex.split(made["command"])


@pytest.mark.parametrize(
    ("file", "name", "value"), [("70b", "zero", 3), ("70b", "pipeline", 1), ("8b", "interleave", 2)]
)
def test_a_layout_flag_need_not_suit_the_config_files_layout(plan, file, name, value):
    made = plan(f"--config={ROOT}/configs/{file}.yaml", "--gpus=64", "--gpu=h100", f"--parallel.{name}={value}")
    assert {row["layout"][name] for row in made["layouts"]} == {value}
    assert made["configured"] is None
    assert layout_of(run_by(made), 64) == made["layouts"][0]["layout"]


def test_the_command_keeps_the_precision_that_was_measured(plan, tmp_path):
    (tmp_path / "machine.json").write_text(json.dumps(asdict(find_machine("h100", "fp32"))))
    assert run_by(plan("--gpus=1", f"--gpu={tmp_path}")).train.precision == "fp32"


def test_it_says_when_the_launcher_would_not_start_what_was_planned(plan, tmp_path):
    def notes(*arguments):
        return " ".join(plan(*LLAMA_8B, "--parallel.zero=1", f"--hostfile={tmp_path}/hosts", *arguments)["notes"])

    assert "List 2 nodes" in notes("--gpus=16")
    (tmp_path / "hosts").write_text("a slots=8\nb slots=8\n")
    assert not notes("--gpus=16", "--data.train=my data/a.jsonl")
    assert "List 4 nodes" in notes("--gpus=32")
    assert not notes("--gpus=16", "--data.train", "data/*.jsonl")
    assert not notes("--gpus=8", "--data.train", "data/*.jsonl")


def test_the_search_stays_short_on_100_000_gpus(plan, monkeypatch):
    checked, check = [], Config.__post_init__
    monkeypatch.setattr(Config, "__post_init__", lambda config: checked.append(check(config)))
    made = plan(f"--config={ROOT}/configs/175b.yaml", "--gpus=100000", "--gpu=h100", "--train.global_batch_size=50000")
    assert len(checked) < 3 * len(made["layouts"])


def test_mixed_precision_adam_takes_12_bytes_a_weight_over_the_data_ranks(plan):
    flags = ["--parallel.tensor=1", "--parallel.pipeline=1", "--parallel.context=1", "--parallel.zero=3"]
    made = plan(*LLAMA_8B, "--gpus", "8", *flags)
    parts = made["layouts"][0]["memory_parts_gib"]
    assert [parts[name] * 2**30 * 8 / made["parameters"] for name in ("weights", "optimizer")] == pytest.approx([2, 12])


def test_measured_constants_are_used(plan, tmp_path, capsys):
    slow = asdict(find_machine("h100")) | {"link_gb_s": 3.6, "network_gb_s": None}
    (tmp_path / "machine.json").write_text(json.dumps(slow))
    fixed = [*LLAMA_8B, "--parallel.tensor", "8", "--train.recompute", "false", "--parallel.zero", "1"]
    row = plan(*fixed, "--gpus", "8", "--gpu", str(tmp_path))["layouts"][0]
    assert row["step_seconds"] == pytest.approx(row["sent_bytes"]["tensor"] / 3.6e9, rel=0.01)
    assert main(["plan", *fixed, "--gpus", "16", "--gpu", str(tmp_path)]) == 1
    assert "need network_gb_s, which was not measured" in capsys.readouterr().err


@pytest.mark.parametrize("interleave", [1, 2])
def test_the_bubble_is_that_of_an_even_pipeline(interleave):
    model = {"model.layers": 16, "model.hidden_size": 8192, "model.ffn_size": 32768, "model.vocab_size": 64}
    train = {"train.seq_length": 8192, "train.global_batch_size": 64, "train.micro_batch_size": 1}
    config = replace_settings(Config(), model | train | {"parallel.pipeline": 4, "parallel.interleave": interleave})
    compute, communication, bubble = Estimate.of(config, 4, find_machine("h100")).seconds()
    assert bubble / (compute + communication) == pytest.approx(3 / (64 * interleave), rel=0.02)


def test_one_micro_batch_takes_as_long_through_uneven_stages_as_through_one():
    model = {"model.layers": 14, "model.hidden_size": 8192, "model.ffn_size": 32768, "model.vocab_size": 64}
    config = replace_settings(Config(), model | {"train.seq_length": 8192, "train.global_batch_size": 1})
    free = replace(find_machine("h100"), memory_gb_s=1e9, link_gb_s=1e9, layer_ms=1e-9)
    whole, split = (
        Estimate.of(replace_settings(config, {"parallel.pipeline": n}).on_ranks(n), n, free) for n in (1, 8)
    )
    assert sum(split.seconds()) == pytest.approx(sum(whole.seconds()), rel=0.01)


def test_a_ring_that_straddles_nodes_is_held_to_its_smaller_part():
    """Of a ring of 12 ranks in nodes of 8, one node has 4, and so 4 network cards."""
    changes = {"model.vocab_size": 64, "train.seq_length": 24576, "train.global_batch_size": 2, "parallel.context": 12}
    config = replace_settings(Config(), changes).on_ranks(24)
    machine = replace(find_machine("h100"), latency_us=1e-9, layer_ms=1e-9)
    eights, fours = (Estimate.of(config, 24, replace(machine, node_size=n)) for n in (8, 4))
    sent = eights.figures()["sent_bytes"]["context"]
    assert sent / (4 * machine.network_gb_s * 1e9) < eights.seconds().communication < fours.seconds().communication


def test_times_are_as_close_to_measured_ones_as_the_manual_says():
    errors = {
        name: estimated / measured - 1
        for compare, names in (("one_h100", "ONE_H100"), ("published", "PUBLISHED"))
        for name in CHECKS[names]
        for measured, estimated in [CHECKS[compare](name)]
    }
    manual = (ROOT / "docs/scaling.md").read_text().replace("−", "-").splitlines()
    for name, error in errors.items():
        assert any(line.startswith(f"| {name} |") and line.endswith(f"| {error:+.0%} |") for line in manual), name
        assert "ZeRO-3" in name or abs(error) < 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", str(ROOT / "configs/175b.yaml")], "no layout of 174,986,646,528 parameters fits on 8 × H100"),
        (["--gpus", "7"], "no layout on 7 GPU(s) divides"),
        (["--gpus", "12"], "not whole nodes of 8"),
        (["--gpus", "0"], "--gpus is 0"),
        (["--gpus", "10000000000"], "from 1 to 1,048,576"),
        (["--gpu", "h1000"], "not one of a100"),
        (["--gpu", __file__], "is not JSON"),
        (["--node-size", "0"], "--node-size is 0"),
        (["--model.init_from", "some/model"], "shape is unknown"),
        (["--model.layers", "100000"], "past the limit"),
        (["--model.classes", "[a, b]"], "for causal language models"),
        (["--model.layer", "3"], "did you mean model.layers"),
    ],
)
def test_refusals(capsys, arguments, message):
    assert main(["plan", "--gpus", "8", "--gpu", "h100", *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


@pytest.mark.parametrize("change", [{"memory_gib": 0}, {"layer_ms": None}, {"node_size": 1.5}, {"extra": 1}])
def test_bad_constants_are_refused(tmp_path, change):
    (path := tmp_path / "constants.json").write_text(json.dumps(asdict(find_machine("h100")) | change))
    with pytest.raises(ConfigError, match="exactly these" if "extra" in change else f"has {next(iter(change))}"):
        find_machine(str(path))
