import io

import pytest
import sentencepiece

from credal_megatron.data.tokenizer import SentencePieceTokenizer, load_pretrained_tokenizer
from credal_megatron.hf.detokenizer import Detokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, export, words, tmp_path_factory):
    if request.param == "byte-level":
        return load_pretrained_tokenizer(export)
    model, folder = io.BytesIO(), tmp_path_factory.mktemp("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(words, range(1, 60)),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    SentencePieceTokenizer(model.getvalue()).export(folder)
    return load_pretrained_tokenizer(folder)


def pieces(tokenizer, prompt, ids):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.add, ids), detokenizer.rest()]


@pytest.mark.parametrize("prompt", ["the", "🙂"])
@pytest.mark.parametrize("answer", [" the  end   is near", " café 你好👩‍🔬 é\n\n a", " a \ufffd b\ufffd"])
def test_pieces_join_to_the_text(tokenizer, prompt, answer):
    before, whole = tokenizer.encode([prompt, prompt + answer])
    assert "".join(pieces(tokenizer, before, whole[len(before) :])) == answer


def test_a_character_comes_with_its_last_byte(tokenizer):
    before, whole = tokenizer.encode(["a", "a你好"])
    assert pieces(tokenizer, before, whole[len(before) :]) == ["", "", "你", "", "", "好", ""]


def test_a_special_token_does_not_swallow_the_next_space(tokenizer):
    before, whole = tokenizer.encode(["a", "a to"])
    assert "".join(pieces(tokenizer, before, [tokenizer.eos_id, *whole[len(before) :]])) == " to"


def test_a_broken_character_spares_its_neighbours(tokenizer):
    before, whole, longer = tokenizer.encode(["a", "aé你", "aé你 to"])
    ids = whole[len(before) : -2] + longer[len(whole) :]
    assert "".join(pieces(tokenizer, before, ids)) == "é\ufffd to"


def test_a_step_decodes_only_a_few_tokens(tokenizer, words):
    sizes = []
    detokenizer = Detokenizer(lambda ids: sizes.append(len(ids)) or tokenizer.decode(ids), [])
    for token in tokenizer.encode([words(300)])[0]:
        detokenizer.add(token)
    assert max(sizes) < 5
