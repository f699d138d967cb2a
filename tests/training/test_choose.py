"""Training a multiple-choice model, judged by plain torch, and the way from a run to an export and back."""

import random
from dataclasses import replace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForMultipleChoice, AutoTokenizer

from credal_megatron.checkpoint.description import Description
from credal_megatron.checkpoint.export import export
from credal_megatron.checkpoint.importing import import_model
from credal_megatron.core.questions import Style
from credal_megatron.data.examples import load_examples, plan_examples
from tests.inference.commands import write_rows
from tests.models import save_stock
from tests.runs import SMALL, Finetune, Run, assert_identical
from tests.training import plain
from tests.training.test_classify import weights_of
from tests.training.test_parity import WORDS, relative

WORDS = WORDS | {
    "published": {"model__choice_head": "published"},
    "rival": {"model__choice_head": "softmax"},
    "listed": {"model__list_options": True},
    "first": {"train__freeze": "[embedding.*, decoder.layers.0.*]"},
}


class Choose(Run):
    command = "finetune"
    defaults = SMALL | {"model.vocab_size": 301, "model.layers": 2, "train.lr": 3e-3, "train.steps": 3}
    defaults |= {"train.seq_length": 131, "train.global_batch_size": 4}


def questions(count, seed=0):
    draw = random.Random(seed)

    def words(most):
        return " ".join(draw.choices(["the", "class", "of", "an", "object", "is", "value"], k=draw.randint(1, most)))

    rows = [
        {"question": words(9), "options": [words(3) for _ in range(draw.choice([2, 3, 4, 7]))]} for _ in range(count)
    ]
    return [row | {"answer": draw.randrange(len(row["options"]))} for row in rows]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("choose") / "rows.jsonl", questions(30))


def examples_of(run):
    about = Description(run.folder)
    config, model = replace(run.config(), model=about.model), about.model
    settings = model.vocab_size, config.train.seq_length, run.folder.parent / ".credal_cache", config.objective
    return config, load_examples(
        config.data, about.tokenizer(), *settings, style=Style.of(model.choice_head, model.list_options)
    )


@pytest.mark.parametrize(
    "layout",
    [
        # Every head's vacuity crosses the pipeline, and its gradient comes back.
        pytest.param("tp2 pp2 recompute quick", marks=pytest.mark.gpu_check),
        "cp3 micro2 window zero2",  # a branch may lie on another rank than its stem, or on two
        "tp2 nosp dp2 zero3 listed",  # one rank's validation has no question
        "cp2 pp2 published untied",
        "single softmax rival first untied",
    ],
)
def test_layout(layout, rows, tmp_path):
    settings = {key: x for word in layout.split() for key, x in WORDS[word].items()}
    run = Choose(tmp_path / "run", rows, **settings)
    run.train((2 if "dp2" in layout else 1) * run.config().parallel.replica_size)

    config, examples = examples_of(run)
    samples, frozen = plan_examples(examples, config), ["embedding", "layers.0"] * ("first" in layout)
    steps, _, weights, moments = plain.train(config, frozen, samples, plain.evaluate_choices)
    for row, expected in zip(run.metrics(), steps, strict=True):
        found = row["loss"], row["grad_norm"], row["width_loss"]
        assert found == pytest.approx((expected["loss"], expected["grad_norm"], expected["vacuity_loss"]), rel=2e-5)
    loss, *_, figures = plain.evaluate_choices(weights, config, samples.validation)
    for key, expected in (figures | {"loss": loss.item()}).items():
        assert row[f"validation_{key}"] == pytest.approx(expected, rel=1e-4), key
    state = run.state()
    assert sum(x.numel() for x in weights.values()) == config.model.parameter_count()
    for name, expected in weights.items():
        assert (state[name, "weight"] - expected).abs().max() <= 2e-5, name
        assert name not in moments or relative(state[name, "exp_avg"], moments[name]) <= 1e-4, name


def test_resuming_in_a_later_epoch(rows, tmp_path):
    whole, parts = (Choose(tmp_path / x, rows, train__min_lr_ratio=1, train__steps=8) for x in ("whole", "parts"))
    whole.train()
    parts.train(train__steps=6)
    parts.refuses("has model.choice_head random_set", model__choice_head="softmax")
    parts.train()
    assert sum(whole.column("loss_tokens")[:6]) > 30
    assert_identical(whole, parts)


@pytest.mark.parametrize(("head", "family"), [("random_set", "smollm3"), ("published", "smollm2")])
def test_from_a_language_model_to_an_export_and_back(head, family, rows, tmp_path):
    save_stock(tmp_path / "stock", family)
    chosen = {"model__choice_head": head} if head == "published" else {}
    run = Finetune(tmp_path / "run", rows, model__init_from=tmp_path / "stock", data__holdout=0, **chosen)
    assert f"with the {head} head" in run.train(train__steps=2, train__seq_length=200).log
    out = tmp_path / "out"
    assert max(export(run.folder, out).errors.values()) < 1e-5

    model, tokenizer = AutoModelForMultipleChoice.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    some = questions(30)[:6]
    inputs, labels = model.encode(tokenizer, some), torch.tensor([row["answer"] for row in some])
    output = model(**inputs, labels=labels, output_vacuity=True)
    run.settings["train.seq_length"] = 200
    (config, examples), weights, losses = examples_of(run), weights_of(run), []
    for row, label in enumerate(labels.tolist()):
        ids, read = (inputs[name][row, inputs["attention_mask"][row] == 1] for name in ("input_ids", "option_ids"))
        assert examples.train[0].read(row)[0].tolist() == [*ids.tolist(), label]
        spans = [(int(x[0]), int(x[-1]) + 1) for x in ((read == k + 1).nonzero() for k in range(read.max()))]
        expected, loss, width_loss, _ = plain.choose(weights, config.model, ids, spans, label)
        found = torch.stack([output[name][row] for name in ("belief", "plausibility", "pignistic", "width")])
        torch.testing.assert_close(found[:, : len(spans)], expected, rtol=0, atol=2e-5)
        stem = spans[0][0]
        torch.testing.assert_close(output.vacuity[row, ..., :stem], plain.states(weights, config.model, ids[:stem])[1])
        losses.append(loss + width_loss)
    assert output.loss.item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    left = {name: torch.nn.functional.pad(x, (3, 0)) for name, x in inputs.items()}
    torch.testing.assert_close(model(**left).width, output.width, rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match="AutoModelForMultipleChoice"):
        AutoModelForCausalLM.from_pretrained(out)

    import_model(str(out), tmp_path / "again")
    export(tmp_path / "again", tmp_path / "second", verify=False)
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tmp_path / "second" / name).read_bytes() == (out / name).read_bytes(), name


def test_what_is_refused(rows, tmp_path):
    run = Choose(tmp_path / "run", rows)
    run.refuses("objective.vacuity to none", objective__vacuity="evidence")
    run.refuses("is causal", model__causal=False)
    run.refuses("too long", "Raise train.seq_length", train__seq_length=12)


def test_the_batch_is_small_unless_it_is_set(rows, tmp_path):
    run = Choose(tmp_path / "run", rows, train__steps=1)
    run.settings = {key: x for key, x in run.settings.items() if "batch_size" not in key}
    run.train(2)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["train"]["global_batch_size"] == 2
