from dataclasses import asdict

import pytest
import torch

from credal_megatron.errors import UserError
from credal_megatron.hf import batching
from credal_megatron.inference import load
from tests.inference.reference import Reference, geometric_mean, rounded


def ids(made):
    return [token.id for token in made.tokens]


def near(expected):
    return pytest.approx(expected, rel=2e-4, abs=1e-7)


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 24, "evidence_offset": "query"}])
def test_a_padded_batch_gives_what_transformers_gives_each_row_alone(make_export, words, settings, monkeypatch):
    monkeypatch.setattr(batching, "LEAST_FILL", 0)
    folder = make_export(**settings)
    reference, prompts = Reference(folder), [words(count) for count in (3, 30, 1, 17, 9, 22, 5, 12)]
    answers = load(folder, device="cpu").generate_all(prompts, max_new_tokens=20, batch_size=5)
    assert len({len(made.tokens) for made in answers}) > 1
    for text, made in zip(prompts, answers, strict=True):
        prompt = reference.prompt(text)
        assert ids(made) == reference.generate(prompt, max_new_tokens=20)
        said = ids(made)[:-1] if made.stop_reason == "end" else ids(made)
        assert made.text == "".join(token.text for token in made.tokens)
        assert made.text == reference.tokenizer.decode(said, skip_special_tokens=True)
        own, top, vacuity = reference.measure(prompt, ids(made))
        assert [token.probability for token in made.tokens] == near(own.tolist())
        assert [token.vacuity for token in made.tokens] == near(vacuity.tolist())
        assert made.max_probability == near(geometric_mean(top))
        assert made.uncertainty == pytest.approx(1 - made.max_probability)
        assert made.vacuity == near(vacuity.mean().item())
        assert (made.calibrated, made.abstained) == (False, False)


def test_sampling_follows_transformers_and_reports_the_untempered_figures(model, export):
    reference, options = Reference(export), {"temperature": 1.7, "top_p": 0.6, "max_new_tokens": 20}
    made, prompt = model.generate("hello", seed=3, **options), reference.prompt("hello")
    torch.manual_seed(3)
    assert ids(made) == reference.generate(prompt, do_sample=True, top_k=0, **options)
    own, top, _ = reference.measure(prompt, ids(made))
    assert not torch.equal(own, top)
    assert [token.probability for token in made.tokens] == near(own.tolist())
    assert [1 - token.uncertainty for token in made.tokens] == near(top.tolist())
    assert 1 - made.uncertainty == near(geometric_mean(top))


def test_each_prompt_has_a_seed_of_its_own(model):
    options = {"temperature": 1, "max_new_tokens": 12}
    together = [ids(made) for made in model.generate_all(["hello"] * 6, seed=5, **options)]
    assert together == [ids(model.generate("hello", seed=5 + row, **options)) for row in range(6)]
    unseeded = [[ids(made) for made in model.generate_all(["hello"] * 4, **options)] for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_a_tiny_temperature_is_greedy(model):
    assert model.generate("hello", temperature=1e-60) == model.generate("hello")


def test_finished_rows_leave_the_batch(model, words, shapes):
    lengths = [len(made.tokens) for made in model.generate_all(map(words, range(1, 9)), max_new_tokens=30)]
    assert len(set(lengths)) > 3
    assert [rows for rows, _ in shapes] == [sum(n > step for n in lengths) for step in range(max(lengths))]


def test_a_stream_yields_each_token_before_computing_the_next(model, shapes):
    stream = model.stream("hello")
    first = next(stream)
    assert len(shapes) == 1
    assert not torch.is_inference_mode_enabled()
    assert [first, *stream] == model.generate("hello").tokens


def test_system_messages_and_raw_text(model, export):
    reference = Reference(export)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    made = model.generate(chat, max_new_tokens=6)
    assert ids(made) == reference.generate(reference.prompt("hello", "Be brief."), max_new_tokens=6)
    assert model.generate("hello", system="Be brief.", max_new_tokens=6) == made
    raw = model.generate("hello", raw=True, max_new_tokens=6)
    assert ids(raw) == reference.generate(reference.tokenizer("hello").input_ids, max_new_tokens=6)


def test_an_answer_stops_where_the_context_is_full(model, monkeypatch):
    monkeypatch.setattr(model.export, "stop_ids", set())
    long, short = model.generate_all(["#" * 94, "#" * 80], raw=True, max_new_tokens=10)
    assert (len(long.tokens), long.stop_reason) == (1, "context")
    assert (len(short.tokens), short.stop_reason) == (10, "length")


def test_the_softmax_twin_has_no_vacuity(twin):
    made = asdict(load(twin).generate("hello"))
    assert {made["vacuity"], *(token["vacuity"] for token in made["tokens"])} == {None}
    assert 0 < made["uncertainty"] < 1


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        (" ", {}, "it is empty"),
        ("#" * 95, {"raw": True}, "96 tokens leave no room to answer in a context of 96"),
        ("caf\udce9", {}, "UTF-8"),
        ("hello", {"raw": True, "system": "Be brief."}, "--raw"),
        ("hello", {"temperature": float("nan")}, "--temperature"),
        ("hello", {"top_p": 0.5}, "Set --temperature too"),
        ("hello", {"temperature": 1, "top_p": 0}, "--top-p"),
        ("hello", {"max_new_tokens": 0}, "--max-new-tokens"),
        ("hello", {"seed": 2**64}, "--seed"),
    ],
)
def test_a_stream_refuses_bad_input_before_it_is_read(model, prompt, options, complaint):
    with pytest.raises(UserError, match=complaint):
        model.stream(prompt, **options)


@pytest.mark.gpu
def test_a_gpu_is_the_default_and_agrees_with_the_cpu(export, words):
    default = load(export).network
    assert (default.device.type, default.dtype) == ("cuda", torch.bfloat16)
    on_gpu, rows = load(export, dtype="fp32"), [words(200), *({"prompt": words(count)} for count in (2, 9, 20))]
    for ours, expected in zip(on_gpu.score(rows), load(export, device="cpu").score(rows), strict=True):
        assert asdict(ours) == rounded(asdict(expected), 1e-3)
    assert on_gpu.generate("hello", temperature=1, seed=0) == on_gpu.generate("hello", temperature=1, seed=0)
