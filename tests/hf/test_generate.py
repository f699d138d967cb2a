"""`generate` and `pipeline`."""

import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast, pipeline

from tests.hf.cases import VOCABULARY, WINDOWED, assert_close, padded, plain, tiny, tokens

NEW = 7


@torch.no_grad()
def greedy(model, row):
    for _ in range(NEW):
        row = torch.cat([row, plain(model, row)[0][-1:].argmax(1)])
    return row[-NEW:]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 4}])
def test_greedy_on_a_left_padded_batch(options):
    model, (rows, ids) = tiny(**WINDOWED), padded((1, 2, 6, 17))
    found = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=NEW, **options)
    assert torch.equal(found[:, -NEW:], torch.stack([greedy(model, row) for row in rows]))


@pytest.mark.parametrize("settings", [{}, WINDOWED])
@pytest.mark.parametrize("helper", ["assistant", "lookup"])
def test_assisted_decoding_changes_nothing(helper, settings):
    model, ids = tiny(**settings), tokens(1, 4).repeat(1, 3)
    options = {"assistant_model": tiny(seed=1)} if helper == "assistant" else {"prompt_lookup_num_tokens": 3}
    assert torch.equal(model.generate(ids, max_new_tokens=NEW, **options)[0, -NEW:], greedy(model, ids[0]))


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"do_sample": True}])
def test_a_cache_changes_no_search(search):
    model, (_, ids) = tiny(**WINDOWED), padded((3, 9))
    found = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        found.append(model.generate(ids, max_new_tokens=NEW, num_return_sequences=2, use_cache=use_cache, **search))
    assert torch.equal(*found)


@pytest.mark.parametrize("mask_given", [True, False])
@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True}])
def test_vacuity_of_the_returned_sequences(search, mask_given):
    model, (_, ids) = tiny(**WINDOWED), padded((3, 9))
    settings = GenerationConfig(max_new_tokens=NEW, return_dict_in_generate=True, **search)
    mask = {"attention_mask": (ids > 0).long()} if mask_given else {}
    output = model.generate(input_ids=ids, generation_config=settings, output_vacuity=True, **mask)
    each = len(output.sequences) // 2
    for i, sequence in enumerate(output.sequences):
        pads = 6 if i < each else 0
        found = output.vacuity[i, ..., pads:], output["log_alpha0"][i, ..., pads:]
        assert_close(found, plain(model, sequence[pads:])[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_vacuity": True}, "return_dict_in_generate"),
        ({"output_vacuity": True, "return_dict_in_generate": True, "inputs_embeds": torch.ones(1, 4, 24)}, "whole"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        tiny().generate(tokens(1, 4), max_new_tokens=2, **options)


def test_pipeline(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left").save_pretrained(tmp_path)
    model, (rows, _) = tiny(), padded((2, 6))
    model.save_pretrained(tmp_path)
    generate = pipeline("text-generation", str(tmp_path), device="cpu", batch_size=2)
    found = generate([" ".join(f"w{i}" for i in row) for row in rows], max_new_tokens=NEW, do_sample=False)
    for row, (result,) in zip(rows, found, strict=True):
        assert re.findall(r"\d+", result["generated_text"]) == [f"{i}" for i in [*row, *greedy(model, row)] if i]
