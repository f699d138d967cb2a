"""Every field of a row reaches the tokens, with loss where it belongs. transformers' rendering is the reference."""

import json
import unicodedata
from itertools import groupby

import datasets
import numpy as np
import pytest
import tokenizers
import transformers

from credal_megatron.config import Config, DataConfig, ObjectiveConfig, TrainConfig
from credal_megatron.data import examples as examples_module
from credal_megatron.data.choices import read_choices
from credal_megatron.data.classes import class_of, find_classes
from credal_megatron.data.example_files import Bundle
from credal_megatron.data.examples import load_examples, plan_examples
from credal_megatron.data.packing import pack
from credal_megatron.data.prompts import Prompter
from credal_megatron.data.tasks import read_labelled, read_tasks, task_from_row
from credal_megatron.data.tokenizer import load_pretrained_tokenizer
from credal_megatron.errors import DataError
from credal_megatron.hf import prompting


def make_template(body="{{ m.content }}", opening="", condition="true", preamble=""):
    return (
        f"{preamble}{{% for m in messages %}}{{% if {condition} %}}<turn>{{{{ m.role }}}}:{body}<end>{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<turn>assistant:{opening}{{% endif %}}"
    )


PLAIN = make_template()
THREE_ROLES = make_template(condition="m.role in ('system', 'user', 'assistant')")
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WITH_TOOLS = make_template("{{ m.content }}" + CALLS, preamble="{{ tools | tojson if tools }}")
DROP_REASONING = "{{ m.content.split('</think>')[-1] }}"
READ_REASONING = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
FUNCTION = {"name": "find", "description": "Look up", "parameters": {"type": "object", "properties": {"q": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "find", "arguments": {"q": "é"}}


def make_message(role, content, **keys):
    return {"role": role, "content": content, **keys}


QUESTION = make_message("user", "Q")
TOOL_CHAT = [
    QUESTION,
    make_message("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    make_message("tool", "result"),
    make_message("assistant", "A"),
]


@pytest.fixture(scope="module")
def hf_tokenizer():
    """One token for each byte, and a BOS before raw text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: index for index, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<turn>", "<end>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def tokenizer(hf_tokenizer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bytes")
    hf_tokenizer.save_pretrained(directory)
    return load_pretrained_tokenizer(directory)


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / f"{name}.jsonl")

    return write


@pytest.fixture
def load_rows(tokenizer, write_rows, tmp_path):
    def load(rows, template=PLAIN, vacuity=None, **data):
        data = DataConfig(write_rows(rows), **data)
        objective = ObjectiveConfig(vacuity)
        return load_examples(data, tokenizer.with_template(template), None, 900, tmp_path / "cache", objective)

    return load


def decode_examples(examples):
    """The text of each example, and of each run of tokens with loss."""
    (file,), decode = examples.train, examples.tokenizer.backend().decode
    texts, targets = [], []
    for ids, loss in map(file.read, range(len(file))):
        texts.append(decode(ids.tolist(), False))
        runs = groupby(zip(ids.tolist(), loss, strict=True), lambda pair: pair[1])
        targets += [decode([token for token, _ in pairs], False) for has_loss, pairs in runs if has_loss]
    return texts, targets


@pytest.mark.parametrize("template", [None, make_template("{{ m.content | trim }}")], ids=["raw", "template"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"passages": " é one "}, ["é one"]),
        ({"docs": '["one",\xa0"two"]'}, ["one", "two"]),
        ({"contexts": ["one", "", "one é"]}, ["one", "one é"]),
        ({"ctxs": [{"title": "T", "text": "one", "score": 2}, {"text": "two"}]}, ["T\none", "two"]),
        ({"context": [["T", ["One.", " Two."]], ["U", ["Three."]]]}, ["T\nOne. Two.", "U\nThree."]),
        ({"context": {"title": ["T", "U"], "sentences": [["One.", "Two."], ["3."]]}}, ["T\nOne. Two.", "U\n3."]),
        ({"passages": {"is_selected": [0, 1], "passage_text": ["one", "two"]}}, ["one", "two"]),
        ({"documents": [{"page_content": "one"}], "evidence": "two", "instruction": "one two"}, ["one", "two"]),
    ],
    ids=["string", "cell", "list", "dpr", "hotpotqa", "hotpotqa columns", "ms marco", "two fields"],
)
def test_passages_have_the_same_tokens_in_training_scoring_and_an_export(
    tokenizer, hf_tokenizer, template, fields, expected
):
    row, prompter = {"question": "one?", "answer": "A", **fields}, Prompter(tokenizer.with_template(template))
    [[example]] = prompter.examples([task_from_row(row, 0)])
    task = task_from_row(row, 0, answers=False)
    ids, spans = prompter.prompt(task.messages), prompter.find_passage_spans(task)
    assert example.ids[: example.loss.index(True)] == ids
    assert [hf_tokenizer.decode(ids[start:stop]) for start, stop in spans] == expected
    assert spans == sorted(set(spans))
    assert spans[0][0] > len(fields.get("instruction", ""))

    hf_tokenizer.chat_template, conversation = template, prompting.read_prompt(row)
    assert prompting.encode_prompt(hf_tokenizer, conversation.messages) == ids
    assert prompting.find_passage_spans(hf_tokenizer, conversation) == spans


@pytest.mark.parametrize("system", ["S", "Passages: a <end> b, and c"], ids=["added", "already there"])
def test_passages_of_a_chat_are_in_the_prompt_once(tokenizer, system):
    messages = [make_message("system", system), QUESTION, make_message("assistant", "A"), QUESTION]
    row = {"messages": messages, "docs": ["a <end> b", "and c"], "system": "first"}
    task, prompter = task_from_row(row, 0, answers=False), Prompter(tokenizer.with_template(PLAIN))
    ids = prompter.prompt(task.messages)
    assert [tokenizer.decode(ids[start:stop]) for start, stop in prompter.find_passage_spans(task)] == row["docs"]
    assert tokenizer.decode(ids).count("and c") == 1


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"trainable": "False"}, {"loss": False}, {"loss_weight": 0.0}]
)
def test_marked_turns_and_rows_carry_no_loss(load_rows, mark):
    messages = [QUESTION, make_message("assistant", "no", **mark), QUESTION, make_message("assistant", "yes", weight=1)]
    examples = load_rows([{"messages": messages}, {"prompt": "Q", "completion": "never", **mark}])
    [text], targets = decode_examples(examples)
    assert ("assistant:no<end>" in text, targets) == (True, ["yes<end>"])
    assert "1 marked as not to be learned" in examples.summary()[1]


@pytest.mark.parametrize("is_inline", [False, True], ids=["field", "inline"])
@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        make_template(DROP_REASONING),
        make_template(DROP_REASONING, "<think>\n"),
        make_template(READ_REASONING),
        make_template(READ_REASONING, "<think>"),
        make_template("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"),
    ],
    ids=["ignores", "drops", "opens and drops", "reads", "opens and reads", "adds an empty block"],
)
def test_reasoning_is_learned_once_in_a_closed_block(load_rows, template, is_inline):
    reply = (
        make_message("assistant", "<think>why</think>A")
        if is_inline
        else make_message("assistant", "A", thinking="why")
    )
    [text], [target] = decode_examples(load_rows([{"messages": [QUESTION, reply]}], template))
    assert "".join(text.split()) == "<turn>user:Q<end><turn>assistant:<think>why</think>A<end>"
    assert "".join(target.split()).endswith("why</think>A<end>")


def test_the_verdict_is_at_the_last_token_before_the_answer(load_rows):
    rows = [{"question": "Q", "answers": ["A"], "reasoning": "why"}, {"question": "Q", "answers": []}]
    examples = load_rows(rows, make_template(DROP_REASONING, "<think>\n"), "unanswerable")
    packed = pack([Bundle(examples.train[0], (0, 1))], 200, 260)
    indices = np.flatnonzero(packed.verdicts >= 0)
    assert packed.verdicts[indices].tolist() == [0, 1]
    assert examples.tokenizer.decode(packed.labels[indices]) == "Au"
    assert decode_examples(examples)[1][1] == "\n</think>\n\nunanswerable<end>"


def test_the_gold_answer_follows_the_tool_reply_and_the_reasoning(write_rows):
    messages = [*TOOL_CHAT[:3], make_message("assistant", "<think>why</think> A")]
    [labelled] = read_labelled(write_rows([{"messages": messages, "tools": TOOLS}]), None, ())
    assert (labelled.task.messages, labelled.task.tools, labelled.gold) == (TOOL_CHAT[:3], TOOLS, ["A"])


@pytest.mark.parametrize(
    "row",
    [
        {"tools": TOOLS, "messages": TOOL_CHAT},
        {
            "functions": [FUNCTION],
            "messages": [
                QUESTION,
                make_message("assistant", None, function_call=CALL | {"arguments": json.dumps(CALL["arguments"])}),
                make_message("function", "result"),
                TOOL_CHAT[-1],
            ],
        },
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "result"},
                {"from": "gpt", "value": "A"},
            ],
        },
    ],
    ids=["openai", "openai functions", "sharegpt"],
)
def test_tool_calls_carry_loss_and_tool_replies_do_not(load_rows, hf_tokenizer, row):
    [text], targets = decode_examples(load_rows([row], WITH_TOOLS))
    assert text == hf_tokenizer.apply_chat_template(TOOL_CHAT, TOOLS, chat_template=WITH_TOOLS, tokenize=False)
    assert targets == ['find{"q": "é"}<end>', "A<end>"]


def test_rows_with_tools_use_the_named_template(hf_tokenizer, tmp_path):
    hf_tokenizer.chat_template = {"default": PLAIN, "tool_use": WITH_TOOLS}
    hf_tokenizer.save_pretrained(tmp_path)
    prompter = Prompter(load_pretrained_tokenizer(tmp_path))
    for messages, tools in ((TOOL_CHAT[:3], TOOLS), ([QUESTION], None)):
        expected = hf_tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids
        assert prompter.prompt(messages, tools or ()) == expected
        assert prompting.encode_prompt(hf_tokenizer, messages, tools or ()) == expected


@pytest.mark.parametrize("template", [THREE_ROLES, None], ids=["three roles", "default"])
def test_what_a_template_has_no_branch_for_is_written_into_the_content(load_rows, hf_tokenizer, template):
    messages = [make_message("developer", "Be brief."), *TOOL_CHAT]
    examples = load_rows([{"messages": messages, "tools": TOOLS}], template)
    [text], targets = decode_examples(examples)
    assert all(part in text for part in ("Be brief.", json.dumps(FUNCTION), "result"))
    assert json.dumps(CALL, ensure_ascii=False) in targets[0]
    assert not any("result" in target for target in targets)
    hf_tokenizer.chat_template = examples.tokenizer.chat_template
    assert text.startswith(hf_tokenizer.decode(prompting.encode_prompt(hf_tokenizer, messages[:-1], TOOLS)))


def test_a_special_token_in_a_tool_call_stays_text(tokenizer):
    call = {"function": {"name": "find", "arguments": {"<end>": ["<turn>"]}}}
    task = task_from_row({"messages": [QUESTION, make_message("assistant", None, tool_calls=[call])]}, 0)
    [[example]] = Prompter(tokenizer.with_template(WITH_TOOLS)).examples([task])
    assert tokenizer.decode(example.ids).endswith('find{"<end>": ["<turn>"]}')


@pytest.mark.parametrize(
    ("template", "messages", "expected_message"),
    [
        (
            make_template(condition="m.role != 'system' or loop.first"),
            [QUESTION, make_message("system", "Q"), QUESTION, TOOL_CHAT[-1]],
            r"drops message 2 \(system\)",
        ),
        (make_template("{{ m.content[:20] }}"), [make_message("user", "a " * 20 + "tail"), TOOL_CHAT[-1]], "part of"),
        (
            make_template("{{ m.content if not m.tool_calls }}" + CALLS),
            [QUESTION, TOOL_CHAT[1] | {"content": "Wait."}],
            r"part of message 2 \(assistant\)",
        ),
        (PLAIN, [QUESTION, make_message("assistant", "<think>cut off")], "unclosed"),
        (make_template(opening="<think></think>"), [QUESTION, TOOL_CHAT[-1] | {"reasoning": "why"}], "disables"),
        (PLAIN, [QUESTION, make_message("assistant", "A", weight=0.5)], "'weight' is 0.5"),
        (PLAIN, [QUESTION | {"train": True}, TOOL_CHAT[-1]], "a user message has the weight 1"),
    ],
)
def test_input_that_cannot_be_learned_is_refused_before_tokenizing(
    load_rows, monkeypatch, template, messages, expected_message
):
    monkeypatch.delattr(Prompter, "examples")
    with pytest.raises(DataError, match=f"line 2: .*{expected_message}"):
        load_rows(["text", {"messages": messages}], template)


def test_a_rendered_chat_needs_its_setting(load_rows, hf_tokenizer):
    text = "<s><turn>user:Q<end><turn>assistant:A<end>"
    with pytest.raises(DataError, match=r"line 2: .*data\.rendered_chats"):
        load_rows(["some <s>HTML</s> text", {"text": text}])
    for is_rendered, expected in ((True, text), (False, f"<s>{text}</s>")):
        examples = load_rows([{"text": text + "\n" * is_rendered}], rendered_chats=is_rendered)
        assert decode_examples(examples)[0] == [expected]
        assert (hf_tokenizer.convert_tokens_to_ids("<turn>") in examples.train[0].read(0)[0]) == is_rendered


def test_unused_columns_and_message_keys_are_listed():
    row = {"messages": [QUESTION | {"name": "Ann"}], "url": "u", "answer": "A", "contexts": ["C"], "system": ""}
    task = task_from_row(row, 0, {"ignore": "Contexts"}, answers=False)
    assert (task.messages, task.unused_columns) == ([QUESTION], ("url", "contexts", "messages.name"))
    assert task_from_row({"q": "Q", "prompt": "R", "query": "S"}, 0, {"prompt": "q"}).unused_columns == (
        "prompt",
        "query",
    )


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "Q", "answers": {"text": texts, "answer_start": [0] * len(texts)}} for texts in (["a", "b"], [])],
        [{"question": "Q", "answer": texts} for texts in (["it's", 'a "b"\n', "c" * 90], ["one"])],
        [{"question": "Q", "context": {"title": ["T", "U"], "sentences": [["a", "b"], ["c"]]}, "answer": "A"}],
        [{"question": "Q", "ctxs": [{"title": "T", "text": "a] [b"}, {"title": None, "text": "array(c)"}]}],
        [{"instruction": "Q", "history": [["a", "b"], ["c", "d"]], "output": "A"}],
        [{"prompt": [QUESTION], "completion": TOOL_CHAT[-1:]}],
        [{"messages": TOOL_CHAT}],
    ],
    ids=["squad", "answer", "hotpotqa", "dpr", "history", "lists", "tools"],
)
def test_a_csv_of_datasets_reads_as_its_json(rows, write_rows, tmp_path):
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    actual, expected = (
        [(task.messages, task.answers) for task in read_tasks(source)]
        for source in (str(tmp_path / "rows.csv"), write_rows(rows))
    )
    assert actual == expected


def test_multiple_choice_rows_use_every_field(write_rows):
    row = {"instruction": "I", "text": "T", "contexts": ["C"], "question": "Q", "options": "['x' 'y']", "answer": "B"}
    [task] = read_choices(write_rows([row]))
    assert (task.texts, task.options, task.choice, task.unused_columns) == (("I\n\nC\n\nT\n\nQ",), ("x", "y"), 1, ())
    with pytest.raises(DataError, match="'answer_idx' and 'answer' differ"):
        list(read_choices(write_rows([row | {"answer_idx": "A"}])))


@pytest.mark.parametrize(("other_answer", "expected"), [(0, None), ("x", 1)])
def test_other_rows_show_whether_minus_one_is_hidden(write_rows, other_answer, expected):
    rows = [{"question": "Q", "options": ["1", "-1"], "answer": -1}]
    with pytest.raises(DataError, match="hidden answer"):
        list(read_choices(write_rows(rows)))
    rows.append({"question": "Q", "options": ["x", "y"], "answer": other_answer})
    assert next(read_choices(write_rows(rows))).choice == expected


def test_a_classifier_uses_two_texts_and_refuses_three():
    for name in ("premise", "question", "context"):
        assert task_from_row({"text": "B", name: "A", "label": 1}, 0, classify=True).texts == ("A", "B")
    with pytest.raises(DataError, match="'premise', 'text', 'hypothesis'"):
        task_from_row({"premise": "A", "hypothesis": "B", "text": "C"}, 0, classify=True)


def test_spellings_of_a_label_are_one_class(write_rows, tmp_path):
    labels = ["pos", "Pos.", "pos", "négatif", unicodedata.normalize("NFD", "Négatif"), "NA", "n/a", "nan"]
    source = write_rows([{"text": "a", "label": label} for label in labels])
    classes, tasks = find_classes(DataConfig(source), tmp_path), list(read_tasks(source, classify=True))
    assert classes == ["négatif", "pos"]
    assert [class_of(task, classes) for task in tasks] == [1, 1, 1, 0, 0, None, None, None]
    assert [class_of(tasks[index], ["Pos.", "pos", "NA"]) for index in (0, 1, 5)] == [1, 0, 2]
    with pytest.raises(DataError, match=r"20 rows of data\.train have the label NA"):
        find_classes(DataConfig(write_rows([{"text": "a", "label": x} for x in ["EU", "AS", "NA"] * 20])), tmp_path)


@pytest.mark.parametrize("has_validation", [False, True])
def test_no_validation_row_is_trained_on(tokenizer, write_rows, tmp_path, has_validation):
    rows = [{"prompt": f"{number}", "completion": "x"} for number in range(60)]
    subsets = [rows, rows[::7], rows[1::7], *([row] for row in rows[:8] if not has_validation)]
    sources = [write_rows(subset, f"part{number}") for number, subset in enumerate(subsets)]
    data = DataConfig(sources, validation=write_rows(rows[:9], "dev") if has_validation else None, holdout=0.2)
    examples = load_examples(data, tokenizer, None, 32, tmp_path, ObjectiveConfig())

    def collect_rows():
        samples = plan_examples(examples, Config(data=data, train=TrainConfig(seq_length=32)))
        splits = ([samples.train[index] for index in range(samples.train.per_epoch)], samples.validation)
        return ({x.file.read(index)[0].tobytes() for x in split for index in x.examples} for split in splits)

    training_rows, validation_rows = collect_rows()
    assert len(training_rows) + len(validation_rows) == len(training_rows | validation_rows) == 60
    assert len(validation_rows) == 9 if has_validation else len(validation_rows) > 5
    data.train_on_validation_rows = True
    assert set.intersection(*collect_rows())


def test_examples_cached_by_the_first_release_serve_only_its_runs(load_rows, tokenizer, tmp_path, monkeypatch):
    """The stored release's tests cannot cover this, since a cache key has absolute paths."""
    released = load_rows([{"question": "Q", "answer": "A"}]).train[0]
    entry = next(tmp_path.glob("cache/examples-*/")).rename(tmp_path / "released")
    monkeypatch.setattr(examples_module._Source, "find_released_entry", lambda *_: entry)
    rows = [{"question": "Q", "answer": "A", "contexts": ["C"]}]
    assert load_rows(rows, legacy_files=True).train[0].fingerprint == released.fingerprint
    assert load_rows(rows).train[0].fingerprint != released.fingerprint
