"""Rows with the schemas of public data sets: each field is used with its meaning, reported, or refused."""

import json

import datasets
import pandas as pd
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from credal_megatron.config import DataConfig
from credal_megatron.core.passages import read_passages
from credal_megatron.core.templates import TemplateAdapter
from credal_megatron.data.choices import choice_from_row
from credal_megatron.data.classes import find_classes
from credal_megatron.data.tasks import read_labelled, read_tasks, task_from_row
from credal_megatron.errors import DataError
from credal_megatron.hf.prompting import read_prompt

QA = {"question": "Q", "answer": "A"}
CALL = {"name": "find", "arguments": {"q": 1}}
CALLS = [{"type": "function", "function": CALL}]


def make_chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def get_contents(row, **arguments):
    return [message["content"] for message in task_from_row(row, 0, **arguments).messages]


@pytest.fixture
def write_rows(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "rows.jsonl")

    return write


@pytest.mark.parametrize("flag", ["off", "On", False, True, "high", 0])
def test_a_reasoning_flag_is_not_reasoning(flag):
    chat = make_chat("Q", "A")
    task = task_from_row({"messages": [chat[0], chat[1] | {"thinking": flag}], "reasoning": flag}, 0)
    assert (task.messages, task.unused_columns) == (chat, ("reasoning", "messages.thinking"))


@pytest.mark.parametrize(
    ("fields", "expected_reply", "expected_gold"),
    [
        ({"user_input": "Q", "response": "1914", "reference": "14"}, "14", "14"),
        ({"question": "Q", "answer": "I do not know", "ground_truth": "No"}, "No", "No"),
        ({"prompt": "Q", "response": "It is 4.", "ground_truth": "4"}, "It is 4.", "4"),
        ({"prompt": "Q", "response": "It is 4.5", "ground_truth": "4"}, "4", "4"),
        ({"messages": make_chat("Q", "<think>x</think>A"), "answer": "<think>x</think>A"}, "<think>x</think>A", "A"),
        ({"messages": make_chat("Q", r"\boxed{0.5}"), "answer": "1/2"}, r"\boxed{0.5}", "1/2"),
    ],
)
def test_only_the_gold_column_is_gold(write_rows, fields, expected_reply, expected_gold):
    [labelled] = read_labelled(write_rows(fields), None, ())
    assert (get_contents(fields), labelled.gold) == (["Q", expected_reply], [expected_gold])


def test_a_stored_response_is_reported_and_a_wrong_chat_reply_is_not_learned(write_rows):
    assert task_from_row(QA | {"ground_truth": "B"}, 0).unused_columns == ("answer",)
    row = {"messages": make_chat("Q", "1914"), "ground_truth": "14"}
    assert next(read_labelled(write_rows(row), None, ())).gold == ["14"]
    with pytest.raises(DataError, match="'messages' and 'ground_truth' differ"):
        task_from_row(row, 0)


@pytest.mark.parametrize("label", [False, 0, "0.0"])
@pytest.mark.parametrize(
    "fields", [{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "response": "A"}, {"messages": make_chat("Q", "A")}]
)
def test_a_rejected_reply_is_neither_learned_nor_gold(write_rows, fields, label):
    source = write_rows(fields | {"label": label}, fields | {"label": 1}, fields | {"label": "math"})
    assert [(x.task.weight, x.gold) for x in read_labelled(source, None, ())] == [(0, None), (1, ["A"]), (1, ["A"])]


