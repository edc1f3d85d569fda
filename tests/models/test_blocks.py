"""16 bits, block by block, on real engines."""

import shutil
from pathlib import Path

import pytest

import harness
from benchmarks import edits, patches
from benchmarks.block_faults import BLOCK_FAULTS
from benchmarks.faults import where_found
from benchmarks.models import model_path
from harness.core.result import Location
from harness.report.saving import save_json

pytestmark = pytest.mark.engine
BFLOAT16 = {"dtype": "bfloat16", "prompts": ["Explain tides to a child.", "Write a story about bees."]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def converted(model, tmp_path, edit):
    edit(copy := shutil.copytree(model, tmp_path / "converted"))
    return copy


def test_every_block_is_judged_and_one_percent_is_placed(models, tmp_path):
    model = model_path("tiny llama", models)
    healthy = harness.check(model, **BFLOAT16)
    assert healthy, healthy
    assert (healthy.blocks.judged, healthy.blocks.unseen) == (2 + 2 * 4, [])
    assert healthy.blocks.decode_steps > 0
    broken = converted(model, tmp_path, edits.scale_weight("layers.2.mlp.down_proj.weight", 1.01))
    result = harness.check(model, candidate_model=broken, explain=True, **BFLOAT16)
    assert (result.verdict, result.location) == ("different", Location("decoder", 2, "mlp")), result
    assert result.figures.mean < result.allowance.mean
    assert result.explanation.points[result.explanation.first].location == result.location


def test_a_mixture_of_experts_gets_a_verdict_and_its_router_is_judged(models):
    model = model_path("tiny mixtral", models)
    with harness.VllmRunner(model, dtype="bfloat16", enforce_eager=True) as engine:
        healthy = harness.check(model, candidate=engine)
        assert healthy, healthy
        assert healthy.blocks.routes_matched
        engine.apply_model(next(f.patch for f in BLOCK_FAULTS if f.name == "a router favours one expert"))
        result = harness.check(model, candidate=engine)
    assert (result.verdict, where_found(result)) == ("different", "decoder 1 mlp"), result


@pytest.mark.more
@pytest.mark.parametrize(
    ("name", "memory"),
    [("tiny mixtral", "2MB"), ("tiny falcon_h1", "1MB"), ("tiny deepseek_v3:rope_yarn", "4MB")],
)
def test_a_streamed_reference_gives_the_very_same_figures(models, name, memory):
    model = model_path(name, models)
    whole, streamed = (harness.check(model, reference_memory=size, **BFLOAT16) for size in (None, memory))
    assert streamed, streamed
    assert "a layer at a time" in streamed.notes[0]
    assert (streamed.allowance, streamed.figures, streamed.blocks) == (
        whole.allowance,
        whole.figures,
        whole.blocks,
    )


def rescale_the_stream(factor):
    def change(weights):
        for name in weights:
            if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
                weights[name] *= factor

    return change


def permute_the_stream(weights):
    order = list(range(127, -1, -1))
    for name, value in weights.items():
        is_written = value.ndim == 1 or name.endswith(("o_proj.weight", "down_proj.weight"))
        weights[name] = (value[order] if is_written else value[:, order]).contiguous()


def fold_a_norm_and_permute_an_mlp(weights):
    layer, order = "model.layers.1.", list(range(255, -1, -1))
    norm = weights[f"{layer}post_attention_layernorm.weight"]
    for name in (f"{layer}mlp.gate_proj.weight", f"{layer}mlp.up_proj.weight"):
        weights[name] = (weights[name] * norm)[order].contiguous()
    weights[f"{layer}mlp.down_proj.weight"] = weights[f"{layer}mlp.down_proj.weight"][:, order].contiguous()
    norm.fill_(1)


@pytest.mark.more
@pytest.mark.parametrize(
    ("change", "judged"),
    [
        (rescale_the_stream(1.02), 10),
        (rescale_the_stream(3), 10),
        (fold_a_norm_and_permute_an_mlp, 10),
        (permute_the_stream, 0),
    ],
    ids=["rescaled a little", "rescaled", "folded", "permuted"],
)
def test_the_same_function_is_no_difference(models, tmp_path, change, judged):
    model = model_path("tiny llama", models)
    result = harness.check(
        model, candidate_model=converted(model, tmp_path, edits.change_weights(change)), **BFLOAT16
    )
    assert result, result
    assert (result.blocks.judged if result.blocks else 0) == judged
    assert any("No block was judged" in note for note in result.notes) == (not judged)


@pytest.mark.more
def test_a_stream_that_vllm_rescales_in_float16_is_still_judged(models):
    result = harness.check(
        model_path("tiny deepseek_v3:rope_yarn", models), **BFLOAT16 | {"dtype": "float16"}
    )
    assert result, result
    assert result.blocks.judged == 10


@pytest.mark.more
def test_a_gate_shows_which_layer_was_quantised(models, tmp_path):
    model = model_path("tiny llama", models)
    quantised = converted(model, tmp_path, edits.quantise(layer=1))
    result = harness.check(model, candidate_model=quantised, max_kl=1, prompts=BFLOAT16["prompts"])
    assert {row.location.layer for row in result.blocks.table if row.error > 1e-3} == {1}
    assert "The largest errors by block" in str(result)


@pytest.mark.more
def test_a_known_difference_does_not_cover_a_second_small_one(models, tmp_path):
    model, known = model_path("tiny llama", models), tmp_path / "known.json"
    with harness.VllmRunner(model, dtype="bfloat16", enforce_eager=True) as engine:
        engine.apply_model(patches.scale_output("layers.0.mlp", 1.01))
        save_json(harness.check(model, candidate=engine, **BFLOAT16), known)
        assert harness.check(model, candidate=engine, known=known, **BFLOAT16).nothing_new
        engine.apply_model(patches.scale_output("layers.3.mlp", 1.01))
        assert not harness.check(model, candidate=engine, known=known, **BFLOAT16)


@pytest.mark.extended
def test_a_compiled_engine_has_its_blocks_judged_on_an_eager_twin(models):
    result = harness.check(model_path("tiny qwen3", models), engine_args={"enforce_eager": False}, **BFLOAT16)
    assert result, str(result)
    assert (result.candidate.facts.compiled, result.blocks.on_eager_twin, result.blocks.judged) == (
        True,
        True,
        6,
    )


@pytest.mark.more
def test_cases_that_share_a_cached_prefix_are_all_followed(models):
    prompts = [f"{'The tide turns at noon. ' * 12}{question}" for question in ("Why?", "When?")]
    result = harness.check(model_path("tiny qwen3", models), dtype="bfloat16", prompts=prompts)
    assert (result.verdict, result.blocks.cases) == ("equivalent", 2), result


@pytest.mark.more
def test_strict_judges_the_blocks_of_a_runners_calls(models, pytester):
    model = model_path("tiny qwen3", models)
    pytester.makepyfile(f"""
        from benchmarks.patches import scale_output

        def test_it(vllm_runner):
            with vllm_runner({model!r}, dtype="bfloat16", enforce_eager=True) as engine:
                engine.apply_model(scale_output("layers.1.mlp", 1.01))
                engine.generate_greedy_logprobs(["The tide", "A bee"], 24, 5)
    """)
    pytester.makeini(f"[pytest]\npythonpath = {Path(__file__).parents[2]}")
    pytester.runpytest_subprocess("--parity-strict").stdout.fnmatch_lines(
        ["*DIFFERENT*decoder layer 1, MLP*"]
    )
