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


def scale_token(token: str, factor: float) -> Edit:
    """Its embedding, so that only the cases that have this token are touched."""

    def edit(folder: Path) -> None:
        row = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"][token]
        change_weights(lambda weights: weights["model.embed_tokens.weight"][row].mul_(factor))(folder)

    return edit


def set_tokenizer(tokenizer_class: str, **pipeline: Any) -> Edit:
    """Name a class that Transformers builds its own pipeline for, and change the file's."""

    def edit(folder: Path) -> None:
        set_config("tokenizer_config.json", tokenizer_class=tokenizer_class)(folder)
        set_config("tokenizer.json", **pipeline)(folder)

    return edit


def quantise(*, nothing: bool = False, layer: int | None = None) -> Edit:
    """To W8A8 in compressed-tensors' format. With `nothing`, its config exempts every layer, and with
    `layer`, all but that one.

    The weights use half of their range, since 8-bit products overflow on a CPU that has only AVX2.
    """
    inside = "" if layer is None else f"layers.{layer}."
    eight_bits = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**eight_bits, "strategy": "channel"},
        "input_activations": {**eight_bits, "strategy": "token", "dynamic": True},
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["re:.*"] if nothing else ["lm_head", f"re:^(?!.*{inside})"],
    }

    def to_integers(weights: dict[str, Any]) -> None:
        import torch

        for name in [
            name for name in weights if name.endswith("_proj.weight") and inside in name and not nothing
        ]:
            scale = weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 63
            weights[name] = (weights[name] / scale).round().to(torch.int8)

    return in_turn(set_config(quantization_config=config), change_weights(to_integers))


def round_weights(bits: int) -> Edit:
    """To that many bits a row, as quantisation does, but stored as they were."""

    def to_grid(weights: dict[str, Any]) -> None:
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            scale = weights[name].abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            weights[name] = (weights[name] / scale).round() * scale

    return change_weights(to_grid)


def in_turn(*edits: Edit) -> Edit:
    def edit(folder: Path) -> None:
        for each in edits:
            each(folder)

    return edit


def nudge_weights(share: float) -> Edit:
    """Move each layer's matrices by this share of their spread, as some steps of training would."""

    def nudge(weights: dict[str, Any]) -> None:
        import torch

        generator = torch.Generator().manual_seed(0)
        for name, matrix in weights.items():
            if ".layers." in name and matrix.ndim == 2:
                matrix += (share * matrix.std() * torch.randn(matrix.shape, generator=generator)).to(
                    matrix.dtype
                )

    return change_weights(nudge)
