"""Keeps the evidence of the detection benchmark's runs, so that another rule can be tried with no engine."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
from harness.core.evidence import Evidence
from harness.core.options import Options
from harness.core.result import Result
from harness.report.worded import result_of
from harness.running.check import run_check


@dataclass(frozen=True)
class Store:
    folder: Path | None = None
    rejudges: bool = False

    def result(self, name: str, check: Callable[..., Result]) -> Result:
        """`check` takes `run`, the function to call in place of `harness.check`."""
        if self.folder is None:
            return check(run=harness.check)
        path = self.folder / (re.sub(r"[^\w.]+", "-", name) + ".json.gz")
        if self.rejudges:
            if not path.is_file():
                sys.exit(
                    f"There is no {path}. Run with --save {self.folder} and the same other options first."
                )
            return result_of(Evidence.load(path))

        def run(model: str, **options: Any) -> Result:
            return run_check(Options(model, **options), keep=lambda evidence: evidence.save(path))

        return check(run=run)
