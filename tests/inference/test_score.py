from dataclasses import asdict

import pytest
import torch

from credal_megatron.data.tasks import task_from_row
from credal_megatron.errors import UserError
from credal_megatron.hf import batching
from credal_megatron.inference import load, scoring, texts
from credal_megatron.inference.options import Decoding
from tests.inference.reference import Measured, Reference, geometric_mean, rounded


def assert_figures(score, measured):
    own, top, vacuity = measured
    found = (1 - score.uncertainty, score.max_probability, score.vacuity, score.scored_tokens)
    expected = (geometric_mean(own), geometric_mean(top), vacuity.mean().item(), len(own))
    assert found == pytest.approx(expected, rel=1e-4)


def test_text_is_scored_by_its_own_tokens(model, export, words, monkeypatch):
    monkeypatch.setattr(texts, "LOGITS_AT_ONCE", 353 * 7)
    reference, rows, held = Reference(export), [words(count) for count in (20, 1, 45, 8)], []
    with model.network.lm_head.register_forward_hook(lambda _, __, logits: held.append(logits.numel())):
        scores = model.score(rows)
    assert max(held) == 353 * 7
    for text, score in zip(rows, scores, strict=True):
        start, *ids = reference.tokenizer(text).input_ids
        assert_figures(score, reference.measure([start], ids))
        assert (score.answer, score.skipped) == (None, None)


@pytest.mark.parametrize("length", [95, 96, 166, 167, 300])
def test_long_text_is_scored_once_in_overlapping_windows(model, export, words, length):
    reference = Reference(export)
    ids = reference.tokenizer(words(400)).input_ids[: length + 1]
    # Of the 96 places in a later window, <s> takes one and the overlap 24.
    parts = [reference.measure(ids[:1], ids[1:96])]
    parts += [reference.measure([0, *ids[at - 24 : at]], ids[at : at + 71]) for at in range(96, len(ids), 71)]
    (score,) = model.score([reference.tokenizer.decode(ids[1:])], batch_size=2)
    assert score.scored_tokens == length
    assert_figures(score, Measured(*map(torch.cat, zip(*parts, strict=True))))


def test_a_question_is_answered_without_its_gold_answer(model):
    asked = {"role": "user", "content": "hello"}
    rows = [{"prompt": "hello", "completion": "gold"}, {"messages": [asked, {"role": "assistant", "content": "gold"}]}]
    made = model.generate("hello")
    for score in model.score([*rows, {"question": "hello", "answers": ["gold"]}], batch_size=1):
        assert (score.answer, score.stop_reason) == (made.text.strip(), made.stop_reason)
        assert score.scored_tokens == len(made.tokens)
        assert (score.uncertainty, score.vacuity) == (made.uncertainty, made.vacuity)


def test_order_and_results_do_not_depend_on_batches_or_chunks(model, words, monkeypatch):
    counts = (7, 25, 2, 130, 0, 16, 11, 210, 4, 30, 1, 19)
    rows = [words(count) if place % 3 == 1 else {"prompt": words(count)} for place, count in enumerate(counts)]
    alone = [asdict(model.score([row], max_new_tokens=8)[0]) | {"id": place} for place, row in enumerate(rows)]
    for batch_size, chunk in ((3, 700), (64, 10**6)):
        monkeypatch.setattr(scoring, "CHUNK_TOKENS", chunk)
        scores = model.score(rows, max_new_tokens=8, batch_size=batch_size)
        assert list(map(asdict, scores)) == [rounded(row, 1e-4) for row in alone]


def test_batches_are_sorted_and_capped_by_rows_and_tokens(model, shapes, monkeypatch):
    monkeypatch.setattr(batching, "TOKENS_PER_ROW", 10)
    model.score(["#" * count for count in (3, 19, 3, 60, 3, 19, 3, 3, 3)], batch_size=4)
    assert shapes == [(1, 60), (2, 19), (4, 3), (2, 3)]


def test_short_rows_are_not_padded_to_a_much_longer_one(model, shapes):
    model.score(["#" * count for count in (10, 80, 9, 70, 10)])
    assert shapes == [(2, 80), (3, 10)]


def test_rows_are_read_only_a_chunk_ahead(model, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 1000)
    rows = (model.export.encode(task_from_row("", number)) for number in range(1000))
    next(scoring.run_rows(model.network, model.export, rows, Decoding(), 4, lambda *_: None))
    assert next(rows).task.id < 10


def test_rows_that_cannot_be_scored_keep_their_place(twin):
    scores = load(twin).score(["", {"prompt": " "}, "#", {"id": "long", "prompt": "#" * 96}, "##"])
    assert [score.id for score in scores] == [0, 1, 2, "long", 4]
    for score, reason in zip(scores, ["empty", "empty", "one token", "no room"], strict=False):
        assert reason in score.skipped
        assert (score.answer, score.uncertainty, score.max_probability, score.scored_tokens) == (None, None, None, 0)
    assert (scores[-1].skipped, scores[-1].vacuity, scores[-1].scored_tokens) == (None, None, 1)


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [("hello", "Put it in a list"), ({"text": "hello"}, "Put it in a list"), (["hello", {"x": 1}], "row 1")],
)
def test_bad_rows_are_refused_before_the_model_runs(model, shapes, monkeypatch, rows, complaint):
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 1)
    with pytest.raises(UserError, match=complaint):
        model.score(rows)
    assert not shapes
