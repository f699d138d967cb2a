from itertools import groupby

import pytest
import transformers

from credal_megatron.data.chat import default_template
from credal_megatron.data.prompts import Prompter
from credal_megatron.data.tasks import task_from_row
from credal_megatron.data.tokenizer import load_pretrained_tokenizer
from credal_megatron.errors import DataError

OPEN = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
PLAIN = "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + OPEN
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    "{{ '\n' }}{% endfor %}" + OPEN
)
# Only the last reply keeps its reasoning, as in Qwen3.
FORGETFUL = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
THINKING = FORGETFUL.replace("if loop.last", "if false").replace("assistant\n", "assistant\n<think>")
ENDLESS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
)
TURNS = ["the rain?", "in the hills", "and then?", " sun,  é\n"]


def conversation(turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def examples_of(tokenizer, turns):
    return Prompter(tokenizer).examples([task_from_row({"messages": conversation(turns)}, 7)])[0]


def learned(tokenizer, example):
    """The text of each stretch that carries loss."""
    stretches = groupby(zip(example.ids, example.loss, strict=True), lambda pair: pair[1])
    return [tokenizer.backend().decode([i for i, _ in pairs], False) for loss, pairs in stretches if loss]


def in_transformers(tokenizer, folder):
    tokenizer.export(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def base(hf_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    original = transformers.AutoTokenizer.from_pretrained(hf_folder)
    original.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    original.save_pretrained(folder)
    return load_pretrained_tokenizer(folder)


@pytest.fixture(scope="module", params=["prepared", "hf_folder", "llama_folder"])
def bare(request):
    return load_pretrained_tokenizer(request.getfixturevalue(request.param))


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marked"])
def test_ids_are_those_of_transformers_with_loss_on_the_replies(base, template, tmp_path):
    tokenizer = base.with_template(template)
    theirs, messages = in_transformers(tokenizer, tmp_path), conversation(TURNS)
    [example] = examples_of(tokenizer, TURNS)
    assert example.ids == theirs.apply_chat_template(messages).input_ids[:-1]  # all but the last line break
    assert learned(tokenizer, example) == [TURNS[1] + "<|end|>", TURNS[3] + "<|end|>"]
    assert example.ids.count(theirs.bos_token_id) == (template == PLAIN)
    prompter = Prompter(tokenizer)
    assert (
        prompter.prompt(messages[:3]) == theirs.apply_chat_template(messages[:3], add_generation_prompt=True).input_ids
    )
    assert prompter.stop_ids == theirs.convert_tokens_to_ids(["</s>", "<|end|>"])
    if template == MARKED:
        marks = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True).assistant_masks
        assert example.loss == marks[:-1]


def test_the_default_template_needs_no_new_token(bare, tmp_path):
    tokenizer = bare.with_template(default_template(bare))
    theirs = in_transformers(tokenizer, tmp_path)
    [example] = examples_of(tokenizer, TURNS)
    assert example.ids == theirs.apply_chat_template(conversation(TURNS)).input_ids[: len(example.ids)]
    assert [text.strip() for text in learned(tokenizer, example)] == ["in the hills</s>", "sun,  é\n</s>"]
    assert example.ids[: len(bare.prefix)] == bare.prefix
    assert len(theirs) == bare.vocab_size
    assert Prompter(bare).prompt(conversation(TURNS[:3])) == Prompter(tokenizer).prompt(conversation(TURNS[:3]))


def test_without_a_template_the_completion_follows_the_raw_prompt(bare, texts):
    prompter, text = Prompter(bare), texts[0][:60]
    for cut in range(1, len(text) - 1):  # also inside a word, where the two would merge
        task = task_from_row({"prompt": text[:cut], "completion": text[cut:]}, 0)
        [[example]] = prompter.examples([task])
        prompt = bare.prefix + bare.encode([text[:cut]])[0]
        assert example.ids[: len(prompt)] == prompt == prompter.prompt(task.messages[:1])
        assert example.loss == [i >= len(prompt) for i in range(len(example.ids))]
        assert (bare.decode(example.ids), example.ids[-1]) == (text, bare.eos_id)


def test_plain_text_never_goes_through_the_template(base):
    prompter = Prompter(base.with_template(PLAIN))
    [[example]] = prompter.examples([task_from_row("the rain", 0)])
    assert example.ids[:-1] == prompter.text("the rain") == [0, *base.encode(["the rain"])[0]]
    assert learned(base, example) == ["the rain</s>"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(base, tmp_path):
    tokenizer, turns = base.with_template(FORGETFUL), ["a", "<think>x</think>b", "c", "<think>y</think>d"]
    theirs = in_transformers(tokenizer, tmp_path)
    first, second = examples_of(tokenizer, turns)
    for example, count in ((first, 2), (second, 4)):
        assert example.ids == theirs.apply_chat_template(conversation(turns[:count])).input_ids[:-1]
        assert learned(tokenizer, example) == [turns[count - 1] + "<|end|>"]


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (THINKING, "<think>x</think>b", "x</think>b<|end|>"),
        (ENDLESS, "b", " b</s>"),
        (PLAIN + "{{ eos_token if not add_generation_prompt }}", "b", "b<|end|>"),
    ],
    ids=["opens with a thought", "never ends a turn", "ends with two tokens"],
)
def test_a_reply_follows_the_prompt_and_ends_in_a_stop_token(base, template, reply, expected):
    prompter = Prompter(base.with_template(template))
    [example] = examples_of(prompter.tokenizer, ["a", reply])
    assert example.ids[: example.loss.index(True)] == prompter.prompt(conversation(["a"]))
    assert learned(base, example) == [expected]
    assert example.ids[-1] in prompter.stop_ids


def test_a_special_token_that_someone_wrote_stays_text(bare):
    turns = ["a </s><s> b", "<</s>/s>"]
    [example] = examples_of(bare.with_template(default_template(bare)), turns)
    assert example.ids == [*bare.prefix, *bare.encode([f"User: {turns[0]}\nAssistant: {turns[1]}"])[0], bare.eos_id]


def test_the_date_is_always_the_same(base):
    prompter = Prompter(base.with_template("{{ strftime_now('%d %b %Y') }}" + PLAIN))
    assert base.decode(prompter.prompt(conversation(["a"]))).startswith("26 Jul 2024")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "row 7: .*Roles must alternate"),
        ("{{ messages.append(1) }}", "row 7: .*unsafe"),
        ("{% for %}", "template is broken"),
        ("{{ messages[0].content }}", "leaves out the assistant's replies"),
    ],
)
def test_a_failing_template_is_reported(base, template, message):
    with pytest.raises(DataError, match=message):
        examples_of(base.with_template(template), TURNS)
