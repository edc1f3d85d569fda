"""What happens when a real engine, the machine or the user ends a run."""

import json
import os
import signal
import socket
import threading
from pathlib import Path

import psutil
import pytest
from commands import all_gone, run, start, wait_for

import harness
from harness.checkpoints.hub import find_checkpoint
from harness.core.job import BATCH_SIZE

HERE = str(Path(__file__).parent)
SABOTAGED = {"engine_args": {"worker_extension_cls": "saboteur.Extension"}, "max_tokens": 4}


@pytest.fixture
def check(llama, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", HERE)
    return lambda *prompts, **options: harness.check(llama, prompts=prompts, **SABOTAGED, **options)


def one_round_then(prompt):
    return [*(f"Prompt {number}" for number in range(BATCH_SIZE)), prompt]


@pytest.mark.parametrize(("word", "cause"), [("CRASH", "SIGSEGV"), ("GLUTTON", "can't allocate memory")])
def test_a_fatal_input_is_named_and_the_others_still_run(check, word, cause):
    result = check("One", word, "Three")
    assert (result.verdict, result.exit_code) == ("error", 3)
    assert [case.verdict for case in result.cases] == ["equivalent", "error", "equivalent"]
    assert result.errors[0].startswith("prompt 2: ")
    assert cause in result.errors[0]
    assert "The end of its log" in str(result)
    assert check("One", "Two")


def test_a_killed_engine_is_no_pass_even_if_all_cases_then_run(check, tmp_path):
    marker = tmp_path / "pid"

    def kill():
        wait_for(marker.exists)
        os.kill(int(marker.read_text()), signal.SIGKILL)

    killer = threading.Thread(target=kill)
    killer.start()
    result = check("One", f"FREEZE:{marker};")
    killer.join()
    assert result.verdict == "error"
    assert "killed by SIGKILL" in result.errors[0]
    assert [case.verdict for case in result.cases] == ["equivalent"] * 2


def test_empty_steps_are_no_progress(check):
    assert check("Start both engines", "with no hurry")
    result = check("STARVE", timeout=2)
    assert "made no progress for 2 s" in result.errors[0]


def test_a_hung_engine_is_ended_and_finished_cases_are_kept(check, tmp_path):
    assert check("Start both engines", "with no hurry")
    result = check(*one_round_then(f"FREEZE:{tmp_path / 'pid'};"), timeout=8)
    assert result.verdict == "error"
    assert "made no progress for 8 s" in result.errors[0]
    assert [case.verdict for case in result.cases] == ["equivalent"] * BATCH_SIZE + ["error"]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "parent killed"])
def test_no_process_outlives_the_command(llama, tmp_path, ending):
    marker, saved, scratch = tmp_path / "pid", tmp_path / "out" / "result.json", tmp_path / "tmp"
    scratch.mkdir()
    (tmp_path / "cases.txt").write_text("\n".join(one_round_then(f"FREEZE:{marker};")))
    arguments = ["check", llama, "--cases", tmp_path / "cases.txt", "--max-tokens", 4, "--json", saved]
    arguments += ["--engine-arg", "worker_extension_cls=saboteur.Extension"]
    with start(*arguments, PYTHONPATH=HERE, TMPDIR=scratch) as process:
        wait_for(marker.exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        output = process.communicate(timeout=20)[0]
    assert int(marker.read_text()) in [child.pid for child in family]
    wait_for(lambda: all_gone(family), seconds=10)
    if ending == signal.SIGINT:
        result = json.loads(saved.read_text())
        assert (process.returncode, result["verdict"]) == (130, "error"), output
        assert [case["verdict"] for case in result["cases"]] == ["equivalent"] * BATCH_SIZE + ["error"]
        assert list(saved.parent.iterdir()) == [saved]
    else:
        assert not saved.parent.exists()
        run("check", tmp_path / "no-such-model", TMPDIR=scratch)  # The next run clears up.
    assert not list(scratch.glob("vllm-parity-*"))


def test_an_engine_that_cannot_start_is_exit_3_with_its_log(llama):
    result = harness.check(llama, engine_args={"kv_cache_dtype": "no_such_dtype"})
    assert result.exit_code == 3
    assert "no_such_dtype" in result.errors[0]
    assert "  | cache_dtype" in result.errors[0]


@pytest.mark.extended
@pytest.mark.parametrize("what", ["scratch", "result", "cache"])
def test_a_full_disk(llava, tmp_path, what):
    """On a real, tiny file system, in a mount namespace of the test's own."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=16k none "$0" && "$@"; code=$?; find "$0" -name "*.partial"; exit $code'
    variables = {"scratch": {"TMPDIR": disk}, "cache": {"VLLM_PARITY_CACHE": disk}}.get(what, {})
    saved = (disk if what == "result" else tmp_path) / "result.json"
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(disk)]
    code, output = run("check", llava, "--json", saved, prefix=prefix, **variables)
    assert ".partial\n" not in output
    assert "Traceback" not in output
    if what == "cache":
        assert code == 0, output  # The cache is only a saving, so the verdict does not need it.
    else:
        assert (code, "No space left" in output) == (3, True), output


@pytest.mark.extended
def test_two_runs_share_a_cache(llava, tmp_path):
    both = [start("check", llava, VLLM_PARITY_CACHE=tmp_path, OMP_NUM_THREADS=1) for _ in range(2)]
    outputs = [process.communicate()[0] for process in both]
    assert [process.returncode for process in both] == [0, 0], outputs
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.extended
def test_no_network_with_the_model_cached():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    find_checkpoint(model)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        code, output = run("check", model, "--max-tokens", 4, HF_ENDPOINT=hub)
        assert code == 0, output
        code, output = run("check", "nobody/not-cached", HF_ENDPOINT=hub)
        assert (code, "cannot be reached" in output) == (2, True)
