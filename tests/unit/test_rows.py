"""Files of prompts, as people save them."""

import csv
import json
import random
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from rollgraph import InvalidRequest
from rollgraph.cli.files.conversations import requests
from rollgraph.cli.files.rows import read

SAMPLES = Path(__file__).parent.parent / "data" / "prompt-files"
PROMPTS = ["Say, é", 'Two "lines"\nhere']
CSV = 'id,Question\n1,"Say, é"\n2,"Two ""lines""\nhere"\n'
RECORDS = [{"id": str(n), "prompt": text} for n, text in enumerate(PROMPTS, 1)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def prompts(path, column=None):
    return [request.prompt for request in requests(read(path, column), raw=True)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV.encode()),
        ("A.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        (
            "a.csv",
            'sep=;\nMy questions;\n;\nid; PROMPT \n\n1;Say, é\n;\n2;"Two ""lines""\nhere"'.encode(),
        ),
        ("a.tsv", 'id\ttext\t\n1\tSay, é\t\n2\t"Two ""lines""\nhere"\t\n'.encode()),
        ("a.csv", CSV.replace("id,", "id, ").replace(',"', ', "').encode()),
        ("a.csv", CSV.replace("\n2", "\n\ufeffid,Question\n2").encode()),
        ("a.jsonl", LINES.encode()),
        (
            "a.jsonl",
            LINES.replace("\n", "\r\n\r\n").replace("prompt", "Prompt", 1).encode("utf-8-sig"),
        ),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
        ("a.json", json.dumps({"name": "mine", "data": RECORDS}).encode()),
        ("a.json", LINES.encode()),
        ("a.parquet", None),
    ],
)
def test_the_same_rows_however_they_were_saved(tmp_path, name, data):
    path = tmp_path / name
    if data:
        path.write_bytes(data)
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)
    file = read(path, None)
    expected = [{"id": record["id"], file.column: record["prompt"]} for record in RECORDS]
    assert [row.fields for row in file.rows] == expected


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "a, b\r\n\r\nc"), ("a.csv", "prompt\na, b\nc\n")]
)
def test_a_prompt_a_line(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [row.fields for row in read(tmp_path / name, None).rows] == [
        {"prompt": "a, b"},
        {"prompt": "c"},
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"id,prompt\n1,a\n2,b,c\n", "line 3: it has 3 cells for 2 columns"),
        ("a.csv", b'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: its quotes"),
        ("a.csv", b"id,prompt\n1,a\n2,\n", "line 3: 'prompt' is empty"),
        ("a.csv", b"id,prompt\n1,caf\xe9\n", "line 2: it is not UTF-8"),
        ("a.csv", b"id,ask\n1,a\n", "pass --column with one of 'id', 'ask'"),
        ("a.csv", b"What is it?\nWhy?\n", "line 1: no column is named"),
        ("a.csv", b"prompt,prompt\na,b\n", "line 1: two columns"),
        ("a.csv", b"prompt,answer\nTwo\nlines,4\n", "line 2: it has 1 cell for 2 columns"),
        ("a.csv", b"word\napple\ntext\nriver\n", "line 1: .* if line 3 is the header"),
        ("a.csv", b"body\nDefine token, prompt, reward\na, b, c\n", "line 1: .*'body'"),
        ("a.csv", b"id,body\n1,a|input|b|c\n2,d|e|f|g\n", "line 1: .*'id', 'body'"),
        ("a.csv", b",kind\n0,question\n1,problem\n", "line 1: .*'kind'"),
        ("a.csv", b"text\na\ntext\nb\n", "line 3: it repeats the header"),
        ("a.csv", "prompt\na".encode("utf-16-le"), "line 1: it has a NUL"),
        ("a.tsv", b'prompt\n"To be\nIt is 27"\n', "line 2: its quotes enclose"),
        ("a.csv", b"", "no prompts"),
        ("a.jsonl", b'"a"\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2: it is not JSON"),
        ("a.jsonl", b'"a"\n"b" "c"\n', "line 2: it is not JSON"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: it is nested too deeply", id="deep"),
        ("a.json", b'{"task": "a", "tags": ["b", "c"]}', "one of 'task', 'tags'"),
        ("a.json", b'{"prompt": ["a", "b"]}', "'a', which is not a message"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "line 2: it is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": 7}\n', "line 2: 'prompt' is 7, not text"),
        ("a.json", b'[\n"a",\n]', "line 3: it is not JSON"),
        ("a.json", b'[{"instruction": "a", "input": "b"}]', "both instruction and input"),
        ("a.parquet", b"PAR1 cut", "a.parquet: "),
        ("a.xlsx", b"PK", "it must be .jsonl"),
    ],
)
def test_a_mistake_names_its_line_and_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidRequest, match=message):
        prompts(tmp_path / name)


def test_a_named_column_may_stand_alone_below_a_title(tmp_path):
    (path := tmp_path / "a.csv").write_text("My questions\n\nask\na, b\n")
    assert prompts(path, "ask") == ["a, b"]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("code_in_cell.csv", "prompt"),
        ("csv_in_cell.csv", "question"),
        ("list_in_cell.csv", "prompt"),
        ("markdown_table.csv", "prompt"),
        ("pipes_in_prompt.csv", "question"),
        ("rows_dropped.csv", "prompt"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_a_prompt_that_looks_like_a_header_is_a_prompt(name, column, named):
    file = read(SAMPLES / name, column if named else None)
    with (SAMPLES / name).open(newline="") as text:
        assert [row.fields for row in file.rows] == list(csv.DictReader(text))
    assert file.column == column


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("one_column_commas.csv", None, None),
        ("one_row_with_list.jsonl", "task", ["Name a prime number"]),
        ("role_content_columns.json", None, ["Say hello", "Make soup"]),
        (
            "usual_word_in_cell.csv",
            "body",
            ["What is the capital of France?", "Name a prime", "Solve x+1=2"],
        ),
    ],
)
def test_other_awkward_samples_are_read(name, column, expected):
    lines = (SAMPLES / name).read_text().splitlines()
    assert prompts(SAMPLES / name, column) == (expected or lines[1:])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("leading_quote.tsv", "line 2: its quotes do not pair up"),
        ("stray_quotes.tsv", "line 2: its quotes enclose lines"),
        ("one_row_with_list.jsonl", "line 1: .* --column with one of 'task', 'tags'"),
        ("usual_word_in_cell.csv", "line 1: .* --column with one of 'id', 'type', 'body'"),
    ],
)
def test_a_sample_with_two_readings_is_refused(name, message):
    with pytest.raises(InvalidRequest, match=message):
        prompts(SAMPLES / name)


