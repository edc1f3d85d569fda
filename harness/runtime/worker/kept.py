"""Calls one function under a keeper. `harness.runtime.kept` is the other side."""

from __future__ import annotations

import json
import os
import pkgutil
import sys

from harness.runtime.worker.launcher import keep


def main() -> None:
    function, lifeline = sys.argv[1:]
    arguments = json.load(sys.stdin)
    keep(int(lifeline), lambda: pkgutil.resolve_name(function)(**arguments), os.open(os.devnull, os.O_RDONLY))
