"""/dashboard behind Serve's proxy and a route prefix. tests/service has the page's other tests."""

import pytest

from tests.support.browser import chromium, expect, tab


@pytest.mark.extended
def test_the_dashboard_samples_and_cancels_through_serve(graph, tiny, policy):
    graph.client.publish(tiny.adapter(1), policy=policy)
    with chromium() as browser, tab(browser) as page:
        page.goto(f"{graph.url}/dashboard")
        expect(page.locator("#pools")).to_contain_text("2 of 2 ready")
        page.select_option("#right-version", f"{policy}@1")
        page.fill("#max-tokens", "7")
        page.fill("#temperature", "0")
        page.click("#send")
        expect(page.locator("#right-state")).to_contain_text(f"length {policy}@1, 7 tokens")
        expect(page.locator("#timeline .decode").first).to_be_visible()

        graph.client.pause("keep", policy=policy)
        try:
            page.get_by_role("button", name="Sample both").click()
            expect(page.locator("#left-state")).to_contain_text("7 tokens")
            expect(page.locator("#queued")).to_have_text("1")
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#queued")).to_have_text("0")
        finally:
            graph.client.resume(policy=policy)
