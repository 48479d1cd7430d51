"""What `rollgraph generate` sends for a data set's rows, and what it writes beside them."""

import base64
import contextlib
import json
from concurrent.futures import Future
from types import SimpleNamespace

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollgraph import InvalidRequest
from rollgraph.cli import generate as command
from rollgraph.cli.files import output


class Graph:
    """Notes each request, and answers it at once. It refuses the prompt "bad"."""

    def __init__(self):
        self.sent = []

    def status(self):
        return {"model": "tiny"}

    def _latest(self):
        return 0

    def submit(self, prompt, **options):
        if prompt == [{"role": "user", "content": "bad"}]:
            raise InvalidRequest("it is bad")
        self.sent.append(SimpleNamespace(prompt=prompt, options=options))
        rollout = SimpleNamespace(text="a", token_ids=[1], logprobs=[-1.0], finish_reason="stop")
        future = Future()
        future.set_result(SimpleNamespace(rollouts=[rollout] * options["n"], prompt_token_ids=[2]))
        return future


@pytest.fixture
def graph(monkeypatch):
    graph = Graph()
    monkeypatch.setattr(command, "client", lambda *_: contextlib.nullcontext(graph))
    return graph


def run(path, suffix=".jsonl", **options):
    """The rows of the output."""
    target = path.with_name(f"out{suffix}")
    command.generate(path, target, **options)
    if suffix == ".parquet":
        return pq.read_table(target)
    return [json.loads(line) for line in target.read_text().split("\n")[:-1]]


def save_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tool(name, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(question, name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"ok": true}', "name": name},
    ]


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
ROWS = [
    {
        "messages": chat("It's \"here\",\n[1 2] {'a'} \\ é", "count", upto=3, tags=["a b", "c"]),
        "tools": [
            tool("count", ["upto"], upto={"type": "integer", "minimum": 1}, tags={"type": "array"})
        ],
    },
    {
        "messages": chat("Where?", "find", city="Oslo", near=None),
        "tools": [
            tool("find", ["city"], city={"type": "string", "enum": ["Oslo"]}, near=OPTIONAL_TEXT),
            tool("wait", ["hours"], hours={"type": "integer"}),
        ],
    },
    {"messages": [{"role": "user", "content": "Hi"}], "tools": None},
]


def as_json_text(rows):
    return [{name: json.dumps(value) for name, value in row.items()} for row in rows]


def with_json_feature(rows):
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


