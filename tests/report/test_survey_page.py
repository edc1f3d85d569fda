"""The survey's page keeps all of its state in its address, and fits a phone."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from report_samples import explained, make_case, make_result

from harness.known.files import read_known
from harness.known.survey import Row, Surveyed
from harness.report import survey

NAMES = ".survey > tbody:visible > tr > th"
LONG = "qwen3_next_with_a_long_name (tie_word_embeddings)"


@pytest.fixture(scope="module")
def html():
    long = Row("qwen3_next_with_a_long_name", "tie_word_embeddings", verdict="different", mean_error=1.25e-4)
    long.stage, long.location, long.reason = "model", explained().location, "It is off by 1.25e-05. " * 9
    healthy = Row("alpha", verdict="equivalent", status="agrees", mean_error=2e-6)
    found = [Surveyed(long, explained()), Surveyed(healthy, make_result([make_case("one", 1e-6)]))]
    return survey.as_html([*found, Surveyed(Row("gamma", verdict="error"))], "different", None)


def test_filters_and_order_agree_with_the_table_after_leaving_and_coming_back(show, html):
    page = show(html=html)
    page.get_by_role("button", name="Model type").click()
    page.locator("#search").fill("a m")
    page.locator("#verdict").select_option("error")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#verdict")).to_have_value("error")
    expect(page.locator("#search")).to_have_value("a m")
    expect(page.locator(NAMES)).to_have_text(["gamma"])
    page.locator("#verdict").select_option("")
    page.locator("#search").fill("")
    expect(page.locator(NAMES)).to_have_text(["alpha", "gamma", LONG])


def test_an_open_report_has_an_address_and_a_way_back(show, html):
    page = show(html=html)
    report = page.locator("[data-result]:visible")
    page.locator("#verdict").select_option("different")
    page.locator(f"{NAMES} .link").click()
    assert page.url.endswith("#verdict=different&check=0")
    page.locator(".lead a:visible").click()
    expect(page.locator(".token:focus")).to_be_in_viewport()
    expect(page.locator(".way-back:visible")).to_be_in_viewport()
    page.get_by_role("link", name="Back to the table").click()
    expect(report).to_have_count(0)
    expect(page.locator(f"{NAMES} :focus")).to_be_in_viewport()
    page.go_back()
    expect(report).to_have_count(1)
    page.go_back()
    page.go_back()
    expect(report).to_have_count(0)
    expect(page.locator(NAMES)).to_have_text([LONG])


def test_a_link_to_a_row_that_its_filters_hide_clears_them(show, html):
    page = show(html=html, at="#verdict=error&sort=99&check=1")
    expect(page.locator("[data-result='1']")).to_be_visible()
    expect(page.locator("#verdict")).to_have_value("")
    expect(page.locator("#shown")).to_have_text("3 of 3 rows")


@pytest.mark.parametrize("width", [390, 800, 1000])
def test_no_cell_is_cut_or_scrolls_away(show, html, width):
    page = show(html=html, at="#check=0")
    page.set_viewport_size({"width": width, "height": 800})
    boxes = page.locator(".survey > * > tr > :visible").evaluate_all(
        "all => all.map((cell) => [cell.getBoundingClientRect().right, cell.scrollWidth - cell.clientWidth])"
    )
    assert max(right for right, _ in boxes) <= width
    assert max(hidden for _, hidden in boxes) <= 1
    page.locator(".case:visible").last.scroll_into_view_if_needed()
    expect(page.locator(".way-back:visible b")).to_be_in_viewport(ratio=1)


def test_a_survey_of_the_first_release_still_shows(show):
    path = Path(__file__).parents[1] / "data/survey-format-1.json"
    found = [Surveyed(row) for row in read_known(str(path)).architectures]
    page = show(html=survey.as_html(found, "different", None))
    expect(page.locator(NAMES)).to_have_count(len(json.loads(path.read_text())["architectures"]))
