import random
import shutil

import pytest
import tokenizers
import torch
import transformers

from credal_megatron.commands.inference import calibrate
from credal_megatron.data.tokenizer import load_pretrained_tokenizer
from credal_megatron.hf import CredalConfig, CredalForCausalLM
from credal_megatron.inference import load
from tests.inference.commands import run, write_rows

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'developer' %}{{ raise_exception('no developers') }}{% endif %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def words():
    """`words(n)` is a text of n words, the same each time."""
    rng = random.Random(0)
    known = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 4))) for _ in range(40)]
    return lambda count: " ".join(random.Random(count).choices(known, k=count))


@pytest.fixture(scope="session")
def make_export(tmp_path_factory, words):
    """A random model whose byte-level tokenizer puts <s> first, and has an end of turn that is not its EOS."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=350, special_tokens=["<s>", "</s>", "<end>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([words(500)], trainer)

    def make(prefix=True, **settings):
        source, folder = tmp_path_factory.mktemp("tokenizer"), tmp_path_factory.mktemp("export")
        start = "<s> $A" if prefix else "$A"
        backend.post_processor = tokenizers.processors.TemplateProcessing(start, special_tokens=[("<s>", 0)])
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
        ).save_pretrained(source)
        load_pretrained_tokenizer(source).export(folder)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 96}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        torch.manual_seed(0)
        network = CredalForCausalLM(CredalConfig(vocab_size=353, initializer_range=0.3, **sizes, **heads, **settings))
        # Many tokens end an answer, so that the rows of a batch end at different steps.
        network.generation_config.update(eos_token_id=[1, 2, *range(10, 350, 15)], pad_token_id=1)
        network.bfloat16().save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def export(make_export):
    return make_export()


@pytest.fixture(scope="session")
def twin(make_export):
    return make_export(prefix=False, attention="softmax")


@pytest.fixture(scope="session")
def model(export):
    return load(export, dtype="fp32")


@pytest.fixture
def shapes(model):
    """Of the ids of each forward pass that `model` makes in a test."""
    seen = []
    with model.network.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(tuple(ids[0].shape))):
        yield seen


@pytest.fixture(scope="session")
def questions(model, words):
    """Rows that `model` answers rightly when it is sure, and wrongly when not. The least sure have no answer."""
    pieces = words(400).split()
    rows = [{"question": " ".join(pieces[i : i + 3 + i % 5]) + f" {i}"} for i in range(300)]
    scored = [(row, x) for row, x in zip(rows, model.score(rows, max_new_tokens=3), strict=True) if x.answer]
    ranks = {x.id: rank / len(scored) for rank, (_, x) in enumerate(sorted(scored, key=lambda x: x[1].uncertainty))}
    return [
        row | {"answers": [x.answer] if ranks[x.id] < 0.6 else ["something else"] if ranks[x.id] < 0.8 else []}
        for row, x in scored
    ]


@pytest.fixture(scope="session")
def calibrated(export, questions, words, tmp_path_factory):
    """A copy of `export` with both read-outs, and a promise for each. It has seen the first 200 questions."""
    folder = tmp_path_factory.mktemp("calibrated")
    shutil.copytree(export, folder / "export")
    for rows, flags in ((questions[:200], ["--max-new-tokens", 3]), ([words(n) for n in range(10, 70)], [])):
        run(calibrate, folder / "export", "--data", write_rows(folder / "rows.jsonl", rows), "--risk", 0.2, *flags)
    return folder / "export"


@pytest.fixture
def calibrated_copy(calibrated, tmp_path):
    return shutil.copytree(calibrated, tmp_path / "export")