WRITERS = {
    "plain.jsonl": lambda rows, path: save_lines(path, rows),
    "arrow.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    "pandas.parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "text.parquet": lambda rows, path: pandas.DataFrame(as_json_text(rows)).to_parquet(path),
    "text.csv": lambda rows, path: pandas.DataFrame(as_json_text(rows)).to_csv(path),
    "datasets.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "datasets.jsonl": lambda rows, path: datasets.Dataset.from_list(rows).to_json(path),
    "feature.parquet": lambda rows, path: with_json_feature(rows).to_parquet(path),
    "feature.csv": lambda rows, path: with_json_feature(rows).to_csv(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_conversations_and_tools_are_sent_as_they_were_written(tmp_path, graph, name):
    WRITERS[name](ROWS, tmp_path / name)
    run(tmp_path / name)
    for row, request in zip(ROWS, graph.sent, strict=True):
        # The router drops a message's own nulls. As text, 3 differs from 3.0.
        messages = [{k: v for k, v in m.items() if v is not None} for m in request.prompt]
        sent = {"messages": messages, "tools": request.options.get("tools")}
        assert json.dumps(sent, sort_keys=True) == json.dumps(row, sort_keys=True)


def test_json_keeps_its_own_nulls_and_floats(tmp_path, graph):
    rows = [
        {
            "messages": chat("a", "f", x=number, y=None),
            "tools": [tool("f", [], x={"type": "number", "minimum": number, "title": None})],
            "chat_template_kwargs": {"enable_thinking": False},
        }
        for number in (1.0, 1.5)
    ]
    run(save_lines(tmp_path / "a.jsonl", rows))
    for row, request in zip(rows, graph.sent, strict=True):
        sent = {name: request.options.get(name, request.prompt) for name in row}
        assert json.dumps(sent) == json.dumps(row)


PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]


@pytest.mark.parametrize(
    ("name", "prompts", "message"),
    [
        (
            "arrow.parquet",
            [chat("a", "f", x=1), chat("b", "f", x=1.5)],
            "row 1: .* also makes of 1",
        ),
        ("arrow.parquet", [chat("a", "f", x=None), chat("b", "g", y=1)], "row 1: .* argument 'x'"),
        ("datasets.csv", [chat("a", "f", x=[0.123456789123])], "line 2: .* numpy rounds"),
        ("datasets.csv", [PARTS * 1001], "line 2: .* cut short"),
        ("feature.csv", [PARTS, [{"role": "user", "content": "b"}]], "'content' may be text or"),
        ("pandas.csv", [PARTS, str(PARTS)[:-5]], "line 2: .* line 3 has text or a list that was"),
        ("pandas.csv", [[{"from": "human", "value": "a"}]], "line 2: .* not a message with a role"),
        ("pandas.csv", ["[{'role': open('x')}]"], "line 2: .* neither JSON nor a Python value"),
    ],
)
def test_a_conversation_that_storage_changed_is_refused(tmp_path, graph, name, prompts, message):
    WRITERS[name]([{"prompt": prompt} for prompt in prompts], tmp_path / name)
    with pytest.raises(InvalidRequest, match=message):
        run(tmp_path / name)
    assert not graph.sent


def test_a_row_whose_tools_changed_is_sampled_again(tmp_path, graph):
    rows = [{"prompt": text, "tools": [tool("f", [])]} for text in ("a", "b", "bad")]
    with pytest.raises(command.RollgraphError, match="1 of 3 prompts failed"):
        run(save_lines(tmp_path / "a.jsonl", rows))
    rows[1]["tools"] = [tool("g", [])]
    run(save_lines(tmp_path / "a.jsonl", rows[:2]))
    assert [sent.options["tools"][0]["function"]["name"] for sent in graph.sent] == ["f", "f", "g"]


def test_columns_that_parquet_has_no_type_for_are_carried_as_json(tmp_path, graph):
    awkward = {
        "empty": [{}, {}],
        "inside": [[{"a": {}}], []],
        "keys": [{"a": 1}, {"b": 2}],
        "mixed": [["a"], "bc"],
        "huge": [2**70, 1],
        "half a character": ["\ud83d", "a"],
    }
    columns = {"prompt": ["a", "b"], "score": [1, 0.5], **awkward}
    rows = [{name: values[n] for name, values in columns.items()} for n in range(2)]
    table = run(save_lines(tmp_path / "a.jsonl", rows), ".parquet")
    assert table["score"].to_pylist() == [1, 0.5]
    assert {name: list(map(json.loads, table[name].to_pylist())) for name in awkward} == awkward


def test_parquet_columns_keep_their_types_and_nanoseconds(tmp_path, graph, monkeypatch):
    monkeypatch.setattr(output, "BATCH", 2)
    times = pa.array([1, None, 3], pa.timestamp("ns"))
    columns = {
        "prompt": pa.array(["a", "b", "c"], pa.string_view()),
        "time": times,
        "nested": pa.ListArray.from_arrays([0, 1, 2, 3], pa.StructArray.from_arrays([times], "t")),
        "took": pa.array([1, 2, 3], pa.duration("ns")),
        "small": pa.array([1, 2, 3], pa.int8()),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "map": pa.array([{"k": 1}, {}, None], pa.map_(pa.string(), pa.int32())),
        "bytes": [b"\xff", b"", None],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    table = run(path, ".parquet", n=3)
    assert table["rollout_row"].to_pylist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert table["prompt"].to_pylist() == list("aaabbbccc")
    stored = pq.read_table(path).drop_columns("prompt")
    for place in range(9):
        assert table.select(stored.column_names).slice(place, 1).equals(stored.slice(place // 3, 1))
    first = run(path)[0]
    assert first["time"] == first["nested"][0]["t"] == "1970-01-01 00:00:00.000000001"
    assert (first["map"], base64.b64decode(first["bytes"])) == ({"k": 1}, b"\xff")


@pytest.mark.parametrize(
    ("row", "suffix", "message"),
    [
        ({"rollout_text": 1}, ".jsonl", "'rollout_text', which the output needs"),
        ({"\ud83d": 1}, ".parquet", "cannot hold the input's columns"),
        ({}, ".ndjson", "is a folder"),
    ],
)
def test_an_unwritable_output_is_found_before_sampling(tmp_path, graph, row, suffix, message):
    (tmp_path / "out.ndjson").mkdir()
    with pytest.raises(InvalidRequest, match=message):
        run(save_lines(tmp_path / "a.jsonl", [{"prompt": "a"} | row]), suffix, overwrite=True)
    assert not graph.sent
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.jsonl", "out.ndjson"]
