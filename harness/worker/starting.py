"""Imports an engine, and takes from its start some costs of Python's own that change no result."""

from __future__ import annotations

import gc
import importlib
import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

LIST_PACKAGES = """\
import importlib.metadata, json, sys
sys.path[:] = sys.argv[1:]
print(json.dumps(importlib.metadata.packages_distributions()))
"""


def import_engine(module: str) -> Any:
    """An import makes a million objects that never die. The collector would take seconds to go over them."""
    gc.disable()
    try:
        with nullcontext() if module in sys.modules else packages_listed_aside():
            backend = importlib.import_module(module)
            backend.preload()
        return backend
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@contextmanager
def packages_listed_aside() -> Iterator[None]:
    """Transformers lists all installed packages as it is imported. Another core does that while torch is."""
    here = getattr(importlib.metadata, "packages_distributions", None)
    if here is None:
        yield
        return
    path = list(sys.path)
    command = [sys.executable, "-I", "-S", "-c", LIST_PACKAGES, *path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as aside:

        def listed() -> Any:
            importlib.metadata.packages_distributions = here
            answer = None if aside.returncode is not None or sys.path != path else aside.communicate()[0]
            return json.loads(answer) if answer and aside.returncode == 0 else here()

        importlib.metadata.packages_distributions = listed
        try:
            yield
        finally:
            importlib.metadata.packages_distributions = here
            aside.kill()
