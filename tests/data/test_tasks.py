import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from credal_megatron.data.tasks import read_tasks, task_from_row
from credal_megatron.errors import DataError


def chat(**turns):
    return [{"role": role.rstrip("2"), "content": content} for role, content in turns.items()]


QA = chat(user="Q", assistant="0012")
SQUAD = chat(user="C\n\nQuestion: Q", assistant="A")
ROWS = {
    "chat": ({"messages": QA, "prompt": "q"}, QA),
    "sharegpt": ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "0012"}]}, QA),
    "parts": (
        {"messages": chat(user=[{"type": "text", "text": "Q"}], assistant=[{"text": "00"}, {"text": "12"}])},
        QA,
    ),
    "completion": ({"prompt": "Q", "completion": "0012"}, QA),
    "lists": ({"prompt": QA[:1], "completion": QA[1:]}, QA),
    "question": ({"Question": "Q", "ANSWER": "0012"}, QA),
    "number": ({"input": "Q", "output": 0}, chat(user="Q", assistant="0")),
    "brackets": ({"prompt": "[]", "completion": "['a']"}, chat(user="[]", assistant="['a']")),
    "alpaca": (
        {"instruction": "Q", "input": "", "output": "0012", "text": "### Instruction: Q ### Response: 0012"},
        QA,
    ),
    "input": ({"instruction": "Q", "input": "C", "output": "A"}, chat(user="Q\n\nC", assistant="A")),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A"}, chat(user="Q\n\nC", assistant="A")),
    "history": (
        {"system": "S", "history": [["Q", "0012"]], "instruction": "R", "output": "B"},
        chat(system="S", user="Q", assistant="0012", user2="R", assistant2="B"),
    ),
    "squad": ({"context": "C", "question": "Q", "answers": {"text": ["A", "B"], "answer_start": [0, 0]}}, SQUAD),
    "spans": ({"context": "C", "question": "Q", "answers": [{"text": "A", "answer_start": 0}]}, SQUAD),
    "strings": ({"context": "C", "question": "Q", "answers": ["A"]}, SQUAD),
    "instruction and question": (
        {"instruction": "I", "question": "Q", "answer": "A"},
        chat(user="I\n\nQuestion: Q", assistant="A"),
    ),
    "text and question": ({"text": "C", "question": "Q", "answer": "A"}, SQUAD),
    "context and input": (
        {"instruction": "I", "context": "C", "input": "X", "output": "A"},
        chat(user="I\n\nC\n\nX", assistant="A"),
    ),
    "chat and response": ({"messages": QA[:1], "response": "0012"}, QA),
    "chat and question": ({"messages": QA, "question": "R", "answer": "B"}, QA + chat(user="R", assistant="B")),
    "two system messages": (
        {"system": "S", "messages": chat(system="T") + QA},
        chat(system="S\n\nT") + QA,
    ),
    "value parts": (
        {"messages": chat(user=[{"type": "text", "value": "Q"}], assistant=[{"type": "text", "value": "0012"}])},
        QA,
    ),
    "ragas": ({"user_input": "Q", "retrieved_contexts": ["C"], "reference": "A"}, SQUAD),
    "string": ({"context": "C", "question": "Q", "answers": "A"}, SQUAD),
}


