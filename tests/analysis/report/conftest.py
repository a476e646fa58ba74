import os
import shutil

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")  # Playwright's event loop must not be running in other files' tests
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("NEEDS_CHROMIUM") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    """Fails the test if the console has errors that the test has not taken from `page.errors`."""
    page = browser.new_page(viewport=dict(width=1366, height=768))
    page.set_default_timeout(60_000)
    page.errors, page.requested = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(error.stack))
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    page.close()
    assert page.errors == []


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon(options=["--http", "0"])
    daemon.address = daemon.process.stdout.readline().split()[-1]
    daemon.address_with_token = daemon.process.stdout.readline().split()[-1]
    (daemon.pages,) = psutil.Process(daemon.process.pid).children()
    return daemon
