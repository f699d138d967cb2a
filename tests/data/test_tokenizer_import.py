"""Loading a tokenizer from a model's directory, compared with its own file as `tokenizers` or SentencePiece read it."""

import json
import shutil
from contextlib import nullcontext

import pytest
import sentencepiece
import tokenizers
import transformers

from credal_megatron.config import DataConfig
from credal_megatron.data.corpus import load_corpus
from credal_megatron.data.prepare import prepare
from credal_megatron.data.tokenizer import load_pretrained_tokenizer, load_tokenizer
from credal_megatron.errors import DataError

SAMPLES = ["the end", "  two  spaces 12345", " a\n\nb", "cafe\u0301"]


def update_config(directory, **entries):
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))


@pytest.mark.parametrize(
    ("fixture_name", "class_name"),
    [
        ("llama_folder", "Qwen2Tokenizer"),
        ("llama_folder", "LlamaTokenizer"),
        ("hf_folder", "Qwen2Tokenizer"),
        ("hf_folder", "LlamaTokenizer"),
    ],
)
def test_tokenizer_json_overrides_the_class(request, tmp_path, fixture_name, class_name):
    directory = shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / "model")
    update_config(directory, tokenizer_class=class_name)
    reference = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    reference.no_truncation()
    tokenizer = load_pretrained_tokenizer(directory)
    assert [tokenizer.prefix + ids for ids in tokenizer.encode(SAMPLES)] == [reference.encode(x).ids for x in SAMPLES]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(SAMPLES)] == SAMPLES
    assert tokenizer.vocab_size == reference.get_vocab_size()


def test_an_equivalent_rebuilt_tokenizer_keeps_its_fingerprint(hf_folder, tmp_path):
    directory = shutil.copytree(hf_folder, tmp_path / "model")
    update_config(directory, tokenizer_class="GPT2Tokenizer", unk_token="</s>")
    rebuilt = transformers.AutoTokenizer.from_pretrained(directory).backend_tokenizer
    directory = shutil.copytree(hf_folder, tmp_path / "rebuilt")
    rebuilt.save(str(directory / "tokenizer.json"))
    assert load_tokenizer(tmp_path / "model").fingerprint == load_tokenizer(directory).fingerprint