def test_the_weights_of_content_parts_apply_or_are_refused():
    masked_part, part = {"type": "text", "text": "A", "train": False}, {"type": "text", "text": "B"}
    assert task_from_row({"messages": make_chat("Q", [masked_part])}, 0).replies == []
    with pytest.raises(DataError, match="content parts"):
        task_from_row({"messages": make_chat("Q", [masked_part, part])}, 0).check_weights()


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ({"prompt": "Q", "output": ["Ann", "Bob"]}, "'output' is a list"),
        ({"prompt": "Q", "response": []}, "'response' is a list"),
        ({"prompt": "Q", "completion": "A", "label": 2}, "'label' is 2"),
        ({"instruction": "Q", "output": "negative", "label": 0}, "'label' is 0, which may be a class index"),
        ({"messages": make_chat("Q", r"\boxed{1914}"), "answer": "14"}, "'messages' and 'answer' differ"),
        (QA | {"chat_template_kwargs": {"custom_instructions": "S"}}, "chat_template_kwargs"),
        (QA | {"A": "x", "B": "y", "C": "z"}, "multiple-choice"),
        ({"messages": [{"role": "assistant", "content": "A", "function_calls": "f(x=1)"}]}, "function_calls"),
        ({"messages": [{"role": "system", "content": "S", "functions": "[{}]"}]}, "functions"),
    ],
)
def test_fields_that_cannot_be_learned_are_refused_by_name(row, expected_message):
    with pytest.raises(DataError, match=expected_message):
        task_from_row(row, 0).check_weights()


def test_a_short_question_is_kept_although_another_field_contains_it():
    row = {"instruction": "Translate cat or dog.", "question": "cat"}
    assert get_contents(row) == ["Translate cat or dog.\n\nQuestion: cat"]
    assert choice_from_row(row | {"options": ["x", "y"]}, 0).texts == ("Translate cat or dog.\n\ncat",)
    row = {"messages": make_chat("Why is it blue?", "A"), "question": "Why", "answer": "B"}
    assert get_contents(row) == ["Why is it blue?", "A", "Why", "B"]


def test_a_request_that_another_field_embeds_is_not_repeated():
    task = task_from_row({"prompt": "Q: Who won? A:", "question": "Who won?"}, 0)
    assert (task.messages, task.unused_columns) == (make_chat("Q: Who won? A:"), ("question",))
    row = {"messages": make_chat("Add 5, 3", "8"), "instruction": "Add", "input": "5, 3", "output": "8"}
    assert get_contents(row) == ["Add 5, 3", "8"]


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": {"value": "X", "aliases": ["Y", "Z"]}},
        {"answer": [1990, 1991]},
        {"answer": []},
        {"ground_truth": ["Austen"]},
    ],
)
def test_answers_in_a_csv_of_datasets_are_decoded(tmp_path, fields):
    row = {"question": "Q", **fields}
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "rows.csv")
    [task], expected = read_tasks(str(tmp_path / "rows.csv")), task_from_row(row, 0)
    assert (task.messages, task.answers) == (expected.messages, expected.answers)


def test_an_ambiguous_list_in_a_csv_needs_a_mapping(tmp_path):
    source, answers = str(tmp_path / "rows.csv"), ["Austen", "Jane Austen"]
    pd.DataFrame([{"question": "Q", "answer": answers}]).to_csv(source, index=False)
    with pytest.raises(DataError, match="'answer' is a list"):
        list(read_tasks(source))
    assert next(read_tasks(source, {"answers": "answer"})).answers == answers
    assert next(read_tasks(source, {"completion": "answer"})).answers == [str(answers)]


def test_a_frequent_dash_label_is_not_dropped(write_rows, tmp_path):
    source = write_rows(*({"text": "a", "label": label} for label in "+-0" * 20))
    with pytest.raises(DataError, match=r"20 rows of data\.train have the label -,"):
        find_classes(DataConfig(source), tmp_path)


@pytest.mark.parametrize(
    ("fields", "expected_context", "expected_unused"),
    [
        ({"docs": [{"title": "T", "text": "", "description": "D"}]}, "T\nD", ()),
        ({"docs": [{"text": "P", "summary": "S", "table": [[1]], "date": 1}]}, "P\nS\n[[1]]", ("docs.date",)),
        ({"docs": {"text": ["P"], "url": ["u"]}}, "P", ("docs.url",)),
        (
            {"source_documents": [{"page_content": "P", "metadata": {"title": "T", "page": 1}}]},
            "T\nP",
            ("source_documents.metadata.page",),
        ),
        ({"context_1": "P", "context_2": "R"}, "[1] P\n\n[2] R", ()),
        ({"story": "P"}, "P", ()),
        ({"reference_contexts": ["R"], "retrieved_contexts": ["P"]}, "P", ("reference_contexts",)),
        ({"question": None, "instruction": "I", "knowledge": "K"}, None, ("knowledge",)),
    ],
)
def test_passage_fields_and_keys_are_used_or_reported(fields, expected_context, expected_unused):
    task = task_from_row(QA | fields, 0)
    assert (task.context, task.unused_columns) == (expected_context, expected_unused)


