"""Settings that the two sides resolved differently, from real configs and made-up outputs that agree."""

import json
from dataclasses import replace

import pytest
from made_up import evidence, pair
from transformers import AutoConfig

from harness.engines.worker.configs import config_report
from harness.engines.worker.settings import config_settings
from harness.report.html import render_html
from harness.report.worded import result_of

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def settings(tmp_path_factory):
    def read(model_type, overrides=None, **stated):
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, **stated}))
        config = AutoConfig.from_pretrained(folder)
        config.update(overrides or {})
        return config_settings(config) | {"config": config_report(config, str(folder), overrides)}

    return read


def judged(reference, candidate, other_weights=False, **terms):
    made = replace(evidence([pair()] * 8, **terms), other_weights=other_weights)
    made.reference.settings, made.candidate.settings = reference, candidate
    return result_of(made)


def test_a_setting_is_a_finding_though_the_logprobs_agree(settings):
    result = judged(settings("llama", rms_norm_eps=1e-5), settings("llama", {"rms_norm_eps": 5e-5}))
    assert (result.verdict, result.stage, result.findings[0].code) == ("different", "model", "setting")
    for shown in (str(result), json.dumps(result.to_json()), render_html([result])):
        assert "the setting norm epsilon differs" in shown
        assert "max_position_embeddings" not in shown


@pytest.mark.parametrize(
    ("model_type", "before", "after", "stage"),
    [
        ("granite", {}, {"residual_multiplier": 1.001}, "model"),
        ("qwen3_moe", {}, {"norm_topk_prob": True}, "model"),
        ("llama", {"rope_scaling": LINEAR}, {"rope_scaling": {**LINEAR, "rope_type": "dynamic"}}, "model"),
        ("llama", {"rope_scaling": LINEAR}, {"rope_scaling": None}, "model"),
        ("llama", {"rope_scaling": YARN}, {"rope_scaling": {**YARN, "beta_fast": 16}}, "model"),
        ("llama", {}, {"max_position_embeddings": 256}, "prompt"),
        ("gpt2", {}, {"n_positions": 256}, "prompt"),
        ("mistral", {}, {"sliding_window": None}, "model"),
        (
            "llava",
            {},
            {"vision_config": {"model_type": "clip_vision_model", "layer_norm_eps": 1e-3}},
            "model",
        ),
        ("llama", {}, {"max_position_embeddings": 8192}, None),
        ("llama", {}, {"attention_dropout": 0.1}, None),
        ("llama", {}, {"final_logit_softcapping": 30.0}, None),
        ("llama", {}, {"rms_norm_epsilon": 0.1}, None),
        ("llama", {}, {"tie_word_embeddings": True}, None),
        ("mistral", {"max_position_embeddings": 4096}, {"sliding_window": None}, None),
    ],
)
def test_any_changed_key_is_named_and_fails_if_it_can_act(settings, model_type, before, after, stage):
    result = judged(settings(model_type, **before), settings(model_type, **before | after))
    assert (result.stage, bool(result.changes)) == (stage, True), str(result)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_parameters": LINEAR}),
        ({"rope_scaling": YARN}, {"rope_scaling": {**YARN, "beta_fast": 32}}),
        (
            {},
            {"rms_norm_eps": 1e-6, "head_dim": 128, "transformers_version": "4.1", "torch_dtype": "float16"},
        ),
        ({"hidden_act": "silu"}, {"hidden_act": "swish"}),
    ],
)
def test_another_spelling_is_no_difference(settings, before, after):
    result = judged(settings("llama", **before), settings("llama", **after))
    assert (result.verdict, result.changes) == ("equivalent", [])


def test_what_an_engine_rewrites_is_no_difference(settings):
    reference, candidate = settings("llama", rope_scaling=YARN), settings("llama", rope_scaling=YARN)
    candidate["config"]["resolved"] |= {"rope.rope_type": "its_own", "is_causal": True}
    candidate["rope scaling"]["partial_rotary_factor"] = 0.5
    assert judged(reference, candidate).changes == []


@pytest.mark.parametrize(("other_weights", "stage"), [(True, None), (False, "model")])
def test_a_conversion_may_fold_a_scale_into_the_weights(settings, other_weights, stage):
    sides = settings("granite", embedding_multiplier=12.0), settings("granite", embedding_multiplier=1.0)
    result = judged(*sides, other_weights)
    assert (result.stage, result.changes) == (stage, ["embedding_multiplier: 12.0 -> 1.0"])


def test_a_conversion_to_another_architecture_may_compute_the_same(settings):
    common = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "intermediate_size": 512}
    result = judged(
        settings("mistral", sliding_window=None, **common), settings("llama", mlp_bias=False, **common)
    )
    assert (result.verdict, result.changes) == ("equivalent", ["model_type: mistral -> llama"])


@pytest.mark.parametrize("terms", [{"tolerance": 0.1}, {"gates": {"max_kl": 0.1}}])
@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({"rms_norm_eps": 5e-5}, None),
        ({"sliding_window": 16}, None),
        ({"sliding_window": 512}, "model"),
        ({"max_position_embeddings": 8192}, "prompt"),
    ],
)
def test_a_stated_limit_accepts_only_what_it_could_see(settings, terms, change, stage):
    result = judged(settings("mistral"), settings("mistral", **change), **terms)
    assert (result.stage, bool(result.changes)) == (stage, True)


def test_a_lost_end_token_is_a_finding():
    assert judged({"end tokens": [2, 9]}, {"end tokens": [2]}, gates={"max_kl": 1}).stage == "sampling"


def test_a_recording_with_no_whole_config_is_compared_as_far_as_it_goes(settings):
    old = {name: value for name, value in settings("llama").items() if name != "config"}
    assert judged(old, settings("llama")).verdict == "equivalent"
    assert judged(old, settings("llama", rms_norm_eps=5e-5)).stage == "model"


def test_how_an_engine_runs_is_named_and_left_to_the_outputs():
    result = judged({"block size": 16}, {"block size": 32})
    assert (result.verdict, result.changes) == ("equivalent", ["block size: 16 -> 32"])


def test_a_processors_limit_is_a_finding_though_no_image_reached_it():
    def side(most):
        files = {"preprocessor_config.json.max_pixels": most}
        return {"config": {"processor files": files}, "processors": {"image_processor.max_pixels": most}}

    assert judged(side(10**7), side(10**6)).stage == "pixels"
