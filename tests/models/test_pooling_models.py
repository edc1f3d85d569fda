"""Pooling models on real engines."""

import json

import pytest

import harness
from benchmarks import edits
from benchmarks.faults import where_found
from benchmarks.pooling_faults import CLASSIFIER, DECODER, EMBEDDER, POOLING_FAULTS, TAGGER
from harness.core.errors import InputError
from harness.core.options import Options
from harness.report.html import render_html
from harness.running.record import record

extended = pytest.mark.extended
QUICK_FAULT = "dense layer's tanh lost"


def test_a_healthy_embedder_is_equivalent(parity, find_model):
    result = parity.check(find_model(EMBEDDER))
    assert (result.pooling.task, result.allowance.source) == ("embed", "measured")
    assert result.reference.settings["run by"] == "SentenceTransformer"
    assert result.pooling.least_cosine > 0.999999
    assert all(case.mean_error < 10 * case.noise for case in result.cases)
    assert "least cosine" in render_html([result]).lower()


@pytest.mark.parametrize(
    "fault",
    [pytest.param(f, id=f.name, marks=() if f.name == QUICK_FAULT else extended) for f in POOLING_FAULTS],
)
def test_a_fault_is_caught_and_placed(models, fault):
    result = fault.check(models, explain=True)
    assert (result.verdict, result.stage) == ("different", fault.stage), result
    assert where_found(result) == (None if fault.where == fault.stage else fault.where), result


@extended
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("E5", {}),
        ("reranker", {"suite": "edge", "known": "default"}),
        ("MiniLM", {"suite": "edge"}),
        ("MiniLM", {"dtype": "float16", "task": "score"}),
        (EMBEDDER, {"task": "token-embed"}),
        (DECODER, {"dtype": "bfloat16"}),
        (TAGGER, {"dtype": "bfloat16"}),
        ("tiny llama", {"task": "embed", "engine_args": {"pooler_config": {"pooling_type": "MEAN"}}}),
        ("tiny llama", {"task": "token-embed"}),
    ],
    ids=str,
)
def test_other_healthy_models_are_equivalent(parity, find_model, model, options):
    assert parity.check(find_model(model), **options).figures.positions > 10


@extended
def test_a_logit_that_lies_on_the_16_bit_grid_still_has_its_noise(parity, find_model):
    """It is -10.62513, and bfloat16 has -10.625."""
    pair = [
        "The reference then computes its own logprobs for those same tokens.",
        "The suite needs exact lengths.",
    ]
    result = parity.check(find_model("reranker"), task="score", prompts=pair, dtype="bfloat16")
    assert 0.005 < result.allowance.noise < 0.05


@pytest.mark.more
def test_a_recording_finds_a_changed_pooling(find_model, broken, tmp_path):
    model, path = find_model(EMBEDDER), tmp_path / "embedder.parity"
    record(Options(model), path)
    same = harness.check(model, reference=path)
    assert (same.verdict, same.allowance.source) == ("equivalent", "measured"), same
    modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    changed = broken(model, edits.set_config("1_Pooling/config.json", **modes))
    assert harness.check(model, reference=path, candidate_model=changed).stage == "model"
    # The reference cache has seen the unchanged checkpoint, and must not answer for this one.
    assert harness.check(changed)


@pytest.mark.more
def test_requests_that_the_engines_read_differently_have_their_causes(find_model, tmp_path):
    rows = [
        {"input": "wave " * 200},
        {"input": "wave " * 20, "truncate_prompt_tokens": 8, "truncation_side": "right"},
        {"query": "a", "documents": ["b", ""]},
    ]
    (path := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = harness.check(find_model(EMBEDDER), cases=path)
    assert [case.verdict for case in result.cases] == ["different", "different", "equivalent", "equivalent"]
    assert "truncate_prompt_tokens" in result.findings[0].causes[0]
    assert "truncation_side" in result.findings[1].causes[0]


@pytest.mark.more
def test_an_empty_document_is_a_difference_for_a_cross_encoder(find_model):
    result = harness.check(find_model("reranker"), task="score", prompts=["a query", "", "a document"])
    assert [case.stage for case in result.cases] == ["prompt", None]
    assert "document is empty" in result.findings[0].causes[0]


@pytest.mark.more
def test_the_edge_suite_has_the_empty_document_and_names_its_cause(find_model):
    options = {"suite": "edge", "only": ["empty", "spaces", "capitals", "ferry: answer"]}
    result = harness.check(model := find_model("reranker"), **options)
    assert (result.exit_code, [f.known_cause for f in result.findings]) == (1, ["empty-document"]), result
    assert harness.check(model, known="default", **options).nothing_new


@extended
def test_a_default_prompt_that_vllm_leaves_out_is_a_difference(find_model, broken):
    edit = edits.set_config("config_sentence_transformers.json", default_prompt_name="query")
    result = harness.check(broken(find_model(EMBEDDER), edit))
    assert result.stage == "prompt"
    assert "default prompt" in result.findings[0].causes[0]
    assert [case.name for case in result.cases if case.verdict == "equivalent"] == ["prompt query"]


@extended
def test_a_classifier_that_ignores_its_input_has_no_verdict(find_model, broken):
    result = harness.check(
        broken(find_model(CLASSIFIER), edits.scale_weight("classifier.weight", 0)), prompts="a"
    )
    assert result.verdict == "error"
    assert "hardly depends on its input" in result.errors[0]


@extended
@pytest.mark.engine
@pytest.mark.parametrize("model", ["google-t5/t5-small", "sentence-transformers/all-mpnet-base-v2"])
def test_what_vllm_cannot_run_is_said_in_one_line(model):
    with pytest.raises(InputError, match=r"^[^\n]* has no (T5|MPNet)[^\n]*$"):
        harness.check(model)
