"""`harness.check`: a check from Python."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.core.options import Options
from harness.core.result import Result
from harness.running.check import run_check


def check(model: str | Path = "", **options: Any) -> Result:
    """Compare two engines on `model`, a Hub name or a folder.

    The options are the command's, and docs/reference.md lists them. A difference or a failed engine is a
    verdict in the result, which is true only if it is `equivalent`. Bad input raises `InputError`.
    """
    asked = Options(str(model), **options)
    if asked.watch:
        from harness.running.watch import watch

        watch(asked, print, print)
    return run_check(asked)
