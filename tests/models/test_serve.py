"""Real servers that a check starts from their own configuration."""

import json
import signal
from pathlib import Path

import psutil
import pytest
from commands import all_gone, run, start, wait_for

import harness
from benchmarks import edits
from benchmarks.load_faults import NGRAM
from benchmarks.parsers import DIALECTS, SMALL

pytestmark = pytest.mark.engine

PROD = Path(__file__).parents[1] / "data" / "cases" / "prod.yaml"
KEY = "not-a-real-key-7f3a"


def servers_of(process):
    return [child for child in psutil.Process(process.pid).children(recursive=True) if not all_gone([child])]


@pytest.mark.more
def test_a_config_whose_parser_and_defaults_change_what_clients_get(llama, broken, tmp_path):
    model = broken(llama, edits.set_config("generation_config.json", repetition_penalty=1.1))
    line = f"TORCH_COMPILE_DISABLE=1 vllm serve {model} --config {PROD} --gpu-memory-utilization 0.1"
    saved = tmp_path / "result.json"
    code, output = run("check", "--serve", f"{line} --api-key {KEY} --host 0.0.0.0", "--json", saved)
    assert (code, "DIFFERENT at stage response" in output) == (1, True), output
    assert "--reasoning-parser deepseek_r1" in output
    assert "repetition_penalty 1.9 (the checkpoint's is 1.1)" in output
    assert KEY not in output + saved.read_text()
    assert json.loads(saved.read_text())["candidate"]["device"].startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.more if n == "qwen3" else pytest.mark.extended)
        for n in DIALECTS
        if n != "jamba"
    ],
)
def test_parsers_give_back_what_their_templates_write(name, tmp_path):
    dialect = DIALECTS[name]
    result = harness.check(serve=dialect.line(dialect.write(tmp_path / name)))
    assert result, str(result)
    assert result.coverage.cached_tokens
    assert result.stages["response"].checked > len(result.cases) + 8
    # vLLM lets GLM's model call a tool of its own choice beside any grammar.
    assert any("could not be made to write" in note for note in result.notes) == (name == "glm")


@pytest.mark.extended
def test_jambas_streamed_arguments_are_a_known_fault(tmp_path):
    dialect = DIALECTS["jamba"]
    result = harness.check(serve=dialect.line(dialect.write(tmp_path / "jamba")), prompts=["Hello"])
    assert {(one.code, "streamed" in one.message) for one in result.findings} == {
        ("response_arguments", True)
    }


@pytest.mark.extended
def test_a_server_under_load(llama):
    line = f"TORCH_COMPILE_DISABLE=1 vllm serve {llama} {SMALL} --max-num-batched-tokens 128"
    result = harness.check(serve=line, suite="load")
    assert result, result
    assert all(
        (result.coverage.cached_tokens, result.coverage.aborted, result.coverage.longest_prompt > 4000)
    )


@pytest.mark.extended
def test_one_flag_of_a_server_against_a_vllm_without_it(llama):
    line = f"TORCH_COMPILE_DISABLE=1 vllm serve {llama} {SMALL}"
    result = harness.check(serve=line, reference="vllm", candidate_args={"speculative_config": NGRAM})
    assert result.stage in (None, "response"), result
    assert (result.candidate.facts.speculates, result.reference.facts.speculates) == (True, None)
    assert result.coverage.accepted_drafts


@pytest.mark.extended
def test_a_servers_difference_is_explained_by_a_local_vllm(llama):
    line = f"""TORCH_COMPILE_DISABLE=1 vllm serve {llama} {SMALL} --hf-overrides '{{"rms_norm_eps": 0.01}}'"""
    result = harness.check(serve=line, explain=True, max_tokens=8)
    assert (result.stage, result.location.layer, result.location.block) == ("model", 0, "attention"), result
    assert "hf_overrides" in result.explanation.summary


@pytest.mark.extended
def test_a_server_that_cannot_start_says_why_in_a_few_lines(llama):
    code, output = run("check", "--serve", f"vllm serve {llama} --no-such-flag --api-key {KEY}")
    assert (code, "--no-such-flag" in output, KEY in output) == (2, True, False), output
    code, output = run("check", "--serve", f"vllm serve {llama} {SMALL} --max-model-len 99999")
    assert (code, "max_model_len" in output, "Traceback" in output) == (3, True, False), output
    assert len(output.splitlines()) < 12


@pytest.mark.extended
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_leaves_no_server(llama, end):
    with start("check", "--serve", f"TORCH_COMPILE_DISABLE=1 vllm serve {llama} {SMALL}") as process:
        assert any("Asking the server" in line for line in process.stdout)
        children = servers_of(process)
        listening = {c.laddr.ip for one in children for c in one.net_connections() if c.status == "LISTEN"}
        process.send_signal(end)
        process.stdout.read()
    assert listening == {"127.0.0.1"}
    wait_for(lambda: all_gone(children), 20)
