"""For tests that make up the machine's GPUs."""

import sys
from functools import cache

from harness.runtime import devices


def without_nvml(monkeypatch):
    """Until the test ends, what was probed is forgotten, and the nvidia-smi on PATH answers."""
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(devices, "_probe", cache(devices._probe.__wrapped__))
