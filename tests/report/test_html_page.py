"""The HTML report in headless Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect
from report_samples import explained, make_case, make_result, many

from harness.core.result import CaseResult, Finding, Result
from harness.known.survey import Row, Surveyed
from harness.report import survey
from harness.report.html import render_html

HOSTILE = "</script></pre><b id=injected>&amp;\"'<!--<script>{{ 7*7 }}\x1b[31m\x00\u202e\ud800"
SHOWN = "</script></pre><b id=injected>&amp;\"'<!--<script>{{ 7*7 }}\\x1b[31m\\x00\\u202e\\ud800"


def test_a_difference_from_verdict_to_case(show):
    result = explained()
    result.cases[5].pixel_views = {
        "reference": "stop_sign",
        "candidate": "cherry_blossom",
        "difference": "gap",
    }
    page = show(result)
    expect(page.locator("h1")).to_have_text("Different at stage model, decoder layer 2, attention")
    expect(page.locator(".stages .status")).to_have_text(["same", "same", "differs", "same", "not checked"])
    expect(page.locator(".allowance")).to_contain_text("mean 2e-4 and worst 0.002")
    expect(page.locator(".location")).to_have_text("decoder layer 2, attention")
    expect(page.locator(".explanation svg")).to_contain_text("first: layer 2 attention")
    expect(page.locator(".grid tbody th")).to_have_text(["stop_sign", "cherry_blossom", "no image"])
    expect(page.locator(".cell .sign")).to_have_text(["4e-5", "0.09", "1.06", "2e-5", "9e-4", "0.01", "3e-5"])
    levels = [cell.get_attribute("class")[-1] for cell in page.locator(".cell").all()]
    assert levels == list("0340120")
    expect(page.locator(".pixels figcaption")).to_have_text(["transformers", "vllm", "difference"])
    expect(page.locator(".pixels img").last).to_have_js_property("naturalWidth", 96)

    page.locator(".cell").nth(4).click()
    opened = page.locator(".case", has_text="cherry_blossom x0.5")
    expect(opened.locator(".tokens")).to_be_in_viewport()
    expect(opened.locator(".chart .within")).to_have_count(1)
    expect(opened.locator(".chart .over")).to_have_count(0)


def test_hover_and_keyboard_show_both_sides(show):
    case = make_case("a", 0.5)
    page = show(make_result([case]))
    tip = page.locator("#tip")
    page.locator(".token").nth(4).hover()
    expect(tip).to_contain_text("Position 4")
    reference, candidate = case.reference_top.values[4, 0], case.candidate_top.values[4, 0]
    expect(tip.locator("tr").nth(1).locator("td")).to_contain_text(
        ['" red"', f"{reference:.5f}", f"{candidate:.5f}"]
    )
    expect(tip.locator("tr")).to_have_count(7)
    expect(tip.locator("tr").last).to_contain_text("–")
    page.mouse.move(0, 0)
    expect(tip).to_be_hidden()

    page.get_by_text("Link to this case").focus()
    for key, position in [("Tab", 0), ("ArrowRight", 1), ("End", 31)]:
        page.keyboard.press(key)
        expect(tip).to_contain_text(f"Position {position}:")
    expect(tip).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()


def test_an_error_that_is_not_finite_is_the_worst(show):
    broken = make_case("broken", 0.01, image="stop_sign", factor=1.0)
    broken.errors[3] = broken.worst_error = broken.mean_error = broken.candidate_top.values[3, 0] = np.nan
    page = show(make_result([make_case("large", 50.0, image="stop_sign", factor=1.0), broken]))
    expect(page.locator(".case .name")).to_contain_text(["broken", "large"])
    expect(page.locator(".cell.level-4 .sign")).to_have_text("not finite")
    expect(page.locator(".figures dd").first).to_have_text("not finite")
    expect(page.locator(".token").nth(3)).to_have_class("token level-4 worst")
    expect(page.locator(".detail svg")).to_contain_text("∞")
    page.locator(".token").nth(3).focus()
    expect(page.locator("#tip")).to_contain_text("error not finite, over the allowance")


def test_hostile_text_stays_text(show):
    result = explained()
    result.errors, result.notes, result.changes = ["a"], ["a"], ["a"]
    result.cases[5].error = result.cases[5].note = "a"
    sides = dict.fromkeys((HOSTILE, "other"), ("a", "a", "a"))
    result.findings.append(Finding("prompt", "a", 5, causes=["a"], excerpts=sides, prompts=sides))
    result.cases[5].reference_own_text = "a"

    def poisoned(value, key=None):
        if isinstance(value, dict):
            return {name: poisoned(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [poisoned(item, key) for item in value]
        return HOSTILE if isinstance(value, str) and key not in ("verdict", "stage", "status") else value

    page = show(poisoned(result.to_json()), titles=[HOSTILE])
    page.locator(".token").first.focus()
    for selector in (
        "h1 + p",
        ".subject strong",
        ".notice",
        ".token",
        ".excerpts mark",
        ".detail .excerpts dt",
        ".detail .prompts mark",
        ".detail pre",
        ".copyable pre",
        ".grid tbody th",
    ):
        expect(page.locator(selector).first).to_have_text(SHOWN)
    expect(page.locator("#tip td").first).to_contain_text(SHOWN)
    expect(page.locator("#injected")).to_have_count(0)
    assert SHOWN in page.title()


def test_only_inline_png_and_jpeg_are_pictures(show):
    result = make_result([make_case("a", 0.1, image="stop_sign")])
    refused = {
        "file": "other.png",
        "svg": "data:image/svg+xml;base64,AAAA",
        "quote": 'data:image/png;base64,A"',
    }
    result.pictures |= refused
    result.cases[0].thumbnails += [*refused, "absent"]
    page = show(result)
    expect(page.locator(".detail img")).to_have_count(1)
    assert not any(url in page.content() for url in refused.values())
    assert "default-src 'none'" in page.locator("meta[http-equiv]").get_attribute("content")


def test_a_run_lists_the_worst_first_and_opens_sparse_results(show):
    failed = Result("b", errors=["It ran out of memory."])
    unscored = Result("c", cases=[CaseResult("x", verdict="error", error="Refused.", images=["photo"])])
    unscored.findings = [Finding("prompt", "reference: <s>\ncandidate: <s> <s>", case=9)]
    least = {"format": 1, "verdict": "different", "stage": "text", "cases": [{"verdict": "different"}]}
    healthy = make_result([make_case("a", 1e-5)])
    titles = ["healthy", "failed", "unscored", "least", "faulty"]
    page = show(healthy, failed, unscored, least, explained(), titles=titles)
    expect(page.locator("h1")).to_have_text("Different in 2 of 5 checks")
    expect(page.locator(".check > summary .name")).to_contain_text(
        ["faulty", "least", "failed", "unscored", "healthy"]
    )
    expect(page.locator(".case")).to_have_count(0)
    for summary in page.locator(".check > summary").all():
        summary.dispatch_event("click")
    expect(page.locator(".detail")).to_have_count(4)
    expect(page.locator(".notice:visible")).to_have_text(["It ran out of memory.", "Refused."])
    expect(page.locator(".cell.error")).to_contain_text("no figure")
    assert page.locator(".findings .lines").inner_text() == "reference: <s>\ncandidate: <s> <s>"


def test_a_run_of_nothing_is_no_pass():
    assert "<title>Error: 0 checks" in render_html([])


@pytest.mark.extended
def test_a_thousand_cases(show, tmp_path):
    page = show(many(1000))
    expect(page.locator(".case .name").first).to_contain_text("case 0999")
    expect(page.locator(".token")).to_have_count(64)
    expect(page.locator(".case")).to_have_count(50)
    assert (tmp_path / "report.html").stat().st_size < 9e6
    page.locator("[data-slot=cases] .more").click()
    expect(page.locator(".case")).to_have_count(250)
    page.locator("input").fill("case 0007")
    expect(page.locator(".case")).to_have_count(1)
    page.locator(".case > summary").click()
    expect(page.locator(".token")).to_have_count(64)
    page.locator(".findings .link:not(.small)").nth(1).click()
    expect(page.locator(".case", has_text="case 0998").locator(".tokens")).to_be_in_viewport()


def luminance(colour):
    channels = np.array([float(part) for part in colour[4:-1].split(",")]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ (0.2126, 0.7152, 0.0722)


def test_levels_read_in_light_and_dark_and_without_colour(show):
    page = show(make_result([make_case("a", 0.5)]))
    expect(page.locator(".legend span")).to_have_count(5)
    read = "all => all.map(getComputedStyle).map(s => [s.color, s.backgroundColor, s.borderBottomStyle])"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        inks, fills, rules = zip(*page.locator("body, .legend span").evaluate_all(read), strict=True)
        inks, fills = np.array([*map(luminance, inks)]), np.array([*map(luminance, fills)])
        assert (fills[0] < 0.1) == (scheme == "dark")
        assert ((np.maximum(inks, fills) + 0.05) / (np.minimum(inks, fills) + 0.05)).min() >= 4.5
        assert list(fills[1:]) == sorted(set(fills[1:]), reverse=scheme == "light")
        assert rules[3:] == ("dotted", "solid", "double")


def test_a_survey_is_sorted_filtered_and_opened(show):
    found = [
        Surveyed(
            Row("alpha", verdict="equivalent", status="agrees", mean_error=2e-6),
            make_result([make_case("one", 1e-6)]),
        ),
        Surveyed(Row("beta", "bias", verdict="different", status="new", mean_error=0.3), explained()),
        Surveyed(Row("gamma", verdict="error", status="new", reason=HOSTILE)),
    ]
    page = show(html=survey.as_html(found, "different", None))
    names = page.locator(".survey > tbody:visible > tr > th")
    expect(names).to_have_text(["beta (bias)", "gamma", "alpha"])
    expect(page.locator(".reason").nth(1)).to_have_text(SHOWN)
    page.get_by_role("button", name="Mean error").click()
    expect(names).to_have_text(["gamma", "alpha", "beta (bias)"])
    page.get_by_label("Filter by any text").fill("BIAS")
    expect(names).to_have_text(["beta (bias)"])
    names.get_by_role("link").click()
    expect(page.locator(".location:visible")).to_contain_text("layer")
    expect(page.locator(".grid:visible")).to_have_count(1)
    page.get_by_label("Filter by any text").fill("")
    page.locator("#verdict").select_option("error")
    expect(names).to_have_text(["gamma"])
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
