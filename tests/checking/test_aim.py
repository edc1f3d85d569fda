"""Which cases the default suite gains for a model, and for a pair of checkpoints."""

import json

import pytest
from made_up_checkpoints import TEMPLATE, write_checkpoint

from harness.checking.plan import make_plan
from harness.core.options import Options

LONG_ROPE = {"rope_scaling": {"rope_type": "longrope", "long_factor": [2.0], "short_factor": [1.0]}}


@pytest.fixture
def plan(tmp_path):
    def make(reference=None, candidate=None, **options):
        model = write_checkpoint(tmp_path / "reference", **(reference or {}))
        if candidate is not None:
            options["candidate_model"] = write_checkpoint(tmp_path / "candidate", **candidate)
        return make_plan(Options(str(model), **options), tmp_path)

    return make


def gained(plan):
    return [job.name for job in plan.jobs[12:] if not job.arrival]


@pytest.mark.parametrize("candidate", [None, {}])
def test_a_plain_model_gains_nothing(plan, candidate):
    assert gained(plan(candidate=candidate)) == []


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"sliding_window": 512}, ["past the window of 512", "crossing the window of 512"]),
        ({"local_window": 2000}, ["past the local_window of 2000"]),
        ({"attention_chunk_size": 2048}, ["past the attention chunk of 2048"]),
        ({"sliding_window": 512, "use_sliding_window": False, "max_window_layers": 28}, []),
        ({"sliding_window": 4096}, []),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, ["past the rope threshold of 4096"]),
        ({"rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 512}}, []),
    ],
)
def test_each_limit_in_a_config_is_passed(plan, config, names):
    assert gained(plan({"config": config})) == names


def test_a_limit_that_is_out_of_reach_is_named(plan):
    made = plan({"config": {"sliding_window": 512}}, engine_args={"max_model_len": 400})
    assert gained(made) == []
    assert "The window of 512 tokens was not reached: vLLM's max_model_len is 400." in made.notes


def test_long_rope_keeps_vllms_own_context(plan):
    made = plan({"config": {**LONG_ROPE, "original_max_position_embeddings": 1024}})
    assert gained(made) == []
    assert any("rope threshold of 1024 tokens was not reached" in note for note in made.notes)


def test_the_candidates_own_limits_are_passed(plan):
    assert "past the window of 300" in gained(plan(candidate={"config": {"sliding_window": 300}}))
    assert "past the window of 200" in gained(plan(engine_args={"hf_overrides": {"sliding_window": 200}}))


def test_a_smaller_context_is_passed(plan):
    made = plan(candidate={"config": {"max_position_embeddings": 256}})
    assert (gained(made), made.jobs[-1].request.length) == (["past the candidate's context of 256"], 257)


def test_an_end_token_that_one_side_lacks_is_forced(plan):
    made = plan({"config": {"eos_token_id": [1, 7]}}, {})
    assert (gained(made), made.jobs[-1].request.generation.allowed_ids) == (["output of end token 7"], [7])


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("in messages", "in messages if m.role != 'system'", "system message"),
        ("in messages", "in messages[-5:]", "a long conversation"),
        ("m.content", "m.content | trim", "runs of spaces"),
        ("m.content", "m.content | replace('/quiet', '')", "a question with '/quiet'"),
        ("{% for", "{{ tools | tojson if tools }}{% for", "tools on offer"),
        (
            "{% for",
            "{{ 'Hush.' if enable_thinking is false }}{% for",
            "template option enable_thinking false",
        ),
    ],
)
def test_a_difference_between_templates_is_reached(plan, old, new, name):
    assert gained(plan(candidate={"template": TEMPLATE.replace(old, new)}))[0] == name


def test_templates_that_only_look_different_are_named(plan):
    made = plan(candidate={"template": "{# Saved again. #}" + TEMPLATE})
    assert gained(made) == []
    assert any("templates are written differently" in note for note in made.notes)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"merges": [("z", "q")]}, "zq"),
        ({"added": ["<tool>"]}, "<tool>"),
        ({"lowers": True}, "The Tide"),
    ],
)
def test_a_difference_between_tokenizers_is_reached(plan, change, text):
    assert any(text in (job.request.prompt or "") for job in plan(candidate=change).jobs[12:])


def test_a_tokenizer_that_an_engine_argument_names_counts(plan, tmp_path):
    other = write_checkpoint(tmp_path / "other")
    config = json.loads((other / "tokenizer_config.json").read_text())
    (other / "tokenizer_config.json").write_text(json.dumps({**config, "add_bos_token": True}))
    assert "text with plain words" in gained(plan(engine_args={"tokenizer": str(other)}))


def test_own_cases_gain_nothing(plan):
    assert len(plan({"config": {"sliding_window": 512}}, prompts=["Hello"]).jobs) == 1
