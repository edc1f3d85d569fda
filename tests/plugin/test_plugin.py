"""The plugin, in pytest runs of their own."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import wait_for

from benchmarks import edits
from harness.runtime.share import share_of

WHERE_IT_RAN = """
import os, pytest

def note(request, model):
    with open({log!r}, "a") as log:
        print(model, os.environ.get("PYTEST_XDIST_WORKER"), os.environ.get("OMP_NUM_THREADS"), file=log)

@pytest.mark.parametrize("repeat", range(6))
@pytest.mark.parametrize("model", ["org/a", "org/b"])
def test_by_parameter(request, parity, model, repeat):
    note(request, model)

MODEL = "org/a"

def test_by_name(request, parity):
    note(request, MODEL) and parity.check(MODEL)
"""


def test_loading_the_plugin_imports_nothing_heavy(pytester):
    pytester.makepyfile("""
        import sys, harness
        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("vllm_parity")
            assert not {"torch", "vllm", "transformers", "numpy", "PIL", "pydantic"} & set(sys.modules)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    assert "= vllm-parity =" not in result.stdout.str()


def test_every_public_name_imports_without_an_engine():
    code = "from harness import *; import sys; assert not {'torch', 'vllm'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("option", ["--parity-dtype=int3", "--parity-tolerance=0", "--parity-shard=3/2"])
def test_a_bad_option_is_a_usage_error(pytester, option):
    pytester.makepyfile("def test_it(): assert True")
    assert pytester.runpytest_subprocess(option).ret == pytest.ExitCode.USAGE_ERROR


def test_with_vllm_missing_tests_fail_and_are_not_skipped(pytester, llama):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", pytester.path / "bare"], check=True)
    pytester.makepyfile(f"""
        def test_fixture(parity): parity.check({llama!r})
        def test_runner(vllm_runner): vllm_runner({llama!r})
    """)
    result = pytester.runpytest_subprocess(f"--parity-candidate=vllm@{pytester.path}/bare/bin/python")
    result.assert_outcomes(failed=2)
    assert "vllm is not installed" in result.stdout.str()


def test_a_models_tests_stay_on_one_worker_and_in_one_shard(pytester, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    log = pytester.path / "log"
    pytester.makepyfile(WHERE_IT_RAN.format(log=str(log)))
    pytester.runpytest_subprocess("-n", "2").assert_outcomes(passed=13)
    places = {tuple(line.split()) for line in log.read_text().splitlines()}
    assert len(places) == len({worker for _, worker, _ in places}) == 2
    assert all(threads.isdigit() for _, _, threads in places)
    pytester.runpytest_subprocess("--parity-shard=1/2").assert_outcomes(passed=7, deselected=6)
    pytester.runpytest_subprocess("--parity-shard=2/2", "-n", "2").assert_outcomes(passed=6)


def test_workers_get_their_own_gpus():
    assert [share_of(list("0123"), place, 2) for place in range(2)] == [["0", "1"], ["2", "3"]]
    assert [share_of(list("45"), place, 3) for place in range(3)] == [["4"], ["5"], ["4"]]


def two_checks(pytester, llama, other, candidate):
    pytester.makepyfile(
        test_two=f"""
        import pytest
        @pytest.mark.core_model
        @pytest.mark.parametrize("model", [{llama!r}, {str(other)!r}], ids=["same", "changed"])
        def test_it(parity, model):
            parity.check(model, candidate={candidate!r}, candidate_model={llama!r}, max_tokens=4)
    """
    )


def verdicts(path):
    run = json.loads(Path(path).read_text())
    return run["verdict"], run["stage"], run["cases"], [result["test"] for result in run["results"]]


@pytest.mark.extended
def test_one_report_covers_a_parallel_run_and_equals_a_serial_ones(pytester, llama, broken, monkeypatch):
    two_checks(pytester, llama, broken(llama, edits.scale_weight("model.norm.weight", 1.1)), "hf")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "job.md"))
    files = ["--parity-json=parallel.json", "--parity-html=report.html", "--junitxml=junit.xml"]
    result = pytester.runpytest_subprocess("-m", "core_model", "-n", "2", "--parity-explain", *files)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*AssertionError: DIFFERENT at stage model, head: *", "*first difference is at the head*"]
    )
    result.stdout.fnmatch_lines(["1 equivalent, 1 different, 0 error"])
    properties = ElementTree.parse(pytester.path / "junit.xml").iter("property")
    assert sum(item.get("name") == "parity_mean" for item in properties) == 2
    assert "DIFFERENT at stage model" in (pytester.path / "job.md").read_text()
    assert "test_it[changed]" in (pytester.path / "report.html").read_text()
    pytester.runpytest_subprocess("--parity-json=serial.json").assert_outcomes(passed=1, failed=1)
    assert verdicts("serial.json") == verdicts("parallel.json")


