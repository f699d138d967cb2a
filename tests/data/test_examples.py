import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from credal_megatron.config import Config, DataConfig, ObjectiveConfig, RunConfig, TrainConfig
from credal_megatron.data import examples as module
from credal_megatron.data.bundling import best_fit
from credal_megatron.data.example_files import Bundle
from credal_megatron.data.examples import load_examples, plan_examples
from credal_megatron.data.packing import NO_LABEL, pack
from credal_megatron.data.prompts import Prompter
from credal_megatron.data.tokenizer import load_pretrained_tokenizer, load_tokenizer
from credal_megatron.errors import DataError


def sums(count, start=0):
    """Sorted by length, as such files often are. A digit is a token."""
    return [{"prompt": f"{start + i:04}", "completion": "7" * (1 + 24 * i // count)} for i in range(count)]


def drawn(samples, first, count):
    return [samples.train[i].examples for i in range(first, first + count)]


@pytest.fixture
def write(tmp_path):
    def rows(content, name="rows"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
        return str(tmp_path / f"{name}.jsonl")

    return rows


@pytest.fixture
def load(tmp_path, prepared):
    ours = load_tokenizer(prepared)

    def examples(train, seq_length=64, tokenizer=ours, vocab_size=1000, objective=None, **data):
        return load_examples(
            DataConfig(train=train, **data),
            tokenizer,
            vocab_size,
            seq_length,
            tmp_path / "cache",
            objective or ObjectiveConfig(),
        )

    return examples


@pytest.fixture
def plan(load):
    def samples(train, seed=0, seq_length=64, validation_samples=256, **data):
        data = {"holdout": 0.0} | data
        config = Config(
            run=RunConfig(seed=seed),
            data=DataConfig(train=train, **data),
            train=TrainConfig(seq_length=seq_length, validation_samples=validation_samples),
        )
        return plan_examples(load(train, seq_length, **data), config)

    return samples


def test_every_row_is_accounted_for(write, load):
    source = write(
        [
            {"prompt": "12", "completion": "345678", "topic": "a"},  # 9 tokens, in exactly 8 positions
            {"prompt": "12", "completion": "3456789"},
            {"prompt": "12", "completion": " "},
            {"prompt": "12"},
            {"prompt": "", "completion": "3"},
        ]
    )
    examples = load(source, 8)
    assert json.loads(json.dumps(examples.report))[source] == {
        "rows": 5,
        "kept": 1,
        "too_long": 1,
        "no_answer": 2,
        "no_label": 0,
        "no_label_at": [],
        "empty": 1,
        "zero_weight": 0,
        "cut": 0,
        "examples": 1,
        "tokens_with_loss": 7,
        "tokens_without_loss": 2,
        "longest": 9,
        "too_long_at": [f"{source}, line 2"],
        "no_answer_at": [f"{source}, line 3", f"{source}, line 4"],
        "unused_columns": ["topic"],
    }
    for words in ("kept 1 of 5", "1 too long (train.seq_length 9", "2 with no answer", "1 with no text", "'topic'"):
        assert any(words in line for line in examples.summary())


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "nothing to train on: 0 rows"),
        ([{"prompt": "1", "reply": "2"}], {}, "1 with no answer.*data.columns.*'prompt', 'reply'"),
        (sums(3), {"seq_length": 2}, "3 too long.*Raise train.seq_length"),
        (sums(3), {"columns": {"context": "pasage"}}, "No row has the column 'pasage'.*'prompt', 'completion'"),
        (sums(3), {"vocab_size": 300}, "model.vocab_size is 300"),
    ],
)
def test_useless_data_is_refused_with_the_reason(write, load, rows, options, message):
    with pytest.raises(DataError, match=message):
        load(write(rows), **options)


def test_a_bad_row_in_the_last_file_is_found_before_any_tokenizing(write, load):
    with mock.patch.object(Prompter, "examples") as tokenize, pytest.raises(DataError, match=r"b\.jsonl, line 4"):
        load(write(sums(3)), validation=write([*sums(3), {"messages": 1}], "b"))
    tokenize.assert_not_called()


def test_one_row_that_needs_a_template_gives_it_to_all(write, load):
    raw = write(sums(3))
    assert load(raw).tokenizer.chat_template is None
    sources = [raw, write([*sums(3), {"instruction": "1", "output": "2"}], "b")]
    examples = load(sources)
    assert examples.tokenizer.decode(examples.train[0].read(0)[0]) == "User: 0000\nAssistant: 7"
    resumed = load(sources, tokenizer=examples.tokenizer)
    assert [file.fingerprint for file in resumed.train] == [file.fingerprint for file in examples.train]


def test_the_cache_is_built_once_and_follows_what_decides_the_tokens(write, load, hf_folder):
    source = write(sums(30))
    with (
        mock.patch.object(module, "write_examples", wraps=module.write_examples) as build,
        ThreadPoolExecutor(3) as pool,
    ):
        assert len(set(pool.map(lambda _: load(source).train[0].fingerprint, range(3)))) == 1
        assert build.call_count == 1
    plain = load_tokenizer(hf_folder)
    templates = [plain.with_template(text + "{{ messages[-1].content }}") for text in "ab"]
    found = [load(source, tokenizer=x) for x in (plain, load_pretrained_tokenizer(hf_folder), *templates)]
    assert len({examples.train[0].fingerprint for examples in (*found, load(source), load(source, 9))}) == 6


def test_the_fingerprint_covers_the_loss_and_not_the_batches(write, load, monkeypatch):
    first = load(write([{"prompt": "1", "completion": "23"}] * 9, "a")).train[0]
    assert load(write([{"prompt": "12", "completion": "3"}] * 9, "b")).train[0].fingerprint != first.fingerprint
    monkeypatch.setattr("credal_megatron.data.workers.BATCH_CHARS", 1)
    assert load(write([{"prompt": "1", "completion": "23"}] * 9, "c")).train[0].fingerprint == first.fingerprint


@pytest.mark.parametrize("pattern", ["examples-*/loss", "examples-*/examples.json", "rows-*/survey.json"])
def test_a_truncated_cache_file_is_rebuilt(write, load, tmp_path, pattern):
    source = write(sums(9))
    load(source)
    [path] = tmp_path.glob(f"cache/{pattern}")
    expected_content = path.read_bytes()
    path.write_bytes(expected_content[:1])
    load(source)
    assert path.read_bytes() == expected_content


@pytest.mark.parametrize("name", ["prepared", "hf_folder"])
@pytest.mark.parametrize("seq_length", [2, 7, 1000])
def test_long_text_is_cut_so_that_each_token_is_predicted_once(request, write, load, texts, name, seq_length):
    tokenizer = load_pretrained_tokenizer(request.getfixturevalue(name))
    [file] = load(write(texts[:1]), seq_length, tokenizer).train
    windows = [file.read(i) for i in range(len(file))]
    ids = [*tokenizer.prefix, *tokenizer.encode(texts[:1])[0], tokenizer.eos_id]
    assert [token for tokens, loss in windows for token in tokens[loss]] == ids[1:]
    assert all(tokens[: len(tokenizer.prefix)].tolist() == tokenizer.prefix for tokens, _ in windows)
    assert not any(loss[0] for _, loss in windows)  # nothing comes before it
    assert file.sizes().max() <= seq_length


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=60).map(sorted))
def test_best_fit_agrees_with_a_plain_search(sizes):
    loads = []
    for size in reversed(sizes):
        fullest = max((load for load in loads if load + size <= 30), default=0)
        if fullest:
            loads.remove(fullest)
        loads.append(fullest + size)
    assert sorted(np.bincount(best_fit(np.array(sizes), 30), sizes)) == sorted(loads)


