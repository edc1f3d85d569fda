"""Names the tensor that is at fault: by reading it on both sides, or by changing ours until they agree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.engines.hf.worker.trial.other_side import Match, OtherSide
from harness.engines.worker import structure
from harness.engines.worker.focus import matrix_of, probes

FIT_STEPS = 5
EXACT = 1e-5


def loaded_weights(
    name: str, module: Any, match: Match, other: OtherSide, near: float
) -> list[dict[str, Any]]:
    """What was read of the tensors of a module whose output is `match`."""
    if " out 0" not in match.key or hasattr(module, "base_layer"):
        return []
    found, read, near = (
        [],
        {k.split()[1]: v for k, v in other.arrays.items() if k.split()[0] == match.module},
        max(near, EXACT),
    )
    matrix, weight, bias = matrix_of(module), getattr(module, "weight", None), getattr(module, "bias", None)
    if matrix is not None and "matrix" in read:
        inputs, matrix, theirs = probes(len(matrix)), matrix.float().cpu(), read["matrix"][:, match.columns]
        found.append(_compared(f"{name}.weight", inputs @ matrix, theirs, near))
        is_square = matrix.shape[0] == matrix.shape[1]
        if found[-1]["code"] == "weight_differs" and is_square and _gap(inputs @ matrix.T, theirs) <= near:
            found[-1]["code"] = "weight_transposed"
        columns = match.columns
    elif (
        structure.is_norm(module)
        and weight is not None
        and getattr(read.get("weight"), "shape", 0) == weight.shape
    ):
        found.append(_compared(f"{name}.weight", weight.detach().float().cpu(), read["weight"], near))
        columns = slice(None)
    else:
        return []
    if isinstance(bias, torch.Tensor):
        ours = bias.detach().float().cpu()
        found.append(
            _compared(f"{name}.bias", ours, read["bias"][columns] if "bias" in read else 0 * ours, near)
        )
    return [each for each in found if each["code"] != "weight_same"] or found


def as_if(
    tensors: Mapping[str, Any], residual: Callable[[], Any], is_gone: Callable[[Any], Any]
) -> list[dict[str, Any]]:
    """The one tensor which, lost or scaled on our side, gives the other side's values."""
    found: list[dict[str, Any]] = []
    for name, tensor in tensors.items():

        def scaled(factor: float, tensor: Any = tensor) -> Any:
            own, tensor.data = tensor.data, tensor.data * factor
            try:
                return residual().double()
            finally:
                tensor.data = own

        if is_gone(scaled(0.0)):
            found.append({"code": "as_if_lost", "name": name})
        elif (factor := _fitted(scaled, is_gone)) is not None:
            found.append({"code": "as_if_scaled", "name": name, "factor": factor})
    return found if len(found) == 1 else []


def _fitted(scaled: Callable[[float], Any], is_gone: Callable[[Any], Any]) -> float | None:
    """The secant method, on the least squares of the residual."""
    factors, residuals = [1.0, 1.05], [scaled(1.0), scaled(1.05)]
    for _ in range(FIT_STEPS):
        slope = (residuals[-1] - residuals[-2]) / (factors[-1] - factors[-2])
        step = -float((slope * residuals[-1]).sum() / slope.square().sum())
        if not 1e-5 < abs(step) < 100:
            break
        factors.append(factors[-1] + step)
        residuals.append(scaled(factors[-1]))
    return factors[-1] if is_gone(residuals[-1]) else None


def _compared(name: str, ours: Any, theirs: Any, near: float) -> dict[str, Any]:
    factor, gap = float((ours * theirs).sum() / ours.square().sum()), _gap(ours, theirs)
    if gap <= near / 2:
        return {"code": "weight_same", "name": name}
    if bool((theirs == theirs.ravel()[0]).all()):
        return {"code": "weight_constant", "name": name, "value": float(theirs.ravel()[0]) + 0.0}
    if _gap(factor * ours, theirs) <= min(near, 0.1 * gap):
        return {"code": "weight_scaled", "name": name, "factor": factor}
    return {"code": "weight_differs", "name": name, "gap": gap}


def _gap(ours: Any, theirs: Any) -> float:
    return float((ours - theirs).norm() / ours.norm().clamp_min(1e-30))
