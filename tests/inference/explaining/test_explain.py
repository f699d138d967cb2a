"""Explanations of a language model, judged by Captum and by the transformers model called directly."""

import math
import shutil

import pytest
import torch
from scipy.stats import spearmanr

from credal_megatron.errors import ConfigError, DataError
from credal_megatron.hf import CredalForSequenceClassification
from credal_megatron.inference import load
from credal_megatron.inference.explaining import explainer
from credal_megatron.inference.explaining.integration import Integral
from tests.inference.explaining.checks import assert_agree, by_captum, embedded, scored_text

EOS = 1


def ids_of(model, text):
    return model.export.transformers_tokenizer(text).input_ids


def text_vacuity(model):
    return lambda x: model.network(inputs_embeds=x, output_vacuity=True).vacuity[:, -1, :, :-1].mean((1, 2))


def test_text_from_zero(model, words):
    (made,), (scored,) = model.explain([words(6)], tolerance=1e-4), model.score([words(6)])
    input = embedded(model, ids_of(model, words(6)))
    reference = torch.cat([input[:1], 0 * input[1:]])
    assert_agree(made, by_captum(text_vacuity(model), input, reference))
    assert ("".join(made.tokens), made.answer, made.preparation_shift) == ("<s>" + words(6), None, 0)
    assert made.target == pytest.approx(scored.vacuity, abs=1e-6)
    assert made.reference_target == pytest.approx(text_vacuity(model)(reference[None]).item(), abs=1e-6)


def test_a_first_token_starts_from_eos(make_export, words):
    model = load(make_export(prefix=False), "cpu")
    input = embedded(model, ids_of(model, words(5)))
    reference = torch.cat([embedded(model, [EOS]), 0 * input[1:]])
    assert_agree(model.explain([words(5)], tolerance=1e-4)[0], by_captum(text_vacuity(model), input, reference))


def test_the_mean_over_training_rows(model, words):
    text, others = words(5), [words(2), words(9)]
    rows = [*others, text, {"question": "another kind"}, ""]
    (made,) = model.explain([text], reference="training", reference_rows=rows, tolerance=1e-4)
    ids, function, parts, shifts = ids_of(model, text), text_vacuity(model), [], []
    for other in (ids_of(model, other) for other in others):
        prepared = embedded(model, (other + ids_of(model, " ")[1:] * len(ids))[: len(ids)])
        parts.append(by_captum(function, embedded(model, ids), prepared))
        shifts.append(abs(function(prepared[None]) - function(embedded(model, other)[None])).item())
    assert_agree(made, sum(parts) / 2)
    assert sorted(x.preparation_shift for x in made.references) == pytest.approx(sorted(shifts), abs=1e-6)
    assert made.preparation_shift == pytest.approx(sum(shifts) / 2, abs=1e-6)
    assert made.evaluations == sum(x.evaluations for x in made.references)


def test_references_that_cancel_have_not_converged(model, words, monkeypatch):
    misses = [0.2, -0.2, 0.0]

    def off(line, *_):
        made = torch.full((len(ids_of(model, words(5))), 1), miss := misses.pop())
        return Integral(made, made, 0.5, 0.5, abs(miss) * len(made), 0.01, 9)

    monkeypatch.setattr(explainer, "refine", off)
    (made,) = model.explain([words(5)], reference="training", reference_rows=[words(n) for n in (2, 3, 4)])
    assert (made.residual, made.converged, made.error_bound > 1) == (0, False, True)
    assert [x.converged for x in made.references] == [True, False, False]


def test_a_pair_explains_only_what_differs(model):
    rows = ["1 2 X 3 4 5 6", "1 2"]
    made, same = model.explain(rows, reference="pair", reference_rows=["1 2 YZ 3 4 7 6", "1 2"])
    assert scored_text(made) == "X5"
    assert (made.converged, made.preparation_shift > 0) == (True, True)
    assert (same.converged, any(same.scores), same.rank_agreement) == (True, False, None)


