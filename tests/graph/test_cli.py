"""The `rollgraph` command, installed from a built wheel and run outside the checkout."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from benchmarks.server import ROOT
from graphs.local import free_port
from rollgraph.process.children import family, stop_family
from tests.support.graphs import eventually
from tests.support.models import assert_sampled_from


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    venv.create(home / "venv")
    # The dependencies are borrowed. A path in a .pth file does not bring the editable install.
    [site] = (home / "venv" / "lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    pip = ["-m", "pip", "--quiet"]
    subprocess.run(
        [sys.executable, *pip, "wheel", "--no-deps", "-w", home, ROOT], env=env, check=True
    )
    install = ["install", "--no-deps", "--ignore-installed", *home.glob("*.whl")]
    subprocess.run([home / "venv/bin/python", *pip, *install], env=env, check=True)
    (home / "weights.py").write_text("raise SystemExit('the wrong weights')\n")
    port = free_port()
    env["ROLLGRAPH_URL"] = f"http://127.0.0.1:{port}"

    def start(*arguments, **streams):
        command = [home / "venv/bin/rollgraph", *map(str, arguments)]
        return subprocess.Popen(
            command,
            cwd=home,
            env=env,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **(streams or {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}),
        )

    def run(*arguments, code=0):
        printed = (process := start(*arguments)).communicate()[0]
        assert (process.returncode, "Traceback" in printed) == (code, False), printed
        return printed

    return SimpleNamespace(home=home, port=port, start=start, run=run)


@pytest.fixture(scope="module")
def server(cli, tiny):
    log = cli.home / "log"
    with log.open("w") as file:
        flags = "--port", cli.port, "--dtype", "float32"
        process = cli.start("serve", tiny.source, *flags, stdout=file, stderr=file)
    try:
        eventually(lambda: "is ready at" in log.read_text() or process.poll() is not None, 300)
        assert f"is ready at http://127.0.0.1:{cli.port}" in log.read_text()
        assert "in float32, context of 2,048 tokens)" in log.read_text()
        yield SimpleNamespace(process=process, log=log)
    finally:
        stop_family(process, process.terminate)


def test_mistakes_end_with_their_cause(cli, tiny):
    assert "Start one with `rollgraph serve`" in cli.run("versions", code=1)
    assert "--url must be" in cli.run("status", "--url", "a b", code=1)
    assert "--output" in cli.run("generate", "weights.py", "-o", "out.csv", code=2)
    assert "dtype" in cli.run("serve", tiny.source, "--dtype", "fp8", code=1)
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert f"port {port}" in cli.run("serve", tiny.source, "--port", port, code=1)


def test_versions_and_status(cli, server, tiny):
    tiny.adapter(1).save_pretrained(cli.home / "[bold]one")
    assert json.loads(cli.run("publish", "[bold]one", "--json")) == {
        "policy": "default",
        "version": 1,
    }
    assert "cannot read the adapter folder" in cli.run("publish", "nothing", code=1)
    assert "published version 2" in cli.run("rollback", 0)
    assert json.loads(cli.run("rollback", 1, "--json"))["version"] == 3
    first, _, third = json.loads(cli.run("versions", "--json"))
    assert first["digest"] == third["digest"]
    assert first["digest"][:12] in cli.run("versions")
    assert json.loads(cli.run("status", "--json"))["policies"] == {"default": 3}
    assert "default@3" in cli.run("status")
    assert [report["ok"] for report in json.loads(cli.run("verify", "--json"))] == [True]


def test_generate_keeps_the_columns_and_mends_a_bad_row(cli, server, tiny):
    file = cli.home / "in.csv"
    file.write_text(f"Title\nid;Question\n1;Hi\n2;Hi\n3;{'a ' * 3000}\n", "utf-8-sig")
    command = (
        "generate",
        file,
        "-o",
        "out.parquet",
        "-n",
        2,
        "--max-tokens",
        4,
        "--version",
        0,
        "--seed",
        0,
    )
    assert "in.csv: line 5: the prompt is too long" in cli.run(*command, code=1)
    file.write_text("id,Question\n1,Hi\n2,Hi\n3,Bye\n")
    assert "other options" in cli.run(*command, "--top-k", 5, code=1)
    assert "2 of 3 prompts are done" in cli.run(*command)
    rows = pyarrow.parquet.read_table(cli.home / "out.parquet").to_pylist()
    assert [(r["id"], r["rollout_sample"]) for r in rows] == [(n, s) for n in "123" for s in (0, 1)]
    assert len({row["rollout_text"] for row in rows}) == 6
    for row in rows:
        assert row["Question"] in tiny.tokenizer.decode(row["rollout_prompt_token_ids"])
        keys = "prompt_token_ids", "token_ids", "logprobs"
        assert_sampled_from(tiny.base, *(row[f"rollout_{key}"] for key in keys))
    assert "exists" in cli.run(*command, code=1)
    assert not list(cli.home.glob("*.partial"))


def test_generate_goes_on_after_an_interruption(cli, server):
    (cli.home / "many.txt").write_text("".join(f"Prompt {n}\n" for n in range(300)))
    command, journal = (
        ("generate", "many.txt", "-o", "many.jsonl", "--max-tokens", 20),
        cli.home / "many.jsonl.partial",
    )
    process = cli.start(*command)
    eventually(lambda: journal.exists() and journal.read_text().count("\n") > 2)
    process.send_signal(signal.SIGINT)
    assert ("Stopped after" in process.communicate()[0], process.returncode) == (True, 130)
    index, [kept] = json.loads(journal.read_text().splitlines()[1])
    with journal.open("a") as file:
        file.write('[299, [{"asked')  # as a crash would leave it
    version = json.loads(cli.run("rollback", 0, "--json"))["version"]
    assert "Going on" in cli.run(*command)
    rows = [json.loads(line) for line in (cli.home / "many.jsonl").read_text().split("\n")[:-1]]
    assert [row["prompt"] for row in rows] == [f"Prompt {n}" for n in range(300)]
    assert rows[index]["rollout_token_ids"] == kept["token_ids"]
    assert {row["rollout_version"] for row in rows} == {version - 1}


def test_ctrl_c_leaves_nothing_running(server):
    processes = family(server.process.pid)
    server.process.send_signal(signal.SIGINT)
    assert (server.process.wait(100), len(processes) > 5) == (130, True)
    assert not [p for p in processes if p.is_running() and p.status() != "zombie"]
    assert len(server.log.read_text().splitlines()) < 20
