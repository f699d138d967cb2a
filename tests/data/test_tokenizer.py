import json
import shutil
from unittest import mock

import pytest
import sentencepiece
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from credal_megatron.data import vocabulary
from credal_megatron.data.tokenizer import SentencePieceTokenizer, load_tokenizer
from credal_megatron.data.vocabulary import train_tokenizer
from credal_megatron.errors import DataError

AWKWARD = "  two  spaces\tand\r\n\n é e\u0301 ﬁ 👩‍🔬 <s> </s><unk><0x41>\0 "


@pytest.fixture(scope="module", params=["prepared", "hf_folder"])
def tokenizer(request):
    return load_tokenizer(request.getfixturevalue(request.param))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example(text=AWKWARD)
def test_text_round_trips_and_never_becomes_a_special_token(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert tokenizer.eos_id not in ids


def test_saving_keeps_the_ids_and_the_fingerprint(tokenizer, texts, tmp_path):
    tokenizer.save(tmp_path / "saved")
    reloaded = load_tokenizer(tmp_path / "saved")
    assert reloaded.encode([AWKWARD, *texts]) == tokenizer.encode([AWKWARD, *texts])
    assert reloaded.fingerprint == tokenizer.fingerprint


def test_ids_are_those_of_transformers_before_and_after_saving(hf_folder, texts, tmp_path):
    ours = load_tokenizer(hf_folder)
    ours.save(tmp_path)
    for folder in (hf_folder, tmp_path):
        theirs = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
        assert ours.encode([AWKWARD, *texts]) == theirs([AWKWARD, *texts], add_special_tokens=False).input_ids
        assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)


def test_sentencepiece_fingerprint_follows_the_ids_only(prepared):
    original = load_tokenizer(prepared / "tokenizer.model").fingerprint
    model = sentencepiece.sentencepiece_model_pb2.ModelProto()
    model.ParseFromString((prepared / "tokenizer.model").read_bytes())
    model.trainer_spec.num_threads = 7
    assert SentencePieceTokenizer(model.SerializeToString()).fingerprint == original
    model.normalizer_spec.add_dummy_prefix = True
    assert SentencePieceTokenizer(model.SerializeToString()).fingerprint != original


def test_hugging_face_fingerprint_follows_the_ids_only(hf_folder, tmp_path):
    original = load_tokenizer(hf_folder)
    original.save(tmp_path)
    backend = json.loads((tmp_path / "tokenizer.json").read_bytes())
    (tmp_path / "tokenizer.json").write_text(json.dumps(backend | {"post_processor": None}))
    assert load_tokenizer(tmp_path).fingerprint == original.fingerprint
    backend["model"]["merges"].pop()
    (tmp_path / "tokenizer.json").write_text(json.dumps(backend))
    assert load_tokenizer(tmp_path).fingerprint != original.fingerprint


@pytest.mark.parametrize("name", ["missing.model", "./missing", "a/b/c", "empty.model", "junk.model", "."])
def test_bad_paths_are_named_and_never_reach_the_hub(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.model").touch()
    (tmp_path / "junk.model").write_text("junk")
    with (
        mock.patch.object(transformers.AutoTokenizer, "from_pretrained") as download,
        pytest.raises(DataError, match=f"Cannot load the tokenizer '{name}'"),
    ):
        load_tokenizer(name)
    download.assert_not_called()
    assert capfd.readouterr() == ("", "")


def test_remote_code_is_not_run(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "custom")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="custom code"):
        load_tokenizer(folder)
    assert not (tmp_path / "ran").exists()


def test_training_is_deterministic_and_silent(source, prepared, capfd):
    assert train_tokenizer([[source]], "text", 400).fingerprint == load_tokenizer(prepared).fingerprint
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("size", [260, 300, 50_000])
@pytest.mark.parametrize("text", ["a", "\t\t.", "".join(map(chr, range(0x4E00, 0x5600)))], ids=len)
def test_a_size_is_an_upper_bound_whatever_the_alphabet(tmp_path, write_jsonl, text, size):
    tokenizer = train_tokenizer([[write_jsonl(tmp_path / "a.jsonl", [text])]], "text", size)
    assert tokenizer.vocab_size <= size
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_a_size_below_the_bytes_is_refused(source):
    with pytest.raises(DataError, match="at least 260"):
        train_tokenizer([[source]], "text", 259)


def test_the_default_size_follows_the_text_even_in_one_long_document(tmp_path, write_jsonl, texts, source):
    book = " ".join(texts * 3)
    tokenizer = train_tokenizer([[write_jsonl(tmp_path / "a.jsonl", [book])]], "text")
    assert tokenizer.vocab_size == len(book) // 200
    assert train_tokenizer([[source]], "text").vocab_size == 512


def test_the_sample_is_bounded_and_draws_on_every_source(tmp_path, write_jsonl, monkeypatch):
    monkeypatch.setattr(vocabulary, "SCAN_CHARS", 240_000)
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARS", 2_000)
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [name * 20] * 5_000) for name in "ab"]
    tiny = [[write_jsonl(tmp_path / f"{name}.jsonl", [name])] for name in "cdefg"]
    passages = vocabulary.sample_passages([*tiny, files], "text")
    assert sum(map(len, passages)) <= 2_000
    assert {passage[0] for passage in passages} == set("abcdefg")
