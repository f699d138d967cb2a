"""Fine-tuning a Hugging Face model, judged by transformers' own model, chat template and torch's AdamW."""

import json
import os
import random
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from credal_megatron.checkpoint.export import export
from credal_megatron.checkpoint.importing import import_model
from credal_megatron.data.tokenizer import load_tokenizer
from tests.models import save_stock
from tests.runs import Finetune, Run, assert_identical
from tests.training.plain import verdict_loss

SAMPLES = 8  # that the rows are packed into, so one step is one epoch


def conversation(draw):
    def words(most):
        return " ".join(draw.choices(["the", "class", "of", "an", "object", "is", "value"], k=draw.randint(1, most)))

    turns = [("user", words(14)), ("assistant", words(5))] * draw.choice([1, 1, 2])
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("finetune"), random.Random(0)
    save_stock(folder / "stock", "qwen2")
    import_model(str(folder / "stock"), folder / "imported", vacuity=0.1)
    export(folder / "imported", folder / "export", verify=False)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": conversation(draw)}) + "\n" for _ in range(17)))
    return folder


@pytest.fixture
def new_run(tmp_path, shared):
    def make(name="run", start="imported", **settings):
        settings = {"model__init_from": shared / start, "data__holdout": 0} | settings
        return Finetune(tmp_path / name, shared / "rows.jsonl", **settings)

    return make


