"""generation_config.json and think blocks, in every entry point that generates."""

import json
import shutil

import pytest
import tokenizers
import torch

from credal_megatron.commands.inference import calibrate, evaluate, generate
from credal_megatron.errors import UserError
from credal_megatron.hf.reasoning import split_reply
from credal_megatron.inference import bootstrap, load
from tests.inference.commands import refused, run, write_rows
from tests.inference.reference import Reference, geometric_mean

PROMPTS = ["hello", "a much longer prompt", "to eat"]
END_OF_TURN_ID = 2


def copy_with_settings(export, output_directory, **settings):
    shutil.copytree(export, output_directory, dirs_exist_ok=True)
    path = output_directory / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return output_directory


def get_token_ids(generation):
    return [token.id for token in generation.tokens]


@pytest.mark.parametrize(
    "create_settings",
    [
        lambda ids, _: {"suppress_tokens": [ids[1]], "begin_suppress_tokens": [ids[0]]},
        lambda ids, _: {"bad_words_ids": [ids[1:3]], "forced_eos_token_id": 1},
        lambda ids, _: {"eos_token_id": [1, 2, ids[1]], "min_new_tokens": 4, "min_length": 90},
        lambda *_: {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        lambda *_: {"exponential_decay_length_penalty": [1, 5.0], "guidance_scale": 2.0},
        lambda _, pieces: {"stop_strings": [next(x for x in pieces[1:] if x.isascii() and x.strip())]},
    ],
)
def test_a_batch_obeys_the_settings_as_transformers_does(export, tmp_path, create_settings):
    model = load(copy_with_settings(export, tmp_path, eos_token_id=[1, 2]), device="cpu")
    unconstrained = model.generate(PROMPTS[0], max_new_tokens=10)
    settings = create_settings(get_token_ids(unconstrained), [token.text for token in unconstrained.tokens])
    copy_with_settings(export, tmp_path, **{"eos_token_id": [1, 2], "max_new_tokens": 10} | settings)
    model, reference = load(tmp_path, device="cpu"), Reference(tmp_path)

    generations = model.generate_all(PROMPTS)
    assert get_token_ids(generations[0]) != get_token_ids(unconstrained)
    assert list(model.stream(PROMPTS[0])) == model.generate(PROMPTS[0]).tokens
    results = reference.network.answer(reference.tokenizer, PROMPTS)
    for prompt, generation, result in zip(PROMPTS, generations, results, strict=True):
        prompt_ids = reference.prompt(prompt)
        assert get_token_ids(generation) == reference.generate(prompt_ids, tokenizer=reference.tokenizer)
        expected_probabilities = reference.measure(prompt_ids, get_token_ids(generation)).own.tolist()
        assert [token.probability for token in generation.tokens] == pytest.approx(expected_probabilities, rel=1e-3)
        assert result["answer"] == generation.text.split(*settings.get("stop_strings", ["\0\0"]))[0].strip()
    assert generations[0].stop_reason == "length" or "forced_eos_token_id" not in settings


def test_sampling_applies_the_export_s_warpers(export, tmp_path):
    copy_with_settings(export, tmp_path, do_sample=True, top_k=5, top_p=0.8)
    reference, options = Reference(tmp_path), {"temperature": 3.0, "max_new_tokens": 8}
    generation = load(tmp_path, device="cpu").generate("hello", seed=1, **options)
    torch.manual_seed(1)
    assert get_token_ids(generation) == reference.generate(reference.prompt("hello"), **options)


@pytest.mark.parametrize("settings", [{"bad_words_ids": [[999]]}, {"repetition_penalty": -1.0}])
def test_invalid_settings_give_a_one_line_error(export, tmp_path, settings):
    message = refused(generate, copy_with_settings(export, tmp_path, **settings), "--prompt", "hello")
    assert "generation_config.json is invalid" in message


def test_a_calibration_is_tied_to_the_settings(calibrated, tmp_path):
    load(copy_with_settings(calibrated, tmp_path, repetition_penalty=1.0, do_sample=True, top_k=3))
    with pytest.raises(UserError, match="generation settings changed"):
        load(copy_with_settings(calibrated, tmp_path, suppress_tokens=[70]))


@pytest.mark.parametrize(
    ("opening_tag", "pieces", "expected_reasoning", "expected_pieces"),
    [
        ("", ["a", " <think>", "b", "</think>"], None, ["a", " <think>", "b", "</think>"]),
        ("", ["\n<th", "ink>x</", "think", ">\n\nyes", ""], "x", ["yes", ""]),
        ("", ["[THINK]", "x", "[/THINK]", "\n", "", "é"], "x", ["", "é"]),
        ("<think>", ["x", "</think>", " yes", "</think>"], "x", ["yes", "</think>"]),
        ("<think>", ["x", "</think>", ""], "x", [""]),
        ("<think>", ["x", "</think>", "\n"], "x", []),
        ("<think>", ["x", "y", ""], "xy", []),
    ],
)
def test_a_reply_splits_after_its_leading_think_block(opening_tag, pieces, expected_reasoning, expected_pieces):
    assert split_reply(opening_tag, pieces)[:2] == (expected_reasoning, expected_pieces)


def create_scripted_export(export, output_directory, reasoning, answer, prompt_suffix="", special_tags=False):
    """`sequence_bias` forces the reply to every prompt. Return the ids of its reasoning and of its answer."""
    shutil.copytree(export, output_directory)
    backend = tokenizers.Tokenizer.from_file(str(output_directory / "tokenizer.json"))
    if special_tags:
        backend.add_special_tokens(["<think>", "</think>"])
        backend.save(str(output_directory / "tokenizer.json"))
    template_path = output_directory / "chat_template.jinja"
    template_path.write_text(template_path.read_text().replace("<s>assistant\n", f"<s>assistant\n{prompt_suffix}"))
    reasoning_ids, answer_ids = (backend.encode(text, add_special_tokens=False).ids for text in (reasoning, answer))
    answer_ids.append(END_OF_TURN_ID)
    token_ids = [*backend.encode("\n", add_special_tokens=False).ids, *reasoning_ids, *answer_ids]
    biases = [[token_ids[:length], 100.0 * length] for length in range(2, len(token_ids) + 1)]
    settings = {"eos_token_id": [1, END_OF_TURN_ID], "sequence_bias": biases}
    (output_directory / "generation_config.json").write_text(json.dumps(settings))
    return reasoning_ids, answer_ids


@pytest.mark.parametrize(("prompt_suffix", "special_tags"), [("", False), ("", True), ("<think>\n", True)])
def test_the_answer_and_its_scores_follow_the_think_block(export, tmp_path, prompt_suffix, special_tags):
    directory, reasoning = tmp_path / "export", ("" if prompt_suffix else "<think>") + "hm</think>\n\n"
    reasoning_ids, answer_ids = create_scripted_export(
        export, directory, reasoning, "Blue", prompt_suffix, special_tags
    )
    model, reference = load(directory, device="cpu"), Reference(directory)
    expected = reference.measure(reference.prompt("sky") + reasoning_ids, answer_ids)

    generation, (score,) = model.generate("sky"), model.score([{"prompt": "sky"}])
    (result,) = reference.network.answer(reference.tokenizer, ["sky"])
    assert get_token_ids(generation) == answer_ids
    assert list(model.stream("sky")) == generation.tokens
    assert (generation.text, score.answer, result["answer"]) == ("Blue",) * 3
    for fields in (vars(generation), vars(score), result):
        assert fields["reasoning"] == "hm"
        assert fields["max_probability"] == pytest.approx(geometric_mean(expected.top), rel=1e-3)
        assert fields["vacuity"] == pytest.approx(expected.vacuity.mean().item(), rel=1e-3)
    (explanation,) = model.explain([{"prompt": "sky"}], budget=8)
    assert (explanation.answer, explanation.target) == ("Blue", pytest.approx(score.vacuity, rel=1e-3))


def test_only_a_reply_that_closes_its_think_block_can_decline(export, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 10)
    directory = tmp_path / "export"
    create_scripted_export(export, directory, "<think>hm</think>", "unanswerable", special_tags=True)
    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"{index}?", "answers": []} for index in range(10)])
    for max_new_tokens, declined in ((30, 1), (2, 0)):
        output_directory = tmp_path / f"report-{max_new_tokens}"
        run(evaluate, directory, "--data", data, "--out", output_directory, "--max-new-tokens", max_new_tokens)
        report = json.loads((output_directory / "report.json").read_text())
        actual = [report["quality"][name]["value"] for name in ("exact_match", "declined", "ended_in_reasoning")]
        assert actual == [declined, declined, 1 - declined]
        assert report["abstention"]["coverage"]["value"] == 0

    (score,) = load(directory).score([{"prompt": "sky"}], max_new_tokens=2)
    assert (score.answer, score.abstained, score.uncertainty, score.stop_reason) == ("", True, 1, "length")
    capsys.readouterr()
    run(generate, directory, "--prompt", "sky", "--max-new-tokens", 2)
    assert capsys.readouterr().out == "[abstained]\n"
    assert "think block" in refused(calibrate, directory, "--data", data, "--max-new-tokens", 2)
