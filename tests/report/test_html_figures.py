"""What the HTML report says of its figures must agree with the figures that it shows."""

import numpy as np
import pytest
from playwright.sync_api import expect
from report_samples import explained, make_case, make_result

from harness.core.result import Allowance, Block, Blocks, Coverage, Finding, Location, StageSummary
from harness.core.trace import Logprobs
from harness.report.html import render_html
from harness.report.stored import read_result

SETTLED = "new Promise((done) => setTimeout(done, 250))"


def test_the_token_table_has_each_sides_best_five(show):
    case = make_case("a", 1.0, length=1)
    case.reference_top = Logprobs.from_rows([{token: -1.0 - token for token in range(5)}])
    case.candidate_top = Logprobs.from_rows([{token: 9.5 - token for token in range(10, 15)}])
    page = show(make_result([case]), at="#case=0&token=0")
    ids = [str(token + offset) for token in range(5) for offset in (10, 0)]
    expect(page.locator("#tip td small")).to_have_text(ids)


@pytest.mark.parametrize("chart", [".overview", ".detail"])
@pytest.mark.parametrize("length", [32, 3000])
def test_a_click_on_a_bar_shows_its_token(show, chart, length):
    case = make_case("a", 1e-3, length=length)
    case.errors[length // 2 + 1] = case.worst_error = 5.0
    page = show(make_result([case]))
    bar = page.locator(f"{chart} path.over")
    bar.scroll_into_view_if_needed()
    box = bar.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator(".token.worst:focus")).to_be_in_viewport()
    page.mouse.move(2, 2)
    page.evaluate(SETTLED)
    expect(page.locator("#tip .best").first).to_be_in_viewport()
    expect(page.locator("#tip")).to_contain_text(f"Position {length // 2 + 1}: error 5")


def test_a_tap_on_a_layers_bar_shows_its_figures(show):
    page = show(explained())
    page.locator(".explanation svg").dispatch_event("click", {"clientX": 0})
    expect(page.locator("#tip")).to_contain_text("layer 0 attentionRelative error 2e-7")


def test_checks_show_the_figure_that_ranks_them(show):
    fine, coarse, bare = (make_result([make_case("a", error)]) for error in (0.1, 0.5, 900.0))
    coarse.allowance, bare.allowance = Allowance(0.05, 0.25), None
    page = show(bare, coarse, fine, titles=["bare", "coarse", "fine"])
    expect(page.locator(".check > summary .name")).to_have_text(["fine", "coarse", "bare"])
    expect(page.locator(".check > summary .rank")).to_have_text(["50× allowed", "2× allowed", "worst 900"])


def test_a_case_that_leads_by_its_stage_is_not_called_the_worst(show):
    result = make_result([make_case("small", 0.01), make_case("large", 0.5)])
    page = show(result)
    expect(page.locator(".lead h2")).to_have_text("Worst case: large")
    result.stage = result.cases[0].stage = "prompt"
    result.findings.append(Finding("prompt", "They part.", 0))
    page = show(result)
    expect(page.locator(".lead h2")).to_have_text("Leading case: small")
    expect(page.locator("[data-slot=cases] h2")).to_contain_text(
        "the leading case, then by verdict and worst"
    )


def test_the_largest_error_by_layer_is_marked(show):
    result = explained()
    result.explanation.points[9].error = 3.0
    table = [Block(Location("decoder", at, "mlp"), error, 0.01) for at, error in enumerate((0.1, 0.3, 0.2))]
    result.blocks = Blocks(table=table)
    page = show(result)
    pointers = page.locator(".explanation .pointer")
    expect(pointers).to_have_text(["first: layer 2 attention", "largest: layer 4 mlp"])
    expect(page.locator(".explanation th", has_text="largest")).to_have_text("layer 4 mlp (largest)")
    expect(page.locator(".blocks th", has_text="largest")).to_contain_text("layer 1")
    result.explanation.points[4].error = np.nan
    show(result)
    expect(pointers).to_have_text(["first and largest: layer 2 attention"])


def test_the_grids_legend_is_in_the_unit_of_its_cells(show):
    legend = show(explained()).locator(".overview .legend")
    names = ["≤ 2e-4", "≤ 0.002 (allowed)", "≤ 0.02", "≤ 0.2", "more, or not finite"]
    expect(legend.locator("span")).to_have_text(names)
    expect(legend.locator("small")).to_have_text("nats")


def test_the_stages_are_the_results_own_and_a_response_shows_only_if_checked(show):
    result = explained()
    result.stages["response"] = StageSummary()
    assert "<b>response</b>" not in render_html([result]) + render_html([result, result])
    result.stages["response"] = StageSummary("same", 7)
    for results in ([result], [explained(), result]):
        stages = show(html=render_html(results)).locator(".stages").first.locator("li")
        expect(stages.last).to_contain_text("response")
        assert len({stage.bounding_box()["y"] for stage in stages.all()}) == 1


def test_what_was_covered_is_one_row_without_the_counts_that_show_nothing(show):
    result = explained()
    for nothing in (None, Coverage(preemptions=0)):
        result.coverage = nothing
        assert "Covered" not in render_html([read_result(result.to_json())])
    result.coverage = Coverage(4200, context=32768, largest_batch=18, cached_tokens=0, split_prefills=1)
    result.coverage.not_run = ["prefix caching"]
    expect(show(result).locator(".covered")).to_have_text(
        "Covered: prompts to 4,200 of 32,768 tokens; batches to 18; 1 split prefill. "
        "On, but not run: prefix caching.",
    )
