"""Headless Chromium. A test that uses `show` also fails on a request or a console error."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from harness.core.result import Result
from harness.report.html import render_html
from harness.report.stored import read_result


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.fail("chromium is not on PATH. Install it, as with `apt-get install chromium`.", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    path, problems = tmp_path / "report.html", []
    page = browser.new_page(offline=True)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on(
        "request", lambda sent: sent.url.startswith(("data:", path.as_uri())) or problems.append(sent.url)
    )

    def open_report(*results, titles=None, html=None, at=""):
        loaded = [
            read_result(result.to_json() if isinstance(result, Result) else result) for result in results
        ]
        for result, title in zip(loaded, titles or (), strict=False):
            result.test = title
        path.write_text(html or render_html(loaded), encoding="utf-8")
        page.goto("about:blank")
        page.goto(path.as_uri() + at)
        return page

    yield open_report
    page.close()
    assert problems == []
