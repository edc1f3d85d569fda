"""What a newcomer must be able to do with the HTML report: see the fault, go to it, and link to it."""

import json
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from report_samples import TOKENS, explained, make_case, make_result, many

from harness.compare.inputs import prompt_finding
from harness.compare.values import measure
from harness.core.result import Allowance, Figures, Finding, Location, Result, StageSummary
from harness.core.trace import Logprobs
from harness.known.survey import Row, Surveyed
from harness.report import survey
from harness.report.wording import in_words

PHONE = {"width": 390, "height": 800}
BROKEN_NUMBERS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) {
        const node = walker.currentNode, range = document.createRange();
        if (node.parentNode.closest("pre, script")) continue;
        for (const match of node.data.matchAll(/-?\\d[\\d,.]*(e[-+]?\\d+)?/g)) {
            range.setStart(node, match.index);
            range.setEnd(node, match.index + match[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(match[0]);
        }
    }
    return broken;
}"""
STICKING_OUT = """all => all.filter((node) => {
    const box = node.getBoundingClientRect();
    return box.width && (box.left < 0 || box.right > innerWidth);
}).map((node) => node.textContent)"""


def test_the_top_of_the_page_has_the_place_the_outputs_and_the_prompts_figures(show):
    result = explained()
    result.location = Location("decoder", 2, "mixer", "conv")
    result.cases[5].reference_own_text, result.cases[5].candidate_text = "A red sign", "A large sign"
    result.stages["text"] = StageSummary("same", 7)
    result.prompt_figures, result.prompt_allowance = Figures(15, 9, 0.013, worst=0.1), Allowance(9e-5, 0.0014)
    page = show(result)
    expect(page.locator("h1")).to_have_text("Different at stage model, decoder layer 2, mixer, conv")
    expect(page.locator(".stages li").last).to_contain_text("only that the same ids decode alike")
    expect(page.locator(".lead dt")).to_have_text(["transformers would write", "vllm wrote"])
    expect(page.locator(".lead mark")).to_have_text(["red sign", "large sign"])
    expect(page.locator(".in-prompts")).to_contain_text(
        "mean error 0.013 (9e-5 allowed) and worst 0.1 (0.0014 allowed). 9 of 15 positions"
    )


def test_an_early_stop_leads_to_its_token_and_both_sides_end_tokens_are_shown(show):
    result = make_result([make_case("a", 1e-5, length=6)])
    facts = {"candidate": ("end token", 6, 5), "reference": ("unfinished", 6, 5)}
    stop = Finding("sampling", case=0, position=6, code="stop", facts=facts)
    result.verdict, result.stage, result.findings = "different", "sampling", [in_words(stop, TOKENS)]
    result.reference.settings["end tokens"], result.candidate.settings["end tokens"] = [21], [5, 21]
    result.candidate.settings["block size"] = 32
    page = show(result)
    expect(page.locator(".lead")).to_contain_text("at the end token ' stop', id 5")
    cells = page.locator(".setups tr.marked", has_text="end tokens").locator("td")
    expect(cells).to_have_text(["21 '\\n'", "5 ' stop', 21 '\\n'"])
    expect(page.locator(".setups tr", has_text="block size").locator("td")).to_have_text(
        ["not reported", "32"]
    )
    page.locator(".lead a").click()
    expect(page.locator(".token:focus")).to_have_text("stop")


def test_a_prompt_difference_is_highlighted_and_a_pixel_difference_has_a_key(show):
    result = make_result([make_case("a", 0.5, image="stop_sign")])
    prompts = in_words(prompt_finding([0, 3, 5], [0, 3, 4, 5]), TOKENS, ("transformers", "vllm"))
    prompts.case, result.stage = 0, "prompt"
    result.findings += [prompts, Finding("pixels", "They differ.", 0, size=0.525, code="pixel_values")]
    result.cases[0].pixel_views = {"reference": "stop_sign", "candidate": "stop_sign", "difference": "gap"}
    page = show(result)
    for place in (".lead", ".card .findings", ".detail"):
        expect(page.locator(f"{place} .excerpts dt")).to_have_text(["transformers", "vllm"])
        expect(page.locator(f"{place} mark")).to_have_text(["", "' red'"])
        expect(page.locator(f"{place} mark").first).to_be_visible()
    expect(page.locator(".key span")).to_have_text(["0", "0.525"])
    expect(page.locator(".key i")).to_be_visible()


def test_the_worst_of_two_thousand_tokens_is_marked_and_one_click_away(show):
    case = make_case("long", 0.5, length=2000)
    worst = int(case.errors.argmax())
    page = show(make_result([make_case("short", 0.1), case]))
    page.set_viewport_size(PHONE)
    for _ in range(2):  # The second time, the address is the page's own already.
        page.get_by_text(f"Go to token {worst}").click()
        expect(page.locator(".token.worst:focus")).to_be_in_viewport()
        expect(page.locator("#tip")).to_contain_text(f"Position {worst}: error 0.5")
    assert page.url.endswith(f"#case=1&token={worst}")
    expect(page.locator(".token.worst")).to_have_count(1)
    expect(page.locator(".detail svg")).to_contain_text(f"worst position: {worst}")


@pytest.mark.parametrize(
    ("reference", "candidate", "cells"),
    [
        # The reference's best token is not among the candidate's, so only a bound is known.
        ({4: -0.1, 1: -3.0, 2: -4.0}, {1: -2.0, 2: -3.5}, ["-0.10000", "≤ -3.50000", "≥ 3.4"]),
        # It comes last of more rows than the table shows.
        (
            {**{token: -token / 2 for token in range(5, 20)}, 4: -21.0},
            {**{token: -token / 2 for token in range(5, 20)}, 4: -20.0},
            ["-21.00000", "-20.00000", "1"],
        ),
    ],
    ids=["bound", "last"],
)
def test_a_tokens_table_has_the_row_that_decided_its_error(show, reference, candidate, cells):
    case = make_case("a", 1.0, length=1)
    case.reference_top, case.candidate_top = Logprobs.from_rows([reference]), Logprobs.from_rows([candidate])
    case.errors = measure(case.reference_top, case.candidate_top, len(candidate)).worsts
    page = show(make_result([case]), at="#case=0&token=0")
    expect(page.locator("#tip .deciding td")).to_have_text(['" red" 4', *cells])
    expect(page.locator("#tip .deciding")).to_be_in_viewport(ratio=0.9)


def test_a_link_opens_one_case_or_token_among_many(show):
    page = show(many(120, length=8), at="#case=3&token=5")
    expect(page.locator(".case", has_text="case 0003").locator(".token").nth(5)).to_be_focused()
    page.locator(".case", has_text="case 0003").locator(".token").nth(2).dispatch_event("click")
    assert page.url.endswith("#case=3&token=2")
    page.locator(".cell").first.click()
    expect(page.locator(".case", has_text="case 0116").locator(".tokens")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#tip")).to_contain_text("Position 2")
    for wrong in ("#case=999", "#check=7&case=1", '#case="]&token=-1', "#case=3&token=99"):
        page.evaluate("hash => { location.hash = hash }", wrong)
    expect(page.locator(".case > summary:focus")).to_contain_text("case 0003")


def test_a_link_opens_a_check_of_a_run_or_a_row_of_a_survey(show):
    healthy = make_result([make_case("one", 1e-6), make_case("two", 2e-6)])
    rows = [
        Surveyed(Row("a", verdict="equivalent", status="agrees"), healthy),
        Surveyed(Row("b", verdict="different"), explained()),
    ]
    for html in (None, survey.as_html(rows, "different", None)):
        page = show(healthy, explained(), html=html, at="#check=1&case=0")
        link = page.locator(".case", has_text="one").get_by_text("Link to this case")
        expect(link).to_be_in_viewport()
        expect(link).to_have_attribute("href", "#check=1&case=0")


def test_on_a_phone_numbers_stay_whole_and_everything_fits(show):
    result = explained()
    result.cases += [make_case(f"x{n}", 1.23e-4, image="stop_sign", factor=n / 8) for n in range(9, 16)]
    result.cases[5].errors[0] = np.nan
    result.notes = [
        f"{'a' * length} is off by 1.25e-05 or 2.5e-07, which is too much." for length in range(40)
    ]
    result.allowance.worst = 6.15e-4
    result.explanation.points[4].label = "decoder 17 after attention"
    page = show(result, at="#case=5&token=1")
    page.set_viewport_size(PHONE)
    page.locator(".fold").evaluate_all("all => all.forEach((fold) => { fold.open = true })")
    page.locator(".token").nth(2).focus()
    expect(page.locator("#tip")).to_be_in_viewport(ratio=1)
    page.wait_for_function(
        "[...document.querySelectorAll('svg .rule')].every((l) => l.getBBox().width < 390)"
    )
    for width in (*range(360, 390, 6), 390):  # Each ends its lines in other places.
        page.locator("main").evaluate("(main, width) => { main.style.width = `${width}px` }", width)
        assert page.evaluate(BROKEN_NUMBERS) == []
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.locator(".cell, .grid th, svg text, svg path, #tip td").evaluate_all(STICKING_OUT) == []
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_an_error_leads_with_its_cause_and_folds_the_rest(show):
    page = show(Result("m", errors=["vLLM failed.\n  | a log", *(f"case {n} broke" for n in range(2000))]))
    expect(page.locator("h1")).to_have_text("Error (no verdict)")
    expect(page.locator(".notice:visible > p")).to_have_text(["vLLM failed.", "case 0 broke", "case 1 broke"])
    expect(page.get_by_text("a log")).to_be_hidden()
    expect(page.locator(".stages")).to_be_in_viewport()


def test_a_result_of_the_first_release_still_shows(show):
    stored = json.loads((Path(__file__).parents[1] / "data/result-format-1.json").read_text())
    page = show(stored)
    expect(page.locator(".lead")).to_contain_text(stored["cases"][0]["name"])
    expect(page.locator(".detail")).to_be_visible()