def train_with_transformers(folder, rows, train):
    """One conversation at a time, with loss on each reply and the token that ends it."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    examples = []
    for line in rows.read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(messages).input_ids)
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True).input_ids)
            stop = len(tokenizer.apply_chat_template(messages[: turn + 1]).input_ids)
            labels[start:stop] = ids[start:stop]
        examples.append((ids[:-1], labels[1:]))
    labels = torch.cat([labels for _, labels in examples])

    adam = torch.optim.AdamW(model.parameters(), train.lr, (train.adam_beta1, train.adam_beta2), train.adam_eps, 0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, train.steps - 1, train.lr * train.min_lr_ratio)
    steps = []
    for _ in range(train.steps):
        loss = F.cross_entropy(torch.cat([model(ids[None]).logits[0] for ids, _ in examples]), labels)
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        adam.step()
        cosine.step()
        counts = {"tokens": len(labels), "loss_tokens": int((labels >= 0).sum())}
        steps.append({"loss": loss.item(), "grad_norm": norm.item()} | counts)
    return steps, model


@pytest.mark.parametrize(
    ("ranks", "start", "settings"),
    [
        (1, "stock", {"model__attention": "softmax"}),
        (2, "imported", {"model__attention": "softmax", "parallel__tensor": 2}),
        pytest.param(1, "export", {"train__micro_batch_size": 4}, marks=pytest.mark.gpu_check),
        pytest.param(2, "imported", {"parallel__zero": 3}, marks=pytest.mark.gpu_check),
        (4, "imported", {"parallel__pipeline": 2, "parallel__context": 2}),
        (8, "imported", {"parallel__pipeline": 2, "parallel__tensor": 2, "parallel__zero": 2}),
    ],
    ids=["twin", "twin tp2", "from an export", "dp2 zero3", "pp2 cp2", "tp2 pp2 dp2"],
)
def test_every_layout_learns_what_transformers_would(new_run, shared, tmp_path, ranks, start, settings):
    run = new_run(start=start, train__steps=3, **settings)
    assert "3.00 epoch(s)" in run.train(ranks).log
    judge = shared / ("stock" if "model__attention" in settings else "export")
    steps, model = train_with_transformers(judge, shared / "rows.jsonl", run.config().train)
    for row, expected in zip(run.metrics(), steps, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=2e-5)

    export(run.folder, tmp_path / "out")
    tokens = torch.randint(380, (1, 60))
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    torch.testing.assert_close(found, model(tokens).logits, rtol=0, atol=2e-4)


def test_a_model_is_imported_once_and_kept_with_the_run(new_run, shared, tmp_path):
    shutil.copytree(shared / "stock", tmp_path / "stock")
    settings = {"model__init_from": tmp_path / "stock", "train__global_batch_size": 2, "parallel__pipeline": 2}
    settings |= {"train__steps": None, "train__epochs": 1.5, "train__freeze": "decoder.layers.{0..2}.mlp.*"}
    whole, broken = new_run("whole", **settings), new_run("broken", **settings)
    assert whole.train(2).log.count("Perplexity on held-out text") == 1
    assert whole.column("step") == list(range(1, 1 + SAMPLES * 3 // 4))

    broken.train(2, run__time_limit_minutes=1e-9)
    shutil.rmtree(broken.folder / "checkpoints")  # as if it had failed before its first save
    assert "Importing" not in broken.train(2, run__time_limit_minutes=1e-9).log
    shutil.rmtree(tmp_path / "stock")
    assert "Resuming from step 1" in broken.train(2, run__time_limit_minutes=None).log
    assert_identical(whole, broken)

    assert "raise train.epochs" in broken.train(2).log
    broken.refuses("train.freeze", ranks=2, train__freeze=None)
    broken.train(2, parallel__pipeline=1, train__epochs=2, train__global_batch_size=4)
    assert broken.column("step")[-2:] == [6, 7]


def test_a_wider_offset_starts_as_the_same_model(new_run):
    head, query = new_run("head", train__steps=2), new_run("query", train__steps=2, model__evidence_offset="query")
    head.train()
    query.train()
    assert query.column("loss")[0] == head.column("loss")[0]
    assert query.state(["weight"])["decoder.layers.0.self_attention.evidence_offset.weight", "weight"].any()
    assert yaml.safe_load((query.folder / "config.yaml").read_text())["model"]["qkv_bias"]

    for change, name in (
        ({"model__evidence_offset": "head"}, "offset query"),
        ({"model__attention": "softmax"}, "attention"),
    ):
        new_run("narrower", model__init_from=query.folder, **change).refuses(name)


def test_only_pretrained_weights_keep_the_habit_of_bos(shared, tmp_path):
    (tmp_path / "text.txt").write_text("the class of an object " * 200)
    tokenizer = shared / "imported/tokenizer"
    run = Run(
        tmp_path / "run", tmp_path / "text.txt", data__tokenizer=tokenizer, model__vocab_size=None, train__steps=1
    )
    run.train()
    assert (load_tokenizer(tokenizer).prefix, load_tokenizer(run.folder / "tokenizer").prefix) == ([0], [])


def test_naming_the_models_own_tokenizer_changes_nothing(new_run, shared):
    run = new_run(data__tokenizer=shared / "stock", train__steps=1, model__rope_theta=900)
    assert "model.rope_theta was 500.0" in run.train().log
    assert load_tokenizer(run.folder / "tokenizer").prefix == [0]


def enter_own_node(folder):
    os.chdir(folder / f"node{os.environ['RANK']}")


def test_nodes_that_see_different_checkpoints_are_refused(new_run, shared, tmp_path):
    run, nodes = new_run(model__init_from="start"), partial(enter_own_node, tmp_path)
    shutil.copytree(shared / "imported", tmp_path / "node0/start")
    (tmp_path / "node1").mkdir()
    run.refuses("start is missing here, or is not rank 0's", ranks=2, patch=nodes)
    import_model(str(shared / "stock"), tmp_path / "node1/start", vacuity=0.2)
    run.refuses("start is missing here, or is not rank 0's", ranks=2, patch=nodes)


def test_rows_that_are_left_out_are_reported(new_run, tmp_path):
    rows = [{"ask": "a class", "say": "an object"}, {"ask": "is " * 200, "say": "so"}, {"ask": "why", "say": ""}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = new_run(data__train=tmp_path / "rows.jsonl", data__columns="{prompt: ask, completion: say}", train__steps=1)
    log = run.train().log
    assert "kept 1 of 3 rows" in log
    (report,) = json.loads((run.folder / "data_report.json").read_text()).values()
    assert (report["too_long"], report["no_answer"]) == (1, 1)


def test_mistakes_are_refused_before_the_import(new_run, tmp_path):
    run = new_run(start="stock")
    run.refuses("model.layers 4, not 2", model__layers=2)
    run.refuses("must divide model.heads (4)", ranks=3, parallel__tensor=3)
    run.refuses("'model.layers.0.*', which matches no weight", "decoder.layers.N.mlp", train__freeze="model.layers.0.*")
    run.refuses("no weight to train", train__freeze="*")
    run.refuses("absent.jsonl", data__train=tmp_path / "absent.jsonl")
    assert not list(run.folder.rglob("*.safetensors"))


def test_a_loss_on_unanswerable_questions(new_run, shared, tmp_path):
    rows = [{"context": "a class " * (i + 1), "question": "is", "answers": ["a"] * (i > 1)} for i in range(7)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = new_run(data__train=tmp_path / "rows.jsonl", objective__vacuity="unanswerable", objective__weight=2)
    # One sample holds all the rows, and both ranks have it.
    run.train(4, train__steps=1, train__seq_length=512, train__global_batch_size=2, parallel__pipeline=2)

    model, tokenizer = (kind.from_pretrained(shared / "export") for kind in (AutoModelForCausalLM, AutoTokenizer))
    vacuities, losses = [], []
    for row in rows:
        asked = [{"role": "user", "content": f"{row['context']}\n\nQuestion: is"}]
        reply = {"role": "assistant", "content": "a" if row["answers"] else "unanswerable"}
        prompt = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids)
        ids = tokenizer.apply_chat_template([*asked, reply], return_tensors="pt").input_ids
        output = model(ids, output_vacuity=True)
        vacuities.append(output.vacuity[0, -1, :, prompt - 1].mean())
        losses.append(F.cross_entropy(output.logits[0, prompt - 1 : -1], ids[0, prompt:], reduction="none"))
    extra = verdict_loss(torch.stack(vacuities[2:]), torch.stack(vacuities[:2]))
    (torch.cat(losses).mean() + 2 * extra).backward()
    (found,) = run.metrics()
    assert found["vacuity_loss"] == pytest.approx(extra.item(), rel=1e-5)
    assert found["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-5)
