"""Finds a model's layers by their structure, so that no family has to name them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import torch

BLOCKS = {
    "mixer": re.compile(r"mixer|mamba|(short_)?conv|linear_attn|temporal_block"),
    "attention": re.compile(r"(self_?)?(attn|attention)"),
    "mlp": re.compile(r"mlp|ffn|feed_forward|block_sparse_moe|moe|fc2|shared_mlp"),
}
"""By kind, the names that a layer gives its blocks. The kinds are in the order in which they run."""
VISION = re.compile(r"vis(ion|ual)|featurizer|image|audio|(^|\.)encoder(\.|$)")
PROJECTOR = re.compile(r"projector|connector|merger|resampler|mlp1|aligner")

STACKS = ("vision", "encoder", "decoder")
Named = tuple[str, Any]


@dataclass
class Layer:
    name: str
    module: Any
    blocks: dict[str, Named]
    norms: list[Any]


@dataclass
class Structure:
    decoder: list[Layer] = field(default_factory=list)
    vision: list[Layer] = field(default_factory=list)
    encoder: list[Layer] = field(default_factory=list)
    """A pooling model's layers, if they attend both ways."""
    projector: Named | None = None
    outer_norms: list[Named] = field(default_factory=list)
    """Those beside the decoder's layers. The final norm is the first to run after them."""


def find(model: Any) -> Structure:
    """Parts that cannot be told apart, as with two vision towers, are left empty."""
    stacks: dict[str, list[Layer]] = {}
    for name, module in model.named_modules():
        is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
        if is_list and not PROJECTOR.search(name) and not any(name.startswith(f"{s}.") for s in stacks):
            layers = [layer_of(f"{name}.{index}", child) for index, child in module.named_children()]
            if any(layer.blocks.keys() - {"mlp"} for layer in layers):
                stacks[name] = layers
    towers = [stack for name, stack in stacks.items() if VISION.search(name) and all(map(is_plain, stack))]
    # A model may list some of its layers a second time, or keep a few more for drafting.
    sizes = {name: len(stack) for name, stack in stacks.items() if not VISION.search(name)}
    decoders = [name for name, size in sizes.items() if size == max(sizes.values())]
    if len(decoders) != 1:
        return Structure()
    owner = decoders[0].rpartition(".")[0]
    norms = [(f"{owner}.{n}", m) for n, m in model.get_submodule(owner).named_children() if is_norm(m)]
    projectors = ((n, m) for n, m in model.named_modules() if PROJECTOR.search(n.rpartition(".")[2]))
    vision = towers[0] if len(towers) == 1 else []
    return Structure(stacks[decoders[0]], vision, projector=next(projectors, None), outer_norms=norms)


def layer_of(name: str, module: Any) -> Layer:
    children = dict(module.named_children())
    found: dict[str, Named] = {}
    for key, child in children.items():
        if kind := kind_of(key, child):
            found.setdefault(kind, (f"{name}.{key}", child))
    if "o_proj" in children:  # The layer holds the attention's parts itself.
        found["attention"] = (f"{name}.o_proj", children["o_proj"])
    if "block_sparse_moe" in children:  # Its shared MLP stands beside it.
        found["mlp"] = (f"{name}.block_sparse_moe", children["block_sparse_moe"])
    blocks = {kind: found[kind] for kind in BLOCKS if kind in found}
    return Layer(name, module, blocks, [child for child in children.values() if is_norm(child)])


def kind_of(name: str, module: Any) -> str | None:
    """Of a layer's child. Some models call every block a mixer, so there its class decides."""
    kind = next((kind for kind, names in BLOCKS.items() if names.fullmatch(name)), None)
    if kind == "mixer" and re.search("MLP|MoE", type(module).__name__):
        return "mlp"
    is_attention = kind == "mixer" and re.search("(?<!Linear)Attention$", type(module).__name__)
    return "attention" if is_attention else kind


def is_plain(layer: Layer) -> bool:
    return list(layer.blocks) == ["attention", "mlp"]


def is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()


def is_bert(layer: Layer) -> bool:
    """Its norms are inside its blocks, so its attention returns the stream itself."""
    return hasattr(layer.module, "intermediate") and not layer.norms


def epsilons(layer: Layer) -> list[float]:
    """What the layer's own norms compute with, whatever the config says."""
    found = (getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) for norm in layer.norms)
    return sorted({value for value in found if isinstance(value, float)})
