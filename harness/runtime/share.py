"""How several checking processes on one machine share its GPUs and cores."""

from __future__ import annotations

import os

from harness.runtime.devices import visible_gpus


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def take_share(place: int, count: int) -> None:
    """Keep this process, and the engines that it starts, to its own GPUs and its share of the cores."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [gpu.number for gpu in visible_gpus()]
    if gpus and count > 1:
        if not visible:
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As nvidia-smi numbers them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share_of(gpus, place, count))


def share_of(gpus: list[str], place: int, count: int) -> list[str]:
    """Neighbouring GPUs, which tend to have the fastest links. With too few, processes double up."""
    each = len(gpus) // count
    return gpus[place * each : (place + 1) * each] or [gpus[place % len(gpus)]]
