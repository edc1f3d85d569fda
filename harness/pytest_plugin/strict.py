"""`--parity-strict`: gives each test the verdict on what its runners generated."""

from __future__ import annotations

import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from harness.core.errors import EngineError
from harness.pytest_plugin.fixture import Parity
from harness.pytest_plugin.placement import plain_id
from harness.runtime.scratch import scratch_folder
from harness.vllm_compat.pytest_run import STRICT_VARIABLE, collect
from harness.vllm_compat.strict import check_waiting


class Strict:
    def __init__(self, patch: pytest.MonkeyPatch, results: pytest.StashKey[list[str]]) -> None:
        patch.setenv(STRICT_VARIABLE, tempfile.mkdtemp(dir=scratch_folder()))
        self._results = results
        self._unchecked: dict[str, None] = {}
        self._checks = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield from self._judged(item)
        if "vllm_runner" in getattr(item, "fixturenames", ()) and not (self._checks or self._unchecked):
            self._unchecked["this test, in which no runner of ours was seen to generate"] = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield from self._judged(item)

    def _judged(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception):
            self._settle(item)  # The test's own outcome stands, and its checks are still reported.
            raise
        if failure := self._settle(item):
            raise failure

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        report.parity_strict_checks, self._checks = self._checks, 0
        report.parity_unchecked = [{"test": plain_id(item.nodeid), "what": what} for what in self._unchecked]
        self._unchecked.clear()
        return report

    def _settle(self, item: pytest.Item) -> Exception | None:
        """Keep the outcomes, and give the error that the test has earned."""
        check_waiting()
        outcomes, parity = collect(), Parity(item, {}, item.stash.setdefault(self._results, []))
        self._unchecked |= dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, str))
        results = [outcome for outcome in outcomes if not isinstance(outcome, str)]
        for result in results:
            parity._add(result)
        self._checks += len(results)
        failed = [result for result in results if not result]
        if not failed:
            return None
        kind = AssertionError if any(result.verdict == "different" for result in failed) else EngineError
        return kind("\n\n".join(f"--parity-strict: {result}" for result in failed))
