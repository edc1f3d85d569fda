"""Writes results to files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.core.errors import InputError
from harness.core.result import Result
from harness.core.serial import plain
from harness.core.system.files import atomic_file, write_atomic


def check_writable(path: Path, option: str, spared: Sequence[object] = ()) -> None:
    """Find out before a long run that its output has nowhere to go, or would replace a `spared` file."""
    if path.resolve() in (Path(one).expanduser().resolve() for one in spared if isinstance(one, str | Path)):
        raise InputError(f"{option} would replace {path}, which this command also uses. Name another file.")
    existing = next(folder for folder in path.resolve().parents if folder.exists())
    if (path.exists() and not path.is_file()) or not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{path} cannot be written. Give {option} a file in a folder that you can write to.")


def check_outputs(outputs: Mapping[str, Path], spared: Sequence[object], prefix: str = "--") -> None:
    """`outputs` has a command's files by their kind, `json` or `html`. Neither may replace the other."""
    for kind, path in outputs.items():
        check_writable(path, prefix + kind, spared)
        spared = [*spared, path]


def retire(path: Path, known: str | None = None) -> None:
    """Replace an earlier run's result by one with no verdict, so that it is never taken for this run's."""
    if path.resolve() == Path(known or "").expanduser().resolve():
        return
    with suppress(OSError, ValueError):
        if not path.is_file():
            return
        with path.open("rb") as file:
            start = file.read(2000)
        unfinished = Result("", errors=["The run that was to write this file did not get that far."])
        if re.match(rb'\{"format": \d+, "(model|verdict)": ', start):
            save_json(unfinished, path)
        elif start.startswith(b"<!doctype html>") and b" vllm-parity</title>" in start:
            save_html([unfinished], path)


def save_unfinished(path: Path, kind: str) -> None:
    """For a run that was interrupted before it had a result. A file that is there has been retired."""
    unfinished = Result("", errors=["The run was interrupted before it had checked anything."])
    with suppress(OSError):
        if not path.exists():
            save(unfinished, path, kind)


def save(result: Result, path: Path, kind: str) -> None:
    if kind == "json":
        save_json(result, path)
    else:
        save_html([result], path)


def save_json(result: Result, path: Path) -> None:
    """Case by case, since all of them at once as Python objects would take many times their arrays' size."""
    head = replace(result, cases=[]).to_json()
    del head["cases"]
    with atomic_file(path) as file:
        file.write(json.dumps(head, allow_nan=False)[:-1].encode() + b', "cases": [')
        for number, case in enumerate(result.cases):
            file.write((b",\n" if number else b"\n") + json.dumps(plain(case), allow_nan=False).encode())
        file.write(b"\n]}\n")


def save_html(results: Sequence[Result], path: Path) -> None:
    from harness.report.html import render_html

    write_atomic(path, render_html(results).encode(errors="replace"))
