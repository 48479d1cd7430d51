"""The history that a graph keeps by default."""

import asyncio
import math
import sqlite3
import statistics
import threading
from contextlib import closing

import httpx
import pytest
from rich.console import Console
from typer.testing import CliRunner

from deployments.replica.deployment import Replica
from rollgraph import InvalidRequest, Prompt, Span, UnknownVersion, summarize
from rollgraph.cli import app, common
from rollgraph.protocol import wire
from rollgraph.protocol.history import CallRequest, HistoryRequest
from tests.support import memory
from tests.support.graphs import eventually, pool
from tests.support.history import ask, events, figures

FIXED = {"max_tokens": 6, "ignore_eos": True}
SECRET = "swordfish"


class _Quoting(Replica):
    """Its engine dies on a prompt of nine tokens, with an error that quotes the prompt."""

    def wrap_backend(self, backend):
        add = backend.add

        def add_or_die(task):
            if len(task.prompt) == len(SECRET) and self.dies.is_set():
                self.dies.clear()
                backend.step = lambda: int(SECRET)
            add(task)

        backend.add = add_or_die
        return backend

    dies = threading.Event()


@pytest.fixture(scope="module")
def started(micro):
    config = {"pools": [pool("cpu", replicas=2)], "keep_versions": 2, "resume": True}
    with memory.deploy(_Quoting, model=micro.source, **config) as graph:
        yield graph


@pytest.fixture
def own(started):
    started.wait_for_replicas(2)
    yield started
    started.steps_left, started.intercept = math.inf, None


def database(graph):
    [file] = graph.state_dir.glob("*/history.sqlite")
    return file


def test_each_version_has_its_kind_and_the_figures_of_its_rollouts(own, micro, policy):
    client = own.client
    client.publish(micro.adapter(1), policy=policy)
    stops = {"stop_token_ids": list(range(0, 256, 8)), "max_tokens": 8, "seed": 0}
    groups = client.generate(["a", "b"], n=8, policy=policy, **stops)
    client.rollback(1, policy=policy)
    client.publish(micro.retrained(1), policy=policy)
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = [len(rollout.token_ids) for rollout in rollouts]
    cut_off = sum(rollout.finish_reason == "length" for rollout in rollouts)
    assert 0 < cut_off < 16

    eventually(lambda: len(figures(client, policy)) == 3)
    first, second, third = figures(client, policy).values()
    assert (first.kind, second.rollback_of, third.kind) == ("adapter", 1, "full")
    assert first.at < second.at < third.at
    assert (first.rollouts, first.tokens, first.max_length) == (16, sum(lengths), 8)
    assert first.mean_length == pytest.approx(statistics.mean(lengths))
    logprobs = [logprob for rollout in rollouts for logprob in rollout.logprobs]
    assert first.mean_logprob == pytest.approx(statistics.mean(logprobs))
    assert (first.cut_off_share, first.failed_share) == (cut_off / 16, 0)
    assert (third.rollouts, third.mean_length) == (0, None)
    assert [one.version for one in events(client, "published") if one.policy == policy] == [1, 2, 3]


def test_a_continued_group_counts_only_the_rollouts_that_go_on(own, policy):
    [group] = own.client.generate(["a"], n=2, policy=policy, version=0, **FIXED)
    cut = group.rollouts[1]
    del cut.token_ids[3:], cut.logprobs[3:]
    cut.text, cut.finish_reason = "", "abort"
    cut.weight_versions = [Span(0, 0, 3, "elsewhere")]
    own.client.continue_rollouts([group], version=0)
    assert figures(own.client, policy)[0].rollouts == 3


def test_a_call_has_the_summary_that_its_caller_can_make_and_a_timeline(own):
    groups = own.client.generate(["a", "b", "c"], n=6, **FIXED)
    [last] = eventually(lambda: [c for c in own.client.history().calls if c.summary.rollouts == 18])
    assert last.summary == summarize(groups)
    [whole] = ask(own, wire.CALL, CallRequest(last.id))
    assert not last.spans and "decode" in {span.kind for span in whole.spans}
    assert ask(own, wire.CALL, CallRequest("unknown")) == []


def test_a_poll_gets_only_what_has_changed(own, policy):
    own.client.generate(["a"], **FIXED)
    eventually(own.is_idle)
    since = own.client.history().now
    own.client.generate(["a"], n=3, policy=policy, version=0, **FIXED)
    eventually(lambda: ask(own, wire.HISTORY, HistoryRequest(since)).calls)
    news = ask(own, wire.HISTORY, HistoryRequest(since))
    assert [one.policy for one in news.versions] == [policy]
    assert [call.summary.rollouts for call in news.calls] == [3]


def test_pauses_and_refusals_are_events(own):
    client, since = own.client, own.client.history().now
    client.resume()  # of nothing
    for act in (client.pause, client.resume, client.sleep, client.wake):
        act()
    for _ in range(3):
        with pytest.raises(InvalidRequest):
            client.generate(["a"], n=10_000)
    found = [one for one in client.history().events if one.at > since]
    assert [one.kind for one in found] == ["paused", "resumed", "slept", "woke", "refused"]
    assert (found[-1].message, found[-1].count) == ("a request got InvalidRequest, about n", 3)


