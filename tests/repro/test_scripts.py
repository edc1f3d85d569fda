"""`--repro` on real engines. Each script is run once more with vllm-parity out of reach."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from commands import run

import harness
from benchmarks.edits import in_turn, scale_weight, set_config
from benchmarks.load_faults import LOAD_FAULTS
from benchmarks.models import REAL
from benchmarks.parsers import SMALL
from benchmarks.triggers import fewest_tokens

pytestmark = pytest.mark.engine

HERE = Path(__file__).parent
ALONE = "import runpy, sys; sys.modules['harness'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
KEY = "not-a-real-key-7f3a"


def exit_code(script):
    return subprocess.run([sys.executable, "-c", ALONE, script], cwd=script.parent, timeout=600).returncode


@pytest.mark.more
def test_one_flag_of_three_is_left_and_the_script_ends_with_the_fault(llama, tmp_path):
    given = {"max_num_seqs": 8, "hf_overrides": {"rms_norm_eps": 0.01}, "hf_token": KEY}
    result = harness.check(llama, engine_args=given, prompts=["My name is Ada."], repro=tmp_path / "shown.py")
    left, script = result.reduced, tmp_path / "shown.py"
    assert (left.requests, left.prompt_tokens, left.model, left.reason) == (1, 1, "a tiny twin", ""), str(
        result
    )
    assert (left.settings, left.location) == ({"hf_overrides": given["hf_overrides"]}, result.location)
    text, issue = script.read_text(), script.with_suffix(".md").read_text()
    assert len(text.splitlines()) < 80
    assert all(
        part in issue for part in (text, "decoder layer 0", result.candidate.label, "The largest error")
    )
    assert not any(word in issue for word in (KEY, "Ada", llama))
    script.write_text(text.replace('{"rms_norm_eps": 0.01}', "{}"))
    assert exit_code(script) == 0


@pytest.mark.more
def test_traffic_shrinks_to_the_two_requests_that_matter(models, tmp_path):
    fault = next(one for one in LOAD_FAULTS if "resumes from the cache" in one.name)
    result = replace(fault, suite="quick").check(models, repro=tmp_path / "shown.py")
    assert (result.reduced.requests, result.reduced.script) == (2, None), str(result)
    assert result.reduced.prompt_tokens < 1.1 * fewest_tokens(fault)
    assert "apply_model" in result.reduced.reason


@pytest.mark.more
def test_a_fault_that_needs_the_weights_is_shown_on_the_first_layer(llama, broken, tmp_path):
    """So small an epsilon counts only beside such small embeddings, which no twin has."""
    faint = scale_weight("embed_tokens.weight", 1e-6)
    model, script = broken(llama, in_turn(faint, set_config(rms_norm_eps=1e-13))), tmp_path / "shown.py"
    given = {"hf_overrides": {"rms_norm_eps": 1e-12}}
    result = harness.check(model, engine_args=given, prompts=["Hello"], repro=script)
    assert (result.reduced.model, result.reduced.reason) == ("its first layer", ""), str(result)
    assert '"num_hidden_layers": 1,' in script.read_text()


@pytest.mark.more
def test_a_servers_difference_gets_a_script_with_the_one_flag_that_matters(llama, tmp_path):
    flags = f"""{SMALL} --max-num-seqs 8 --api-key {KEY}"""
    line = f"""TORCH_COMPILE_DISABLE=1 vllm serve {llama} {flags} --hf-overrides '{{"rms_norm_eps": 0.01}}'"""
    result = harness.check(serve=line, prompts=["Hello"], repro=tmp_path / "shown.py")
    assert result.reduced, str(result)
    assert (result.reduced.script, [*result.reduced.settings]) == (
        str(tmp_path / "shown.py"),
        ["hf_overrides"],
    )
    assert KEY not in (tmp_path / "shown.py").read_text() + (tmp_path / "shown.md").read_text()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "suite", "stage"),
    [
        ("hash without its last token", "full", "model"),
        ("ended early", "full", "model"),
        ("forget the output on resuming", "full", "sampling"),
        ("one seed", "full", "sampling"),
        ("penalty", "quick", "sampling"),
        ("extra token", "quick", "prompt"),
        ("extra token", "Hello there", "prompt"),
        ("upper case", "quick", "text"),
    ],
)
def test_a_script_shows_a_fault_of_each_stage_and_passes_without_it(llama, tmp_path, fault, suite, stage):
    (about := tmp_path / "faults-0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: faults\nVersion: 0\n")
    (about / "entry_points.txt").write_text("[vllm.general_plugins]\nfaults = faults_as_plugin:register\n")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, HERE, HERE.parents[1]])), "FAULT": fault}
    script, saved = tmp_path / "shown.py", tmp_path / "result.json"
    cases = ["--prompt" if " " in suite else "--suite", suite]
    code, output = run("check", llama, *cases, "--repro", script, "--json", saved, **variables)
    result = json.loads(saved.read_text())
    assert (code, result["stage"], result["reduced"]["script"]) == (1, stage, str(script)), output
    assert exit_code(script) == 0


@pytest.mark.extended
def test_a_model_of_the_hub_in_16_bits_gets_a_twin_that_needs_no_download(tmp_path):
    given = {"hf_overrides": {"rms_norm_eps": 0.1}}
    result = harness.check(
        REAL["SmolLM2"], dtype="bfloat16", engine_args=given, prompts=["Hello"], repro=tmp_path / "s.py"
    )
    assert (result.reduced.model, result.reduced.dtype, result.reduced.reason) == (
        "a tiny twin",
        "float32",
        "",
    )
    assert "huggingface_hub" not in (tmp_path / "s.py").read_text()
    assert exit_code(tmp_path / "s.py") == 1


@pytest.mark.extended
def test_a_script_that_breaks_says_why_and_exits_with_3(llava, tmp_path, capfd):
    given, script = {"hf_overrides": {"vision_feature_layer": -1}}, tmp_path / "shown.py"
    result = harness.check(llava, engine_args=given, size_factors=[0.25], repro=script)
    assert (result.reduced.reason, "noise(" in script.read_text()) == ("", True), str(result)
    script.write_text(script.read_text().replace("errors.max() > ALLOWED", "1 / 0"))
    assert (exit_code(script), "ZeroDivisionError" in capfd.readouterr().err) == (3, True)


@pytest.mark.extended
def test_a_converted_checkpoint_is_named_beside_its_original(llama, broken, tmp_path):
    other = broken(llama, scale_weight("layers.1.mlp.down_proj.weight", 1.01))
    result = harness.check(llama, candidate_model=other, prompts=["Hello"], repro=tmp_path / "shown.py")
    assert (result.reduced.model, result.reduced.reason) == ("the whole model", ""), str(result)
    assert str(other) in (tmp_path / "shown.py").read_text()