def test_each_epoch_holds_every_example_once_with_new_neighbours(write, plan):
    source = write(sums(400))
    samples = plan(source)
    count, sizes = samples.train.per_epoch, samples.train[0].file.sizes()
    assert count < 1.02 * sizes.sum() / 64
    epochs = [drawn(samples, first, count) for first in (0, count, 10**9 * count)] + [drawn(plan(source, 1), 0, count)]
    for epoch in epochs:
        assert sorted(i for sample in epoch for i in sample) == list(range(400))
        assert max(sizes[list(sample)].sum() for sample in epoch) <= 64
        assert abs(np.corrcoef(range(count), [max(sample) for sample in epoch])[0, 1]) < 0.35
    assert len({sample for epoch in epochs for sample in epoch}) > 3.8 * count
    assert drawn(plan(source), count - 3, 6) == epochs[0][-3:] + epochs[1][:3]


def test_sources_are_blended_by_weight(write, plan):
    samples = plan([write(sums(50), "a"), write(sums(5), "b")], weights=[1, 3])
    assert sorted(Counter(samples.train[i].file.name[-7] for i in range(40)).items()) == [("a", 10), ("b", 30)]


def test_the_holdout_follows_the_content_and_not_the_seed_or_the_order(write, plan):
    def contents(bundles):
        return {tuple(bundle.file.read(i)[0]) for bundle in bundles for i in bundle.examples}

    rows = sums(200) * 2
    samples = plan(write(rows), holdout=0.1)
    held = contents(samples.validation)
    trained = contents(samples.train[i] for i in range(samples.train.per_epoch))
    assert (len(held), len(trained), len(held | trained)) == (20, 180, 200)
    assert len(set(map(len, held))) > 8
    random.Random(0).shuffle(rows)
    assert contents(plan(write(rows, "b"), seed=1, holdout=0.1).validation) == held


