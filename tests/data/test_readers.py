import bz2
import csv
import gzip
import io
import json
import lzma
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from credal_megatron.data import formats, readers
from credal_megatron.data.readers import Documents, read_rows
from credal_megatron.errors import DataError

TEXTS = ["0012", "NA", "2024-01-02", "null", ' a, "b";\tc\n\nd ', "é😀\u2028\x85", "1e3", "x" * 200_000]
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def serialize(texts, kind):
    rows = [{"id": number or "mixed", "text": text} for number, text in enumerate(texts)]
    if kind == ".parquet":
        stream = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), stream, row_group_size=3)
        return stream.getvalue()
    if kind == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if kind == ".json":
        return json.dumps(rows, indent=1).encode()
    stream = io.StringIO()
    writer = csv.DictWriter(stream, ["id", "text"], delimiter="," if kind == ".csv" else "\t")
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue().encode()


@pytest.fixture
def file(tmp_path):
    csv.field_size_limit(1 << 17)  # the default, which an earlier test may have raised

    def documents(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Documents([str(tmp_path / name)], "text")

    return documents


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("kind", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_text_is_unchanged_and_empty_documents_are_counted(file, kind, compression):
    content = serialize([None, *TEXTS, "", " \n"], kind)
    documents = file(f"a[1]{kind}{compression}", COMPRESS[compression](content))
    assert list(documents) == TEXTS
    assert documents.skipped == 3
    assert documents.bytes_read == len(COMPRESS[compression](content))


def test_parquet_may_be_named_for_the_compression_inside_it(file):
    assert list(file("a.parquet.gz", serialize(TEXTS, ".parquet"))) == TEXTS


@pytest.mark.parametrize("compression", [".gz", ".bz2", ".xz", ".zst"])
def test_joined_archives_are_read_whole_and_truncated_ones_refused(file, compression, texts):
    content = COMPRESS[compression](serialize(texts, ".jsonl"))
    assert list(file(f"two.jsonl{compression}", content * 2)) == texts * 2
    with pytest.raises(DataError, match=r"Cannot read .*cut\.jsonl"):
        list(file(f"cut.jsonl{compression}", content[:-20]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"text": "a, b"}\r\n\r\n\ufeff{"text": "c"}'),
        ("A.JSONL", '{"Text": "a, b"}\n{"TEXT": "c"}\n'),
        ("lines.json", '{"text": "a, b"}\n{"text": "c"}\n'),
        ("array.jsonl", '\n[{"text": "a, b"}, {"text": "c"}]\n'),
        ("strings.json", '["a, b", "c"]'),
        ("indented.json", '{\n "text": "a, b"\n}\n{\n "text": "c"\n}\n'),
        ("a.csv", '\ufefftext,id\r\n"a, b",1\r\n,\r\n\r\nc,2\r\n'),
        ("a.csv", "id;Text\n1;a, b\n2;c\n"),
        ("a.csv", 'My export, May\n\nid,text\n1,"a, b"\n2,c,\n'),
        ("a.csv", "sep=|\nid|text\n1|a, b\nid|text\n2|c\n"),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n'),
        ("a.tsv", "text\na, b\nc\n"),
    ],
)
def test_files_as_people_save_them(file, name, content):
    assert list(file(name, content)) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3: invalid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 12}\n', "line 2: found int 12"),
        ("a.jsonl", '{"id": 1, "body": "a"}\n', "line 1: no column 'text'.*'id', 'body'"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}\n', "more than one column"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\n\\ud800"}\n', "line 2: .*UTF-8"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n oops}]', "line 4: invalid JSON"),
        ("a.json", '[\n{"text": "a"},', "line 2: invalid JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 fields where the header has 2"),
        ("a.csv", "text,id\na\nb,1\n", "line 2: 1 fields"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: unexpected end of data"),
        ("a.csv", "Title\nid;body\n1;a\n", "line 2: no column 'text'.*'id', 'body'"),
        ("a.csv", "text\na\n".encode("utf-16"), "line 1: .*UTF-8"),
        ("a.txt", "a\nb\ncafé\n".encode("latin-1"), "line 3: .*UTF-8"),
        ("a.parquet", "text\n", "Cannot read"),
    ],
)
def test_bad_input_is_named_in_one_line(file, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        list(file(name, content))
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_local_name_is_never_read_as_a_chain_of_urls(file):
    file("a", "Another file.")
    assert list(file("a::b.txt", "This file.")) == ["This file."]


def test_a_row_of_many_blocks_is_not_parsed_again_for_each():
    stream = mock.Mock(wraps=io.StringIO(json.dumps([{"text": "x" * 100_000}])))
    with mock.patch.object(formats, "JSON_BLOCK_CHARS", 100):
        assert len(list(formats.json_rows(stream, "text"))) == 1
    assert stream.read.call_count < 10


def test_a_text_file_is_one_document_until_it_is_long(file):
    assert list(file("a.txt", "\ufeffOne.\r\n\r\nTwo.\r\n")) == ["One.\n\nTwo.\n"]

    book = "A line of a long book.\n" * 30_000
    parts = list(file("book.txt", book))
    assert "".join(parts) == book
    assert len(parts) == 3
    assert all(part.endswith("\n") for part in parts)

    assert max(map(len, file("line.txt", "x" * 2_000_000))) <= 2 * formats.TEXT_DOCUMENT_CHARS


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.text()), st.integers(1, 40), st.sampled_from([None, 1]))
def test_a_json_array_is_the_same_wherever_blocks_cut_it(values, block, indent):
    rows = [{"n": -1.5e-7, "ok": False, "text": value} for value in values]
    stream = io.StringIO(" " * 4090 + json.dumps(rows, indent=indent))
    with mock.patch.object(formats, "JSON_BLOCK_CHARS", block):
        assert [value for _, value in formats.json_rows(stream, "text")] == values


