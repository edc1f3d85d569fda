"""Which releases go the way of 0.8.5, with a made-up `vllm`. The tests of Florence-2 run the real one."""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness

WORKER = Path(harness.__file__).parent / "engines" / "vllm" / "worker"


@pytest.fixture
def old(monkeypatch):
    """Gives the module as it is under a vLLM that has nothing but a version."""

    def load(*version):
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version_tuple__=version))
        return SimpleNamespace(**runpy.run_path(str(WORKER / "old.py")))

    return load


@pytest.mark.parametrize(
    ("version", "in_use", "is_0_8"),
    [
        ((0, 8, 5, "post2"), True, True),
        ((0, 15, 1), True, False),
        ((0, 16, 0), False, False),
        ((0, 36, 0), False, False),
        ((0, 80, 0), False, False),
        ((1, 8, 0), False, False),
        ((0, 1, "dev9", "g1234567"), False, False),
        ((0, 0, "dev"), False, False),
    ],
)
def test_the_version_alone_decides(old, version, in_use, is_0_8):
    module = old(*version)
    assert (in_use, is_0_8) == (module.IN_USE, module.IS_0_8)


def test_an_old_release_gets_only_the_arguments_that_it_knows(old, monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_CPU_OMP_THREADS_BIND": "nobind"})
    wanted = {"skip_mm_profiling": True, "kv_cache_memory_bytes": 5, "gpu_memory_utilization": 0.1}
    known = {"swap_space", "gpu_memory_utilization"}
    given = old(0, 8, 5).default_arguments(wanted, known, (1 << 30) + 1, 0.1)
    assert given == {"swap_space": 0, "gpu_memory_utilization": 0.3}
    assert os.environ == {"VLLM_CPU_OMP_THREADS_BIND": "all", "VLLM_CPU_KVCACHE_SPACE": "2"}
