"""The rule for blocks, on made-up rows."""

import json
from dataclasses import replace

import numpy as np
import pytest
from made_up import evidence, pair

from harness.compare.blocks import conventions, rule
from harness.core.blocks import BlockEvidence, Span
from harness.core.evidence import Terms
from harness.core.request import Request
from harness.core.result import Location
from harness.report.html import render_html
from harness.report.stored import read_result
from harness.report.worded import result_of

TERMS = Terms("model", dtype="bfloat16")
ROWS, WIDTH, NOISE = 120, 256, 0.003
DECODE = np.maximum(0, np.arange(ROWS) - 89)


def span(layer=0, block="mlp", change=lambda error, _added: error, seed=0, **columns):
    """`change` gives vLLM's error from one that is only rounding, and from what the block adds."""
    random = np.random.default_rng([seed, layer, len(block)])
    stream, added, sharper, error, rounded = random.standard_normal((5, ROWS, WIDTH))
    added = 0.4 * added
    exact, errors = stream + added, {"": change(NOISE * error, added), "rounded ": NOISE * rounded}
    found = {"case": np.arange(ROWS) % 2, "position": np.arange(ROWS), "decode": DECODE, **columns}
    found |= {"whole": np.linalg.norm(exact, axis=1), "size": np.linalg.norm(added, axis=1)}
    found["ratio"] = 1 + (errors[""] * exact).sum(1) / (exact * exact).sum(1)
    for prefix, rows in errors.items():
        found[f"{prefix}error"] = np.linalg.norm(rows, axis=1)
        for name, way in (("scale", added), ("sharpness", sharper)):
            found[prefix + name] = (rows * way).sum(1) / (way * way).sum(1)
            found[f"{name} weight"] = np.linalg.norm(way, axis=1)
    middle = f"decoder/{layer}/middle"
    ends = (middle, f"decoder/{layer}/output") if block == "mlp" else (f"decoder/{layer - 1}/output", middle)
    routes = "seen" if "tie" in columns else ""
    return Span(*ends, [f"decoder/{layer}/{block}"], found, routes)


def scaled(factor, rows=True):
    return lambda error, added: error + (factor - 1) * added * np.reshape(rows, (-1, 1))


def differing(*spans):
    return {one.span.blocks[0]: one.cause for one in rule.tested(spans, TERMS) if one.differs}


def result(*spans, pairs=None, retraced=(), **terms):
    made = evidence(pairs or [pair(), pair()], "bfloat16", **terms)
    return result_of(replace(made, blocks=BlockEvidence(list(spans), retraced=list(retraced))))


def test_rounding_alone_is_no_difference():
    assert not any(differing(*(span(layer, seed=seed) for layer in range(4))) for seed in range(25))


@pytest.mark.parametrize("factor", [1.01, 0.99])
@pytest.mark.parametrize("truncation", [0, -0.005])
def test_one_percent_stands_out_also_where_kernels_shrink_every_block(factor, truncation):
    spans = [span(layer, change=scaled(truncation + (factor if layer == 2 else 1))) for layer in range(4)]
    [(block, cause)] = differing(*spans).items()
    assert (block, cause.test) == ("decoder/2/mlp", "scale")
    assert cause.size == pytest.approx(factor - 1 + truncation, abs=5e-4)


def test_a_fault_in_every_block_is_not_excused_by_its_peers():
    for factor in (1.01, 0.98):
        assert len(differing(*(span(layer, change=scaled(factor)) for layer in range(4)))) == 4


def test_a_fault_in_some_tokens_is_not_diluted():
    assert differing(span(change=scaled(1.01, DECODE > 0)))["decoder/0/mlp"].facts == {"group": "decode"}
    one = differing(span(change=scaled(1.5, np.arange(ROWS) == 7)))["decoder/0/mlp"]
    assert (one.test, one.facts["token"]) == ("worst", 7)
    experts = np.arange(ROWS) % 7
    routed = span(change=scaled(1.02, experts == 3), tie=np.zeros(ROWS), **{"expert 0": experts})
    assert differing(routed)["decoder/0/mlp"].facts == {"group": "expert", "expert": 3}


@pytest.mark.parametrize(
    ("change", "test"), [(lambda e, _: 3 * e, "level"), (lambda e, _: e * np.nan, "level")]
)
def test_an_error_with_no_direction_differs_by_its_size(change, test):
    assert differing(span(change=change))["decoder/0/mlp"].test == test


def test_another_expert_is_allowed_only_on_a_near_tie():
    assert not differing(span(tie=np.full(ROWS, 0.9)))
    found = result(span(tie=np.arange(ROWS) / 100), has_experts=True)
    assert found.location == Location("decoder", 0, "mlp", "router")


def test_a_norms_epsilon_as_loaded_is_named():
    found = result(replace(span(), epsilons=[[1e-5], [1e-6]]))
    assert "epsilon is 1e-05 in" in found.findings[0].causes[0]
    assert result(replace(span(), epsilons=[[1e-5], [1e-6]]), other_checkpoint=True)


