"""/metrics, and /dashboard in a real browser."""

import os
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.support.graphs import eventually
from tests.support.models import ids

HOSTILE = '<img src=x onerror="document.title=1">'


def scrape(graph):
    text = httpx.get(f"{graph.url}/metrics", timeout=60).text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    totals = {}
    for sample in samples:
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return text, samples, totals


def test_metrics_count_what_happened(graph, tiny, policy):
    eventually(graph.is_idle)
    before, policy = scrape(graph)[2], f'{policy} "quoted\\'
    graph.client.publish(tiny.adapter(1), policy=policy)
    for _ in range(2):
        graph.client.generate([ids(40, 5)], n=2, max_tokens=5, ignore_eos=True, policy=policy)
    eventually(graph.is_idle)
    text, samples, after = scrape(graph)
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    assert gained["rollgraph_tokens_total"] == gained["vllm:generation_tokens_total"] == 20
    assert gained["rollgraph_rollouts_total"] == 4
    assert gained["rollgraph_time_to_first_token_seconds_count"] == 2
    assert gained["rollgraph_time_to_first_token_seconds_sum"] > 0
    assert gained["rollgraph_publish_seconds_count"] == 1
    assert (gained["vllm:prefix_cache_hits_total"], gained["vllm:prefix_cache_queries_total"]) == (
        64,
        160,
    )
    lags = [
        s.value
        for s in samples
        if s.name == "rollgraph_version_lag" and s.labels["policy"] == policy
    ]
    assert lags == [0, 0]
    # As TRL finds them.
    assert re.search(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="[1-9]\d*"', text, re.M)
    for name in (
        "kv_cache_usage_perc",
        "num_requests_waiting",
        "num_requests_running",
        "num_preemptions_total",
    ):
        assert re.findall(rf"^vllm:{name}\{{.*\}} (\S+)", text, re.M) == ["0.0"]


def test_vllm_tells_the_size_of_its_cache(mixed):
    assert mixed.replicas("vllm")[0]["stats"]["cache_tokens"] > 2048
    assert "vllm:num_requests_running" in scrape(mixed)[2]


def test_the_dashboard(graph, tiny):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        assert not os.environ.get("CI"), "chromium must be installed"
        pytest.skip("no chromium")
    with sync_playwright() as playwright:
        page, errors, hosts = (
            playwright.chromium.launch(executable_path=browser).new_page(),
            [],
            set(),
        )
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(httpx.URL(request.url).host))
        expect.set_options(timeout=60_000)
        page.goto(f"{graph.url}/dashboard")
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#replicas td.ready")).to_have_count(2)

        graph.client.publish(tiny.adapter(1), policy=HOSTILE)
        expect(page.locator("#rates .publish")).to_have_count(1)
        expect(page.locator("#policies")).to_contain_text(HOSTILE)
        page.select_option("#policy", HOSTILE)
        page.fill("#tokens", "7")
        page.fill("#temperature", "0")
        page.click("#send")
        expect(page.locator("#output span")).to_have_count(7)
        expect(page.locator("#rate")).not_to_have_text("0")
        chat = [{"role": "user", "content": page.input_value("#prompt")}]
        [group] = graph.client.generate([chat], policy=HOSTILE, temperature=0, max_tokens=7)
        title = page.locator("#output span").first.get_attribute("title")
        assert title.endswith("version 1")
        assert float(title.split()[1][:-1]) == pytest.approx(
            group.rollouts[0].logprobs[0], abs=2e-3
        )

        page.fill("#temperature", "1e9")
        page.click("#send")
        expect(page.locator("#legend")).to_contain_text("temperature")
        assert (errors, hosts, page.title(), page.locator("img").count()) == (
            [],
            {"127.0.0.1"},
            "rollgraph",
            0,
        )
