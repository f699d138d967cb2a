"""What a run reports, and what it refuses before it starts."""

import json
import os
from functools import partial

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from credal_megatron.arguments import parse_request
from credal_megatron.training import run as training_run
from credal_megatron.training.batches import Batches
from credal_megatron.training.loop import Trainer
from credal_megatron.training.zero import ZeroEngine
from tests.runs import Run, write_documents


def test_the_default_model_learns_and_reports(tmp_path):
    run = Run(tmp_path / "run", None)
    run.settings = {"run.dir": run.folder, "train.steps": 60, "train.global_batch_size": 4}
    log = run.train().log
    assert all(
        line.startswith(("Trained", "Prepared", "credal", "step", "Finished")) or "tokens" in line
        for line in log.splitlines()
    ), log

    rows = run.metrics()
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[-1]["validation_loss"] < rows[0]["loss"] - 1
    figures = ("loss", "grad_norm", "vacuity", "tokens_per_second", "mfu", "memory_gib")
    assert all(row[key] > 0 for row in rows for key in figures)
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for key in figures:
        assert [event.value for event in board.Scalars(key)] == pytest.approx(run.column(key), rel=1e-6)
    picture = board.Images("vacuity_by_layer_and_head")[-1]
    assert (picture.step, picture.width, picture.height) == (60, 64, 64)
    assert board.Histograms("log_alpha0/3")[-1].histogram_value.num == 4 * rows[-1]["tokens"]

    config = parse_request("test", ["--config", str(run.folder / "config.yaml")]).config
    assert None not in (config.model.vocab_size, config.train.precision, config.train.micro_batch_size)
    checkpoint = run.folder / "checkpoints/step-00000060"
    assert {path.name for path in checkpoint.iterdir()} == {
        "manifest.json",
        "config.yaml",
        "continuation.json",
        "tokenizer",
        "rank-00000.safetensors",
    }
    assert json.loads((checkpoint / "manifest.json").read_text())["progress"] == {
        "step": 60,
        "samples": 240,
        "updates": 60,
    }
    assert yaml.safe_load((checkpoint / "config.yaml").read_text())["train"]["steps"] == 60


def test_bad_input_is_one_line_and_harms_nothing(new_run, tmp_path):
    run, rows = new_run(), tmp_path / "rows.jsonl"
    run.folder.mkdir()
    (run.folder / "slurm-7.out").touch()
    rows.write_text('{"body": "some words"}\n')
    run.refuses("absent.txt", data__train=tmp_path / "absent.txt")
    run.refuses("body", "column", data__train=rows, model__vocab_size=None)
    run.refuses(
        "too little data",
        data__train=None,
        train__seq_length=10**6,
        data__cache_dir=run.folder / "cache",
        model__vocab_size=None,
    )
    run.refuses("beyond the vocabulary of 100", model__vocab_size=100)
    run.refuses("need at least", "GiB", model__hidden_size=2**15, model__layers=999)
    run.refuses("neither a checkpoint nor a run", model__init_from=tmp_path)
    run.train()  # none of those has spoilt the directory

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("precious")
    new_run("mine").refuses("holds other files")
    (tmp_path / "mine/run.json").write_text('{"status": "COMPLETED"}')
    new_run("mine").refuses("holds other files")
    assert len(list((tmp_path / "mine").iterdir())) == 2
    assert (tmp_path / "mine/config.yaml").read_text() == "precious"
    new_run("rows.jsonl").refuses("cannot use run.dir")


def in_own_folder(root):
    os.chdir(root / os.environ["RANK"])


