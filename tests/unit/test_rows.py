"""Files of prompts, as people save them."""

import json

import pyarrow.parquet
import pytest

from rollgraph import InvalidRequest
from rollgraph._cli.rows import read

PROMPTS = ["Say, é", 'Two "lines"\nhere']
CSV = 'id,Question\n1,"Say, é"\n2,"Two ""lines""\nhere"\n'
RECORDS = [{"id": str(n), "prompt": text} for n, text in enumerate(PROMPTS, 1)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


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
    rows, column = read(path, None)
    assert [row.fields for row in rows] == [{"id": r["id"], column: r["prompt"]} for r in RECORDS]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "a, b\r\n\r\nc"), ("a.csv", "prompt\na, b\nc\n")]
)
def test_a_prompt_a_line(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [row.fields for row in read(tmp_path / name, None)[0]] == [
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
        ("a.csv", b"", "no prompts"),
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
        read(tmp_path / name, None)