@pytest.mark.parametrize(("rows", "holdout", "held"), [(1, 0.5, 0), (2, 0.01, 1), (3, 0.99, 2), (3, 0.0, 0)])
def test_tiny_data_keeps_something_to_train_on(write, plan, rows, holdout, held):
    samples = plan(write(sums(rows)), holdout=holdout)
    assert sum(len(sample.examples) for sample in samples.validation) == held
    assert len(samples.train[5].examples) == rows - held


def test_validation_sources_replace_the_holdout(write, plan):
    validation = write(sums(100, 500), "b")
    samples = plan(write(sums(3)), validation=validation, holdout=0.5, validation_samples=4)
    assert [sample.file.name for sample in samples.validation] == [validation] * 4
    assert len(samples.train[0].examples) == 3


def test_packed_examples_are_isolated(write, plan, prepared):
    bundle = plan(write([{"prompt": "12", "completion": "3"}, {"prompt": "456", "completion": "78"}])).train[0]
    packed = pack([bundle._replace(examples=(0, 1))], 10, 1000)
    tokenizer, x = load_tokenizer(prepared), NO_LABEL
    [ids], eos = tokenizer.encode(["12345678"]), tokenizer.eos_id
    assert packed.tokens.tolist() == [*ids, 0, 0]
    assert packed.labels.tolist() == [x, ids[2], eos, x, x, ids[6], ids[7], eos, x, x]
    assert packed.positions.tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1]
    assert packed.bounds.tolist() == [0, 3, 8, 10]
    assert packed.real.tolist() == [True] * 8 + [False] * 2


def questions(count):
    """Every third cannot be answered, and the passage before number 8 happens to hold its answer."""
    rows = [{"context": f"P{i // 2}.", "question": f"Q{i}?", "answers": [f"A{i}"] * (i % 3 > 0)} for i in range(count)]
    rows[8]["answers"] = ["p3"]
    return rows


def verdicts(examples):
    """For each example, the text up to its verdict, and the verdict."""
    (file,), found = examples.train, []
    for i in range(len(file)):
        packed = pack([Bundle(file, (i,))], 64, 1000)
        for place in np.flatnonzero(packed.verdicts >= 0):
            said = examples.tokenizer.decode(packed.tokens[: place + 1]).removeprefix("User: ")
            found.append((said.replace("\n\nQuestion: ", " "), packed.verdicts[place], (packed.labels >= 0).any()))
    return found


def test_a_verdict_falls_on_the_last_token_of_the_prompt(load, write):
    rows = write(questions(12))
    assert not verdicts(load(rows))
    expected = [(f"P{i // 2}. Q{i}?\nAssistant:", i % 3 == 0, True) for i in range(12)]
    assert verdicts(load(rows, objective=ObjectiveConfig("unanswerable"))) == expected
    in_words = write([row | {"answers": row["answers"] or ["Unanswerable"]} for row in questions(12)], "words")
    assert verdicts(load(in_words, objective=ObjectiveConfig("unanswerable"))) == expected


def test_questions_are_asked_of_the_wrong_passage(load, write):
    found = verdicts(load(write(questions(300)), objective=ObjectiveConfig("contrast", corrupted=0.5)))
    wrong = [tuple(map(int, re.findall(r"\d+", text))) for text, verdict, taught in found if verdict and not taught]
    assert len(found) - len(wrong) == 200  # the answerable ones, as they are
    assert 75 < len(wrong) < 125
    assert all(passage == question // 2 - 1 and question % 3 for passage, question in wrong)
    with mock.patch("zlib.crc32", return_value=0):  # all that may be
        found = verdicts(load(write(questions(12), "few"), objective=ObjectiveConfig("contrast")))
    assert [text[4:-12] for text, verdict, _ in found if verdict] == ["Q2", "Q4", "Q5", "Q7", "Q10", "Q11"]


@pytest.mark.parametrize("term", ["contrast", "unanswerable"])
def test_an_objective_that_the_rows_cannot_serve_is_refused(load, write, term):
    with pytest.raises(DataError, match="questions of both kinds"):
        load(write(sums(20)), objective=ObjectiveConfig(term))
