import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.data.readers import csv_files, json_files, text
from nemo_rl.data.readers.files import read_file
from nemo_rl.errors import UserError

ROWS = [
    {"question": 'Café, "au lait"; how much?', "answer": "007"},
    {"question": "Two\nlines\u2028and 😀", "answer": "1/2"},
    {"question": "{Braces}", "answer": "1,000"},
]
CLEAN = [(f"u:{row['question']}", row["answer"]) for row in ROWS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"


def table(delimiter=",", header=("question", "answer"), above=(), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([*above, header, *(row.values() for row in rows)])
    return out.getvalue()


def zipped(content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("rows.jsonl", content)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


SAVED = {
    "plain.jsonl": JSONL,
    "no-last-newline.jsonl": JSONL.rstrip(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank-lines.jsonl": "\n\n" + "\n\r\n".join(LINES) + "\n\n",
    "spaces.jsonl": "".join(f"  {line} \n \n" for line in LINES),
    "joined-with-boms.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "joined-without-newline.jsonl": f"{LINES[0]}\n{LINES[1]}{LINES[2]}\n",
    "over-several-lines.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "keys-in-another-case.jsonl": JSONL.replace('"question"', '"Question"', 1).replace('"answer"', '"ANSWER"'),
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by-columns.json": json.dumps({key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "plain.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "semicolons.csv": table(";"),
    "sep-line.csv": "sep=;\r\n" + table(";"),
    "title.csv": table(";", above=[["Questions, week 3", ""], [], ["Question"]]),
    "other-case.csv": table(header=(" Question", "ANSWER ")),
    "empty-rows.csv": table() + ",\r\n\r\n",
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "plain.tsv": table("\t"),
    "rows.jsonl.gz": gzip.compress(JSONL.encode()),
    "rows.csv.bz2": bz2.compress(table().encode()),
    "rows.json.xz": lzma.compress(json.dumps(ROWS).encode("utf-16")),
    "rows.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "rows.zip": zipped(JSONL),
    "rows.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, read, name):
    assert read(write(SAVED[name], name)) == CLEAN


@pytest.mark.parametrize(
    "typed", ["2.50", "1e-6", "1E3", "12", "-0.0", "12345678901234567890123", "0.10000000000000001"]
)
def test_a_numeric_answer_stays_as_typed(write, read, typed):
    assert read(write(f'{{"input": "q", "output": {typed}}}\n')) == [("u:q", typed)]


def test_a_typed_number_is_a_plain_float_in_another_process():
    copy = pickle.loads(pickle.dumps(json_files.parse("2.50")))
    assert (type(copy), copy) == (float, 2.5)


def test_a_float32_answer_is_not_widened(tmp_path, read):
    pq.write_table(pa.table({"input": ["q"], "output": pa.array([0.1], pa.float32())}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("u:q", "0.1")]


def test_another_encoding_is_refused_by_line_until_it_is_named(write, read):
    path = write("input,output\na,b\ncafé,c\n".encode("cp1252"), "rows.csv")
    with pytest.raises(UserError, match=r"rows.csv:3: this is not UTF-8.*encoding"):
        read(path)
    assert read(path, encoding="cp1252")[1] == ("u:café", "c")


def test_a_tsv_without_quoting_keeps_its_quotes(write, read, caplog):
    assert read(write('input\toutput\n"Hi" she said\t5"\n', "rows.tsv")) == [('u:"Hi" she said', '5"')]
    assert "rows.tsv:2 is not quoted" in caplog.text


@pytest.mark.parametrize(
    "rows", [[("a", '"5 inch'), ("b", 'six"')], [('"5 inch', "a"), ('six"', "b")], [('"Hello"', "a"), ("b", '"x, y"')]]
)
def test_quotes_in_an_unquoted_tsv_neither_join_rows_nor_vanish(write, read, rows):
    path = write("input\toutput\n" + "".join(f"{prompt}\t{answer}\n" for prompt, answer in rows), "rows.tsv")
    assert read(path) == [(f"u:{prompt}", answer) for prompt, answer in rows]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("answer", ['"Hello"', "def f():\n\treturn 1", "a\tb", "plain"])
def test_a_quoted_tsv_is_unquoted(write, read, answer, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter="\t", quoting=quoting).writerows([("input", "output"), ("q", answer)])
    assert read(write(out.getvalue(), "rows.tsv")) == [("u:q", answer)]


@pytest.mark.parametrize(
    ("content", "first", "rows"),
    [
        ("Prompt,Category,Reply\na,b,c\nquestion,x,answer\nd,e,f\ng,h,i\n", {"Prompt": "a"}, 4),
        ("de,en\nFrage,question\nHund,dog\n", {"de": "Frage"}, 2),
        ("de,en\nHund,dog\ninput,output\nHaus,house\n", {"de": "Hund"}, 3),
        ("Prompt\tReply\nquestion, answer, both\tx\na\tb\n", {"Reply": "x"}, 2),
        ("Questions, week 3\nquestion,answer\na,b\n", {"question": "a"}, 1),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(write, content, first, rows):
    found = read_file(Path(write(content, "rows.csv")), headers={"prompt", "question", "answer", "input", "output"})
    assert len(found) == rows and first.items() <= found[0].items()


def test_skipped_lines_are_named(write, read, caplog):
    assert len(read(write("Week 3\n\ninput,output\na,b\ninput,output\nc,d\n", "rows.csv"))) == 2
    assert "line 3 is taken as the header, so lines 1 to 2 are skipped" in caplog.text
    assert "lines that repeat the header are skipped: 5" in caplog.text


def test_unusual_headers_are_found_below_a_title_by_their_keys(write, read):
    path = write("Blatt 1;;\nNr;Frage;Lösung\n1;Wie viel?;0,5\n", "rows.csv")
    assert read(path, input_key="frage", output_key="Lösung") == [("u:Wie viel?", "0,5")]


GOOD = '{"input": "q", "output": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + "\n" + '{"input": "q", "output": }\n', "a.jsonl:3: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"input": "q", "outp\n' + GOOD, "a.jsonl:2: .*not valid JSON"),
        ("a.jsonl", GOOD * 300 + '{"input": "q"}\n', "a.jsonl:301: .*no value for `output`"),
        ("a.jsonl", GOOD + '{"input": "q", "output": NaN}\n', "a.jsonl:2: .*no value for `output`"),
        ("a.jsonl", GOOD + '{"input": "q", "output": 007}\n', "a.jsonl:2: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"input": "q", "output": 1, "output": 2}\n', "a.jsonl:2: .*'output' appears twice"),
        ("a.jsonl", GOOD + '{"input": "\\ud83d", "output": 1}\n', "a.jsonl:2: .*half of a character"),
        ("a.jsonl", GOOD + '{"input": [1], "output": 1}\n', "a.jsonl:2: `input` must hold messages"),
        ("a.jsonl", GOOD + '"text"\n', "a.jsonl:2: a row must be a JSON object"),
        ("a.jsonl", GOOD.encode() + b'{"input": "\xe9", "output": 1}\n', "a.jsonl:2: this is not UTF-8"),
        ("a.jsonl", "\n", "holds no rows"),
        ("a.json", "[\n" + GOOD + ',{\n"input": 1,\n}]', "a.json:3: .*not valid JSON"),
        ("a.json", "[\n" + GOOD, "a.json:1: .*never closed"),
        ("a.csv", 'input,output\n"two\nlines",1\nq,1,000\n', "a.csv:4: the row has 3 cells"),
        ("a.csv", 'input,output\nq,1\n"open,1\nq,2\n', "a.csv:3: a quoted cell is not closed"),
        ("a.csv", "input,output,output\nq,1,2\n", "a.csv:1: two columns are called `output`"),
        ("a.csv", "input,Answer,ANSWER\nq,1,2\n", "a.csv:2: both `Answer` and `ANSWER`"),
        ("a.csv", "", "holds no rows"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cannot be decompressed"),
        ("a.parquet", parquet(ROWS)[:-9], "cut short"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_malformed_file_is_refused_with_its_line_and_cause(write, read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(content, name))


@pytest.mark.parametrize("padding", ["", " "])
def test_nesting_has_a_limit(write, read, padding):
    def nested(levels):
        return write(
            GOOD + f'{padding}{{"input": "q", "output": "a", "x": {"[" * (levels - 1)}{"]" * (levels - 1)}}}\n'
        )

    assert len(read(nested(64))) == 2
    for levels in (65, 200_000):
        with pytest.raises(UserError, match=r":2: .*limit of 64 levels"):
            read(nested(levels))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", GOOD + '{"input": "%s"}\n'),
        ("a.json", '[\n{"input": "%s"}]'),
        ("a.json", '[\n{"input": "%s'),
        ("a.csv", "input\n%s\n"),
    ],
)
def test_a_row_has_a_size_limit(write, read, monkeypatch, name, form):
    for module in (json_files, csv_files):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(text, "CHUNK", 64)
    with pytest.raises(UserError, match=":2: the row is larger than the limit"):
        read(write(form % ("x" * 5000), name))


MANY = [{"question": f"Is {n} é?", "answer": n * 1001.5} for n in range(60)]


@pytest.mark.parametrize("chunk", [7, 4096])
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "whole",
    [
        {"data": MANY},
        {"version": 1.25, "info": {"by": "me"}, "Rows": MANY, "count": 60},
        {key: {str(index): row[key] for index, row in enumerate(MANY)} for key in MANY[0]},
    ],
    ids=["wrapped", "among other keys", "by columns"],
)
def test_a_table_in_one_object_may_be_larger_than_a_row(write, monkeypatch, whole, indent, chunk):
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 500)
    monkeypatch.setattr(text, "CHUNK", chunk)
    content = json.dumps(whole, indent=indent, ensure_ascii=False)
    rows = read_file(Path(write(content.encode("utf-8-sig"), "a.json")))
    assert [rows[index] for index in range(len(rows))] == MANY
    for cut in (len(content) // 2, -1):
        with pytest.raises(UserError, match=r"not valid JSON|never closed"):
            read_file(Path(write(content[:cut], "a.json")))


@pytest.mark.parametrize(
    "content",
    [{"messages": MANY}, {"data": MANY, "rows": MANY}, {"data": [{"input": "x" * 600}]}, {"input": "é" * 300}],
)
def test_a_large_object_that_is_no_table_of_small_rows_is_refused(write, monkeypatch, content):
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 500)
    with pytest.raises(UserError, match=r"a\.json:1: the row is larger than the limit"):
        read_file(Path(write(json.dumps(content, ensure_ascii=False), "a.json")))


def test_a_stray_quote_means_the_same_in_a_file_that_is_larger_than_a_row(write, read, monkeypatch, request):
    request.addfinalizer(functools.partial(csv.field_size_limit, csv.field_size_limit(500)))
    monkeypatch.setattr(csv_files, "MAX_ROW_BYTES", 500)
    content = 'input\toutput\na\tb\n"5 inch\tc\n' + "d\te\n" * 200
    assert read(write(content, "a.tsv")) == [("u:a", "b"), ('u:"5 inch', "c")] + [("u:d", "e")] * 200
    with pytest.raises(UserError, match=r"a\.csv:3: .*a quote in it is never closed"):
        read(write(content.replace("\t", ","), "a.csv"))
    with pytest.raises(UserError, match=r"a\.tsv:2: the row is larger than the limit"):
        read(write('input\toutput\na\t"' + "line\n" * 200 + '"\n', "a.tsv"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(VALUES, min_size=2, max_size=5), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_rows_and_lines_do_not_depend_on_where_chunks_end(values, indent, as_array, chunk):
    rows = [{"v": value} for value in values]
    texts = [json.dumps(row, indent=indent, ensure_ascii=chunk % 2 == 0) for row in rows]
    lines = [1 + sum(earlier.count("\n") + 1 for earlier in texts[:index]) for index in range(len(rows))]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK", chunk)
        path = Path(folder, "a.json")
        path.write_text("[" + ",\n".join(texts) + "]" if as_array else "\n".join(texts))
        found = read_file(path)
        assert [(found[i], found.source(i)) for i in range(len(found))] == [
            (row, f"{path}:{line}") for row, line in zip(rows, lines, strict=True)
        ]


def test_parquet_rows_are_the_same_in_any_order(write):
    rows = [{"n": index, "tags": [{"k": index}]} for index in range(700)]
    found = read_file(Path(write(parquet(rows), "a.parquet")))
    order = [*range(700), 5, 6, 7, 699, 0, 255, 256, 257, 7]
    assert [found[index] for index in order] == [rows[index] for index in order]


def test_a_folder_gives_the_files_of_one_split_in_natural_order(write, read, tmp_path):
    for name in ("train-10.jsonl", "train-2.jsonl", "dev.jsonl", "test.jsonl", "pretrained.jsonl", ".old/train.jsonl"):
        write([{"input": "q", "output": name}], f"set/{name}")
    write("notes", "set/README.md")

    def files(path="set", **keys):
        return [answer for _, answer in read(tmp_path / path, **keys)]

    assert files() == files("set/train*") == ["train-2.jsonl", "train-10.jsonl"]
    assert files(role="validation") == ["dev.jsonl"]
    assert files(split="test") == ["test.jsonl"]
    with pytest.raises(UserError, match="has no extra split"):
        files(split="extra")


def test_a_folder_without_splits_is_read_whole_but_never_twice(write, read, tmp_path):
    write(LINES[0], "set/a.jsonl")
    write(table(rows=ROWS[1:]), "set/b.csv")
    assert read(tmp_path / "set") == CLEAN
    write(parquet(ROWS), "set/b.parquet")
    with pytest.raises(UserError, match=r"both b\.csv and b\.parquet"):
        read(tmp_path / "set")


def test_a_folder_saved_by_datasets_is_read(tmp_path, read):
    import datasets

    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "set")["train"].map(lambda row: {"answer": "changed"})  # Leaves a cache file.
    assert read(tmp_path / "set") == read(tmp_path / "set/train") == CLEAN
    assert read(tmp_path / "set", role="validation") == CLEAN[:1]


def test_reading_and_checking_need_neither_torch_nor_transformers():
    code = "import sys, nemo_rl.data.check, nemo_rl.data.loading; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "set()"
