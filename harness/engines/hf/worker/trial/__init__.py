"""Confirms a suspect place by experiment on Transformers, which is given the other side's values there.

If a module's input agrees, and its output from the other side makes the difference go, the cause is in that
module. A module that differs only by convention fails this test, so no table of either engine's names is
needed. `replay` runs one layer with some values replaced, `products` finds the core of an attention
that is written out, and `steps` searches with them. `experts` tells routing from experts, `rotation` knows a
rope, `swaps` tries projections in each other's place, and `weights` names a tensor.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch

from harness.core.capture import ALONE
from harness.core.trace import Trace
from harness.engines.hf.worker.trial.other_side import OtherSide
from harness.engines.hf.worker.trial.replay import Replay
from harness.engines.hf.worker.trial.steps import find_step
from harness.engines.hf.worker.trial.weights import as_if
from harness.engines.worker import structure
from harness.engines.worker.activations import Recorder
from harness.engines.worker.focus import layer_at, layer_settings
from harness.engines.worker.rows import relative_error
from harness.runtime.worker.serve import describe_error


class Substitution(Recorder):
    """Records as ever, with the other side's values in place of one point's."""

    def __init__(self, model: Any, parts: structure.Structure, point: str, other: OtherSide) -> None:
        super().__init__(model, parts)
        self._point, self._other, self.happened = point, other, False

    def _see(self, point: str, rows: Any) -> Any:
        forms = self._other.forms([point, point + ALONE], rows) if point == self._point else []
        other = min(forms, key=lambda form: relative_error(rows.float().cpu(), form), default=None)
        self.happened |= other is not None
        super()._see(point, rows if other is None else other.to(rows.device))
        return other


def run_trial(
    model: Any,
    run: Callable[[], Trace],
    spool: str,
    point: str,
    focus: str,
    threshold: float,
    logprobs: list[list[Any]],
    parts: structure.Structure | None = None,
) -> dict[str, Any]:
    """`threshold` is the most error that rounding explains at `point`. `logprobs` are the other side's."""
    parts = parts or structure.find(model)
    other, layer = OtherSide(focus), layer_at(parts, point)
    # The stream between two blocks is no module's output, so the end of its layer stands in.
    substitution = Substitution(model, parts, point.replace("/middle", "/output"), other)
    try:
        trace = run()
        step: dict[str, Any] = {"weights": _in_head(model, run, logprobs)} if point == "head//norm" else {}
    finally:
        found = substitution.finish(spool)
    if layer:
        try:
            with Replay(model, parts, layer, point, run) as replay:
                step = find_step(replay, other, threshold)
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            traceback.print_exc()  # A layer of an unforeseen form still has its block confirmed.
            step = {"failure": describe_error(error), "is_in_block": False}
        found["settings"] = layer_settings(layer)
    return {**found, "trace": trace, "step": {**step, "substituted": substitution.happened}}


def _in_head(model: Any, run: Callable[[], Trace], logprobs: list[list[Any]]) -> list[dict[str, Any]]:
    """The head has the other side's input by now, so all that is left of the difference is its own."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    wanted = torch.tensor([value for row in logprobs for _, value in row])

    def residual() -> Any:
        rows = zip(run().logprobs.rows(), logprobs, strict=True)
        return torch.tensor([ours[token] for ours, theirs in rows for token, _ in theirs]) - wanted

    if head is None or not logprobs:
        return []
    name, before = next(n for n, module in model.named_modules() if module is head), float(residual().norm())
    return as_if(dict(head.named_parameters(prefix=name)), residual, lambda left: left.norm() < 0.05 * before)