@pytest.mark.parametrize(("split_pattern", "is_accepted"), [("§", True), (" ", False)])
def test_prepared_tokens_are_accepted_if_only_rare_text_splits_differently(
    hf_folder, tmp_path, split_pattern, is_accepted
):
    """A released version prepared data with transformers' rebuilt tokenizer, and the model's own file is now used."""
    directory = shutil.copytree(hf_folder, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    split = tokenizers.pre_tokenizers.Split(split_pattern, "isolated")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    backend.save(str(directory / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("the end")
    prepare([str(tmp_path / "text.txt")], tmp_path / "prepared", tokenizer=str(hf_folder))
    data = DataConfig(train=str(tmp_path / "prepared"), tokenizer=str(directory))

    assert load_tokenizer(directory).fingerprint != load_tokenizer(hf_folder).fingerprint
    assert load_tokenizer(hf_folder).is_extended_by(load_tokenizer(directory)) == is_accepted
    with nullcontext() if is_accepted else pytest.raises(DataError, match="different tokenizer"):
        load_corpus(data, None, tmp_path / "cache")


@pytest.mark.parametrize("has_dummy_prefix", [False, True])
def test_a_sentencepiece_model_overrides_the_class(texts, tmp_path, has_dummy_prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:40]), model_prefix=tmp_path / "tokenizer", vocab_size=300, model_type="bpe",
        byte_fallback=True, normalization_rule_name="identity", add_dummy_prefix=has_dummy_prefix, num_threads=1,
        remove_extra_whitespaces=False, user_defined_symbols=["▁▁", "<|turn|>"], minloglevel=2,
    )  # fmt: skip
    added_tokens = {"4": {"content": "<|turn|>", "special": True}, "300": {"content": "<|new|>", "special": True}}
    update_config(tmp_path, tokenizer_class="LlamaTokenizer", add_bos_token=True, added_tokens_decoder=added_tokens)
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer = load_pretrained_tokenizer(tmp_path)
    assert tokenizer.encode(SAMPLES) == reference.encode(SAMPLES)
    assert tokenizer.backend().encode("<|turn|>the<|new|>").ids == [1, 4, *reference.encode("the"), 300]
    assert (tokenizer.prefix, tokenizer.vocab_size) == ([1], 301)


def test_a_resaved_tokenizer_is_read_as_transformers_reads_it(llama_folder, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(llama_folder, split_special_tokens=True)
    original.save_pretrained(tmp_path)
    assert load_pretrained_tokenizer(tmp_path).prefix == [original.bos_token_id]
    original.chat_template = {"default": "plain", "tool_use": "tools"}
    original.save_pretrained(tmp_path)
    tokenizer = load_pretrained_tokenizer(tmp_path)
    assert [tokenizer.get_chat_template(has_tools) for has_tools in (False, True)] == ["plain", "tools"]


def test_templates_and_settings_reach_the_export(hf_folder, tmp_path):
    directory = shutil.copytree(hf_folder, tmp_path / "model")
    templates = [{"name": name, "template": f"{name} é"} for name in ("default", "tool_use", "rag")]
    settings = {"padding_side": "right", "truncation_side": "left", "model_max_length": 77}
    update_config(
        directory, chat_template=templates, additional_special_tokens=["<|a|>"], image_token="<i>", **settings
    )
    load_pretrained_tokenizer(directory).save(tmp_path / "saved")
    load_tokenizer(tmp_path / "saved").export(tmp_path / "export")
    expected, actual = (transformers.AutoTokenizer.from_pretrained(x) for x in (directory, tmp_path / "export"))
    for name in (*settings, "chat_template", "image_token_id"):
        assert getattr(actual, name) == getattr(expected, name), name
    assert set(actual.all_special_tokens) == set(expected.all_special_tokens)
    assert load_tokenizer(tmp_path / "saved").with_template("another").get_templates() == {"default": "another"}


def test_a_template_name_cannot_leave_the_export(hf_folder, tmp_path):
    directory = shutil.copytree(hf_folder, tmp_path / "model")
    update_config(directory, chat_template=[{"name": "../../x", "template": "a"}])
    with pytest.raises(DataError, match="not a valid file name"):
        load_tokenizer(directory)


@pytest.mark.parametrize("fixture_name", ["prepared", "hf_folder"])
def test_appended_pieces_extend_a_tokenizer(request, tmp_path, fixture_name):
    base = load_pretrained_tokenizer(request.getfixturevalue(fixture_name)).with_template("template")
    base.with_template(None).export(tmp_path)
    assert base.is_extended_by(load_tokenizer(tmp_path))
    edited = transformers.AutoTokenizer.from_pretrained(tmp_path)
    edited.add_tokens(["newword"])
    edited.add_special_tokens({"eos_token": "<|stop|>"})
    edited.save_pretrained(tmp_path)
    extended = load_tokenizer(tmp_path)
    assert base.is_extended_by(extended)
    assert not extended.is_extended_by(base)

    extended.with_defaults_from(base).save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert (saved.prefix, saved.chat_template) == (base.prefix, "template")
    assert (saved.eos_id, saved.fingerprint) == (base.vocab_size + 1, extended.fingerprint)


@pytest.mark.parametrize("change", ["merges", "ids", "normalizer"])
def test_a_changed_rule_does_not_extend_a_tokenizer(hf_folder, tmp_path, change):
    directory = shutil.copytree(hf_folder, tmp_path / "model")
    parts = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = parts["model"]["vocab"]
    if change == "merges":
        parts["model"]["merges"].reverse()
    elif change == "ids":
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    else:
        parts["normalizer"] = {"type": "Lowercase"}
    (directory / "tokenizer.json").write_text(json.dumps(parts))
    assert not load_tokenizer(hf_folder).is_extended_by(load_tokenizer(directory))


@pytest.mark.parametrize("fixture_name", ["prepared", "hf_folder"])
def test_eos_is_a_label_under_the_stock_collator(request, tmp_path, fixture_name):
    tokenizer = load_tokenizer(request.getfixturevalue(fixture_name))
    tokenizer.with_pad_token([tokenizer.eos_id], is_imported=False).export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = ["ÿ the end", "a"]
    rows = [exported(text + exported.eos_token) for text in texts]
    labels = transformers.DataCollatorForLanguageModeling(exported, mlm=False, return_tensors="np")(rows)["labels"]
    assert [row[row != -100].tolist() for row in labels] == [[*x, tokenizer.eos_id] for x in tokenizer.encode(texts)]
    assert len(exported) == tokenizer.vocab_size
    assert tokenizer.is_extended_by(load_tokenizer(tmp_path))
    if fixture_name == "hf_folder":  # a new run on data that was prepared with the original keeps the pad token
        tokenizer.with_defaults_from(load_tokenizer(tmp_path)).save(tmp_path / "saved")
        saved = load_tokenizer(tmp_path / "saved")
        assert (saved.fingerprint, saved.pad_id) == (tokenizer.fingerprint, exported.pad_token_id)
