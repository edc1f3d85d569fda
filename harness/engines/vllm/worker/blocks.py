"""Writes the stream between a running vLLM's blocks to disk, with its logits. It changes no value."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from harness.core.capture import ALONE, LOGITS
from harness.engines.vllm.worker import model as vllm_model
from harness.engines.worker import structure
from harness.engines.worker.activations import Recorder
from harness.engines.worker.pooling_activations import structure_of
from harness.engines.worker.row_files import RowFiles


class Tap(Recorder):
    """`watched` has the names of the requests that matter. It is None if one runs alone and is pooled."""

    def __init__(
        self, worker: Any, found: structure.Structure, folder: Path, watched: list[str] | None
    ) -> None:
        model = vllm_model.model_of(worker)
        super().__init__(model, found)
        self._files, self._watched = RowFiles(folder, worker.model_config.dtype), watched
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._heads: dict[str, list[int]] = defaultdict(list)
        self._written = 0
        self._alone: Any = None
        self._logits: Any = None
        self._order: list[str] | None = None
        if watched is not None:
            self._undo.enter_context(vllm_model.watch_rows(worker, self._end_step))
            self._compute_logits = model.compute_logits
            self._undo.enter_context(mock.patch.object(model, "compute_logits", self._see_logits))

    def close(self) -> None:
        self.unhook()
        stacks = {part: getattr(self.found, part) for part in structure.STACKS}
        self._files.notes = {
            "rows": None if self._watched is None else self._rows,
            "written": self._written,
            "heads": self._heads,
            "epsilons": {part: [structure.epsilons(one) for one in stack] for part, stack in stacks.items()},
        }
        self._files.close()

    def _see(self, point: str, rows: Any) -> None:
        part, layer, what = point.split("/")
        if what.endswith(ALONE):
            self._alone = rows
        elif what == "attention" and structure.is_bert(getattr(self.found, part)[int(layer)]):
            self._files.append(f"{part}/{layer}/middle", rows)
        elif what in ("input", "middle") or (layer and what == "output"):
            self._files.append(point, rows)
            if what == "output" and self._alone is not None and self._alone.dtype != rows.dtype:
                self._files.append(point + ALONE, self._alone)  # Only a sum with a residual is widened.

    def _begin_layer(self, part: str, module: Any, args: Any, kwargs: Any) -> None:
        super()._begin_layer(part, module, args, kwargs)
        if part == "decoder":
            self._logits = self._order = None

    def _end_step(self, rows: dict[str, slice]) -> None:
        total = self._files.shapes.get("decoder//input", [0])[0]
        if total == self._written:
            return
        for name, own in rows.items():
            self._rows[name] += range(self._written + own.start, self._written + own.stop)
        self._written, self._order = total, list(rows)
        self._keep_logits()

    def _see_logits(self, *args: Any, **kwargs: Any) -> Any:
        logits = self._compute_logits(*args, **kwargs)
        if self._logits is None and isinstance(logits, torch.Tensor):
            self._logits = logits.clone()
            self._keep_logits()
        return logits

    def _keep_logits(self) -> None:
        """A step's first logits have a row for each request. A runner makes them in the step or after it."""
        if self._order and self._logits is not None and len(self._logits) == len(self._order):
            for name, row in zip(self._order, self._logits, strict=True):
                if name in (self._watched or ()):
                    self._files.append(f"{LOGITS} {name}", row[None])
                    self._heads[name].append(len(self._rows[name]) - 1)
            self._order = None


def begin(worker: Any, folder: str, watched: list[str] | None, towers: bool, is_encoder: bool) -> bool:
    """Whether its layers were found. The first rank alone writes, as the stream is the same on all."""
    model = vllm_model.model_of(worker)
    found = structure.find(model) if watched is not None else structure_of(model, is_encoder)
    if not towers:
        found.vision, found.projector = [], None
    is_seen = bool(found.decoder or found.encoder) and not vllm_model.frozen_modules(model)
    worker.parity_tap = Tap(worker, found, Path(folder), watched) if is_seen and not worker.rank else None
    return is_seen


def end(worker: Any) -> None:
    if tap := worker.__dict__.pop("parity_tap"):
        tap.close()
