"""`--known` and `--parity-known`, as CI uses them."""

import json
import shutil
from pathlib import Path

import pytest
from commands import run

from benchmarks import edits

EARLIER = Path(__file__).parents[1] / "data" / "result-format-1.json"


def test_the_known_file_is_never_replaced(pytester):
    """A failing run would otherwise list its own difference for the next one."""
    known = Path(shutil.copy(EARLIER, pytester.path / "known.json"))
    code, output = run("check", "./no/such/model", "--known", known, "--json", known)
    assert (code, "--json would replace" in output) == (2, True)
    done = pytester.runpytest_subprocess(f"--parity-known={known}", "--parity-json=known.json")
    assert (done.ret, "--parity-json would replace" in done.stderr.str()) == (
        pytest.ExitCode.USAGE_ERROR,
        True,
    )
    assert known.read_bytes() == EARLIER.read_bytes()


def test_a_missing_file_is_refused_before_any_test(pytester):
    done = pytester.runpytest_subprocess("--parity-known=missing.json")
    assert (done.ret, "Cannot read missing.json" in done.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.extended
def test_a_run_accepts_what_an_earlier_one_found_and_nothing_larger(pytester, llama, broken):
    other = broken(llama, edits.scale_weight("model.norm.weight", 1.01))
    options = f"candidate='hf', candidate_model={str(other)!r}, prompts='Hello there', max_tokens=16"
    pytester.makepyfile(f"def test_it(parity): parity.check({llama!r}, {options})")
    pytester.runpytest_subprocess("--parity-json=first.json").assert_outcomes(failed=1)
    again = pytester.runpytest_subprocess("--parity-known=first.json", "--parity-json=second.json")
    again.assert_outcomes(passed=1)
    again.stdout.fnmatch_lines(["NOTHING NEW beside a known difference*", "*1 with only known differences"])
    assert json.loads((pytester.path / "second.json").read_text())["nothing_new"]
    edits.scale_weight("model.norm.weight", 1.01)(other)
    pytester.runpytest_subprocess("--parity-known=first.json").assert_outcomes(failed=1)