def test_every_node_must_see_the_same_data_and_run_directory(new_run, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    options = {"ranks": 2, "patch": partial(in_own_folder, tmp_path)}
    new_run(run__dir="local").refuses("rank 1", "not rank 0's run.dir", **options)
    write_documents(tmp_path / "0/data", [999])
    new_run(data__train="data.bin").refuses("rank 1", "data.idx", **options)
    write_documents(tmp_path / "1/data", [998])
    new_run(data__train="data.bin").refuses("rank 1", "data here and on rank 0 differ", **options)


def prepare_without_a_group():
    load = training_run.load_corpus

    def loading(*arguments):
        assert not torch.distributed.is_initialized()
        return load(*arguments)

    training_run.load_corpus = loading


def test_raw_files_are_prepared_once_before_the_process_group(new_run, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(" ".join(f"{name}{i**3}" for i in range(2000)))
    settings = {"data__train": [str(tmp_path / "a.txt"), str(tmp_path / "b.txt")], "data__weights": [3, 1]}
    settings |= {"model__vocab_size": None, "train__steps": 1}
    log = new_run(**settings).train(2, prepare_without_a_group).log
    assert (log.count("Trained a tokenizer"), log.count("Prepared")) == (1, 2)
    assert "Prepared" not in new_run("again", **settings).train().log


def blank_the_last_ranks_labels():
    pack = Batches._pack

    def packing(self, samples, count):
        return pack(self, [] if os.environ["RANK"] == "1" else samples, count)

    Batches._pack = packing


def test_a_rank_with_no_labelled_token_stays_finite(new_run):
    run = new_run(objective__vacuity="error")
    run.train(2, blank_the_last_ranks_labels)
    assert not any(run.column("skipped"))
    assert all(row[key] > 0 for row in run.metrics() for key in ("loss", "grad_norm", "vacuity"))


def repeat_one_sample():
    pack = Batches._pack
    Batches._pack = lambda self, samples, count: pack(self, [self._samples.train[0]], 1) * count


@pytest.mark.parametrize(
    "layout", [{"parallel__zero": stage, "parallel__offload": on} for stage in (1, 2, 3) for on in (False, True)]
)
def test_bf16_gradients_are_summed_in_fp32(new_run, tmp_path, layout):
    """The mean of 256 equal gradients is that gradient, exactly. Summed in bf16 it would be off by percents."""
    settings = {"data__train": write_documents(tmp_path / "long", [9999]), "data__holdout": 0, "train__seq_length": 8}
    settings |= {"train__precision": "bf16", "train__steps": 1, "model__layers": 1}
    one, many = (new_run(str(n), train__global_batch_size=n, **settings, **layout) for n in (1, 256))
    one.train(patch=repeat_one_sample)
    many.train(patch=repeat_one_sample)
    torch.testing.assert_close(many.state(["exp_avg"]), one.state(["exp_avg"]), rtol=1e-4, atol=1e-9)


def watch_memory():
    from credal_megatron.training import zero

    build, restore = zero.build_chunks, ZeroEngine.restore

    def building(config):
        chunks = build(config)
        assert not any(parameter.numel() for parameter in chunks[0].parameters())
        return chunks

    def restoring(self, updates):
        held = sum(shard.state["weight"].numel() for shard in self.shards)
        assert 0 < held <= 0.26 * sum(parameter.ds_numel for parameter in self.chunks[0].parameters())
        restore(self, updates)

    zero.build_chunks, ZeroEngine.restore = building, restoring


def test_under_zero_3_a_rank_builds_loads_and_saves_only_its_share(new_run):
    run = new_run(parallel__zero=3, train__steps=1)
    run.train(4, watch_memory)
    run.train(4, watch_memory, train__steps=2)
    sizes = [path.stat().st_size for path in run.folder.glob("checkpoints/step-00000002/rank-*")]
    assert len(sizes) == 4
    assert max(sizes) < 0.3 * sum(sizes)


def assert_aligned():
    def train(self, *_):
        weights = [x for name, x in self._engine.chunks[0].named_parameters() if "evidence_offset" not in name]
        assert all(weight.data_ptr() % 16 == 0 for weight in weights)
        return {}

    Trainer.train = train


def test_offsets_do_not_misalign_the_other_weights(new_run):
    new_run(model__heads=3, model__kv_heads=3, model__head_size=8, train__precision="bf16").train(patch=assert_aligned)
