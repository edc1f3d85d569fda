"""The shortcut in a worker's deep copies gives what the long way does."""

import copy

import pytest

from harness.worker.starting import LONG, copy_tables_quickly

WORDS = [str(number) for number in range(LONG + 1)]


@pytest.fixture(autouse=True)
def _shortcut():
    with pytest.MonkeyPatch.context() as patch:
        for kind in (list, dict):
            patch.setitem(copy._deepcopy_dispatch, kind, copy._deepcopy_dispatch[kind])
        copy_tables_quickly()
        yield


@pytest.mark.parametrize("table", [WORDS, dict.fromkeys(WORDS, 1), [(word, word) for word in WORDS]])
def test_a_table_is_copied_once_however_often_it_is_held(table):
    one, other = copy.deepcopy([table, table])
    assert one == table
    assert one is other is not table


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: [*WORDS, inner],
        lambda inner: {**dict.fromkeys(WORDS, 1), "last": inner},
        lambda inner: [*zip(WORDS, WORDS, strict=True), ("last", inner)],
    ],
)
def test_what_is_mutable_inside_a_table_is_copied_too(around):
    inner = []
    copied = copy.deepcopy(around(inner))
    inner.append("changed")
    assert copied == around([])