PIECES = [
    *("prompt", "text", "question", "id,prompt", "id;prompt;text", "id\tprompt", "sep=;", "42"),
    *('"', '""', 'It is 27"', '"Hello" in French', "it's", "\\", "\\n", "a, b", "é 你好 😀"),
    *("def pad(width, text, fill):\n    pass\n", "    return x", "if x {\n\ty()\n}", "[1, 2]"),
    *("| input | output |\n|---|---|\n| 1 | 2 |", "id,text,label\n1,good,pos", "a\x0cb\u2028c"),
    *('{"prompt": "a"}', "# note", "Answer: ", "NA", "null"),
]


def awkward_text(rng):
    return rng.choice(["", " ", ",", "\n", "\n\n"]).join(rng.choices(PIECES, k=rng.randint(1, 3)))


def save(rng, path, names, rows):
    """Writes the rows as some program would. Returns whether the file can have two readings."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return False
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    with path.open("w", encoding=encoding, newline=rng.choice(["\n", "\r\n"])) as file:
        if path.suffix == ".json":
            json.dump(rows, file, indent=rng.choice([None, 2]), ensure_ascii=False)
            return False
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            return False
        delimiter = "\t" if path.suffix == ".tsv" else rng.choice(",;|")
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        if len(names) > 1 and rng.random() < 0.3:
            writer.writerows([["My prompts", *[""] * rng.choice([0, len(names) - 1])], []])
        writer.writerows([names, *(row.values() for row in rows)])
    cells = [cell for row in rows for cell in row.values()]
    if len(names) == 1:
        return names[0] in cells or (delimiter == "\t" and any("\n" in cell for cell in cells))
    return delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
def test_tables_of_awkward_prompts_come_back_as_they_were_written(tmp_path, suffix):
    path = tmp_path / f"table{suffix}"
    for seed in range(200):
        rng = random.Random(seed)
        column = rng.choice(["prompt", "Question", "text", "body"])
        names = [column, *rng.sample(["id", "answer", "role", "content"], rng.randint(0, 3))]
        rng.shuffle(names)
        rows = [{name: awkward_text(rng) for name in names} for _ in range(rng.randint(1, 6))]
        ambiguous = save(rng, path, names, rows)
        chosen = column if column == "body" or rng.random() < 0.3 else None
        try:
            file = read(path, chosen)
        except InvalidRequest as error:
            assert ambiguous and re.search(r"line \d+: ", str(error)), seed
            continue
        assert [row.fields for row in file.rows] == rows, seed
        assert prompts(path, chosen) == [row[column] for row in rows], seed
