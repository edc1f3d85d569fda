"""A terminal that closes ends a run as Ctrl-C does. The engine here is a fake that stalls."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from commands import COMMAND, start, wait_for

import harness
from harness.core.system.progress import Progress
from harness.core.system.signals import undisturbed

PLUGIN = """
import pathlib, time
from contextlib import nullcontext
from harness import Capability, Engine, Logprobs, Session, Setup, Trace

def stall():
    folder = pathlib.Path(__file__).parent
    (folder / "stalled").touch()
    while not (folder / "go on").exists():
        time.sleep(0.02)

class Slow(Engine):
    capabilities = {Capability.GENERATE}

    def start(self, side):
        return nullcontext(SlowSession(side))

class SlowSession(Session):
    def setup(self):
        return Setup("slow", "1.0", dtype="float32")

    def generate(self, jobs, spool):
        for job in jobs:
            if job.index == 32:
                stall()
            rows = Logprobs.from_rows([{1: -0.1, 2: -3.0}] * 8)
            yield job, Trace([5], output_ids=[1] * 8, logprobs=rows, stop="length", stop_at=8, text="a")
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The words of a check that finishes its first 32 cases, and then waits."""
    files = {
        "slow_plugin.py": PLUGIN,
        "slow-1.0.dist-info/METADATA": "Name: slow\nVersion: 1.0\n",
        "slow-1.0.dist-info/entry_points.txt": "[vllm_parity.engines]\nslow = slow_plugin:Slow\n",
        "model/config.json": json.dumps({"model_type": "llama", "vocab_size": 100}),
        "cases.txt": "\n".join(f"Question {number}" for number in range(40)),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return ["check", "model", "--reference=slow", "--candidate=slow", "--cases=cases.txt", "--json=out.json"]


def saved(folder):
    result = json.loads((folder / "out.json").read_text())
    return result["verdict"], sum(case["outcome"] == "compared" for case in result["cases"])


def test_a_closed_terminal_keeps_the_finished_cases(check, tmp_path):
    def log_in():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(terminal)

    window, terminal = pty.openpty()
    with subprocess.Popen([COMMAND, *check], preexec_fn=log_in, pass_fds=[terminal]) as process:
        try:
            os.close(terminal)
            wait_for((tmp_path / "stalled").exists, 60)
            os.close(window)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert saved(tmp_path) == ("error", 32)


def test_under_nohup_the_run_goes_on(check, tmp_path):
    with start(*check, prefix=["nohup"]) as process:
        try:
            wait_for((tmp_path / "stalled").exists, 60)
            process.send_signal(signal.SIGHUP)
        finally:
            (tmp_path / "go on").touch()
        process.communicate()
    assert saved(tmp_path) == ("equivalent", 40)


@pytest.mark.engine
def test_a_survey_that_has_no_row_yet_still_writes_its_file(tmp_path):
    arguments = ["survey", "llama", "--json", tmp_path / "out.json"]
    with start(*arguments, prefix=["env", "--default-signal=HUP"]) as process:
        assert any("Asking the engines" in line for line in process.stdout)
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert (process.returncode, saved(tmp_path)) == (130, ("error", 0))


def test_an_interruption_waits_for_a_result_that_is_being_saved():
    steps = []

    def save():
        with undisturbed():
            signal.raise_signal(signal.SIGINT)
            steps.append("saved")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save()
    finally:
        signal.signal(signal.SIGINT, before)
    assert steps == ["saved"]


def test_pytest_keeps_its_finished_checks(check, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os, signal, time\n"
        "def test_one(parity): parity.check('model', reference='slow', candidate='slow')\n"
        "def test_two(): os.kill(os.getpid(), signal.SIGHUP) or time.sleep(30)\n"
    )
    command = ["env", "--default-signal=HUP", sys.executable, "-m", "pytest", "--parity-json=run.json"]
    assert subprocess.run(command, check=False).returncode == pytest.ExitCode.INTERRUPTED
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["verdict"], len(run["results"])) == ("error", 1)


def test_ctrl_c_keeps_the_rollouts_that_were_scored(llama, tmp_path, monkeypatch):
    def show(_, activity, done=None, total=None):
        if (activity, done) == ("Scoring the rollouts", 40):
            raise KeyboardInterrupt

    row = {"prompt_token_ids": [11, 12], "completion_token_ids": [13, 14], "logprobs": [-0.5, -1.0]}
    (tmp_path / "a.jsonl").write_text("\n".join([json.dumps(row)] * 100))
    monkeypatch.setattr(Progress, "show", show)
    with pytest.raises(KeyboardInterrupt) as raised:
        harness.check(llama, rollouts=tmp_path / "a.jsonl")
    result = raised.value.result
    assert (result.verdict, result.rollouts.tokens, bool(result.cases)) == ("error", 80, True)
    assert "finished cases are kept" in str(result)
