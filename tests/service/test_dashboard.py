"""/dashboard in a real browser, against the real ingress, router and replicas."""

import contextlib
import os
import re
import socket
from unittest import mock

import httpx
import pytest

import rollgraph
from rollgraph.protocol import wire
from tests.support import memory
from tests.support.browser import HOSTILE, chromium, expect, tab
from tests.support.graphs import eventually, pool, replicas_of
from tests.support.keys import KEYS
from tests.support.models import build_micro

pytestmark = pytest.mark.extended

RECORDING = {"record_rollouts": {"share": 1.0}}
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]  # as the prompt box has it


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page


@pytest.fixture
def graph(micro):
    pools = [pool("cpu", replicas=2)]
    with memory.deploy(model=micro.source, pools=pools, **RECORDING) as graph:
        graph.wait_for_replicas(2)
        yield graph


def visit(page, graph):
    page.goto(f"{graph.url}/dashboard")
    expect(page.locator("#state")).to_have_text("ready")


def train(graph, micro, steps, policy="default"):
    """Version N gets two groups of three rollouts, which have 4 N tokens each."""
    for step in range(1, steps + 1):
        graph.client.publish(micro.adapter(step), policy=policy)
        options = {"n": 3, "max_tokens": 4 * step, "ignore_eos": True, "policy": policy}
        graph.client.generate(["one", "two"], **options)


def sample(page, tokens=6):
    page.fill("#max-tokens", str(tokens))
    page.fill("#temperature", "0")
    page.get_by_role("button", name="Sample both").click()


def force(page, **options):
    """Adds options to the prompt box's requests, to decide what a random model says."""
    page.route(
        "**/api/sample*",
        lambda route: route.continue_(post_data=route.request.post_data_json | options),
    )


@contextlib.contextmanager
def without(graph, deployment):
    """Kills one process, and starts no other until the end."""
    process = graph.deployments[deployment][0]
    process.kill()
    yield process
    graph.replace(process)


def highest_point(line):
    return min(float(point.split(",")[1]) for point in line.get_attribute("points").split())


def test_a_reload_keeps_the_history(page, graph, micro):
    visit(page, graph)
    train(graph, micro, 2)
    expect(page.locator("#rate")).not_to_have_text("0")
    page.reload()
    expect(page.locator("#events li", has=page.locator(".violet"))).to_have_count(2)
    expect(page.locator("#throughput .mark.violet").first).to_be_visible()
    floor = float(page.locator("#throughput .level").first.get_attribute("y1"))
    assert highest_point(page.locator("#throughput polyline").last) < floor
    expect(page.locator("#call-list button")).to_have_count(2)


def test_a_stopped_server_is_stale_and_leaves_a_gap(page, graph, micro):
    train(graph, micro, 1)
    visit(page, graph)
    expect(page.locator("#rate")).not_to_have_text("0")
    expect(page.locator("#throughput polyline")).to_have_count(1)
    # As `rollgraph serve` does when it is stopped.
    httpx.post(f"{graph.url}/rpc/{wire.SAVE_HISTORY.method}", content="null").raise_for_status()
    address = graph.listener.getsockname()
    graph.listener.close()
    graph._stop()
    expect(page.locator("#state")).to_have_text("stale")
    expect(page.locator("#notices")).to_contain_text(re.compile(r"last contact was at .*\d:\d\d"))
    expect(page.locator("#replicas .pill")).to_have_text(["was ready"] * 2)
    expect(page.locator("#rate")).not_to_contain_text(re.compile(r"\d"))

    graph.listener = socket.create_server(address)
    graph.restart()
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#throughput polyline")).to_have_count(2)
    expect(page.locator("#throughput .gap")).to_have_count(1)


def test_a_lost_replica_is_counted_and_is_an_event(page, graph):
    visit(page, graph)
    with without(graph, next(name for name in graph.deployments if "cpu" in name)) as replica:
        expect(page.locator("#state")).to_have_text("1 of 2 ready")
        expect(page.locator("#pools")).to_contain_text("1 of 2 ready")
        expect(page.locator("#events .bad")).to_contain_text(replica.replica_id)
        expect(page.locator("#queue .mark.bad")).to_have_count(1)
    expect(page.locator("#state")).to_have_text("ready")