@pytest.mark.parametrize("compression", COMPRESS)
def test_content_decides_the_format_of_a_file_without_an_extension(file, compression):
    for kind in (".jsonl", ".json", ".parquet"):
        assert list(file(f"part-0{compression}", COMPRESS[compression](serialize(TEXTS, kind)))) == TEXTS
    assert list(file(f"part-0{compression}", COMPRESS[compression](b"[1] {A} book."))) == ["[1] {A} book."]


def test_the_arrow_file_format_is_read(file):
    stream, table = io.BytesIO(), pyarrow.table({"text": TEXTS})
    with pyarrow.ipc.new_file(stream, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    assert list(file("a.arrow", stream.getvalue())) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'text\tlabel\n"Wait, what\ta\nok\tb\na 12"\ta\n'),
        ("a.tsv", 'id\ttext\tlabel\n1\t"Wait\ta\n\n2\ta 12"\tb\n'),
        ("a.csv", 'id,text\n1,"Wait, what\n2,a 12"\n'),
        ("a.csv", 'text;label\n"Wait;a\n";b\n'),
    ],
)
def test_stray_quotes_never_merge_rows(file, name, content):
    with pytest.raises(DataError, match="line 2: a quote opens a field that spans"):
        list(file(name, content))


@pytest.mark.parametrize("texts", [["Dear Ann, hello\nBye"], ["a\nb", "c\n\nd", "1,000\ne"]])
def test_quoted_line_breaks_are_kept(file, texts):
    assert list(file("a.csv", "text,label\n" + "".join(f'"{text}",x\n' for text in texts))) == texts


@pytest.mark.parametrize("template", ['{{"text": "a"}}\n{{"text": {}}}\n', '[{{"text": "a"}},\n{{"text": {}}}]'])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 2_000 + "]" * 2_000, "limit of 100 levels"),
        ("[" * 200_000 + "]" * 200_000, "limit of 100 levels"),
        ("9" * 5_000, "limit of 4,300 digits"),
        (json.dumps("x" * 2_000), "limit is 1,000"),
        (json.dumps("x" * 600_000), "limit of 500,000 characters"),
    ],
    ids=["deep", "deeper", "integer", "field", "row"],
)
def test_a_row_over_a_limit_is_refused_with_its_line(tmp_path, monkeypatch, template, value, message):
    monkeypatch.setattr(formats, "MAX_ROW_CHARS", 500_000)
    monkeypatch.setattr(readers, "MAX_FIELD_CHARS", 1_000)
    (tmp_path / "a.json").write_text(template.format(value))
    with pytest.raises(DataError, match=rf"a\.json, line 2: .*{message}"):
        list(read_rows(str(tmp_path / "a.json"), frozenset({"text"})))


def test_a_long_document_is_cut_without_loss(file):
    text = "A line of a long book.\n" * 200_000 + "x" * 600_000
    parts = list(file("a.jsonl", serialize([text], ".jsonl")))
    assert "".join(parts) == text
    assert max(map(len, parts)) <= 2 * formats.TEXT_DOCUMENT_CHARS
    assert parts[0].endswith("\n")
