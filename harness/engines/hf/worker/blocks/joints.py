"""vLLM's values at each joint of one case, and the spans that have ended there so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from harness.core.capture import ALONE, LOGITS
from harness.engines.hf.worker.blocks.figures import figures
from harness.engines.worker.row_files import RowFiles
from harness.engines.worker.rows import relative_error


class Joints:
    """`skipped` are points that are no joints. `scales` has those at which vLLM's stream is rescaled."""

    def __init__(
        self,
        candidate: RowFiles,
        name: str,
        rounded: RowFiles,
        is_rounded: bool,
        skipped: list[str],
        scales: dict[str, float],
    ) -> None:
        self._candidate, self._name, self._rounded = candidate, name, rounded
        self._skipped, self._scales = skipped, scales
        self._taken: Counter[str] = Counter()
        """The rows of each point that have been used. A tower may run several times."""
        self.is_rounded, self.step = is_rounded, torch.finfo(candidate.dtype).eps
        self.epsilons: dict[str, list[list[float]]] = candidate.notes["epsilons"]
        self.spans: list[dict[str, Any]] = []
        self.last, self.stream = "", None
        """The last joint, and its rows if they are the residual stream."""
        self.blocks: list[str] = []
        """Those that have run since."""

    def given(self, point: str, own: Any) -> Any:
        """vLLM's rows for these of Transformers, or None if it has none of that shape."""
        rows: Sequence[int] = range(self._taken[point], self._taken[point] + len(own))
        notes, files = self._candidate.notes, self._candidate
        keys = [] if point in self._skipped else [point, point + ALONE]
        if point.startswith("decoder") and notes["rows"] is not None:
            # Rows are missing after a cache hit, and repeated after preemption. A runner may be a step ahead.
            rows = notes["rows"].get(self._name, [])
            rows = rows[: len(own)] if len(rows) - len(own) in (0, 1) else []
            keys = [key for key in keys if files.shapes.get(key, [0])[0] == notes["written"]]
        found = (files.read(key, rows) for key in keys)
        forms = [form.to(own.device) for form in found if form is not None and form.shape == own.shape]
        forms = [form / self._scales.get(point, 1.0) for form in forms]
        return min(forms, key=lambda form: relative_error(own.float(), form), default=None)

    def logits(self, first: int, count: int) -> tuple[list[int], Any]:
        """Which of the positions from `first` on vLLM made logits at, and those logits."""
        positions = self._candidate.notes["heads"].get(self._name, [])
        rows = [at for at, position in enumerate(positions) if first <= position < first + count]
        return [positions[at] for at in rows], self._candidate.read(f"{LOGITS} {self._name}", rows)

    def rounded(self, point: str, own: Any) -> Any:
        """The 16-bit pass writes its rows here, and the exact one gets them back for its own."""
        rows = range(self._taken[point], self._taken[point] + len(own))
        self._taken[point] += len(own)
        if self.is_rounded:
            self._rounded.append(point, own)
            return None
        return self._rounded.read(point, rows)

    def join(
        self,
        point: str,
        own: Any,
        given: Any,
        directions: Mapping[str, Any] | None = None,
        columns: Mapping[str, Any] | None = None,
        parts: Sequence[tuple[list[str], Any]] = (),
        rounded: Any = None,
        **facts: Any,
    ) -> None:
        """End a span. With `parts` there is one for each, which has its own blocks and a mask of its rows."""
        rounded = rounded if point == LOGITS else self.rounded(point, own)
        if not self.is_rounded:
            added = (
                own - self.stream.to(own)
                if self.stream is not None and self.stream.shape == own.shape
                else own
            )
            sides = {"": given} | ({} if rounded is None else {"rounded ": rounded})
            found = {"position": torch.arange(len(own)), **figures(own, added, sides, directions or {})}
            arrays = {
                name: values.float().cpu().numpy() for name, values in {**found, **(columns or {})}.items()
            }
            for blocks, rows in parts or [(self.blocks, slice(None))]:
                kept = {name: values[rows] for name, values in arrays.items()}
                if len(kept["error"]):
                    self.spans.append(
                        {"start": self.last, "end": point, "blocks": blocks, "columns": kept, **facts}
                    )
        self.last, self.stream, self.blocks = point, given, []
