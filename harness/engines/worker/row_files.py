"""A model's activations on disk, a file for each point, so that no process holds more than one point."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch


class RowFiles:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._folder, self.dtype = folder, dtype
        self.shapes: dict[str, list[int]] = {}
        self.notes: dict[str, Any] = {}
        """Whatever else the writer has to tell the reader, as JSON."""
        folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def open(cls, folder: Path) -> RowFiles:
        index = json.loads((folder / "index.json").read_bytes())
        files = cls(folder, getattr(torch, index["dtype"]))
        files.shapes, files.notes = index["shapes"], index["notes"]
        return files

    def append(self, point: str, rows: Any) -> None:
        """A point whose width changes cannot be read."""
        count, width = self.shapes.get(point, (0, rows.shape[1]))
        self.shapes[point] = [count + len(rows), width if width == rows.shape[1] else 0]
        with self._path(point).open("ab") as file:
            file.write(rows.detach().to("cpu", self.dtype).contiguous().view(torch.uint8).numpy().data)

    def close(self) -> None:
        index = {"dtype": str(self.dtype).removeprefix("torch."), "shapes": self.shapes, "notes": self.notes}
        (self._folder / "index.json").write_text(json.dumps(index))

    def read(self, point: str, rows: Sequence[int]) -> Any:
        """In float32. None if the point lacks any of these rows."""
        count, width = self.shapes.get(point, (0, 0))
        if not (width and rows and max(rows) < count):
            return None
        data = np.memmap(self._path(point), np.uint8, "r").reshape(count, -1)[list(rows)]
        return torch.from_numpy(np.array(data)).view(self.dtype).float()

    def _path(self, point: str) -> Path:
        return self._folder / point.replace("/", ".")
