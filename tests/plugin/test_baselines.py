"""Finding a test's baseline, also under the name that an earlier release gave it."""

from types import SimpleNamespace

import pytest

from harness import InputError
from harness.pytest_plugin.baselines import baseline_path, find_baseline

SWEEP = [[1.0], [0.25, 0.5]]
FORMER_NAME = "test_it.py_test_it_size_factors1-m_-8d0ff779.parity"
"""That of the first check of tests/test_it.py::test_it[size_factors1-m]."""


def item(number, readable):
    return SimpleNamespace(
        nodeid=f"tests/test_it.py::test_it[{readable}-m]@parity-m",
        callspec=SimpleNamespace(params={"size_factors": SWEEP[number]}),
        iter_markers=lambda _: [pytest.mark.parametrize("size_factors", SWEEP).mark],
    )


def test_a_baseline_under_a_numbered_id_is_found_until_it_is_recorded_again(tmp_path):
    test = item(1, "0.25-0.5")
    (tmp_path / FORMER_NAME).touch()
    assert find_baseline(tmp_path, test, 1) == tmp_path / FORMER_NAME
    (fresh := baseline_path(tmp_path, test, 1)).touch()
    assert find_baseline(tmp_path, test, 1) == fresh != tmp_path / FORMER_NAME


@pytest.mark.parametrize(("test", "check"), [(item(0, "1"), 1), (item(1, "0.25-0.5"), 2)])
def test_it_does_not_stand_for_other_factors_or_another_check(tmp_path, test, check):
    (tmp_path / FORMER_NAME).touch()
    with pytest.raises(InputError, match="--parity-record") as raised:
        find_baseline(tmp_path, test, check)
    assert str(baseline_path(tmp_path, test, check)) in str(raised.value)
