import io
import random
import subprocess
import sys
from unittest import mock

import pytest
import sentencepiece
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from credal_megatron.data.tokenizer import SentencePieceTokenizer, load_pretrained_tokenizer, load_tokenizer
from credal_megatron.data.vocabulary import train_tokenizer
from credal_megatron.errors import DataError

AWKWARD = ["  two  spaces\tand\r\n\n é e\u0301 ﬁ 👩‍🔬 ", "<s> </s><unk><0x41>", "the end", ""]


def foreign(texts, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:40]), model_writer=model, vocab_size=350, hard_vocab_limit=False,
        num_threads=1, minloglevel=2, **options,
    )  # fmt: skip
    return SentencePieceTokenizer(model.getvalue())


@pytest.fixture(scope="module")
def repetitive(tmp_path_factory, write_jsonl):
    """Runs of one character, which pieces can divide in many ways."""
    folder = tmp_path_factory.mktemp("repetitive")
    lines = [" " * i + "a" * j + "ab" * i + "\n" * j + "=" * (i * j) for i in range(9) for j in range(9)]
    tokenizer = train_tokenizer([[write_jsonl(folder / "a.jsonl", lines)]], "text", 330)
    tokenizer.save(folder)
    tokenizer.export(folder / "export")
    ours = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return ours, transformers.AutoTokenizer.from_pretrained(folder / "export")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"ab =\n\t\0▁é🙂", "aaa", "abab", "     ", "=====", "<s>", "</s>"])).map("".join))
def test_our_own_tokenizers_convert_exactly(repetitive, text):
    ours, theirs = repetitive
    ids = theirs(text, split_special_tokens=True).input_ids
    assert ids == ours.encode(text)
    assert theirs.decode(ids) == ours.decode(ids)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("options", [{}, {"byte_fallback": True, "normalization_rule_name": "identity"}], ids=len)
def test_sentencepiece_models_from_elsewhere_convert(texts, tmp_path, kind, options):
    tokenizer = foreign(["</k> 0x41 " * 9, *texts], model_type=kind, **options)
    tokenizer.export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    assert exported(texts + AWKWARD).input_ids == tokenizer.encode(texts + AWKWARD)


@pytest.mark.parametrize("normalization", ["identity", "nmt_nfkc"])
@pytest.mark.parametrize("has_dummy_prefix", [False, True])
def test_user_defined_symbols_convert_exactly(texts, tmp_path, normalization, has_dummy_prefix):
    tokenizer = foreign(
        texts, model_type="bpe", byte_fallback=True, user_defined_symbols=["▁▁", "▁▁▁▁", "<sep>", "\n", "e-t"],
        normalization_rule_name=normalization, add_dummy_prefix=has_dummy_prefix, remove_extra_whitespaces=False,
    )  # fmt: skip
    tokenizer.check_exportable()
    tokenizer.export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    rng, fragments = random.Random(0), [" ", "  ", "\n", "te", "<sep>", "<s>", "<0x41>", "e-t", "ﬁ", "▁"]
    samples = ["".join(rng.choices(fragments, k=rng.randint(1, 6))) for _ in range(500)]
    assert exported(samples).input_ids == tokenizer.encode(samples)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "word"},
        {"treat_whitespace_as_suffix": True},
        {"model_type": "unigram", "user_defined_symbols": ["▁▁", "▁▁▁▁"], "remove_extra_whitespaces": False},
    ],
    ids=str,
)
def test_a_model_that_would_give_other_ids_is_refused(texts, options):
    with pytest.raises(DataError, match="transformers"):
        foreign(texts, **options).check_exportable()


@pytest.mark.parametrize("name", ["hf_folder", "llama_folder"])
def test_an_imported_tokenizer_is_exported_as_it_was(request, name, tmp_path):
    folder = request.getfixturevalue(name)
    original = transformers.AutoTokenizer.from_pretrained(folder)
    load_pretrained_tokenizer(folder).save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    saved.export(tmp_path / "export")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert theirs(AWKWARD).input_ids == original(AWKWARD).input_ids
    assert theirs(["the end", ""], padding=True).input_ids[1][-2:] == [theirs.pad_token_id, original.bos_token_id]
    again = load_pretrained_tokenizer(tmp_path / "export")
    assert again.prefix == saved.prefix == [original.bos_token_id]
    assert again.fingerprint == saved.fingerprint == load_tokenizer(folder).fingerprint


@pytest.mark.parametrize("name", ["prepared", "hf_folder", "llama_folder"])
def test_a_tokenizer_from_pretraining_adds_nothing(request, name, tmp_path):
    load_tokenizer(request.getfixturevalue(name)).save(tmp_path / "saved")
    tokenizer = load_pretrained_tokenizer(tmp_path / "saved")
    tokenizer.export(tmp_path / "export")
    again = load_pretrained_tokenizer(tmp_path / "export")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert theirs(AWKWARD, split_special_tokens=True).input_ids == again.encode(AWKWARD) == tokenizer.encode(AWKWARD)
    assert again.prefix == tokenizer.prefix == []


@pytest.mark.parametrize("name", ["prepared", "llama_folder"])
def test_a_template_is_saved_and_exported_and_changes_no_fingerprint(request, name, tmp_path):
    bare = load_pretrained_tokenizer(request.getfixturevalue(name))
    bare.with_template("é {{ messages }}\n").save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    saved.export(tmp_path / "export")
    assert saved.chat_template == load_pretrained_tokenizer(tmp_path / "export").chat_template == "é {{ messages }}\n"
    assert (bare.chat_template, saved.fingerprint, saved.pad_id) == (None, bare.fingerprint, bare.pad_id)


def test_the_revision_reaches_the_hub(hf_folder):
    loaded = transformers.AutoTokenizer.from_pretrained(hf_folder)
    with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", return_value=loaded) as download:
        load_pretrained_tokenizer("owner/name", "v2")
    download.assert_called_once_with("owner/name", revision="v2", trust_remote_code=False)


def test_an_export_loads_without_sentencepiece_or_protobuf(prepared, tmp_path):
    tokenizer = load_tokenizer(prepared)
    tokenizer.export(tmp_path)
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['sentencepiece', 'google.protobuf', 'torch']));"
        "from transformers import AutoTokenizer; print(AutoTokenizer.from_pretrained(sys.argv[1])('the end').input_ids)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.strip() == str(tokenizer.encode(["the end"])[0]), done.stderr