def test_stored_versions_do_not_look_lost_with_the_weights_actor(page, graph, micro):
    train(graph, micro, 3)
    visit(page, graph)
    with without(graph, "weights"):
        expect(page.locator("#notices")).to_contain_text("weights actor does not answer")
        expect(page.locator("#policies td").last).to_have_text("1\N{EN DASH}3 (last known)")
        expect(page.locator("#events .bad")).to_contain_text("weights actor")
    expect(page.locator("#policies td").last).to_have_text("1\N{EN DASH}3")


def test_two_versions_side_by_side_and_after_a_router_restart(page, graph, micro):
    train(graph, micro, 2, policy="mine")
    visit(page, graph)
    expect(page.locator("#right-version")).to_have_value("mine@latest")
    page.select_option("#right-version", "mine@1")
    graph.kill("router")
    expect(page.locator("#events")).to_contain_text("router")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#right-version")).to_have_value("mine@1")
    page.reload()
    sample(page)
    for side, policy, version in (("left", "default", 0), ("right", "mine", 1)):
        expect(page.locator(f"#{side}-state")).to_contain_text(f"{policy}@{version}, 6 tokens")
        options = {"policy": policy, "version": version, "temperature": 0, "max_tokens": 6}
        [rollout] = graph.client.generate([CHAT], **options)[0].rollouts
        expect(page.locator(f"#{side} .tokens")).to_have_text(rollout.text)
        mean = float(page.locator(f"#{side}-state").inner_text().split()[-1])
        assert mean == pytest.approx(sum(rollout.logprobs) / 6, abs=0.006)

    page.fill("#temperature", "1e9")
    page.click("#send")
    expect(page.locator("#left-state")).to_contain_text("failed temperature")


def test_characters_are_whole(page, graph):
    visit(page, graph)
    force(page, choice=["你好 😀"])
    sample(page, tokens=20)
    expect(page.locator("#left-state")).to_contain_text("finished: stop default@0, 12 tokens")
    pieces = ["你", "好", " ", "😀", "<|im_end|>"]
    assert page.locator("#left .tokens span").all_text_contents() == pieces
    recorded = page.locator("#rollouts .tokens").first
    expect(recorded).to_be_visible()
    assert recorded.locator("span").all_text_contents() == pieces


def test_a_sample_can_be_cancelled_and_says_how_it_ended(page, graph):
    visit(page, graph)
    graph.client.pause("keep")
    expect(page.locator("#state")).to_have_text("paused")
    sample(page)
    expect(page.locator("#left-state")).to_have_text("waiting for the graph to resume")
    expect(page.locator("#queued")).to_have_text("2")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#left-state")).to_contain_text("cancelled")
    eventually(lambda: not graph.client.status()["queued"])
    graph.client.resume()

    force(page, ignore_eos=True)
    graph.steps_left = 20
    sample(page, tokens=1000)
    expect(page.locator("#compare .pill", has_text="sampling").first).to_be_visible()
    httpx.post(f"{graph.url}/abort_requests").raise_for_status()
    expect(page.locator("#compare .pill")).to_have_text(["aborted"] * 2)


def test_a_logprob_by_touch_and_keyboard_on_a_phone(browser, graph, micro):
    train(graph, micro, 1, policy="a-long-name-" * 8)
    [group] = graph.client.generate([CHAT], regex="[a-z]{3}", temperature=0, max_tokens=3)
    with tab(browser, **PHONE) as page:
        visit(page, graph)
        force(page, regex="[a-z]{3}")
        sample(page, tokens=3)
        readout = page.locator("#left .readout")
        expect(page.locator("#left .tokens span")).to_have_count(3)
        expect(readout).to_contain_text("Logprobs are processed: after temperature")

        def logprob():
            return float(re.search(r"processed logprob (\S+),", readout.inner_text())[1])

        page.locator("#left .tokens span").nth(1).tap()
        read = [logprob()]
        page.keyboard.press("ArrowRight")
        read.append(logprob())
        assert read == pytest.approx(group.rollouts[0].logprobs[1:], abs=2e-3)
        page.locator("#throughput svg").tap()
        expect(page.locator("#throughput .readout")).to_contain_text("tokens a second")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_a_selection_outlasts_redraws(page, graph, micro):
    visit(page, graph)
    cell = page.locator("#replicas tbody tr").last.locator("td").first
    cell.select_text()
    name = cell.inner_text()
    train(graph, micro, 1)
    expect(page.locator("#replicas tbody tr").last).to_contain_text("default@1")
    assert page.evaluate("getSelection().toString()") == name


