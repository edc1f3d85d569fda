"""The NVIDIA GPUs that this process may use. Which there are is asked once, and their free memory each time.

nvidia-ml-py answers where it is installed, and nvidia-smi elsewhere. The set-up script imports this module
before any package is installed, so it needs only the standard library.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from harness.core.errors import EngineError

_QUERY = [
    "nvidia-smi",
    "--query-gpu=index,uuid,memory.free,memory.total,name",
    "--format=csv,noheader,nounits",
]
_NO_GPU = (6, 9, 12)
"""nvidia-smi's exit codes for no device, no driver that is loaded, and no driver that is installed."""


class Gpu(NamedTuple):
    number: str
    uuid: str
    total: int
    name: str


_Reading = tuple[str, int, int, str]
"""A GPU's UUID, its free and total bytes, and its name."""


def has_nvidia_gpu() -> bool:
    """Whether CUDA would see a device."""
    is_slice = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    return bool(all_gpus() if is_slice else visible_gpus())


def gpu_memory() -> list[tuple[int, int]]:
    """Free and total bytes of each visible GPU. A MIG slice has no entry."""
    if not (gpus := visible_gpus()):
        return []
    now = {uuid: (free, total) for uuid, free, total, _ in _read()}
    if lost := [gpu.number for gpu in gpus if gpu.uuid not in now]:
        raise _cannot_probe(f"GPU {lost[0]} no longer answers")
    return [now[gpu.uuid] for gpu in gpus]


def free_memory() -> int:
    """The bytes that are free on all visible GPUs, or else in the RAM."""
    import psutil

    return sum(free for free, _ in gpu_memory()) or psutil.virtual_memory().available


def total_memory() -> int:
    """The bytes of all visible GPUs, or else of the RAM."""
    return sum(gpu.total for gpu in visible_gpus()) or _ram("SC_PHYS_PAGES")


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, in its order."""
    gpus = all_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        matches = [
            g for g in gpus if entry == g.number or (entry.startswith("GPU-") and g.uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break  # CUDA ignores everything from the first entry that names no device.
        visible += matches
    return visible


def all_gpus() -> list[Gpu]:
    """Those of this machine. If CUDA_VISIBLE_DEVICES asks for none, the driver is left alone."""
    return [] if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else list(_probe())


@cache
def _probe() -> list[Gpu]:
    return [Gpu(str(number), uuid, total, name) for number, (uuid, _, total, name) in enumerate(_read())]


def _read() -> list[_Reading]:
    try:
        import pynvml
    except ImportError:
        return _ask_nvidia_smi()
    try:
        pynvml.nvmlInit()
        try:
            return _ask_nvml(pynvml)
        finally:
            pynvml.nvmlShutdown()  # A child that is forked later must not inherit the session.
    except pynvml.NVMLError_LibraryNotFound:
        return _ask_nvidia_smi()  # It may find the library where this process cannot.
    except pynvml.NVMLError_DriverNotLoaded:
        return []
    except pynvml.NVMLError as error:
        raise _cannot_probe(f"NVML said: {error}") from None


def _ask_nvml(nvml: Any) -> list[_Reading]:
    count, readings = nvml.nvmlDeviceGetCount(), []
    for index in range(count):
        try:
            device = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError_NoPermission:
            continue  # It is another user's, and CUDA gives it no number.
        free, total = _ram("SC_AVPHYS_PAGES"), _ram("SC_PHYS_PAGES")
        # A GPU that shares the host's memory tells of none, and nor does one that is cut into MIG slices.
        with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
            memory = nvml.nvmlDeviceGetMemoryInfo(device)
            free, total = memory.free, memory.total
        # Older releases of nvidia-ml-py give bytes.
        uuid, name = map(os.fsdecode, (nvml.nvmlDeviceGetUUID(device), nvml.nvmlDeviceGetName(device)))
        readings.append((uuid, free, total, name))
    if count and not readings:
        raise _cannot_probe("this user may open none of them")
    return readings


def _ask_nvidia_smi() -> list[_Reading]:
    if not shutil.which(_QUERY[0]):
        return []
    try:
        done = subprocess.run(_QUERY, capture_output=True, text=True, errors="replace", timeout=30)
    except subprocess.TimeoutExpired as error:
        raise _cannot_probe(f"nvidia-smi gave no answer in {error.timeout:g} s") from None
    except OSError as error:
        raise _cannot_probe(f"nvidia-smi cannot be run: {error}") from None
    if done.returncode in _NO_GPU:
        return []
    rows = [[cell.strip() for cell in line.split(",", 4)[1:]] for line in done.stdout.splitlines()]
    rows = [row for row in rows if len(row) == 4 and row[0].startswith("GPU-")]
    if done.returncode or not rows:
        said = " ".join(f"{done.stdout} {done.stderr}".split())[:300].rstrip(".") or "nothing"
        raise _cannot_probe(f"nvidia-smi exited with {done.returncode} and said: {said}")
    return [
        (uuid, _bytes(free, "SC_AVPHYS_PAGES"), _bytes(total, "SC_PHYS_PAGES"), name)
        for uuid, free, total, name in rows
    ]


def _bytes(mebibytes: str, host_pages: str) -> int:
    """A GPU that shares the host's memory reports "[N/A]"."""
    return int(mebibytes) << 20 if mebibytes.isdigit() else _ram(host_pages)


def _ram(pages: str) -> int:
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE")


def _cannot_probe(cause: str) -> EngineError:
    return EngineError(
        f"Cannot tell which NVIDIA GPUs this machine has ({cause}). Repair its driver, or set "
        'CUDA_VISIBLE_DEVICES="" to use the CPU.'
    )
