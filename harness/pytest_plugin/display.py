"""How our tests read in pytest's output: their ids, and a failure that is printed once."""

from __future__ import annotations

import json
from typing import Any

import pytest

SWEPT = "size_factors"


def sweep_id(value: object) -> str | None:
    """`0.25-0.5-1` for a list of size factors, and None for anything else."""
    if not isinstance(value, list | tuple) or not all(type(factor) in (int, float) for factor in value):
        return None
    return "-".join(f"{factor:g}" for factor in value) or "no-image"


def shorten_crash_line(report: Any, config: pytest.Config) -> None:
    """In CI and under -vv, the short summary repeats a failure's whole message. Leave it the first line."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None or config.getoption("tbstyle", "auto") in ("no", "line"):
        return  # No traceback has shown the rest.
    first = crash.message.partition("\n")[0]
    if any(first.endswith(json.loads(entry)["headline"]) for entry in report.parity_results):
        crash.message = first
