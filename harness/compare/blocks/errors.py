"""One span's errors beside its noise, and how far they lean in each direction."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from harness.core.blocks import Span

STEPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
"""From 1 to the next number. The other constants here are in such steps."""
ONE_ROUNDING = 0.2
"""The typical error of a value that has been rounded once. No noise is taken as less."""
ROUNDED_CONSTANT = 0.5
"""The most that rounding changes a constant, and so scales all that it multiplies."""
TRUNCATION = 1.5
"""Some kernels cut digits off in place of rounding. Each time, that shrinks values by 0.36 on average."""
STATE_DRIFT = 0.2
"""What each decode step adds to a mixer's noise. vLLM keeps its state in 16 bits, and a scan does not."""
FEWEST = 4
FEWEST_FOR_A_LEAN = 8


class Lean(NamedTuple):
    """How many units of a direction the errors of some tokens hold on average."""

    candidate: float
    rounded: float
    spread: float
    """The standard error of either."""


class SpanErrors:
    def __init__(self, span: Span, dtype: str) -> None:
        self.span, self.step = span, STEPS[dtype]
        self.columns = columns = {name: np.asarray(values, float) for name, values in span.columns.items()}
        whole, size = np.maximum(columns["whole"], 1e-30), np.maximum(columns["size"], 1e-30)
        self.noise = np.maximum(columns.get("rounded error", 0.0), ONE_ROUNDING * self.step * whole)
        self._drifts = any(block.endswith("mixer") for block in span.blocks) * columns["decode"]
        self.noise = np.hypot(self.noise, STATE_DRIFT * self.step * self._drifts * size)
        self.usual = np.maximum(self.noise, np.median(self.noise / whole) * whole)
        """A token's own noise may be small by chance. This is no less than is usual for its size."""
        shrunk = np.clip(np.median(columns["scale"]) / self.step, -TRUNCATION, ROUNDED_CONSTANT)
        self.errors = self.without("scale", float(shrunk) * self.step)
        self.shares = float(np.median(columns["error"] / size)), float(np.median(self.noise / size))
        """The typical error and noise, as shares of what the span adds to the stream."""
        # A span that overflows in Transformers too, or that it ran only in float32, has no noise to go by.
        self.is_measured = "rounded error" in columns and bool(np.isfinite(self.noise).all())
        self.is_matched = columns.get("crowding", np.full(len(whole), np.inf)) > 1
        """In a crowded tie, a token may have gone to an expert that was not tried."""
        self.ways = [name.removesuffix(" weight") for name in columns if name.endswith(" weight")]

    def groups(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """All tokens, and then some. A fault that touches only some must not be diluted by the others."""
        columns = self.columns
        yield {}, np.ones(len(columns["error"]), bool)
        groups: list[tuple[dict[str, Any], np.ndarray]] = [
            ({"group": "decode"}, columns["decode"] > 0),
            ({"group": "prefill"}, columns["decode"] == 0),
            *(({"group": "case", "case": int(n)}, columns["case"] == n) for n in np.unique(columns["case"])),
        ]
        if picks := [values for name, values in columns.items() if name.startswith("expert ")]:
            table = np.stack(picks)
            groups += [({"group": "expert", "expert": int(n)}, (table == n).any(0)) for n in np.unique(table)]
        yield from ((facts, rows) for facts, rows in groups if FEWEST <= rows.sum() < len(rows))

    def lean(self, way: str, rows: np.ndarray | bool = True) -> Lean | None:
        """None if too few tokens can show it."""
        weights = np.square(self.columns[f"{way} weight"] / self.usual)
        rows = rows & (weights > 0) & self.is_matched & (self._drifts == 0)
        if not self.is_measured or self.span.routes == "unseen" or rows.sum() < FEWEST_FOR_A_LEAN:
            return None
        weights = np.minimum(weights[rows], 4 * np.median(weights[rows]))
        with np.errstate(invalid="ignore"):
            values = np.stack([self.columns[name][rows] for name in (way, f"rounded {way}")])
            means = np.average(values, axis=1, weights=weights)
            spread = np.linalg.norm(weights * (values - means[:, None]), axis=1).max() / weights.sum()
        spread *= math.sqrt(len(weights) / (len(weights) - 1))
        return Lean(float(means[0]), float(means[1]), float(spread)) if math.isfinite(spread) else None

    def without(self, way: str, units: float) -> np.ndarray:
        """Each token's error, less so many units of a direction."""
        columns = self.columns
        with np.errstate(invalid="ignore", over="ignore"):
            taken = units * (2 * columns[way] - units) * np.square(columns[f"{way} weight"])
            left = np.sqrt(np.maximum(np.square(columns["error"]) - taken, 0))
        return np.nan_to_num(left, nan=np.inf, posinf=np.inf)

    def worst_token(self, values: np.ndarray) -> dict[str, Any]:
        at = int(values.argmax())
        return {"case": int(self.columns["case"][at]), "token": int(self.columns["position"][at])}
