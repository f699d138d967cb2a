import json
import random
from pathlib import Path

import pytest
import tokenizers

from credal_megatron.data.prepare import prepare
from credal_megatron.data.tokenizer import load_tokenizer


@pytest.fixture(scope="session")
def texts():
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 7))) for _ in range(400)]
    return [" ".join(rng.choices(words, k=rng.randint(5, 120))) + "." for _ in range(200)]


@pytest.fixture(scope="session")
def write_jsonl():
    def write(path: Path, texts, column="text") -> str:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
        return str(path)

    return write


@pytest.fixture(scope="session")
def source(tmp_path_factory, texts, write_jsonl):
    return write_jsonl(tmp_path_factory.mktemp("source") / "corpus.jsonl", texts)


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, source):
    out = tmp_path_factory.mktemp("prepared")
    prepare([source], out, vocab_size=400)
    return out


@pytest.fixture(scope="session")
def hf_folder(tmp_path_factory, texts):
    """A byte-level BPE that, like many published ones, truncates and adds a first token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=350,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(8)
    folder = tmp_path_factory.mktemp("hf")
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory, prepared):
    """Like Llama 2's: bytes as a fallback, and a first token and a space before every text."""
    backend = load_tokenizer(prepared).backend()
    backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Prepend("▁"), backend.normalizer])
    backend.decoder = tokenizers.decoders.Sequence([backend.decoder, tokenizers.decoders.Strip(" ", 1)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tmp_path_factory.mktemp("llama")
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