def test_only_a_point_that_spoils_both_of_its_spans_may_be_a_convention():
    off = scaled(1.05)
    assert not conventions.suspects(rule.tested([span(1, "attention", off), span(1)], TERMS))
    first = rule.tested([span(1, "attention", off), span(1, change=off)], TERMS)
    assert conventions.suspects(first) == ["decoder/1/middle"]
    blocks = ["decoder/1/attention", "decoder/1/mlp"]
    for change, count in ((scaled(1), 1), (off, 2)):
        joined = rule.tested([replace(span(1, change=change), blocks=blocks)], TERMS)
        assert len(conventions.cleared(first, joined)) == count


def test_a_small_fault_in_every_layer_is_never_taken_for_a_convention_between_layers():
    spans = [span(layer, block, scaled(1.02)) for layer in (1, 2) for block in ("attention", "mlp")]
    assert all(point.endswith("middle") for point in conventions.suspects(rule.tested(spans, TERMS)))


def test_a_block_decides_where_the_logprobs_agree_and_the_result_keeps_it():
    found = result(span(0), span(1, change=scaled(1.01)))
    assert (found.verdict, found.stage, found.location) == (
        "different",
        "model",
        Location("decoder", 1, "mlp"),
    )
    assert "1 of 2 blocks differ" in str(found)
    assert "1.01 times" in str(found)
    stored = read_result(json.loads(json.dumps(found.to_json())))
    assert [row.differs for row in stored.blocks.table] == [False, True]
    assert "decoder layer 1, MLP <b>differs</b>" in render_html([stored])


def test_a_span_over_several_layers_is_named_as_unseen_and_not_counted():
    long = replace(span(2, change=scaled(2)), blocks=["decoder/1/mlp", "decoder/2/attention"])
    found = result(span(0), long)
    assert (found.verdict, found.blocks.judged) == ("equivalent", 1)
    assert "not seen by themselves: decoder layer 1, MLP; decoder layer 2, attention; head" in str(found)


def test_a_pass_with_no_blocks_says_what_could_hide_and_how_to_see_it():
    found = result_of(
        replace(evidence([pair(), pair()], "bfloat16"), blocks=BlockEvidence(unseen="blocks_not_shown"))
    )
    [note] = [note for note in found.notes if "No block" in note]
    assert f"{found.figures.detectable:.2g}" in note
    assert "--candidate vllm" in note


def test_routing_excuses_a_case_only_if_the_blocks_show_that_it_may():
    routed, pairs = span(tie=np.zeros(ROWS)), [pair(), pair(), pair(), pair(0.25)]
    assert result(routed, pairs=pairs, retraced=[3], has_experts=True).verdict == "equivalent"
    assert not result(routed, pairs=pairs, has_experts=True)
    assert not result(replace(routed, routes="unseen"), pairs=pairs, retraced=[3], has_experts=True)
    assert not result(span(), pairs=pairs, retraced=[3])


def test_blocks_after_the_last_joint_are_named_and_leave_routing_unexplained():
    made = evidence([pair(), pair(), pair(), pair(0.25)], "bfloat16", has_experts=True)
    blocks = BlockEvidence([span(tie=np.zeros(ROWS))], ["decoder/1/mlp"], retraced=[3])
    found = result_of(replace(made, blocks=blocks))
    assert not found
    assert Location("decoder", 1, "mlp") in found.blocks.unseen


def test_a_case_that_routing_excuses_still_has_its_prompt_judged():
    made = evidence([pair(0.25), pair(), pair(), pair()], "bfloat16", has_experts=True)
    scored = [Request.of(prompt_ids=[1], prompt_positions=list(range(1, 33)))]
    blocks = BlockEvidence([span(tie=np.zeros(ROWS))], retraced=[0])
    assert not result_of(replace(made, blocks=blocks, prompts=evidence([pair(3)], "bfloat16", scored)))


def test_a_span_that_was_never_joined_clears_nothing():
    whole = replace(span(3), blocks=["decoder/0/mlp", "decoder/1/mlp"])
    first = rule.tested([span(0, change=scaled(1.01)), span(1), whole], TERMS)
    assert len(conventions.cleared(first, rule.tested([whole], TERMS))) == 3


def test_the_stream_is_rescaled_only_if_the_later_blocks_share_the_scale():
    scales = {f"decoder/{layer}/output": 1.01 for layer in range(3)}

    def run(*factors):
        return rule.tested([span(at, change=scaled(one)) for at, one in enumerate(factors)], TERMS)

    assert conventions.fits_better(run(1.01, 1.01, 1.01), run(1, 1, 1), scales)
    assert not conventions.fits_better(run(1.01, 1, 1), run(1, 0.99, 0.99), scales)


def test_some_tokens_may_grow_a_little_where_the_peers_shrink():
    peers = [span(layer, change=scaled(0.995)) for layer in range(1, 12)]
    grown = span(change=lambda error, added: error + added * np.where(DECODE > 0, 0.003, -0.002)[:, None])
    assert not differing(grown, *peers)
