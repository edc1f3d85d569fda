"""A real vLLM server on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from commands import run, start, wait_for

import harness
from benchmarks import edits
from benchmarks.faults import ONE_TILE
from benchmarks.lora_faults import write_adapter
from benchmarks.parsers import DIALECTS
from harness.cases.assets import VIDEO_ASSETS
from harness.checkpoints.hub import find_checkpoint
from harness.runtime.environments import Environment
from harness.runtime.process import worker_variables
from harness.tiny.shared.text import write_text_model

pytestmark = pytest.mark.engine

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY = "not-a-real-key-7f3a"
SMALL = ["--processor-arg", f"size={json.dumps(ONE_TILE['size'])}", "--size-factors", "0.25,1"]
AS_SMALL = ["--mm-processor-kwargs", json.dumps(ONE_TILE)]


@contextmanager
def serving(model, log, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--max-model-len", "2048"]
    command += [
        "--kv-cache-memory-bytes",
        str(1 << 29),
        "--gpu-memory-utilization",
        "0.1",
        "--skip-mm-profiling",
    ]
    variables = {**worker_variables(Environment(Path(sys.executable))), "TORCH_COMPILE_DISABLE": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, *arguments], env=variables, stdout=file, stderr=file, start_new_session=True
        )

    def is_up():
        assert server.poll() is None, log.read_text()[-3000:]
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_for(is_up)
        yield f"http://127.0.0.1:{port}/v1", server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.extended
def test_a_server_is_equivalent_until_it_is_stopped(tmp_path):
    log, saved = tmp_path / "server.log", tmp_path / "result.json"
    with serving(SMOLVLM, log, "--dtype", "float32", *AS_SMALL) as (url, server):
        check = ["check", SMOLVLM, "--candidate", url, *SMALL, "--json", saved]
        code, output = run(*check, VLLM_API_KEY=KEY)
        assert code == 0, output
        assert "pixels    not checked (a server does not show them)" in output
        assert "the server runs float32" in output
        assert KEY not in output + saved.read_text()

        assert run(*check, "--num-logprobs", 30, VLLM_API_KEY=KEY)[0] == 2
        code, output = run(*check, VLLM_API_KEY="wrong")
        assert (code, "VLLM_API_KEY" in output) == (3, True)

        with start(*check, "--max-tokens", 200, VLLM_API_KEY=KEY) as process:
            assert any("generates" in line for line in process.stdout)
            os.killpg(server.pid, signal.SIGKILL)
            assert "cannot be reached" in process.stdout.read()
        assert process.returncode == 3


@pytest.mark.extended
def test_a_server_with_a_changed_template_is_different(tmp_path):
    template = find_checkpoint(SMOLVLM).read("chat_template.json")["chat_template"]
    (tmp_path / "template.jinja").write_text(template.replace("Assistant:", "Answer:"))
    with serving(SMOLVLM, tmp_path / "log", "--chat-template", tmp_path / "template.jinja", *AS_SMALL) as (
        url,
        _,
    ):
        code, output = run("check", SMOLVLM, "--candidate", url, *SMALL, "--max-tokens", 8, VLLM_API_KEY=KEY)
    assert code == 1, output
    assert "DIFFERENT at stage prompt" in output
    assert "['Answer']" in output
    assert "the server runs bfloat16" in output


@pytest.mark.more
def test_a_server_as_either_side_of_the_edge_suite(llava, broken, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    changed = broken(llava, edits.scale_weight("model.layers.1.mlp.down_proj.weight", 1.5))
    with serving(llava, tmp_path / "log", "--dtype", "float32", "--enable-scale-out") as (url, _):
        result = harness.check(llava, candidate=url, suite="edge")
        assert result, result
        assert harness.check(llava, reference=url, candidate="hf", candidate_model=changed).stage == "model"
        # Against a recording, only the server can score the tokens that it did not choose.
        for factors in ("", "0.5"):
            out = tmp_path / f"changed{factors}"
            assert run("record", changed, "--engine", "hf", "--size-factors", factors, "--out", out)[0] == 0
            result = harness.check(llava, reference=out, candidate=url)
            assert result.stage == "model"
            assert any(case.reference_text != case.candidate_text for case in result.cases)
            lengths = [len(case.token_ids) for case in result.cases]
            assert lengths == ([32] * len(lengths) if factors else [32] * 12 + [12, 8, 8])


@pytest.mark.more
def test_requests_with_tools_templates_and_sampling(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    folder, cases = Path(__file__).parents[1] / "data" / "cases", tmp_path / "all.jsonl"
    names = ("completions", "dropped-fields", "multiple-choice", "tools", "two-turns")
    cases.write_text("".join((folder / f"{name}.jsonl").read_text() for name in names))
    (tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}")
    with serving(llama, tmp_path / "log", "--dtype", "float32", "--served-model-name", "one", "two") as (
        url,
        _,
    ):
        result = harness.check(llama, candidate=url, candidate_model="two", cases=cases)
        assert result, result
        assert (len(result.cases), result.candidate.settings["served model"]) == (13, "two")
        assert "no tool parser" in " ".join(result.notes)
        with pytest.raises(harness.InputError, match="only one, two"):
            harness.check(llama, candidate=url, candidate_model="three")
        assert harness.check(llama, candidate=url, num_logprobs=20), "as many as the server gives"
        with pytest.raises(harness.InputError, match="Lower --num-logprobs"):
            harness.check(llama, candidate=url, num_logprobs=20, seed=0)
        result = harness.check(llama, candidate=url, temperature=2, seed=0)
        assert result, result
        assert any(len(row) == 6 for case in result.cases for row in case.candidate_top.rows())
        result = harness.check(llama, candidate=url, temperature=0.7, top_p=0.9, suite="edge")
        assert result, result
        assert harness.check(llama, candidate=url, cases=folder / "developer-turn.jsonl").stage == "prompt"
        result = harness.check(llama, candidate=url, chat_template=tmp_path / "t.jinja", prompts="Why?")
        assert (result.stage, "so it used its own" in " ".join(result.notes)) == ("prompt", True)


@pytest.mark.extended
def test_a_server_with_processed_logprobs_and_a_tool_parser(tmp_path, monkeypatch):
    llama = str(
        DIALECTS["qwen3"].write(tmp_path / "model")
    )  # Its template writes calls as hermes reads them.
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    row = json.loads((Path(__file__).parents[1] / "data" / "cases" / "tools.jsonl").read_text())
    forced = {**row, "tool_choice": {"type": "function", "function": {"name": "tide"}}}
    (tmp_path / "tools.json").write_text(json.dumps([row, forced]))
    flags = [
        "--logprobs-mode",
        "processed_logprobs",
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
    ]
    with serving(llama, tmp_path / "log", "--dtype", "float32", *flags) as (url, _):
        result = harness.check(llama, candidate=url, cases=tmp_path / "tools.json")
        assert result, result
        options = {"candidate": url, "temperature": 0.7, "top_k": 3}
        assert "Raw and processed logprobs were mixed up" in str(harness.check(llama, **options))
        result = harness.check(llama, engine_args={"logprobs_mode": "processed_logprobs"}, **options)
        assert result, result


@pytest.mark.extended
def test_a_server_takes_video_files_and_exact_frames(find_model, tmp_path, monkeypatch):
    model, clip = find_model("tiny qwen3_vl"), VIDEO_ASSETS[0]
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with serving(model, tmp_path / "server.log", "--dtype", "float32") as (url, _):
        result = harness.check(model, candidate=url, videos=clip, size_factors=[0.5, 1])
        assert result, result
        assert any("does not show which frames" in note for note in result.notes)
        result = harness.check(model, candidate=url, videos=clip, processor_args={"fps": 1})
        assert result.stage == "prompt"
        assert "The reference took 4 of 48 frames" in " ".join(result.findings[0].causes)


@pytest.mark.extended
def test_a_servers_adapters_are_found_by_their_paths(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    one, two, absent = (write_adapter(llama, tmp_path / f"a{seed}", seed) for seed in range(3))
    lora = ["--enable-lora", "--max-loras", "3", "--lora-modules", f"first={one}", f"second={two}"]
    with serving(llama, tmp_path / "server.log", "--dtype", "float32", *lora) as (url, _):
        few = {"candidate": url, "prompts": ["Why is the sky blue?", "Name three rivers."], "max_tokens": 8}
        result = harness.check(llama, adapters=[two, one], **few)
        assert result, str(result)
        assert result.prompt_figures.positions
        assert harness.check(one, candidate_model="first", **few)
        assert harness.check(one, candidate_model="second", **few).stage == "model"
        with pytest.raises(harness.InputError, match="lists first, second"):
            harness.check(absent, **few)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("saved_as", "tasks"), [("embed", "embed score"), ("score", "classify score"), ("token-classify", "auto")]
)
def test_a_server_pools(find_model, broken, tmp_path, monkeypatch, saved_as, tasks):
    model, length = find_model(f"tiny bert, task {saved_as}"), "96" if saved_as == "embed" else "254"
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with serving(model, tmp_path / "server.log", "--dtype", "float32", "--max-model-len", length) as (url, _):
        for task in tasks.split():
            result = harness.check(model, candidate=url, dtype="float32", task=task, suite="edge")
            assert result, str(result)
        other = broken(model, edits.scale_weight("layer.1.output.dense.weight", 1.01))
        assert harness.check(other, candidate=url, dtype="float32").stage == "model"


@pytest.mark.extended
def test_a_servers_limit_is_no_difference_and_its_memory_is_spared(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    write_text_model(model := tmp_path / "wide", "llama", vocab_size=152_000, max_position_embeddings=4096)

    def check(**row):
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        return harness.check(model, candidate=url, cases=tmp_path / "a.jsonl", dtype="float32")

    def peak():
        processes = psutil.Process(server.pid).children(recursive=True)
        lines = (line for p in processes for line in Path(f"/proc/{p.pid}/status").read_text().splitlines())
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))

    with serving(str(model), tmp_path / "log", "--dtype", "float32") as (url, server):
        with pytest.raises(harness.InputError, match="limited to 2048 tokens"):
            check(prompt="qz7 " * 700)
        for row in ({"system": "qz7 " * 700}, {"system": "qz7 " * 499}, {"answer": "qz7 " * 700}):
            result = check(prompt="Hi", **row)
            assert (result.verdict, "limited to 2048 tokens" in str(result)) == ("error", True), str(result)
        before = peak()
        result = check(prompt="qz7 " * 490, answer="Forty-two is the product of six and seven.")
        assert result, result
        assert peak() - before < 2 << 30
