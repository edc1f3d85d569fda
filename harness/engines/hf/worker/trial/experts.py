"""Tells whether a mixture of experts differs in its routing or in its experts.

An engine fuses the two, so neither can be seen. But if only the routing differs, the change in each token's
output is a sum of what our own experts make of that token.
"""

from __future__ import annotations

from typing import Any

import torch

from harness.engines.hf.worker.trial.other_side import OtherSide
from harness.engines.hf.worker.trial.replay import Replay
from harness.engines.worker.focus import expert_norms

ROWS = 12


def routing_or_experts(
    replay: Replay, name: str, ours: Any, change: Any, shared: list[Any], other: OtherSide, near: float
) -> tuple[str | None, list[dict[str, Any]]]:
    """The step, or None if that cannot be told, and what was read of the experts' weights."""
    experts, arguments = replay.parts[name], replay.arguments[name]
    stacked = {key: value for key, value in experts.named_parameters() if value.ndim == 3}
    if not stacked or len(arguments) != 3 or arguments[1].is_floating_point():
        return None, []
    if changed := _changed_norms(f"{replay.layer.name}.{name}", stacked, other, near):
        return "experts", changed
    rows = (change.norm(dim=1) / ours.norm(dim=1).clamp_min(1e-30)).topk(min(ROWS, len(ours))).indices
    hidden, chosen, weights = (each.reshape(len(ours), -1)[rows.to(each.device)] for each in arguments)
    count, wanted = len(next(iter(stacked.values()))), change[rows].double()
    alone = torch.zeros_like(weights).index_fill(1, chosen.new_zeros(1), 1)
    with torch.no_grad():
        each = [experts.forward(hidden, torch.full_like(chosen, n), alone).cpu() for n in range(count)]
    basis = torch.stack(each, dim=2).double()
    if count > ours.shape[1] / 4 or weights.shape != chosen.shape:
        return None, []
    added, left = _fit(basis, wanted)
    size = float((wanted.norm(dim=1) / ours[rows].norm(dim=1)).median())
    if left > 0.5:
        with_shared = torch.cat([basis, *(part[rows, :, None].double() for part in shared)], dim=2)
        return "experts" if size > 3 * near and _fit(with_shared, wanted)[1] > 0.5 else None, []
    used = torch.zeros_like(added).scatter(1, chosen.cpu(), weights.cpu().double())
    return "router" if left < 0.1 and not _is_a_scale(added, used, max(0.01, near / size)) else None, []


def _fit(basis: Any, wanted: Any) -> tuple[Any, float]:
    """Each row's weights, and the share of the change that they leave unexplained."""
    weights = torch.linalg.lstsq(basis, wanted[:, :, None]).solution
    return weights[:, :, 0], float(((basis @ weights)[:, :, 0] - wanted).norm() / wanted.norm())


def _is_a_scale(added: Any, used: Any, slack: float) -> bool:
    """One factor for each expert could as well be in its weights."""
    factors = (added * used).sum(dim=0) / used.square().sum(dim=0).clamp_min(1e-30)
    return bool((added - factors * used).norm() < slack * added.norm())


def _changed_norms(name: str, stacked: dict[str, Any], other: OtherSide, near: float) -> list[dict[str, Any]]:
    """Both engines keep the first matrices of all experts in one tensor, and the last in another."""
    theirs = [values for key, values in other.arrays.items() if " norms " in key]
    ours = {key: expert_norms(value).float().cpu() for key, value in stacked.items()}
    if [each.shape for each in theirs] != [each.shape for each in ours.values()] or near > 1e-3:
        return []
    ratios = {key: read / own for (key, own), read in zip(ours.items(), theirs, strict=True)}
    off = {key: ratio for key, ratio in ratios.items() if (ratio - 1).abs().max() > 1e-4}
    if len(off) != 1:  # If all differ, they may only be stored in another form.
        return []
    [(key, ratio)] = off.items()
    count = int(((ratio - 1).abs() > 1e-4).sum())
    return [{"code": "expert_weights", "name": f"{name}.{key}", "count": count, "total": len(ratio)}]
