"""How far another side's rows lie from the exact ones, and in which direction.

A span's columns have a value for each token:

- `case` and `position` say which token it is. `decode` counts its decode step from 1, and is 0 in prefill.
- `whole` is the length of the exact row, and `size` that of what the span added to it.
- `ratio` is the multiple of the exact row that is nearest to vLLM's.
- `error` is vLLM's distance from the exact row, and `rounded error` that of Transformers in 16 bits.
- For each direction D, `D weight` is how far a unit of it moves the row. `D` and `rounded D` are how many
  units fit each side's error best. `scale` is what the span added. Others are the output of one of several
  blocks, or what one of the `rivals` changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.engines.hf.worker.blocks.rivals import RIVALS


def figures(
    exact: Any, added: Any, sides: Mapping[str, Any], directions: Mapping[str, Any]
) -> dict[str, Any]:
    """`sides` has rows by the prefix of their columns."""
    columns = {
        "whole": exact.norm(dim=1),
        "size": added.norm(dim=1),
        "ratio": _share(sides[""].to(exact), exact),
    }
    outputs = [way for name, way in directions.items() if name not in RIVALS] or [added]
    apart = {name: _apart(way, outputs) if name in RIVALS else way for name, way in directions.items()}
    for prefix, rows in sides.items():
        error = rows.to(exact) - exact
        columns[f"{prefix}error"] = error.norm(dim=1)
        for name, way in {"scale": added, **apart}.items():
            columns[prefix + name], columns[f"{name} weight"] = _share(error, way), way.norm(dim=1)
    return columns


def _apart(way: Any, others: list[Any]) -> Any:
    """Less its part along the others. Or else an error of scale would seem to speak for a rival."""
    for at, other in enumerate(others):
        other = _apart(other, others[:at])
        way = way - _share(way, other)[:, None] * other
    return way


def _share(rows: Any, way: Any) -> Any:
    return (rows * way).sum(dim=1) / way.square().sum(dim=1).clamp_min(1e-30)
