"""Test ids, and how often a failure is printed. The checks are stood in for, so no engine starts."""

import pytest

STAND_IN = """
import pytest
from harness.core.result import StageSummary
from harness.pytest_plugin import fixture
from harness.report.terminal import ReadableResult

@pytest.fixture(autouse=True)
def no_engines(monkeypatch):
    def run_check(options):
        if options.reference != "hf":
            return ReadableResult(options.model, "equivalent", notes=[options.reference.read_text()])
        return ReadableResult(options.model, "different", "model", notes=["one of a kind"])

    def record(options, path):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{options.model} {list(options.size_factors)}")

    monkeypatch.setattr(fixture, "run_check", run_check)
    monkeypatch.setattr(fixture, "record", record)
"""
SWEEP = """
import pytest
from harness import SIZE_FACTORS

@pytest.mark.parametrize("size_factors", SIZE_FACTORS{ids})
@pytest.mark.parametrize("model", ["1", "b"])
def test_ours(parity, model, size_factors):
    assert parity.check(model, size_factors=size_factors).notes == [f"{{model}} {{size_factors}}"]

@pytest.mark.parametrize("size_factors", [[0.5]])
def test_theirs(size_factors):
    assert size_factors
"""


def test_ids_spell_the_size_factors_but_only_in_tests_that_use_us(pytester):
    pytester.makepyfile(test_it=SWEEP.format(ids=""))
    lines = pytester.runpytest_subprocess("--collect-only", "-q").outlines
    names = {line.partition("::")[2] for line in lines}
    assert {f"test_ours[b-{name}]" for name in ("no-image", "1", "1-1-1", "0.25-0.5-1")} < names
    assert "test_theirs[size_factors0]" in names


def test_baselines_that_were_recorded_under_numbered_ids_are_found(pytester):
    pytester.makeconftest(STAND_IN)
    pytester.makepyfile(test_it=SWEEP.format(ids=', ids=[f"size_factors{n}" for n in range(4)]'))
    pytester.runpytest_subprocess("--parity-record=old").assert_outcomes(passed=9)
    pytester.makepyfile(test_it=SWEEP.format(ids=""))
    pytester.runpytest_subprocess("--parity-reference=old").assert_outcomes(passed=9)


@pytest.mark.parametrize("options", [["-vv"], ["--tb=no"]], ids=" ".join)
def test_a_failure_is_printed_once(pytester, monkeypatch, options):
    monkeypatch.setenv("CI", "true")
    pytester.makeconftest(STAND_IN)
    pytester.makepyfile("def test_it(parity): parity.check('org/model')")
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(failed=1)
    assert result.stdout.str().count("one of a kind") == 1
