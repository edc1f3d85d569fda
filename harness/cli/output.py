"""What a command prints, and the code that it exits with."""

from __future__ import annotations

import sys

import click

BAD_INPUT, COULD_NOT_RUN, INTERRUPTED = 2, 3, 130
EXIT_CODES = {
    0: "The sides are equivalent, or differ only as `--known` lists. For other commands, success.",
    1: "The sides differ. Nothing else gives this code.",
    BAD_INPUT: "Bad input. The error names the cause and the remedy.",
    COULD_NOT_RUN: "There is no verdict: an engine failed, or the run proved too little to earn a pass.",
    INTERRUPTED: "It was interrupted. `--json` and `--html` keep what had finished.",
}


def show(text: str, err: bool = False) -> None:
    from harness.report.terminal import printable

    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=err)
