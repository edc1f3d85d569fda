"""The NVIDIA GPUs that this process may use, asked of nvidia-smi so that nothing heavy is imported.

The set-up script runs this file before any package is installed, so it imports only the standard library.
"""

from __future__ import annotations

import os
import subprocess
from typing import NamedTuple

_QUERY = [
    "nvidia-smi",
    "--query-gpu=index,uuid,memory.free,memory.total,name",
    "--format=csv,noheader,nounits",
]


class Gpu(NamedTuple):
    number: str
    uuid: str
    free: int
    total: int
    name: str


def has_nvidia_gpu() -> bool:
    """Whether CUDA would see a device."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        return bool(_all_gpus())
    return bool(visible_gpus())


def gpu_memory() -> list[tuple[int, int]]:
    """Free and total bytes of each visible GPU. A MIG slice has no entry: nvidia-smi's query omits them."""
    return [(gpu.free, gpu.total) for gpu in visible_gpus()]


def total_memory() -> int:
    """The bytes of all visible GPUs, or else of the RAM."""
    return sum(gpu.total for gpu in visible_gpus()) or _bytes("", "SC_PHYS_PAGES")


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, in its order."""
    gpus = _all_gpus()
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


def _all_gpus() -> list[Gpu]:
    try:
        output = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",", 4)] for line in output.splitlines()]
    return [
        Gpu(number, uuid, _bytes(free, "SC_AVPHYS_PAGES"), _bytes(total, "SC_PHYS_PAGES"), name)
        for number, uuid, free, total, name in (row for row in rows if len(row) == 5)
    ]


def _bytes(mebibytes: str, host_pages: str) -> int:
    if mebibytes.isdigit():
        return int(mebibytes) << 20
    # A GPU that shares the host's memory reports "[N/A]".
    return os.sysconf(host_pages) * os.sysconf("SC_PAGE_SIZE")
