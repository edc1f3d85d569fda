"""Ways to break a copy of a checkpoint, as a bad conversion would."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Edit = Callable[[Path], None]


def set_config(filename: str = "config.json", /, **changes: Any) -> Edit:
    """Wherever in the file a key stands, or else at its top."""

    def change(data: Any) -> int:
        if not isinstance(data, dict):
            return 0
        found = data.keys() & changes.keys()
        data.update({key: changes[key] for key in found})
        return len(found) + sum(map(change, data.values()))

    def edit(folder: Path) -> None:
        data = json.loads((folder / filename).read_text())
        if not change(data):
            data.update(changes)
        (folder / filename).write_text(json.dumps(data))

    return edit


def change_weights(change: Callable[[dict[str, Any]], object]) -> Edit:
    def edit(folder: Path) -> None:
        from safetensors.torch import load_file, save_file

        path = folder / "model.safetensors"
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(weights)
        path.unlink()
        save_file(weights, path, {"format": "pt"})

    return edit


def scale_weight(ending: str, factor: float) -> Edit:
    def scale(weights: dict[str, Any]) -> None:
        [name] = [name for name in weights if name.endswith(ending)]
        weights[name] *= factor

    return change_weights(scale)


def swap_weights(one: str, other: str) -> Edit:
    return change_weights(lambda weights: weights.update({one: weights[other], other: weights[one]}))


def tie_head(folder: Path) -> None:
    set_config(tie_word_embeddings=True)(folder)
    change_weights(lambda weights: weights.pop("lm_head.weight"))(folder)


def replace_text(old: str, new: str) -> Edit:
    """In the chat template, wherever the checkpoint keeps it."""

    def edit(folder: Path) -> None:
        paths = [*folder.glob("chat_template.*"), folder / "tokenizer_config.json"]
        assert any(old in path.read_text() for path in paths)
        for path in paths:
            path.write_text(path.read_text().replace(old, new))

    return edit
