"""Finds a model's layers by their structure, so that no family has to name them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

ATTENTION = re.compile(r"(self_?)?(attn|attention)")
MLP = re.compile(r"mlp|ffn|feed_forward|block_sparse_moe|moe|fc2")
VISION = re.compile(r"vis(ion|ual)|featurizer|image|audio|(^|\.)encoder(\.|$)")
PROJECTOR = re.compile(r"projector|connector|merger|resampler|mlp1|aligner")


@dataclass
class Layer:
    name: str
    module: Any
    attention: tuple[str, Any]
    mlp: tuple[str, Any]
    norms: list[Any]


@dataclass
class Structure:
    decoder: list[Layer]
    vision: list[Layer]
    projector: tuple[str, Any] | None
    final_norm: tuple[str, Any] | None


def find(model: Any) -> Structure:
    """Parts that cannot be told apart, as with two vision towers, are left empty."""
    stacks: dict[str, list[Layer]] = {}
    for name, module in model.named_modules():
        if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential)):
            layers = [layer_of(f"{name}.{index}", child) for index, child in module.named_children()]
            if layers and all(layers):
                stacks[name] = [layer for layer in layers if layer]
    decoders = [name for name in stacks if not VISION.search(name) and not PROJECTOR.search(name)]
    towers = [name for name in stacks if VISION.search(name) and not PROJECTOR.search(name)]
    projectors = ((n, m) for n, m in model.named_modules() if PROJECTOR.search(n.rpartition(".")[2]))
    if len(decoders) != 1:
        return Structure([], [], None, None)
    owner = decoders[0].rpartition(".")[0]
    norms = [
        (f"{owner}.{name}", module)
        for name, module in model.get_submodule(owner).named_children()
        if _is_norm(module) and "emb" not in name
    ]
    vision = stacks[towers[0]] if len(towers) == 1 else []
    return Structure(stacks[decoders[0]], vision, next(projectors, None), norms[-1] if norms else None)


def layer_of(name: str, module: Any) -> Layer | None:
    children = list(module.named_children())
    attention = next(((f"{name}.{n}", m) for n, m in children if ATTENTION.fullmatch(n)), None)
    mlp = next(((f"{name}.{n}", m) for n, m in children if MLP.fullmatch(n)), None)
    if attention is None or mlp is None:
        return None
    return Layer(name, module, attention, mlp, [child for _, child in children if _is_norm(child)])


def _is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()
