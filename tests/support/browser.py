"""Headless Chromium, for the tests of the dashboard."""

import contextlib
import os
import shutil

import httpx
import pytest

HOSTILE = '<img src=x onerror="document.title=1">'
PATIENCE_MS = 60_000
# Or Chromium itself would call other hosts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def expect(target):
    import playwright.sync_api

    playwright.sync_api.expect.set_options(timeout=PATIENCE_MS)
    return playwright.sync_api.expect(target)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        assert not os.environ.get("CI"), "chromium must be installed"
        pytest.skip("no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-gpu"])


@contextlib.contextmanager
def tab(browser, **device):
    """It fails the test if a script raises, breaks the page's policy, or calls another host."""
    errors, hosts = [], set()

    def note(message):
        # The browser logs each refused request too, and the tests cause those on purpose.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    with contextlib.closing(browser.new_context(**device)) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", note)
        page.on("request", lambda request: hosts.add(httpx.URL(request.url).host))
        yield page
    assert (errors, hosts) == ([], {"127.0.0.1"})