def test_a_call_has_its_summary_and_a_lane_for_each_replica(page, graph, micro):
    graph.client.publish(micro.adapter(1))
    groups = graph.client.generate(["one", "two"], n=3, max_tokens=9, ignore_eos=True)
    graph.client.generate(["three"], max_tokens=1)
    visit(page, graph)
    calls = page.locator("#call-list button")
    expect(calls).to_have_count(2)
    calls.first.press("ArrowDown")
    expect(page.locator("#call-summary .sentence")).to_have_text(str(rollgraph.summarize(groups)))
    expect(page.locator("#call-summary dd").nth(2)).to_have_text("54")
    for replica in set().union(*map(replicas_of, groups)):
        lane = page.locator("#timeline .replica", has_text=replica)
        expect(lane.locator(".decode")).to_have_count(1)
    page.locator("#timeline svg").press("End")
    expect(page.locator("#timeline .readout")).to_contain_text("After")


def test_a_version_on_a_curve_opens_its_rollouts(page, graph, micro):
    train(graph, micro, 3)
    visit(page, graph)
    lengths = page.locator("#curves figure").first
    expect(lengths.locator("figcaption")).to_have_text("12 tokens in a rollout, version 3")
    for key in ("Home", "ArrowRight", "Enter"):
        lengths.locator("svg").press(key)
    expect(lengths.locator(".readout")).to_contain_text("mean 8, longest 8")
    expect(page.locator("#recorded-note")).to_contain_text("4 of 6 under default@2")
    expect(page.locator("#rollouts article").first).to_contain_text("cut off: length 8 tokens")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#rollouts article")).to_have_count(2)
    expect(page.get_by_role("button", name="Next")).to_be_disabled()


def test_users_text_stays_text(page, graph, micro):
    graph.client.publish(micro.adapter(1), policy=HOSTILE)
    graph.client.generate([HOSTILE], choice=[HOSTILE], max_tokens=60, policy=HOSTILE)
    visit(page, graph)
    for part in ("#policies", "#events", "#call-summary", "details p", "#rollouts .tokens"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    sample(page)
    expect(page.locator("#right-state")).to_contain_text(f"{HOSTILE}@1")
    assert (page.title(), page.locator("main img").count()) == ("rollgraph", 0)


def test_the_page_asks_for_the_key_and_recorded_text_needs_the_admins(page, micro):
    with mock.patch.dict(os.environ, KEYS), memory.deploy(model=micro.source, **RECORDING) as graph:
        graph.client.generate(["a secret"], max_tokens=2)

        def give(key):
            page.fill("#key", key)
            with page.expect_navigation():
                page.press("#key", "Enter")

        page.goto(f"{graph.url}/dashboard")
        expect(page.locator("#key")).to_be_focused()
        expect(page.locator("main")).to_be_hidden()
        give("wrong 钥匙")
        expect(page.locator("#key-reason")).to_contain_text("refused that key")
        give("reader")
        expect(page.locator("#state")).to_have_text("ready")
        page.get_by_role("button", name="Give the key").click()
        assert "a secret" not in page.content()
        give("writer")
        expect(page.locator("#rollouts")).to_contain_text("a secret")
        assert "writer" not in page.url

        page.click("#ask-key")
        page.click("#forget-key")
        expect(page.locator("#state")).to_have_text("locked")


def test_every_listed_model(page, micro, tmp_path):
    other = build_micro(tmp_path, seed=1)
    entry = {"model": other, "pools": [pool("other", min_replicas=1)]}
    with memory.deploy(model=micro.source, models=[entry]) as graph:
        visit(page, graph)
        expect(page.locator("#recorded-note")).to_contain_text("record_rollouts")
        page.select_option("#model", other)
        expect(page.locator("#pools")).to_contain_text("other")
        sample(page)
        [group] = graph.client.generate([CHAT], model=other, temperature=0, max_tokens=6)
        expect(page.locator("#left .tokens")).to_have_text(group.rollouts[0].text)
        expect(page.locator("#call-list button")).to_have_count(3)
        page.select_option("#model", "")
        expect(page.locator("#pools")).to_contain_text("cpu")
        expect(page.locator("#call-list button")).to_have_count(0)
