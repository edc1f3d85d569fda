"""What the `parity` fixture gives."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import EngineError, InputError
from harness.core.options import Options, overridden
from harness.core.result import Remark, Result
from harness.core.secrets import hide
from harness.engines.registry import find_engine
from harness.pytest_plugin.baselines import baseline_path, find_baseline, is_baseline_folder
from harness.pytest_plugin.placement import plain_id
from harness.report.saving import check_outputs
from harness.report.subject import outcome
from harness.report.terminal import ReadableResult, headline
from harness.report.wording import sentence
from harness.running.accept import read_listing
from harness.running.check import Interrupted, run_check
from harness.running.record import record
from harness.runtime.scratch import scratch_folder


class Parity:
    def __init__(self, item: pytest.Item, command_line: Mapping[str, Any], results: list[str]) -> None:
        self._item, self._command_line, self._results = item, command_line, results
        self._checks = 0

    def check(self, model: str | Path, **options: Any) -> Result:
        """As `harness.check`, but raises unless the check passes. `--parity-...` options win."""
        __tracebackhide__ = True
        self._checks += 1
        try:
            asked = Options(str(model), **overridden(options, self._command_line))
            if asked.rollouts and "known" not in options:  # --parity-known is for the run's other checks.
                asked = replace(asked, known=None)
            if "repro" in self._command_line:  # Each check of the run gets a script of its own.
                path = Path(self._command_line["repro"])
                own = re.sub(r"\W+", "_", baseline_path("", self._item, self._checks).stem)
                asked = replace(asked, repro=path.with_stem(f"{path.stem}_{own}"))
            result = run_check(self._with_baseline(asked))
        except Interrupted as interrupted:
            self._keep(interrupted.result)
            raise
        except BaseException as error:
            self._keep(ReadableResult(hide(str(model)), errors=[f"{type(error).__name__}: {error}"]))
            if isinstance(error, InputError):  # pytest shows each frame's arguments, secrets included.
                raise error.with_traceback(None) from None
            raise
        is_recorded = self._item.config.getoption("parity_record") and not asked.rollouts
        self._keep(result, _baseline_note(result) if is_recorded else None)
        if result:
            return result
        raise (AssertionError if result.verdict == "different" else EngineError)(str(result))

    def _with_baseline(self, options: Options) -> Options:
        __tracebackhide__ = True
        _refuse_watch(options)
        if options.rollouts:
            return options  # They are a record already.
        if folder := self._item.config.getoption("parity_record"):
            # The fresh recording is then checked against, so the test still compares something.
            path = baseline_path(folder, self._item, self._checks)
            record(options, path)
            return replace(options, reference=path)
        if not is_baseline_folder(options.reference):
            return options
        return replace(options, reference=find_baseline(options.reference, self._item, self._checks))

    def _add(self, result: Result) -> None:
        """For a check that was run in another way, as the survey's are."""
        self._checks += 1
        self._keep(result)

    def _keep(self, result: Result, caveat: str | None = None) -> None:
        """`caveat` goes into its notes, and into the run's summary."""
        result.notes[:0] = [caveat] if caveat else []
        config, suffix = self._item.config, "" if self._checks == 1 else f"_{self._checks}"
        in_full = config.getoption("parity_json") or config.getoption("parity_html")
        entry = {
            "test": plain_id(self._item.nodeid),
            "headline": headline(result),
            "text": str(result),
            "verdict": result.verdict,
            "outcome": outcome(result),
            "caveat": caveat,
            "result": result.to_json() if in_full else None,
        }
        self._results.append(json.dumps(entry))
        figures: dict[str, Any] = {"model": result.model, "verdict": result.verdict, "stage": result.stage}
        if result.figures and result.allowance:
            figures |= vars(result.figures)
            figures |= {"mean_allowed": result.allowance.mean, "worst_allowed": result.allowance.worst}
        self._item.user_properties += [
            (f"parity_{name}{suffix}", value) for name, value in figures.items() if value is not None
        ]


def _baseline_note(result: Result) -> str | None:
    if not result.candidate:
        return None
    other = "vLLM" if result.candidate.engine == "transformers" else "Transformers"
    return sentence(Remark("new_baseline", {"recorded": result.candidate.label, "other": other}))


def _refuse_watch(options: Options) -> None:
    if options.watch:
        raise InputError(
            "A test that watches would never end. Use `vllm-parity check MODEL --watch`, or have a watcher "
            "run pytest with --parity-keep-warm."
        )


def validate(options: Mapping[str, Any], files: Mapping[str, str | None]) -> None:
    """Find bad `--parity-...` options before any test runs."""
    _refuse_watch(asked := Options("", **options))
    read_listing(asked.known)
    for side in ("reference", "candidate"):
        if side in options and not (side == "reference" and is_baseline_folder(options[side])):
            find_engine(options[side], scratch_folder())
    check_outputs({name: Path(path) for name, path in files.items() if path}, asked.files, "--parity-")
