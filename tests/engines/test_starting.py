"""The list of packages that is made beside an engine's import is the one that Python would give."""

import importlib.metadata

import psutil
import pytest

from harness.worker.starting import packages_listed_aside


def test_the_list_comes_from_the_other_process(monkeypatch):
    expected = importlib.metadata.packages_distributions()
    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: pytest.fail("listed here"))
    with packages_listed_aside():
        assert importlib.metadata.packages_distributions() == expected


def test_a_folder_that_an_import_adds_to_the_path_is_listed(tmp_path, monkeypatch):
    (tmp_path / "late-1.dist-info").mkdir()
    (tmp_path / "late-1.dist-info" / "METADATA").write_text("Name: late\n")
    (tmp_path / "late-1.dist-info" / "top_level.txt").write_text("latecomer\n")
    with packages_listed_aside():
        monkeypatch.syspath_prepend(tmp_path)
        assert importlib.metadata.packages_distributions()["latecomer"] == ["late"]


def test_nothing_is_left_if_nobody_asks():
    function, children = importlib.metadata.packages_distributions, set(psutil.Process().children())
    with packages_listed_aside():
        pass
    assert importlib.metadata.packages_distributions is function
    assert set(psutil.Process().children()) <= children