def test_a_question_keeps_its_frame_and_its_answer(model):
    turns = [("system", "S"), ("user", "aé 1"), ("assistant", "R"), ("user", "0 <end>a")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    (made,), (scored,) = model.explain([row], max_new_tokens=4), model.score([row], max_new_tokens=4)
    assert (made.answer, made.converged, scored.scored_tokens > 1) == (scored.answer, True, True)
    assert made.target == pytest.approx(scored.vacuity, abs=1e-6)
    assert "".join(made.tokens).endswith("<s>user\n0 <end>a<end>\n<s>assistant\n")
    assert scored_text(made) == "aé 10 <end>a"


def test_a_classifier(export, tmp_path):
    folder = shutil.copytree(export, tmp_path / "export")
    source = load(export, "cpu").export
    config = source.config
    source.tokenizer.export_for_classifier(folder, config.max_position_embeddings)
    config.update({"causal": False, "architectures": ["CredalForSequenceClassification"]})
    config.id2label = {0: "no", 1: "yes"}
    torch.manual_seed(0)
    CredalForSequenceClassification(config).save_pretrained(folder)
    model, row = load(folder, "cpu"), {"text": "one", "text_pair": "two"}
    (made,), (scored,) = model.explain([row]), model.score([row])
    assert (made.answer, made.converged, made.target) == (scored.answer, True, pytest.approx(scored.vacuity, abs=1e-6))
    assert [token for token, score in zip(made.tokens, made.scores, strict=True) if not score] == [
        "<s>",
        "</s>",
        "</s>",
    ]


def test_the_masking_test(model):
    text = "7, 8; X!"
    (made,) = model.explain([text], masking_test=True)
    input, function, changes = embedded(model, ids_of(model, text)), text_vacuity(model), {}
    for place in map(made.tokens.index, "78X"):
        changes[place] = abs(function(input.index_fill(0, torch.tensor(place), 0)[None]).item() - made.target)
    top = max(changes, key=made.scores.__getitem__)
    assert made.masking.token == top
    assert made.masking.advantage == pytest.approx(changes.pop(top) - sum(changes.values()) / 2, abs=1e-6)
    assert model.explain(["7, !"], masking_test=True)[0].masking is None


def test_the_two_resolutions(model, words):
    fine, coarse = (model.explain([words(12)], budget=budget)[0] for budget in (9, 5))
    scores = [x.scores[1:-1] for x in (fine, coarse)]
    assert fine.rank_agreement == pytest.approx(spearmanr(*scores).statistic)
    assert fine.rank_agreement < 1
    assert fine.resolution_difference >= math.dist(*scores) / max(math.hypot(*x) for x in scores) > 0


def test_sampling_follows_the_seed(model, words):
    rows, options = [words(4), words(5)], {"method": "expected", "budget": 40}
    first = model.explain(rows, **options)[1]
    assert (
        first.scores == model.explain(rows[1:], **options)[0].scores != model.explain(rows, seed=1, **options)[1].scores
    )
    assert (first.evaluations, first.converged) == (40, False)


def test_the_weights_are_frozen_and_then_left_as_they_were(model, words):
    seen, weight = [], model.network.model.norm.weight
    with model.network.model.register_forward_pre_hook(lambda *_: seen.append(weight.requires_grad)):
        with torch.inference_mode():
            made = model.explain([words(3)], batch_size=1)
        assert made[0].scores == pytest.approx(model.explain([words(3)])[0].scores, abs=1e-5)
    assert (set(seen), weight.requires_grad, weight.grad) == ({False}, True, None)


def test_rows_that_are_skipped(model, words, monkeypatch):
    monkeypatch.setattr(explainer, "MOST_BYTES", 4 * 32 * 3 * 100)
    empty, long, large, huge = model.explain(["", words(200), "12", "a" * 1_000_001])
    assert "characters" in huge.skipped
    assert (empty.skipped, empty.converged, empty.target) == ("it is empty", False, None)
    assert "at most 96" in long.skipped
    assert "--budget to 100" in large.skipped


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantity": "width"}, ConfigError, "has no width"),
        ({"reference": "mean"}, ConfigError, "zero, training, pair"),
        ({"reference": "training"}, ConfigError, "an export holds none"),
        ({"reference_rows": ["b"]}, ConfigError, "Add --reference training"),
        ({"references": 2}, ConfigError, "counts training rows"),
        ({"budget": 10**9}, ConfigError, "from 5 to 4,096"),
        ({"tolerance": math.nan}, ConfigError, "--tolerance is nan"),
        ({"reference": "pair", "reference_rows": ["b", "c"]}, DataError, "there are more"),
        ({"reference": "pair", "reference_rows": [""]}, DataError, "it is empty"),
        ({"reference": "pair", "reference_rows": [{"question": "b"}]}, DataError, "one is plain text"),
        ({"reference": "training", "reference_rows": ["a b"]}, DataError, "has 0 other rows"),
        ({"reference": "training", "reference_rows": ["c"], "references": 2}, DataError, "2 are needed"),
    ],
)
def test_what_is_refused(model, shapes, options, error, message):
    with pytest.raises(error, match=message):
        model.explain(["a b"], **options)
    assert not shapes
