"""How our tests read in pytest's output: their ids, and a failure that is printed once."""

from __future__ import annotations

import json
import re
from typing import Any

import pytest

SWEPT = "size_factors"


def sweep_id(value: object) -> str | None:
    """`0.25-0.5-1` for a list of size factors, and None for anything else."""
    if not isinstance(value, list | tuple) or not all(type(factor) in (int, float) for factor in value):
        return None
    return "-".join(f"{factor:g}" for factor in value) or "no-image"


def numbered_ids(item: pytest.Item, test: str) -> list[str]:
    """What the test's id may have been when it read `size_factors3`. Older baselines are named so."""
    value = getattr(getattr(item, "callspec", None), "params", {}).get(SWEPT)
    if (readable := sweep_id(value)) is None:
        return []
    numbers = [
        number
        for mark in item.iter_markers("parametrize")
        for number, row in enumerate(mark.args[1] if len(mark.args) > 1 else mark.kwargs["argvalues"])
        if row is value or (isinstance(row, list | tuple) and _holds(getattr(row, "values", row), value))
    ]
    places = re.finditer(rf"(?<=[\[-])(?={re.escape(readable)}[\]-])", test)
    return [
        f"{test[: place.start()]}{SWEPT}{number}{test[place.start() + len(readable) :]}"
        for place in places
        for number in numbers
    ]


def _holds(row: Any, value: object) -> bool:
    return any(cell is value for cell in row)


def shorten_crash_line(report: Any, config: pytest.Config) -> None:
    """In CI and under -vv, the short summary repeats a failure's whole message. Leave it the first line."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None or config.getoption("tbstyle", "auto") in ("no", "line"):
        return  # No traceback has shown the rest.
    first = crash.message.partition("\n")[0]
    if any(first.endswith(json.loads(entry)["headline"]) for entry in report.parity_results):
        crash.message = first
