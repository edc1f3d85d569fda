"""`--keep-warm` and `--watch` on real engines."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import all_gone, run, start, wait_for

import harness
from benchmarks import edits
from benchmarks.own_vllm import own_vllm, scale_attention
from harness.core.system.files import cache_folder
from harness.runtime.warm_store import running

SMALL = ["--prompt", "Hello there", "--prompt", "And again", "--max-tokens", 8]
PLUGIN = """
def register():
    from vllm import ModelRegistry
    ModelRegistry.register_model("LlamaForCausalLM", "ported.model:Ported")
"""
PORTED = """
from vllm.model_executor.models.llama import LlamaForCausalLM
class Ported(LlamaForCausalLM):
    def compute_logits(self, *args):
        return super().compute_logits(*args) * {}
"""


@pytest.fixture(autouse=True)
def _own_launchers(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "environments").symlink_to(cache_folder() / "environments")
    monkeypatch.setenv("VLLM_PARITY_CACHE", str(tmp_path / "cache"))
    yield
    for kept in running():
        kept.stop()


def launchers():
    return sorted(kept.about["pid"] for kept in running())


def until_watching(process):
    lines = []
    for line in process.stdout:
        if line.startswith("Watching for changes"):
            return "".join(lines)
        lines.append(line)
    raise AssertionError("".join(lines))


def test_watch_follows_edits_and_leaves_nothing(llama, tmp_path):
    model, source = shutil.copytree(llama, tmp_path / "model"), own_vllm(tmp_path / "checkout")
    cases, saved = tmp_path / "cases.txt", model / "result.json"
    cases.write_text("Hello there\nAnd again\n")
    arguments = ["check", model, "--cases", cases, "--max-tokens", 8, "--watch", "--json", saved]
    with start(*arguments, PYTHONPATH=tmp_path / "checkout") as process:
        try:
            assert "\nEQUIVALENT" in until_watching(process)
            first = launchers()

            scale_attention(source, "* * 2")
            output = until_watching(process)
            assert f"Changed: {source}\n" in output
            assert "SyntaxError: invalid syntax, in line" in output
            assert "EQUIVALENT -> ERROR" in output
            assert json.loads(saved.read_text())["verdict"] == "error"

            scale_attention(source, 1.05)
            assert "ERROR -> DIFFERENT at stage model, decoder layer 0, attention" in until_watching(process)

            scale_attention(source, 1)
            cases.write_text("Hello there\nAnd again\nAnd once more\n")
            output = until_watching(process)
            assert "core -> EQUIVALENT; mean error" in output
            assert "3 of 3 cases" in output

            (model / "config.json").write_text("{")
            assert "config.json cannot be read as JSON" in until_watching(process)
            assert launchers() == first

            kept = [one.process for one in running()]
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()
    assert len(kept) == 2
    assert all_gone(kept)


@pytest.mark.extended
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_watch_that_is_ended_in_a_check_leaves_nothing(llama, tmp_path, ending):
    marker = tmp_path / "pid"
    arguments = ["--prompt", f"FREEZE:{marker};", "--engine-arg", "worker_extension_cls=saboteur.Extension"]
    with start(
        "check", llama, *arguments, "--watch", PYTHONPATH=Path(__file__).parents[1] / "engines"
    ) as process:
        wait_for(marker.exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
    assert int(marker.read_text()) in [one.pid for one in family]
    wait_for(lambda: all_gone(family), seconds=15)


@pytest.mark.extended
def test_a_warm_check_has_the_present_weights_and_the_figures_of_a_cold_one(llama, tmp_path):
    theirs, saved = shutil.copytree(llama, tmp_path / "converted"), tmp_path / "result.json"

    def check(*flags):
        code, output = run("check", llama, "--candidate-model", theirs, *SMALL, "--json", saved, *flags)
        return code, json.loads(saved.read_text())["figures"], "Importing" in output

    code, figures, _ = check("--no-cache")
    assert (code, launchers()) == (0, [])
    assert check("--no-cache", "--keep-warm") == (0, figures, True)
    assert check("--no-cache", "--keep-warm") == (0, figures, False)
    edits.scale_weight("layers.1.mlp.down_proj.weight", 1.05)(theirs)
    assert check("--keep-warm")[::2] == (1, False)


@pytest.mark.extended
def test_an_edit_to_what_vllm_has_imported_starts_afresh(llama, tmp_path):
    own_vllm(tmp_path)
    assert run("check", llama, *SMALL, "--keep-warm", PYTHONPATH=tmp_path)[0] == 0
    sampling = tmp_path / "vllm" / "sampling_params.py"
    text = sampling.read_text()
    sampling.unlink()
    sampling.write_text(f"{text}\nSamplingParams.clone = lambda self: 1 / 0\n")
    code, output = run("check", llama, *SMALL, "--keep-warm", PYTHONPATH=tmp_path)
    assert (code, f"{sampling} has changed" in output) == (3, True), output


@pytest.mark.extended
def test_an_edit_to_a_plugin_needs_no_new_launcher(llama, tmp_path):
    package, about = tmp_path / "site" / "ported", tmp_path / "site" / "ported-1.dist-info"
    package.mkdir(parents=True)
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: ported\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[vllm.general_plugins]\nported = ported:register\n")
    (package / "__init__.py").write_text(PLUGIN)
    (package / "model.py").write_text(PORTED.format(1))
    with start("check", llama, *SMALL, "--watch", "--keep-warm", PYTHONPATH=tmp_path / "site") as process:
        try:
            output, first = until_watching(process), launchers()
            assert "\nEQUIVALENT" in output
            assert "a plugin's code" in output
            (package / "model.py").write_text(PORTED.format(0.9))
            assert "EQUIVALENT -> DIFFERENT" in until_watching(process)
            # vLLM itself would go on with its own Llama, which agrees.
            (package / "__init__.py").write_text("def register(:")
            output = until_watching(process)
            assert "-> ERROR" in output
            assert f"in line 1 of {package / '__init__.py'}" in output
        finally:
            process.send_signal(signal.SIGINT)
    assert launchers() == first


@pytest.mark.extended
def test_ctrl_c_in_a_warm_check_ends_its_engines_and_keeps_the_launchers(llama, tmp_path):
    marker, path = tmp_path / "pid", Path(__file__).parents[1] / "engines"
    arguments = ["--prompt", f"FREEZE:{marker};", "--engine-arg", "worker_extension_cls=saboteur.Extension"]
    with start("check", llama, *arguments, "--keep-warm", PYTHONPATH=path) as process:
        wait_for(marker.exists)
        first = launchers()
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=20)
    assert process.returncode == 130
    wait_for(lambda: not any(kept.process.children() for kept in running()), seconds=10)
    both = [start("check", llama, *SMALL, "--keep-warm", PYTHONPATH=path) for _ in range(2)]
    outputs = [one.communicate()[0] for one in both]
    assert ([one.returncode for one in both], launchers()) == ([0, 0], first), outputs


@pytest.mark.extended
def test_record_and_survey_share_the_launchers(llama, tmp_path):
    assert run("survey", "llama", "--no-variants", "--keep-warm")[0] == 0
    first = launchers()
    assert run("record", llama, *SMALL, "--out", tmp_path / "one.parity", "--keep-warm")[0] == 0
    code, output = run("survey", "gpt2", "--no-variants", "--keep-warm")
    assert (code, len(first), launchers()) == (0, 2, first), output


@pytest.mark.extended
def test_pytest_and_its_workers(llama, tmp_path):
    (tmp_path / "test_it.py").write_text(
        f"def test_check(parity): parity.check({str(llama)!r}, max_tokens=4)\n"
        f"def test_runner(vllm_runner):\n    with vllm_runner({str(llama)!r}) as model:\n"
        "        assert model.generate_greedy(['Hello'], 2)\n"
    )
    command, seen = [sys.executable, "-m", "pytest", "-n", "2", "--parity-keep-warm"], []
    for _ in range(2):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert "2 passed" in done.stdout, done.stdout
        seen.append(launchers())
    assert (len(seen[0]), seen[0]) == (2, seen[1])


@pytest.mark.extended
@pytest.mark.parametrize("keep_warm", [False, True])
def test_python_sees_an_edit_between_two_calls(llama, tmp_path, monkeypatch, keep_warm):
    source = own_vllm(tmp_path / "checkout")
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path / "checkout"))
    assert harness.check(llama, max_tokens=4, keep_warm=keep_warm)
    first = launchers()
    scale_attention(source, 1.05)
    assert harness.check(llama, max_tokens=4, keep_warm=keep_warm).verdict == "different"
    assert launchers() == first


@pytest.mark.extended
def test_another_version(llama):
    for is_first in (True, False):
        code, output = run("check", llama, *SMALL, "--candidate", "vllm@0.28.0", "--keep-warm")
        assert (code, "vllm 0.28.0" in output, "Importing" in output) == (0, True, is_first), output
