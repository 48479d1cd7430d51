"""/dashboard, in a real browser."""

import os
import shutil

import httpx
import pytest

HOSTILE = '<img src=x onerror="document.title=1">'


@pytest.mark.extended
def test_the_dashboard(graph, tiny):
    from playwright.sync_api import expect, sync_playwright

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
