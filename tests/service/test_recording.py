"""Whole rollouts in Parquet files, under `record_rollouts`."""

import asyncio
import errno
import json
import math
import os
import shutil
import threading
from dataclasses import fields
from unittest import mock

import duckdb
import pandas
import pytest
from typer.testing import CliRunner

import rollgraph
from rollgraph import InvalidRequest, Rollout, Unauthorized
from rollgraph.cli import app
from rollgraph.protocol import wire
from tests.support import memory
from tests.support.docs import BLOCKS
from tests.support.graphs import eventually, pool
from tests.support.history import ask, events
from tests.support.keys import KEYS

FIXED = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def started(micro, tmp_path_factory):
    other = str(shutil.copytree(micro.source, tmp_path_factory.mktemp("other") / "model"))
    listed = {"model": other, "pools": [pool("cpu", min_replicas=1)]}
    listed["record_rollouts"] = {"share": 0.5}
    config = {"record_rollouts": True, "models": [listed], "resume": True}
    with mock.patch.dict(os.environ, KEYS), memory.deploy(model=micro.source, **config) as graph:
        graph.other = other
        yield graph


@pytest.fixture
def own(started):
    started.wait_for_replicas(1)
    yield started
    started.steps_left, started.intercept = math.inf, None


def folder(graph):
    return graph.state_dir / graph.client.status()["weights"]["folder"] / ".rollouts"


def generate(graph, policy, prompts=("a",), **options):
    return graph.client.generate(list(prompts), policy=policy, version=0, **FIXED | options)


def test_a_version_gives_back_what_it_said_with_all_that_was_asked_for(own, micro, policy):
    options = {"n": 2, "top_logprobs": 2, "top_k": 5, "sampling_mask": True, "temperature": 0.7}
    options |= {"policy": policy, "max_tokens": 40, "stop_token_ids": list(range(0, 256, 2))}
    said = {}
    for seed in (1, 2):
        version = own.client.publish(micro.adapter(seed), policy=policy)
        said[version] = own.client.generate(["你好 <b>"], **options)[0]
    for version, group in said.items():
        found = own.client.rollouts(version, policy=policy)
        assert [(one.version, one.sample) for one in found] == [(version, 0), (version, 1)]
        for one, rollout in zip(found, group.rollouts, strict=True):
            assert (one.prompt, one.prompt_token_ids) == ("你好 <b>", group.prompt_token_ids)
            assert one.options["temperature"] == 0.7 and "top_p" not in one.options
            for name in (field.name for field in fields(Rollout)):
                expected = getattr(rollout, name)
                if name in ("logprobs", "logprob_offsets"):
                    expected = pytest.approx(expected, abs=1e-6)
                assert getattr(one, name) == expected, name
    assert own.client.rollouts(policy=policy) == own.client.rollouts(2, policy=policy)
    assert own.client.rollouts(3, policy=policy) == []
    assert found[0].call in {call.id for call in own.client.history().calls}


def test_many_rollouts_come_in_pages_across_files(own, policy):
    groups = []
    for _ in range(2):
        groups += generate(own, policy, "abc", n=50, max_tokens=1)
        ask(own, wire.SAVE_HISTORY)
    with rollgraph.connect(own.url, api_key="writer", policy=policy) as client:
        found = client.rollouts(0)
        assert client.rollouts(0, limit=260) == found[:260]
        with pytest.raises(InvalidRequest, match="limit"):
            client.rollouts(0, limit=-1)
    assert len({(one.call, one.index, one.sample) for one in found}) == len(found) == 300
    said = [rollout.token_ids for group in groups for rollout in group.rollouts]
    assert sorted(one.token_ids for one in found) == sorted(said)


def test_pandas_and_duckdb_open_the_folder_while_it_is_written(own, policy):
    [first] = generate(own, policy, n=2)
    ask(own, wire.SAVE_HISTORY)
    path = folder(own)
    (path / ".writing").write_bytes(b"PAR1 as a crash leaves it")

    def keep_writing():
        for _ in range(10):
            generate(own, policy, n=2)
            ask(own, wire.SAVE_HISTORY)

    def read_with_both():
        frame = pandas.read_parquet(path).query("policy == @policy", local_dict={"policy": policy})
        query = f"SELECT token_ids FROM '{path}/*.parquet' WHERE policy = ? ORDER BY time, sample"
        rows = duckdb.execute(query, [policy]).fetchall()
        assert list(frame.token_ids.iloc[0]) == rows[0][0] == first.rollouts[0].token_ids
        return len(frame), len(rows)

    (writer := threading.Thread(target=keep_writing)).start()
    while read_with_both() and writer.is_alive():
        pass
    assert read_with_both() == (22, 22)
    query = f"SELECT DISTINCT value FROM parquet_kv_metadata('{path}/*.parquet') WHERE key = ?"
    assert duckdb.execute(query, [b"rollgraph.format"]).fetchall() == [(b"1",)]


