"""Shards under -n, where xdist before 3.9 gives each grouped test a new node id during collection."""

TESTS = """
import pytest

@pytest.mark.parametrize("repeat", range(3))
@pytest.mark.parametrize("model", ["org/a", "org/b", "org/c"])
def test_it(parity, model, repeat):
    pass
"""
# As pytest 8 and xdist 3.8 do it, whichever versions are installed.
RENAMING = """
import pytest

pytest.Item.__hash__ = lambda item: hash((item.name, getattr(item, "group", "")))

def pytest_collection_modifyitems(items):
    for item in items:
        item.group = "renamed"
"""


def test_a_shard_keeps_its_models_when_tests_are_renamed_during_collection(pytester):
    pytester.makepyfile(TESTS)
    pytester.makeconftest(RENAMING)
    for shard, models in (("1/2", "ac"), ("2/2", "b")):
        result = pytester.runpytest_subprocess(f"--parity-shard={shard}", "-v")
        ran = [line.partition("[org/")[2][0] for line in result.outlines if "PASSED" in line]
        assert "".join(ran) == "".join(3 * model for model in models)
