"""Whether the float32 reference fits in memory, and if not, whether it can be read a layer at a time."""

from __future__ import annotations

import math

from safetensors import safe_open

from harness.core.errors import InputError
from harness.engines.base import Side
from harness.engines.hf.engine import HfEngine
from harness.engines.local.capacity import DTYPE_BYTES, Capacity
from harness.families import Family
from harness.runtime.devices import free_memory, total_memory


def float32_fits(family: Family) -> bool:
    return _needs(family) < 0.9 * total_memory()


def must_stream(family: Family, task: str, limit: int | None, dtype: str) -> bool:
    """`limit` is the user's, for the weights in float32 and in the candidate's `dtype` together."""
    checkpoint, obstacle = family.checkpoint, _obstacle(family, task)
    if limit is None:
        return not obstacle and _needs(family) > 0.9 * free_memory()
    widths = sum(DTYPE_BYTES.get(one, 2) for one in {"float32", dtype})
    if checkpoint.weight_bytes * widths / DTYPE_BYTES[checkpoint.dtype] <= limit:
        return False
    if obstacle:
        raise InputError(
            f"The reference needs more than --reference-memory, and cannot be read a layer at a time, since "
            f"{obstacle}. Raise it, or leave it out."
        )
    if (largest := 4 * _largest_tensor(family)) > limit:
        raise InputError(
            f"One tensor of {checkpoint.name} takes {math.ceil(largest / 1e6)}MB in float32. Raise "
            "--reference-memory to that at least."
        )
    return True


def _needs(family: Family) -> int:
    engine = HfEngine()
    return engine.memory(Side(engine, family, "float32"), Capacity())


def _obstacle(family: Family, task: str) -> str | None:
    checkpoint = family.checkpoint
    found = {
        "it is a pooling model": task != "generate",
        "it is quantised": checkpoint.quantised,
        "it has an adapter": checkpoint.adapters,
        "its family has a loader of its own": family.reference_loader != Family.reference_loader,
        "its weights are not in safetensors files": not any(checkpoint.folder.glob("*.safetensors")),
    }
    return next((why for why, applies in found.items() if applies), None)


def _largest_tensor(family: Family) -> int:
    sizes = []
    for path in family.checkpoint.folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            sizes += [math.prod(file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118
    return max(sizes)