def test_no_text_of_a_caller_is_kept_though_errors_quote_it(own):
    client, lost = own.client, len(events(own.client, "replica_lost"))
    with pytest.raises(UnknownVersion, match=SECRET):
        client.generate(["a"], policy=SECRET)
    with pytest.raises(InvalidRequest, match=SECRET):
        client.generate(["a"], pool=SECRET)
    _Quoting.dies.set()
    client.generate([Prompt(SECRET, SECRET)], stop=SECRET, session=SECRET, **FIXED)
    prompt = {"index": 0, "input": "a", "options": FIXED}
    body = {"call_id": SECRET, "names": [SECRET], "prompts": [prompt]}
    assert "groups" in httpx.post(f"{own.url}/rpc/generate", json=body).text
    assert events(client, "replica_lost")[lost].message.endswith("was lost, with 1 rollout")
    ask(own, wire.SAVE_HISTORY)
    assert SECRET not in repr(client.history())
    assert SECRET.encode() not in database(own).read_bytes()
    assert not list(own.state_dir.glob("*/.rollouts"))
    with pytest.raises(InvalidRequest, match="set record_rollouts"):
        client.rollouts()


def test_a_lost_replica_shows_in_its_pool_and_lowers_no_counter(own):
    own.client.generate(["abc", "def"], **FIXED)
    before = own.client.status()["totals"]
    assert before["engines"]["prompt_tokens"] >= 6

    async def keep_out(_deployment, method, _args):
        if method == "describe":
            await asyncio.to_thread(let_in.wait)

    let_in, own.intercept = threading.Event(), keep_out
    try:
        own.kill(victim := own.replicas()[0])
        eventually(lambda: len(own.replicas()) == 1)
        status = own.client.status()
    finally:
        let_in.set()
    assert [(one["ready"], one["wanted"]) for one in status["pools"]] == [(1, 2)]
    assert all(status["totals"]["engines"][key] >= n for key, n in before["engines"].items())
    assert events(own.client, "replica_lost")[-1].replica == victim["id"]


def test_the_histograms_count_groups_and_rollouts(own):
    before = own.client.status()["totals"]
    groups = own.client.generate(["a", "b"], n=3, max_tokens=10, ignore_eos=True)
    after = own.client.status()["totals"]

    def gained(name, bound):
        return after[name]["buckets"][bound] - before[name]["buckets"][bound]

    assert (gained("queue", "+Inf"), gained("total", "+Inf")) == (2, 2)
    assert (gained("length", "8"), gained("length", "16")) == (0, 6)
    seconds = sum(group.timings.total_s for group in groups)
    assert after["total"]["sum"] - before["total"]["sum"] == pytest.approx(seconds)


def test_the_loss_of_the_weights_actor_is_an_event_and_loses_nothing(own, policy):
    own.client.generate(["a"], policy=policy, version=0, **FIXED)
    own.kill("weights")
    eventually(lambda: events(own.client, "weights_back"))
    assert events(own.client, "weights_lost")[-1].at < events(own.client, "weights_back")[-1].at
    assert figures(own.client, policy)[0].rollouts == 1


@pytest.mark.parametrize("kind", ["router_restarted", "started"])
def test_it_outlives_the_router_and_the_graph(own, micro, policy, kind):
    own.client.publish(micro.adapter(1), policy=policy)
    own.client.generate(["a"], n=2, policy=policy, **FIXED)
    eventually(own.is_idle)
    eventually(lambda: own.client.history().samples)
    before = own.client.history()
    ask(own, wire.SAVE_HISTORY)
    own.restart() if kind == "started" else own.kill("router")
    own.client.generate(["a"], n=3, policy=policy, **FIXED)
    assert figures(own.client, policy)[1].rollouts == 5
    after = own.client.history()
    assert after.calls[: len(before.calls)] == before.calls
    assert after.events[: len(before.events)] == before.events
    new = [one.kind for one in after.events[len(before.events) :] if not one.replica]
    assert new == [kind]

    def samples_since():
        restarted_at = events(own.client, kind)[-1].at
        samples = own.client.history().samples
        assert not [one for one in samples if one.at < restarted_at < one.at + one.seconds]
        return samples[0].at == before.samples[0].at and samples[-1].at > restarted_at

    eventually(samples_since)


def test_a_damaged_file_is_put_aside_and_the_graph_starts(own):
    ask(own, wire.SAVE_HISTORY)
    own._stop()
    file = database(own)
    file.write_bytes(file.read_bytes()[:5000])
    own.restart()
    own.client.generate(["a"], **FIXED)
    assert "was damaged" in events(own.client, "history_fault")[-1].message
    assert file.with_suffix(".damaged").stat().st_size == 5000


def test_a_file_that_is_damaged_under_the_graph_is_written_anew(own, policy):
    own.client.generate(["a"], policy=policy, version=0, **FIXED)
    ask(own, wire.SAVE_HISTORY)
    file = database(own)
    with own.instance("weights")._history._lock:
        file.write_bytes(b"x" * 9000)

    def is_stored():
        own.client.generate(["a"], **FIXED)
        ask(own, wire.SAVE_HISTORY)
        with own.instance("weights")._history._lock:
            return file.exists() and policy.encode() in file.read_bytes()

    eventually(is_stored)
    with closing(sqlite3.connect(file)) as opened:
        assert opened.execute("PRAGMA user_version").fetchone() == (1,)


def test_the_command_prints_it(own, policy, monkeypatch):
    monkeypatch.setattr(common, "out", Console(width=200, markup=False))
    own.client.generate(["a"], n=7, policy=policy, version=0, **FIXED)
    done = CliRunner().invoke(app, ["history", "--url", own.url])
    assert done.exit_code == 0, done.output
    [row] = [line.split() for line in done.output.splitlines() if f"{policy}@0" in line]
    assert (row[4:7], row[-2:]) == (["base", "7", "6"], ["100%", "0%"])
    assert "went to" in done.output
