"""Prompts that share their first tokens, and decoding under a limit on vacuity."""

import random

import pytest
import torch

from credal_megatron.hf.batching import batches
from credal_megatron.hf.decoding import decode, greedy
from credal_megatron.hf.prefill import family_lengths, start
from tests.hf.cases import WINDOWED, assert_close, padded, plain, tiny, tokens

END = 66


def questions(seed):
    """Several about each of two passages, a repeat, one that is another's start, and two about nothing."""
    draw = random.Random(seed)
    passages = [tokens(draw.randint(30, 45), seed=seed + i).tolist() for i in range(2)]
    prompts = [passage + tokens(draw.randint(1, 8), seed=10 + i).tolist() for i in range(4) for passage in passages]
    prompts += [prompts[0], passages[1], [5], tokens(20, seed=99).tolist()]
    draw.shuffle(prompts)
    return dict(enumerate(prompts))


@pytest.mark.parametrize("settings", [{}, WINDOWED])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_a_shared_passage_is_read_once_and_changes_nothing(settings, seed):
    model, prompts = tiny(**settings), questions(seed)
    assert start(model, prompts).ids.size(1) <= 9
    so_far = {row: list(prompt) for row, prompt in prompts.items()}
    for step in decode(model, prompts, (), (), 3, greedy):
        for place, row in enumerate(step.rows):
            logits, vacuity, _ = plain(model, torch.tensor(so_far[row]))
            assert_close(step.readings.top_log_probability[place], logits[-1].log_softmax(0).max())
            assert_close(step.readings.vacuity[place], vacuity[..., -1])
            so_far[row].append(int(step.readings.tokens[place]))
    assert all(len(so_far[row]) == len(prompt) + 3 for row, prompt in prompts.items())


def test_questions_about_a_passage_share_a_batch():
    prompts = {2 * n + p: [p] * 40 + [n] * n for n in range(2, 6) for p in range(2)}
    assert list(batches(family_lengths(prompts), 4)) == [[10, 8, 6, 4], [11, 9, 7, 5]]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"do_sample": True, "top_k": 1}])
@torch.no_grad()
def test_a_sequence_ends_where_vacuity_passes_the_limit(options):
    model, (rows, ids) = tiny(), padded((1, 2, 4, 6, 9, 17))
    free, vacuities = [], []
    for row in rows:
        for _ in range(8):
            row = torch.cat([row, plain(model, row)[0][-1:].argmax(1)])
        free.append(row[-8:].tolist())
        vacuities.append(plain(model, row[:-1])[1][-1].mean(0)[-8:])
    limit = torch.cat(vacuities).quantile(0.8).item()

    found = model.generate(ids, max_new_tokens=8, eos_token_id=[END], max_vacuity=limit, **options)
    lengths = set()
    for sequence, unguided, vacuity in zip(found[:, ids.size(1) :].tolist(), free, vacuities, strict=True):
        length = next((i for i in range(8) if vacuity[i] > limit or unguided[i] == END), 8)
        assert sequence[: length + 1] == [*unguided[:length], END][:8]
        lengths.add(length)
    assert len(lengths) > 2
    assert not model._forward_hooks


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({}, {"max_vacuity": 2}, "from 0 to 1"),
        ({}, {"num_beams": 2}, "no beams"),
        ({}, {"prompt_lookup_num_tokens": 2}, "drafts"),
        ({}, {"eos_token_id": None}, "eos_token_id"),
        ({"attention": "softmax"}, {}, "softmax twin"),
    ],
)
def test_a_limit_that_cannot_be_applied_is_refused(settings, options, cause):
    with pytest.raises(ValueError, match=cause):
        tiny(**settings).generate(tokens(1, 3), max_new_tokens=2, **{"max_vacuity": 0.5, "eos_token_id": END} | options)
