import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from credal_megatron.commands.inference import generate, score
from credal_megatron.errors import UserError
from credal_megatron.inference import Token, files, passes, terminal
from tests.inference.commands import run, write_rows


def token(text, uncertainty=0.0, vacuity=0.0):
    return Token(text, 0, 1.0, uncertainty, vacuity)


@pytest.fixture
def on_terminal(capsys, monkeypatch):
    def attach():
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)

    return attach


def test_generate_prints_what_python_returns(export, model, capsys):
    options = {"system": "Be brief.", "temperature": 0.8, "top_p": 0.9, "seed": 4, "max_new_tokens": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = model.generate_all(["hello", "again"], **options)
    run(generate, export, "--prompt", "hello", "--prompt", "again", "--json", *flags)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == list(map(asdict, expected))
    for count in (1, 2):
        terminal.show([made.tokens for made in expected[:count]], "uncertainty")
        shown = capsys.readouterr().out
        run(generate, export, *["--prompt=hello", "--prompt=again"][:count], *flags)
        assert capsys.readouterr().out == shown


def test_colour_is_for_terminals_only(capsys, on_terminal, monkeypatch):
    tokens = [token("a", 0.1, 0.5), token("", 0.9), token("é", 0.1), token("b", 0.3)]
    terminal.show([tokens], "uncertainty")
    assert capsys.readouterr() == ("aéb\n", "")
    on_terminal()
    terminal.show([tokens], "uncertainty")
    out, legend = capsys.readouterr()
    assert out == "\x1b[39ma\x1b[0m\x1b[31mé\x1b[0m\x1b[36mb\x1b[0m\n"
    assert legend.startswith("uncertainty")
    terminal.show([tokens], "vacuity")
    assert capsys.readouterr().out.startswith("\x1b[31ma\x1b[0m\x1b[39mé")
    monkeypatch.setenv("NO_COLOR", "1")
    terminal.show([tokens], "uncertainty")
    assert capsys.readouterr() == ("aéb\n", "")


def test_the_model_s_text_stays_text(capsys):
    terminal.show([map(token, ["[red]:smile:\t", "\x1b", "[2J\x9b\x07\r\n"])], "uncertainty")
    assert capsys.readouterr().out == "[red]:smile:\t\\x1b[2J\\x9b\\x07\n\n"


def test_the_twin_cannot_be_coloured_by_vacuity(twin):
    with pytest.raises(UserError, match="no vacuity"):
        run(generate, twin, "--prompt", "hello", "--color-by", "vacuity")


def test_a_closed_pipe_ends_quietly_and_no_training_library_is_loaded(export):
    program = (
        "import sys; from credal_megatron.commands.inference import generate\n"
        "assert generate(sys.argv[1:]) == 0\n"
        "assert not {'megatron', 'deepspeed'} & sys.modules.keys()"
    )
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", program, export, "--prompt", "hello"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=120)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")
def test_a_mistyped_path_does_not_wait_for_torch(export, tmp_path):
    data, commands = write_rows(tmp_path / "a.jsonl", ["hello"]), ["generate no --prompt a"]
    for command in ("score --out b.jsonl", "calibrate", "evaluate --out b", "explain --out b"):
        commands += [f"{command} no --data {data}", f"{command} {export} --data no"]
    commands += [f"evaluate {export} --data {data} --out {out}" for out in (".", "b --foreign no")]
    program = (
        "import sys; sys.modules['torch'] = None; from credal_megatron.cli import main\n"
        "assert all(main(command.split()) == 1 for command in sys.argv[1:])"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", program, *commands], cwd=tmp_path, env=environment, check=True, timeout=60)
    assert os.listdir(tmp_path) == [data.name]


def test_score_writes_a_row_for_each_row(export, model, words, tmp_path, capsys):
    rows = [
        {"id": "a", "query": words(4), "answer": "gold"},
        {"text": words(200)},
        {"text": ""},
        {"id": float("inf"), "text": "hi"},
    ]
    data, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "new/scores.jsonl"
    run(score, export, "--data", data, "--out", out, "--columns", "prompt: query", "--max-new-tokens", 1, "--json")
    written = [json.loads(line, parse_constant=pytest.fail) for line in out.read_text().splitlines()]
    assert written == list(map(asdict, model.score(rows, columns={"prompt": "query"}, max_new_tokens=1)))
    assert [row["id"] for row in written] == ["a", 1, 2, "inf"]
    counts = {"rows": 4, "skipped": 1, "cut_off": 1, "tokens": sum(row["scored_tokens"] for row in written)}
    assert counts.items() <= json.loads(capsys.readouterr().out).items()
    assert os.listdir(out.parent) == [out.name]


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        ("{broken", "line 2: invalid JSON"),
        ('{"x": 1}', "line 2: a row of no known kind"),
        ('{"messages": [{"role": "tool", "content": "a"}, {"role": "user", "content": "b"}]}', "line 2.*no tools"),
    ],
)
def test_the_whole_input_is_checked_before_the_weights_are_read(export, tmp_path, monkeypatch, last, complaint):
    monkeypatch.setattr(files, "load_network", lambda *_: pytest.fail("loaded"))
    data = tmp_path / "rows.jsonl"
    data.write_text('{"text": "hello"}\n' + last)
    with pytest.raises(UserError, match=complaint):
        run(score, export, "--data", data, "--out", tmp_path / "scores.jsonl")
    assert os.listdir(tmp_path) == [data.name]


@pytest.mark.parametrize(
    ("out", "complaint"),
    [
        ("rows.jsonl", "part of the input"),
        ("link.jsonl", "part of the input"),
        (".", "not a writable file"),
        ("rows.jsonl/scores.jsonl", "Cannot write"),
        ("scores.csv", "End --out with .jsonl"),
    ],
)
def test_a_bad_out_is_refused_first(tmp_path, out, complaint):
    data = write_rows(tmp_path / "rows.jsonl", ["hello"])
    (tmp_path / "link.jsonl").symlink_to(data)
    with pytest.raises(UserError, match=complaint):
        run(score, tmp_path / "no-export", "--data", data, "--out", tmp_path / out)
    assert data.read_text() == '"hello"\n'


def test_an_interrupted_run_leaves_the_old_output(export, tmp_path, monkeypatch):
    def interrupted(*arguments, whole=passes.run_rows):
        yield next(whole(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(passes, "run_rows", interrupted)
    data, out = write_rows(tmp_path / "rows.jsonl", ["hello", "again"]), write_rows(tmp_path / "scores.jsonl", [1])
    with pytest.raises(KeyboardInterrupt):
        run(score, export, "--data", data, "--out", out)
    assert out.read_text() == "1\n"
    assert sorted(tmp_path.iterdir()) == [data, out]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [([], "has no rows"), (["--columns", "query"], "OURS: YOURS"), (["--batch-size", 0], "--batch-size")],
)
def test_other_mistakes_are_named(export, tmp_path, flags, complaint):
    data = write_rows(tmp_path / "rows.jsonl", [])
    with pytest.raises(UserError, match=complaint):
        run(score, export, "--data", data, "--out", tmp_path / "scores.jsonl", *flags)
