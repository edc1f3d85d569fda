"""What the runners know of the pytest run that is under way. Every run imports this, so keep it light.

A test may run in a child process, as many of vLLM's do. So `--parity-strict` is an environment variable that
names a folder, and a runner leaves each outcome there as a file.
"""

from __future__ import annotations

import os
import pickle
import time
from pathlib import Path
from typing import Any

STRICT_VARIABLE = "VLLM_PARITY_STRICT"

pytest_options: dict[str, Any] = {}
"""The `--parity-...` options. They win over a test's own arguments."""


def is_strict() -> bool:
    return bool(os.environ.get(STRICT_VARIABLE))


def leave(outcome: Any) -> Path:
    """`outcome` is a check's result, or a sentence on what was not checked."""
    from harness.core.system.files import write_atomic

    path = Path(os.environ[STRICT_VARIABLE], f"{time.time_ns()}-{os.getpid()}.outcome")
    write_atomic(path, pickle.dumps(outcome))
    return path


def collect() -> list[Any]:
    """The outcomes that have been left since the last call, oldest first."""
    outcomes = []
    for path in sorted(Path(os.environ[STRICT_VARIABLE]).glob("*.outcome")):
        outcomes.append(pickle.loads(path.read_bytes()))
        path.unlink()
    return outcomes