@pytest.mark.extended
def test_a_remote_worker_needs_no_shared_files(pytester, llama, broken, tmp_path):
    two_checks(pytester, llama, broken(llama, edits.scale_weight("model.norm.weight", 1.1)), "vllm")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    remote, log = tmp_path / "remote", tmp_path / "gateway.log"
    remote.mkdir()
    command = [
        "env",
        f"VLLM_PARITY_CACHE={remote}/cache",
        sys.executable,
        "-um",
        "execnet.script.socketserver",
        address,
    ]
    with log.open("w") as file, subprocess.Popen(command, cwd=remote, stdout=file, stderr=file) as gateway:
        try:
            wait_for(lambda: "Accept" in log.read_text(), 30)
            spec = ["--dist=loadgroup", f"--tx=socket={address}", f"--rsyncdir={pytester.path}"]
            result = pytester.runpytest_subprocess(*spec, "--parity-json=run.json", "--parity-html=run.html")
        finally:
            gateway.kill()
    result.assert_outcomes(passed=1, failed=1)
    assert verdicts("run.json")[:2] == ("different", "model")
    assert list((remote / "cache" / "logs").iterdir())
    assert not list(remote.rglob("run.*"))


@pytest.mark.extended
def test_baselines(pytester, llama, broken):
    pytester.makepyfile(f"def test_it(parity): parity.check({llama!r}, candidate='hf', max_tokens=4)")
    missing = pytester.runpytest_subprocess("--parity-reference=baselines")
    missing.assert_outcomes(failed=1)
    assert "--parity-record=baselines" in missing.stdout.str()
    recorded = pytester.runpytest_subprocess("--parity-record=baselines")
    recorded.assert_outcomes(passed=1)
    recorded.stdout.fnmatch_lines(["*recorded a baseline of transformers*not compared with vLLM*"])
    changed = broken(llama, edits.scale_weight("model.norm.weight", 1.01))
    result = pytester.runpytest_subprocess(
        "--parity-reference=baselines", f"--parity-candidate-model={changed}"
    )
    result.stdout.fnmatch_lines(["*DIFFERENT at stage model*against recorded transformers*"])


@pytest.mark.extended
def test_a_family_from_a_conftest_and_options_reach_the_runners(pytester, llama):
    pytester.makeconftest("""
        import harness

        @harness.register_family
        class Mine(harness.Family):
            name = "mine"
            model_types = ("llama",)

            def prompt(self, turns):
                return f"Q: {turns[-1].text} A:"
    """)
    pytester.makepyfile(f"""
        def test_it(parity, hf_runner):
            result = parity.check({llama!r}, candidate="hf", dtype="float32", max_tokens=4)
            assert (result.family, result.dtype) == ("mine", "float16")
            with hf_runner({llama!r}, dtype="float") as runner:
                assert str(runner.model.dtype) == "torch.float16"
    """)
    pytester.runpytest_subprocess("--parity-dtype=half").assert_outcomes(passed=1)


def test_a_runs_json_is_no_pass_if_a_check_had_bad_input(pytester):
    pytester.makepyfile("def test_it(parity): parity.check('./no/such/model')")
    pytester.runpytest_subprocess("--parity-json=run.json").assert_outcomes(failed=1)
    assert verdicts("run.json")[::3] == (
        "error",
        ["test_a_runs_json_is_no_pass_if_a_check_had_bad_input.py::test_it"],
    )


def test_sigterm_keeps_the_finished_results_and_is_no_pass(pytester, llama):
    pytester.makepyfile(f"""
        import os, signal, time
        def test_one(parity): parity.check({llama!r}, candidate="hf", only=["soup"], max_tokens=4)
        def test_two(): os.kill(os.getpid(), signal.SIGTERM) or time.sleep(30)
    """)
    result = pytester.runpytest_subprocess("--parity-json=run.json", "--parity-record=baselines")
    verdict, _, [case], _ = verdicts("run.json")
    assert (result.ret, verdict, case["verdict"]) == (pytest.ExitCode.INTERRUPTED, "error", "equivalent")
