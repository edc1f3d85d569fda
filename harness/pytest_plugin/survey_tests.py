"""The survey as tests, one for each model type. `pytest -m survey` collects this file wherever it is run."""

from __future__ import annotations

import warnings

import pytest

from harness.known.survey import Row
from harness.pytest_plugin.fixture import Parity
from harness.pytest_plugin.hooks import OPTIONS
from harness.report.survey import as_text, verdict_of
from harness.survey.catalogue import catalogue
from harness.survey.command import mark
from harness.survey.run import survey_type


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    rows = [row for row in catalogue((), None, metafunc.config.stash[OPTIONS]) if row.status != "left out"]
    # Shards and workers are given out by `model`.
    names = [row.model_type for row in rows]
    metafunc.parametrize(("model", "listed"), list(zip(names, rows, strict=True)), ids=names)


@pytest.mark.survey
def test_survey(parity: Parity, pytestconfig: pytest.Config, model: str, listed: Row) -> None:
    known, rows = pytestconfig.getoption("parity_known"), []
    for one in survey_type(listed, pytestconfig.getoption("parity_variants"), pytestconfig.stash[OPTIONS]):
        rows.append(mark(one.row, known))
        if one.result is not None:
            parity._add(one.result)
    text, statuses = as_text(rows, verdict_of(rows), known), {row.status for row in rows}
    if "new" in statuses:
        pytest.fail(text, pytrace=False)
    if "fixed" in statuses:
        warnings.warn(f"A known difference of {model} has been fixed.\n{text}", stacklevel=1)
    if "known" in statuses:
        pytest.xfail(text)
