"""One summary and one report for a whole pytest run, made in the process that sees every test's report."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import pytest

from harness.core.system.signals import end_as_ctrl_c, undisturbed

WORST_FIRST = ("error", "different", "equivalent")
PASSES = ("nothing new", "equivalent")
JOB_SUMMARY_CHARACTERS = 200_000
NOTHING_CHECKED = (
    "--parity-strict checked nothing, so the run fails. It checks what harness.VllmRunner generates "
    "greedily. If a conftest has a runner of its own, end it with: from harness import HfRunner, VllmRunner"
)


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._files = {name: config.getoption(f"parity_{name}") for name in ("json", "html")}
        self._entries: list[dict[str, Any]] = []
        self._lines: list[str] = []
        self._is_strict = config.getoption("parity_strict") and not config.getoption("collectonly")
        self._unchecked: list[dict[str, str]] = []
        self._strict_checks = 0

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Treated as Ctrl-C, a cancelled job or a closed terminal leaves time to save the results."""
        if any(self._files.values()):
            session.config.add_cleanup(end_as_ctrl_c().close)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._entries += map(json.loads, getattr(report, "parity_results", ()))
        self._unchecked += getattr(report, "parity_unchecked", ())
        self._strict_checks += getattr(report, "parity_strict_checks", 0)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Workers finish in any order, and the files must not depend on it.
        self._entries.sort(key=lambda entry: entry["test"])
        self._unchecked.sort(key=lambda entry: entry["test"])
        self._lines += [f"Not checked: {entry['what']} ({entry['test']})" for entry in self._unchecked]
        self._lines += dict.fromkeys(filter(None, (entry["caveat"] for entry in self._entries)))
        if self._is_strict and not self._strict_checks:
            self._lines.append(NOTHING_CHECKED)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        try:
            with undisturbed():
                self._write_files(passed=session.exitstatus == pytest.ExitCode.OK)
            if self._entries and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
                self._write_job_summary(Path(path))
        except OSError as error:
            self._lines.append(f"The results could not be saved: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._entries and not self._lines:
            return
        from harness.report.terminal import printable

        terminalreporter.section("vllm-parity")
        headlines = [f"{entry['headline']} ({entry['test']})" for entry in self._entries]
        for line in [*headlines, self._counts(), *self._lines]:
            terminalreporter.line(printable(line))

    def _counts(self) -> str:
        outcomes = [entry["outcome"] for entry in self._entries]
        counts = [f"{outcomes.count(verdict)} {verdict}" for verdict in reversed(WORST_FIRST)]
        known = outcomes.count("nothing new")
        return ", ".join(counts + [f"{known} with only known differences"] * bool(known))

    def _write_files(self, passed: bool) -> None:
        if not any(self._files.values()):
            return
        from harness.core.result import FORMAT, STAGES
        from harness.core.system.files import write_atomic
        from harness.report.saving import save_html
        from harness.report.stored import read_result

        results = [{**entry["result"], "test": entry["test"]} for entry in self._entries]
        if path := self._files["json"]:
            verdict = min((result["verdict"] for result in results), key=WORST_FIRST.index, default="error")
            if verdict == "equivalent" and not passed:
                verdict = "error"  # A test failed outside a check, or the run was cut short.
            stage = min(filter(None, (result["stage"] for result in results)), key=STAGES.index, default=None)
            cases = [
                {"test": result["test"], **{key: case[key] for key in ("name", "verdict", "stage")}}
                for result in results
                for case in result["cases"]
            ]
            run = {"format": FORMAT, "verdict": verdict, "stage": stage, "cases": cases, "results": results}
            outcomes = {entry["outcome"] for entry in self._entries} - {"equivalent"}
            run["nothing_new"] = passed and outcomes == {"nothing new"}
            run |= {"unchecked": self._unchecked} if self._is_strict else {}
            write_atomic(Path(path), json.dumps(run).encode())
            self._lines.append(f"JSON: {path}")
        if path := self._files["html"]:
            save_html([read_result(result) for result in results], Path(path))
            self._lines.append(f"Report: {path}")

    def _write_job_summary(self, path: Path) -> None:
        from harness.report.markdown import fenced

        entries = sorted(
            self._entries, key=lambda e: (e["outcome"] in PASSES, WORST_FIRST.index(e["verdict"]))
        )
        body = "\n\n".join(f"{entry['test']}\n{entry['text']}" for entry in entries)[:JOB_SUMMARY_CHARACTERS]
        body += "".join(f"\n\n{line}" for line in self._lines[:100] if line.startswith("Not checked"))
        with path.open("a", encoding="utf-8") as file:
            file.write(f"## vllm-parity: {self._counts()}\n\n{fenced(body)}\n")
