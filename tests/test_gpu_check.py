"""How `make gpu-check` orders its steps and spends its time, with commands that need no engine."""

import json
import sys

import psutil
import pytest
from click.testing import CliRunner

from benchmarks import gpu_check, gpu_steps
from benchmarks.block_faults import BLOCK_FAULTS
from benchmarks.faults import FAULTS
from benchmarks.load_faults import LOAD_FAULTS
from benchmarks.side_by_side import Task

START = "import os, pathlib, subprocess, sys, time; here = pathlib.Path(sys.argv[1]); "
FOREVER = "time.sleep(600)"


@pytest.fixture
def task(tmp_path):
    def make(name, code="", **more):
        (folder := tmp_path / name).mkdir()
        return Task(name, [sys.executable, "-c", START + code, str(folder)], folder / "log", **more)

    return make


@pytest.fixture
def run(tmp_path):
    def run_all(tasks, jobs, seconds=60):
        code = gpu_check.run_all(tasks, jobs, seconds, tmp_path / "out.json", {})
        return code, {step["name"]: step for step in json.loads((tmp_path / "out.json").read_text())["steps"]}

    return run_all


def meets(other):
    """It ends only if the other runs meanwhile."""
    wait = f"while not (here.parent / '{other}' / 'place').exists(): time.sleep(0.01)"
    return f"(here / 'place').write_text(os.environ['PLACE'])\n{wait}"


def test_steps_run_side_by_side_each_in_its_own_place(task, run, tmp_path):
    code, steps = run([task("a", meets("b")), task("b", meets("a"))], 2)
    assert (code, [step["state"] for step in steps.values()]) == (0, ["passed", "passed"])
    assert [(tmp_path / name / "place").read_text() for name in "ab"] == ["0", "1"]


def test_what_does_not_fit_is_never_passed_and_leaves_no_process(task, run, tmp_path):
    child = "(here / 'pid').write_text(str(subprocess.Popen(['sleep', '600']).pid)); "
    code, steps = run([task("a"), task("b", child + FOREVER), task("c")], 1, seconds=3)
    assert (code, [step["state"] for step in steps.values()]) == (3, ["passed", "cut short", "not run"])
    pid = int((tmp_path / "b" / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_failure_counts_even_in_a_step_that_is_cut_short(task, run):
    fails = """(here / 'parts.json').write_text('[{"passed": false}]'); """
    code, steps = run([task("a", fails + FOREVER), task("b", "sys.exit('no driver')")], 2, seconds=3)
    assert (code, steps["a"]["state"], steps["b"]["state"]) == (1, "failed", "failed")
    assert "no driver" in steps["b"]["log"]


def test_a_step_that_needs_the_whole_gpu_has_nothing_beside_it(task, run):
    busy = "(here / 'busy').touch(); time.sleep(0.3); seen = len([*here.parent.glob('*/busy')]); "
    busy += "(here / 'busy').unlink(); "
    tasks = [task("a", busy), task("b", busy + "sys.exit(seen - 1)", alone=True), task("c", busy)]
    assert run(tasks, 3)[0] == run(tasks[1:], 3)[0] == 0


@pytest.mark.parametrize(("verdicts", "code"), [([True, True], 0), ([False, True], 1), ([], 1)])
def test_a_step_passes_only_if_it_has_parts_and_all_pass(monkeypatch, tmp_path, verdicts, code):
    step = {"one": lambda _folder: ({"passed": verdict} for verdict in verdicts)}
    monkeypatch.setattr(gpu_check, "steps", lambda _short: step)
    monkeypatch.setattr(gpu_check, "take_share", lambda *_: None)
    monkeypatch.setenv("PLACE", "0")
    assert CliRunner().invoke(gpu_check.main, ["--step", "one", str(tmp_path)]).exit_code == code


def test_the_core_tests_come_first_and_each_fault_that_is_named_exists():
    names = list(gpu_steps.steps(short=False))
    assert (names[0], sum(name.startswith("healthy") for name in names)) == ("core tests", 6)
    named = {*gpu_steps.IN_16_BITS, *gpu_steps.IN_FLOAT32, gpu_steps.UNDER_LOAD}
    assert named <= {fault.name for fault in (*FAULTS, *BLOCK_FAULTS, *LOAD_FAULTS)}


def test_a_match_that_fits_nothing_is_told_the_steps():
    result = CliRunner().invoke(gpu_check.main, ["--short", "--match", "nothing"])
    assert (result.exit_code, "text survey" in result.output) == (2, True)