def test_option_columns_are_in_a_scored_prompt_and_operands_are_not():
    assert get_contents(QA | {"A": "x", "B": "y"}, answers=False) == ["Q\nA. x\nB. y"]
    assert get_contents({"question": "Q", "a": 1, "b": 2, "answer": 3}) == ["Q", "3"]


@pytest.mark.parametrize(
    ("fields", "expected_content"),
    [({"answers": json.dumps([CALL])}, ""), ({"tool_calls": [CALL]}, ""), ({"output": "A", "tool_calls": [CALL]}, "A")],
)
def test_calls_in_a_column_are_the_reply(fields, expected_content):
    task = task_from_row({"query": "Q", "tools": [{"name": "find"}], **fields}, 0)
    assert task.messages[1:] == [{"role": "assistant", "content": expected_content, "tool_calls": CALLS}]


def test_anthropic_tool_results_are_tool_messages():
    results = [{"type": "tool_result", "tool_use_id": x, "content": [{"type": "text", "text": x}]} for x in "12"]
    messages = make_chat("Q", [{"type": "tool_use", "name": "find", "input": {"q": 1}}], [*results, {"text": "R"}])
    expected = [{"role": "tool", "content": x, "tool_call_id": x} for x in "12"] + make_chat("R")
    assert read_prompt(messages).messages[2:] == expected
    [tool] = read_prompt({"messages": messages, "tools": [{"name": "find", "input_schema": {"a": 1}}]}).tools
    assert tool["function"] == {"name": "find", "parameters": {"a": 1}}


def test_role_synonyms_are_read():
    messages = [{"role": role, "content": "x"} for role in ("prompter", "chatgpt", "human", "ai")]
    assert task_from_row({"messages": messages}, 0).messages == make_chat(*"xxxx")


def test_an_export_does_not_answer_plain_text():
    with pytest.raises(ValueError, match="plain `text`"):
        read_prompt({"text": "T"})


def test_a_question_and_a_passage_are_a_pair_to_classify():
    assert task_from_row({"question": "Q", "passage": "P", "label": 1}, 0, classify=True).texts == ("P", "Q")
    with pytest.raises(DataError, match="no text to classify"):
        task_from_row({"question": "Q", "sentence": "S", "label": 1}, 0, classify=True)


def test_a_system_message_that_the_template_renders_only_in_a_final_user_turn_survives_a_tool_call():
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "[{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }}{{ m.tool_calls[0].function.arguments.values() | join if m.tool_calls }}]{% endfor %}"
    )
    adapter = TemplateAdapter(lambda messages, *_: render_jinja_template([messages], chat_template=template)[0][0])
    messages = [{"role": "system", "content": "S"}, *make_chat("Q", ""), {"role": "tool", "content": "R"}]
    messages[2]["tool_calls"] = CALLS
    assert adapter.render_prompt(messages[:2]) == "[S\n\nQ]"
    assert adapter.render_conversation(messages[:3]) == "[S\n\nQ][1]"
    assert adapter.render_prompt(messages) == "[S\n\nQ][1][R]"


def test_a_completion_string_in_json_is_never_decoded():
    assert get_contents({"instruction": "Q", "output": "['a' 'b']"}) == ["Q", "['a' 'b']"]


@pytest.mark.parametrize("passages", [["One.", "Two."], ["One.", "Two.", "Three."]])
def test_a_batch_of_one_query_gives_its_passages(passages):
    assert read_passages([passages], "documents", []) == passages