def write(folder, rows, kind="jsonl"):
    path = folder / f"rows.{kind.removeprefix('python.')}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif kind.endswith("csv"):
        cell = str if kind == "python.csv" else lambda x: x if isinstance(x, str) else json.dumps(x)
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    else:
        path.write_text(json.dumps(rows, indent=1) if kind == "json" else "\n\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "python.csv", "parquet"])
@pytest.mark.parametrize("name", ROWS)
def test_every_kind_of_row_in_every_format(tmp_path, name, kind):
    row, messages = ROWS[name]
    source = write(tmp_path, [row, row], kind)
    assert [(task.id, task.messages) for task in read_tasks(source)] == [(0, messages), (1, messages)]
    assert next(read_tasks(source, answers=False)).messages == messages[:-1]
    assert task_from_row(row, 0).needs_template == (name not in ("completion", "question", "number", "brackets"))


def test_ids_and_places(tmp_path):
    source = write(tmp_path, [{"id": "0012", "text": "a"}, "b", {"id": 0, "text": None}, {"question": " "}])
    tasks = list(read_tasks(source, answers=False))
    assert [(task.id, task.text, task.is_empty) for task in tasks] == [
        ("0012", "a", False),
        (1, "b", False),
        (0, "", True),
        (3, None, True),
    ]
    assert tasks[2].where == f"{source}, line 5"


def test_an_empty_cell_is_a_row_and_a_blank_line_is_not(tmp_path):
    (tmp_path / "a.csv").write_text('text\na\n\n""\nb\n')
    assert [task.text for task in read_tasks(str(tmp_path))] == ["a", "", "b"]


def test_a_title_that_names_a_field_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("Answers\nquestion;answer\nQ;0012\n")
    assert [task.messages for task in read_tasks(str(tmp_path))] == [QA]


def test_no_answers_is_not_the_same_as_unknown_answers():
    tasks = [task_from_row({"context": "C", "question": "Q", "answers": x}, 0) for x in (["A", "B"], [], None, "")]
    assert [(task.answers, task.unanswerable, task.replies) for task in tasks] == [
        (["A", "B"], False, [1]),
        ([], True, [1]),
        (None, None, []),
        (None, None, []),
    ]
    assert tasks[1].messages[1]["content"] == "unanswerable"


def test_the_official_squad_file(tmp_path):
    asked = [{"id": "a", "question": "Q", "answers": [{"text": "A"}]}, {"id": "b", "question": "R", "answers": []}]
    source = write(tmp_path, [{"version": "v2.0", "data": [{"paragraphs": [{"context": "C", "qas": asked}]}]}])
    first, second = read_tasks(source)
    assert (first.id, first.messages, second.id, second.unanswerable) == ("a", SQUAD, "b", True)


def test_a_data_frame_row():
    row = {"id": np.int64(7), "context": "C", "question": "Q", "answers": {"text": np.array(["A"])}, "system": np.nan}
    task = task_from_row(row, 0)
    assert (json.dumps(task.id), task.messages) == ("7", SQUAD)


def test_a_gold_answer_is_not_read_for_scoring():
    task = task_from_row({"question": "Q", "answers": {"broken": 1}}, 0, answers=False)
    assert (task.messages, task.answers, task.unanswerable) == (QA[:1], None, None)


def test_mapped_columns_win_over_the_usual_ones(tmp_path):
    source = write(tmp_path, [{"query": "Q", "text": "0012", "instruction": "no", "completion": "no"}], "csv")
    assert next(read_tasks(source, {"prompt": "Query", "completion": "text"})).messages == QA
    assert next(read_tasks(source, text_column="query")).text == "Q"


@pytest.mark.parametrize("options", [["x", "y"], {"text": ["x", "y"], "label": ["1", "2"]}, {"A": "x", "B": "y"}])
def test_options_are_lettered_for_scoring(options):
    task = task_from_row({"question": "Q", "choices": options, "answer": 1}, 0, answers=False)
    assert task.messages == chat(user="Q\nA. x\nB. y")


def test_only_replies_outside_the_prompt_are_learned():
    assert task_from_row({"prompt": QA + QA[:1], "completion": "B", "system": "S"}, 0).replies == [4]
    assert task_from_row({"messages": [QA[1], *QA, *chat(user="R", assistant=" ")]}, 0).replies == [2]


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"ask": "Q", "reply": "A"}, None, "no known kind.*'ask', 'reply'.*prompt: query"),
        ({"ask": "Q"}, {"ask": "prompt"}, "unknown field 'ask' to the columns 'ask'.*OURS: YOURS"),
        ({"question": "Q", "options": ["x"], "answer": 0}, None, "multiple-choice.*'options'"),
        ({"messages": "hello"}, None, "'messages' holds str 'hello'"),
        ({"messages": [{"role": "robot", "content": "a"}]}, None, "unknown role 'robot'"),
        ({"messages": [{"role": "user", "body": "a"}]}, None, "a role and content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, None, "'tool_calls' holds"),
        ({"messages": QA, "tools": [{}]}, None, "'tools' holds"),
        ({"messages": chat(user=[{"type": "image"}])}, None, "image.*where text should be"),
        ({"question": "Q", "answers": "{'text': array(['A'}"}, None, "'answers' holds"),
        ({"prompt": "Q", "Prompt": "R"}, None, "more than one column"),
        ({"prompt": "\ud800"}, None, "UTF-8"),
        ({"question": "Q", "answer": "A", "output": "B"}, None, "'answer' and 'output' differ"),
        ({"messages": QA, "response": "B"}, None, "'messages' and 'response' differ"),
        ({"messages": QA, "prompt": "R"}, None, "'messages' and 'prompt' differ"),
        ({"text": "T", "contexts": ["C"]}, None, "'contexts' cannot be used.*ignore: contexts"),
        ({"text": "Q? A.", "question": "Q?", "answer": "A"}, None, "passages: text"),
        ({"question": "Q", "images": ["a.png"]}, None, "'images' cannot be used"),
        ({"question": "Q", "docs": [{"url": "u"}]}, None, "'docs' holds"),
        ({"question": "Q", "docs": "['a' 'b' ... 'z']"}, None, "abbreviated"),
        ({"messages": QA, "tools": '{"name": "f", "a": ' + "[" * 2000 + "]" * 2000 + "}"}, None, "'tools' holds str"),
        (12, None, "found int 12"),
    ],
)
def test_bad_rows_are_named_in_one_line(tmp_path, row, columns, message):
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 3: .*{message}") as caught:
        list(read_tasks(write(tmp_path, ["fine", row]), columns))
    assert "\n" not in str(caught.value)
