"""Training a classifier, judged by plain torch, and the way from a run to an export and back."""

import json
import random
from dataclasses import replace

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from credal_megatron.checkpoint.description import Description
from credal_megatron.checkpoint.export import export
from credal_megatron.checkpoint.format import Checkpoint
from credal_megatron.checkpoint.importing import import_model
from credal_megatron.data.examples import load_examples, plan_examples
from tests.inference.commands import write_rows
from tests.models import save_stock
from tests.runs import SMALL, Run, assert_identical
from tests.training import plain
from tests.training.test_parity import WORDS, relative

CLASSES = ["maybe", "no", "yes"]
HEAD = "output_layer.weight"


class Classify(Run):
    command = "finetune"
    defaults = SMALL | {"model.vocab_size": 301, "model.layers": 2, "model.causal": False, "train.lr": 3e-3}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(["the", "class", "of", "an", "object", "is", "value"], k=draw.randint(1, most)))

    pairs = [{"premise": words(7), "hypothesis": words(3), "label": draw.choice(CLASSES)} for _ in range(120)]
    return write_rows(tmp_path_factory.mktemp("classify") / "rows.jsonl", pairs)


@pytest.fixture
def new_run(tmp_path, rows):
    return lambda name="run", data=rows, **settings: Classify(tmp_path / name, data, **settings)


def weights_of(run):
    return {name: x for (name, _), x in run.state(["weight"]).items()}


def examples_of(run):
    """The run's config with the classes that it found, and its examples."""
    about = Description(run.folder)
    config = replace(run.config(), model=about.model)
    size, length, cache = about.model.vocab_size, config.train.seq_length, run.folder.parent / ".credal_cache"
    return config, load_examples(config.data, about.tokenizer(), size, length, cache, config.objective, CLASSES)


@pytest.mark.parametrize(
    "layout",
    [
        "single softmax micro8",
        "tp2 pp2 recompute gated all",  # the second tensor rank's logits are all padding
        # A query needs the keys of its document that lie in later chunks.
        pytest.param("cp3 micro2 contrast", marks=pytest.mark.gpu_check),
        "tp2 dp2 zero3 causal evidence",
    ],
)
def test_layout(layout, new_run):
    settings = {"objective__weight": 1.0}
    for word in layout.split():
        settings |= (WORDS | {"causal": {"model__causal": True}})[word]
    run = new_run(**settings)
    run.train((2 if "dp2" in layout else 1) * run.config().parallel.replica_size)

    config, examples = examples_of(run)
    samples = plan_examples(examples, config)
    steps, _, weights, moments = plain.train(config, samples=samples, evaluate=plain.evaluate_classes)
    for row, expected in zip(run.metrics(), steps, strict=True):
        for key in ("tokens", "loss", "grad_norm", "vacuity_loss"):
            assert row.get(key, 0.0) == pytest.approx(expected[key], rel=1e-5), f"{key}, step {row['step']}"
    loss, *_, accuracy = plain.evaluate_classes(weights, config, samples.validation)
    assert (row["validation_loss"], row["validation_accuracy"]) == pytest.approx((loss.item(), accuracy), rel=1e-5)
    state = run.state()
    assert sum(x.numel() for x in weights.values()) == config.model.parameter_count()
    for name, expected in weights.items():
        assert (state[name, "weight"] - expected).abs().max() <= 1e-5, name
        assert relative(state[name, "exp_avg"], moments[name]) <= 1e-4, name


def test_a_resumed_run_keeps_its_classes(new_run):
    whole, parts = (new_run(name, train__min_lr_ratio=1) for name in ("whole", "parts"))
    for run, steps in ((whole, 4), (parts, 2)):
        run.train(model__classes=["yes", "no", "maybe"], train__steps=steps)
    parts.refuses("has model.classes ['yes', 'no', 'maybe']", model__classes=CLASSES)
    parts.train()
    assert_identical(whole, parts)


def test_from_a_language_model_to_an_export_and_back(new_run, rows, tmp_path):
    save_stock(tmp_path / "stock")
    import_model(str(tmp_path / "stock"), tmp_path / "imported")
    run = new_run(model__init_from=tmp_path / "imported", train__steps=1, train__lr=1e-12, data__holdout=0)
    run.settings = {key: x for key, x in run.settings.items() if key not in SMALL or not key.startswith("model.")}
    assert "Training a bidirectional classifier" in run.train(2, parallel__tensor=2).log
    config, examples = examples_of(run)
    weights, before = weights_of(run), Checkpoint(tmp_path / "imported")
    expected = {name: before.read(name) for name in before.names} | {HEAD: plain.initial_weights(config)[HEAD]}
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)

    out = tmp_path / "out"
    assert max(export(run.folder, out).errors.values()) < 1e-5
    assert yaml.safe_load((out / "README.md").read_text().split("---")[1])["pipeline_tag"] == "text-classification"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    some = [json.loads(line) for line in rows.read_text().splitlines()[:5]]
    pairs = [{"text": row["premise"], "text_pair": row["hypothesis"]} for row in some]
    found = pipeline("text-classification", model, tokenizer=tokenizer)(pairs, batch_size=5, top_k=None)
    for number, (row, scores) in enumerate(zip(some, found, strict=True)):
        ids = tokenizer(row["premise"], row["hypothesis"]).input_ids
        assert examples.train[0].read(number)[0].tolist() == [*ids, CLASSES.index(row["label"])]
        # The oracle does not know llama3's RoPE, which the export's own verification covers.
        probabilities = model(torch.tensor([ids])).logits[0].softmax(0).tolist()
        assert {x["label"]: x["score"] for x in scores} == pytest.approx(dict(zip(CLASSES, probabilities, strict=True)))

    import_model(str(out), tmp_path / "again")
    export(tmp_path / "again", tmp_path / "second", verify=False)
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tmp_path / "second" / name).read_bytes() == (out / name).read_bytes(), name


def test_labelled_text_can_still_train_a_language_model(new_run, tmp_path):
    data = write_rows(tmp_path / "reviews.jsonl", [{"text": f"a film of {i} parts", "label": i % 2} for i in range(40)])
    save_stock(tmp_path / "stock")
    run = new_run(data=data, model__init_from=tmp_path / "stock", model__classes="[]", train__steps=1)
    run.settings = {key: x for key, x in run.settings.items() if key not in SMALL or not key.startswith("model.")}
    run.refuses("would see its labels")
    del run.settings["model.causal"]
    run.train()
    del run.settings["model.classes"]
    assert "Training a language model" in run.train(train__steps=2).log


def test_what_is_refused(new_run):
    new_run().refuses("rows.jsonl, line ", "'maybe' is not among the classes", model__classes=["yes", "no"])
    new_run().refuses("put quotes around", model__classes="[yes, no]")
    new_run().refuses("needs model.init_from", model__classes="[]", model__causal=True)
    new_run().refuses("is for questions", objective__vacuity="unanswerable")
