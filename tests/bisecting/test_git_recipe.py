"""The manual's line for `git bisect run`, as it is written, with the real git."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness.cli.output import BAD_INPUT, COULD_NOT_RUN, INTERRUPTED

MANUAL = Path(__file__).parents[2] / "docs" / "deployments.md"


@pytest.fixture
def bisect(tmp_path):
    """There is a commit for each exit code, with which its `vllm-parity` ends."""
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "LC_ALL": "C"}

    def shell(line):
        return subprocess.run(line, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)

    def run(*codes):
        shell("git init && git config user.name test && git config user.email test@example.com")
        for number, code in enumerate(codes):
            (tmp_path / "vllm-parity").write_text(f"#!/bin/sh\nexit {code}  # {number}\n")
            shell(f"chmod +x vllm-parity && git add vllm-parity && git commit -m 'change {number}'")
        [recipe] = re.findall(r"^git bisect run .*", MANUAL.read_text(), re.MULTILINE)
        output = shell(f"git bisect start HEAD HEAD~{len(codes) - 1} && {recipe}").stdout
        return "is the first bad commit" in output, shell("git log -1 --format=%s bisect/bad").stdout.strip()

    return run


def test_bad_input_and_no_verdict_are_skipped_and_not_taken_for_bad(bisect):
    assert bisect(0, 0, COULD_NOT_RUN, BAD_INPUT, COULD_NOT_RUN, 137, 0, 1, 1) == (True, "change 7")


@pytest.mark.parametrize("code", [BAD_INPUT, COULD_NOT_RUN])
def test_they_are_not_taken_for_good_either(bisect, code):
    assert bisect(0, code, 1) == (False, "change 2")


def test_ctrl_c_ends_the_search(bisect):
    assert bisect(0, 0, 0, INTERRUPTED, 0, 1, 1) == (False, "change 6")
