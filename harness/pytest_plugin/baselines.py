"""Which file in a folder of baselines belongs to a test's check."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import InputError
from harness.core.system.files import digest
from harness.engines.registry import engine_named
from harness.pytest_plugin.placement import SWEPT, parameters_of, plain_id, sweep_id


def is_baseline_folder(reference: Any) -> bool:
    """What is neither an engine nor a file may be a folder that nothing has been recorded into yet."""
    if not isinstance(reference, str | Path) or Path(reference).is_file():
        return False
    return isinstance(reference, Path) or engine_named(reference) is None


def baseline_path(folder: str | Path, item: pytest.Item, check: int) -> Path:
    """Where it is recorded. `check` counts the test's checks from 1."""
    return Path(folder, _filename(plain_id(item.nodeid), check))


def find_baseline(folder: str | Path, item: pytest.Item, check: int) -> Path:
    """Under its present name, or else under the one that an earlier release gave it."""
    __tracebackhide__ = True
    path = baseline_path(folder, item, check)
    former = (Path(folder, _filename(test, check)) for test in _numbered_ids(item))
    if found := next(filter(Path.is_file, (path, *former)), None):
        return found
    raise InputError(f"There is no baseline {path}. Record it with --parity-record={folder}")


def _filename(test: str, check: int) -> str:
    readable = re.sub(r"[^\w.-]+", "_", test.rpartition("/")[2], flags=re.ASCII)[:120]
    return f"{readable}-{digest(f'{test} {check}'.encode())[:8]}.parity"


def _numbered_ids(item: pytest.Item) -> list[str]:
    """What the test's id may have been in releases that wrote `size_factors3` for `0.25-0.5-1`."""
    value = parameters_of(item).get(SWEPT)
    if (readable := sweep_id(value)) is None:
        return []
    numbers = [
        number
        for mark in item.iter_markers("parametrize")
        for number, row in enumerate(mark.args[1] if len(mark.args) > 1 else mark.kwargs["argvalues"])
        if row is value or (isinstance(row, list | tuple) and _holds(getattr(row, "values", row), value))
    ]
    test = plain_id(item.nodeid)
    places = re.finditer(rf"(?<=[\[-])(?={re.escape(readable)}[\]-])", test)
    return [
        f"{test[: place.start()]}{SWEPT}{number}{test[place.start() + len(readable) :]}"
        for place in places
        for number in numbers
    ]


def _holds(row: Any, value: object) -> bool:
    return any(cell is value for cell in row)