def test_the_guides_code_reads_the_files(own, policy):
    generate(own, policy)
    assert own.client.rollouts(0, policy=policy)
    [code] = [code for _, code in BLOCKS if "read_parquet(" in code]
    exec(code, given := {"client": own.client})
    assert policy in set(pandas.read_parquet(given["folder"])["policy"])


def test_recorded_text_needs_the_admin_key_and_the_history_does_not(own):
    with rollgraph.connect(own.url, api_key="reader") as client:
        assert client.history().recording == "on"
        with pytest.raises(Unauthorized):
            client.rollouts()


def test_each_model_has_its_own_record_and_a_share_takes_whole_groups(own):
    own.client.generate(["a"] * 60, n=2, max_tokens=1, model=own.other)
    [stats] = own.client.history(model=own.other).versions
    assert stats.rollouts == 120
    assert "default" not in {one.policy for one in own.client.history().versions}
    found = own.client.rollouts(model=own.other)
    assert 10 < len(found) < 110  # All but one run in ten billion.
    assert [one.sample for one in found] == [0, 1] * (len(found) // 2)


def test_a_full_disk_stops_only_the_recording_and_for_no_longer(own, policy):
    with mock.patch("weights.history.files.sync", side_effect=OSError(errno.ENOSPC, "No space")):
        [group] = generate(own, policy)
        assert own.client.rollouts(policy=policy) == []
        assert own.client.history().recording == "stopped"
    assert group.rollouts[0].finish_reason == "length"
    assert "No space" in events(own.client, "recording_stopped")[-1].message
    assert not (folder(own) / ".writing").exists()
    generate(own, policy)
    assert len(own.client.rollouts(policy=policy)) == 1
    assert events(own.client, "recording_resumed") and own.client.history().recording == "on"


def test_no_rollout_waits_for_a_disk_that_hangs(own, policy, monkeypatch):
    reached, let_go = threading.Event(), threading.Event()

    async def hang(_deployment, method, _args):
        if method == "write_rollouts":
            reached.set()
        if method in ("write_rollouts", "write_history"):
            await asyncio.to_thread(let_go.wait)

    own.intercept = hang
    monkeypatch.setattr("deployments.router.history.rollouts.WAITING_BYTES", 3000)
    monkeypatch.setattr(own.instance("router")._recorder._recording, "_file_bytes", 1)
    try:
        generate(own, policy)
        assert reached.wait(60)
        for _ in range(10):
            generate(own, policy)
        assert events(own.client, "rollouts_dropped")
    finally:
        let_go.set()
    dropped = sum(event.count for event in events(own.client, "rollouts_dropped"))
    assert len(own.client.rollouts(policy=policy)) == 11 - dropped


def test_a_write_whose_answer_was_lost_is_not_doubled(own, policy):
    actor = own.instance("weights")
    write = actor.write_rollouts

    async def write_and_vanish(*args):
        del actor.write_rollouts
        await write(*args)
        raise wire.Disconnected("it went away")

    ask(own, wire.SAVE_HISTORY)
    actor.write_rollouts = write_and_vanish
    generate(own, policy, n=2)
    for _ in range(2):
        ask(own, wire.SAVE_HISTORY)
    assert "write_rollouts" not in vars(actor)
    assert len(own.client.rollouts(policy=policy)) == 2


def test_the_command_prints_text_or_json_lines(own, policy):
    [group] = generate(own, policy, ["\x1b[2Jclear"], n=3)

    def run(*flags):
        command = ["rollouts", "--url", own.url, "--policy", policy, *flags]
        done = CliRunner().invoke(app, command)
        assert done.exit_code == 0, done.output
        return done.output

    text = run("--version", "0", "--limit", "2")
    assert text.count("?[2Jclear") == 1 and text.count("6 tokens, length") == 2
    assert "There are more" in text
    rows = [json.loads(line) for line in run("--json").splitlines()]
    assert [row["text"] for row in rows] == [rollout.text for rollout in group.rollouts]
    assert run("--version", "40") == f"version 40 of {policy} has no recorded rollouts\n"


def test_the_files_are_read_after_a_restart_that_records_no_more(own, policy):
    generate(own, policy, n=2)
    eventually(lambda: own.client.rollouts(policy=policy))
    own.restart(record_rollouts=False, models=[])
    generate(own, policy, n=2)
    assert own.client.history().recording == "off"
    assert len(own.client.rollouts(policy=policy)) == 2
