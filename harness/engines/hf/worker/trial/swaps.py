"""The ways in which a loader may have put two projections in each other's place.

Tensors are matched by their values, so such outputs all seem to agree, and the next step would get the blame.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import Any

import torch

from harness.engines.hf.worker.trial.names import Names
from harness.engines.hf.worker.trial.replay import Run, Site


@dataclass(frozen=True)
class Piece:
    """A module's output, or one of those that it has fused."""

    site: Site
    columns: slice
    part: str = ""


def swaps(run: Run, outputs: Sequence[Site], names: Names) -> Iterator[tuple[Piece, Piece, dict[Site, Any]]]:
    """Each two pieces of one width that are made from the same input, and the outputs with them swapped."""
    pieces = [
        piece
        for site in outputs
        if Site(site.module, "in") in run.sites
        for piece in _pieces(run, site, names)
    ]
    for one, other in combinations(pieces, 2):
        inputs = (run.sites[Site(piece.site.module, "in")][0] for piece in (one, other))
        first, second = (run.sites[piece.site][0][:, piece.columns] for piece in (one, other))
        if first.shape == second.shape and torch.equal(*inputs):
            changed = {piece.site: run.sites[piece.site][0].clone() for piece in (one, other)}
            changed[one.site][:, one.columns], changed[other.site][:, other.columns] = second, first
            yield one, other, changed


def _pieces(run: Run, site: Site, names: Names) -> list[Piece]:
    width, widths = run.sites[site][0].shape[1], dict[str, int]()
    core = run.sites.get(Site(site.module.rpartition(".")[0], "core"))
    if names.leaf(site.module) == "gate_up_proj":
        widths = {"first half": width // 2, "second half": width // 2}
    elif core:
        widths = {"queries": core[0].shape[1], "keys": core[1].shape[1], "values": core[1].shape[1]}
    if sum(widths.values()) != width:
        return [Piece(site, slice(None))]
    ends = zip(widths.items(), accumulate(widths.values()), strict=True)
    return [Piece(site, slice(end - size, end), part) for (part, size), end in ends]
