"""Walks a model of Transformers, which goes on from vLLM's values at each joint."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness.core.capture import LOGITS
from harness.engines.hf.worker.blocks.joints import Joints
from harness.engines.hf.worker.blocks.rivals import RIVALS, changed
from harness.engines.hf.worker.blocks.routes import Routes
from harness.engines.worker import structure
from harness.engines.worker.rows import as_rows, inputs_of, like, outputs_of, swapped

MASKED = -1e4
"""A logit below this is that of a token which the model never gives."""


@dataclass
class Run:
    """One call of a layer."""

    output: Any = None
    rows: dict[str, Any] = field(default_factory=dict)
    """Of its `middle`, its `output` and each of its blocks."""
    early_cuts: int = 0
    """How many of its routers chose before the middle."""


class Follower(ExitStack):
    def __init__(
        self, model: Any, parts: structure.Structure, joints: Joints, is_media: list[bool] | None
    ) -> None:
        super().__init__()
        self._joints, self._is_media, self._count = joints, is_media, 0
        self._has_tower = False
        self._middles: dict[str, str | None] = {}
        for part in structure.STACKS:
            for index, layer in enumerate(getattr(parts, part)):
                # A streamed layer keeps its own code under this name, and has its weights while that runs.
                name = "_old_forward" if hasattr(layer.module, "_old_forward") else "forward"
                follow = partial(self._layer, part, index, layer, getattr(layer.module, name))
                self.enter_context(mock.patch.object(layer.module, name, follow))
        if parts.projector:
            self.enter_context(parts.projector[1].register_forward_pre_hook(self._features, with_kwargs=True))
        self.enter_context(model.register_forward_hook(self._head))

    def _layer(
        self, part: str, index: int, layer: structure.Layer, own: Any, *args: Any, **kwargs: Any
    ) -> Any:
        joints, hidden = self._joints, inputs_of(args, kwargs)[0]
        if part == "vision" and index >= len(joints.epsilons[part]) > 0:
            return own(
                *args, **kwargs
            )  # vLLM leaves out the layers after the one that it takes features from.
        self._count = hidden.shape[-2] if part == "decoder" else hidden.numel() // hidden.shape[-1]
        if index == 0:
            self._begin(part, hidden)

        def call() -> Any:
            copy = hidden.clone()
            return own(*swapped(args, hidden, copy), **swapped(kwargs, hidden, copy))

        name, rows = f"{part}/{index}", as_rows(hidden, self._count)
        site = self._middle_of(layer, call, hidden)
        middle = None if site is None or rows is None else joints.given(f"{name}/middle", rows)
        has_experts = any(re.search("expert|moe", key) for key, _ in layer.module.named_modules())
        routes = Routes(self._count) if has_experts else None
        once = partial(self._once, layer, call, None if middle is None else site, middle, routes)
        run = once()
        given = None if run.rows["output"] is None else joints.given(f"{name}/output", run.rows["output"])
        routed: dict[str, Any] = {"routes": "unseen"} if routes else {}
        if routes and given is not None and len(routes.cuts) > run.early_cuts:

            def errors(tried: Run) -> Any:
                return (tried.rows["output"] - given).norm(dim=1) / given.norm(dim=1)

            scores = [joints.rounded(f"{name}/scores {at}", cut.scores) for at, cut in enumerate(routes.cuts)]
            run = once() if routes.search(errors(run), lambda: errors(once()), joints.step) else run
            routed = {"routes": "seen", "columns": routes.columns(scores, joints.step)}

        kinds, candidate = list(layer.blocks) or ["layer"], joints.epsilons[part][index : index + 1]
        facts: dict[str, Any] = {"epsilons": [structure.epsilons(layer), *candidate]}
        if middle is not None and "middle" in run.rows:
            joints.blocks += [f"{name}/{kind}" for kind in kinds[:-1]]
            ways = self._directions(layer, once, run, "middle", kinds[:-1])
            early: dict[str, Any] = {"routes": "unseen"} if run.early_cuts else {}
            joints.join(f"{name}/middle", run.rows["middle"], middle, ways, **facts, **early)
            kinds = kinds[-1:]
        joints.blocks += [f"{name}/{kind}" for kind in kinds]
        if given is None:
            return run.output
        ways = self._directions(layer, once, run, "output", kinds)
        joints.join(f"{name}/output", run.rows["output"], given, ways, **facts, **routed)
        stream = outputs_of(run.output)[0]
        return swapped(run.output, stream, like(given, stream))

    def _once(self, layer: structure.Layer, call: Any, site: Any, middle: Any, routes: Routes | None) -> Run:
        run = Run()

        def keep(name: str, tensors: list[Any]) -> None:
            rows = as_rows(tensors[0], self._count) if tensors else None
            run.rows[name] = None if rows is None else rows.to(torch.float32, copy=True)

        def at_middle(_module: Any, args: Any, kwargs: Any) -> None:
            keep("middle", tensors := inputs_of(args, kwargs))
            # In place, since the layer holds this very tensor as its residual.
            tensors[0].copy_(like(middle, tensors[0]))
            run.early_cuts = len(routes.cuts) if routes else 0

        with ExitStack() as undo, routes or nullcontext():
            if site is not None:
                undo.enter_context(site.register_forward_pre_hook(at_middle, with_kwargs=True))
            for kind, (_, block) in layer.blocks.items():
                hook = partial(lambda kind, _m, _a, output: keep(kind, outputs_of(output)), kind)
                undo.enter_context(block.register_forward_hook(hook))
            run.output = call()
        keep("output", outputs_of(run.output))
        return run

    def _directions(
        self, layer: structure.Layer, once: Callable[[], Run], run: Run, end: str, kinds: list[str]
    ) -> dict[str, Any]:
        exact, found = run.rows[end], {}
        for kind in kinds if len(kinds) > 1 else ():
            if (rows := run.rows.get(kind)) is not None and rows.shape == exact.shape:
                found[kind] = rows
        for name, (changes_in, kind, units) in () if self._joints.is_rounded else RIVALS.items():
            if kind in kinds and (changes := list(changes_in(layer))):
                with changed(changes):
                    found[name] = (once().rows[end] - exact) / units
        return found

    def _middle_of(self, layer: structure.Layer, call: Callable[[], Any], hidden: Any) -> Any:
        """The module whose input is the stream before the MLP. Blocks that run side by side have none."""
        if structure.is_bert(layer):
            return layer.module.intermediate
        if "mlp" not in layer.blocks or len(layer.blocks) < 2:
            return None
        if (
            form := str([(key, type(child)) for key, child in layer.module.named_children()])
        ) not in self._middles:
            self._middles[form] = _find_middle(layer, call, hidden)
        return (key := self._middles[form]) and layer.module.get_submodule(key)

    def _begin(self, part: str, hidden: Any) -> None:
        joints, parts = self._joints, []
        if part == "vision":
            joints.blocks, self._has_tower = ["vision/embeddings/"], True
        elif self._is_media is None:
            joints.blocks += ["vision/tower/", "embedding//"]
        else:
            is_media = np.zeros(self._count, bool)
            is_media[: len(self._is_media)] = self._is_media
            hidden_tower = [] if joints.last == "projector//input" else ["vision/features/"]
            parts = [([*joints.blocks, *hidden_tower, "projector//"], is_media), (["embedding//"], ~is_media)]
            joints.blocks = ["embedding//"]
        self._replace(f"{part}//input", hidden, as_rows(hidden, self._count), parts=parts)

    def _features(self, _module: Any, args: Any, kwargs: Any) -> None:
        for tensor in inputs_of(args, kwargs)[:1]:
            self._joints.blocks += [*["vision/tower/"] * (not self._has_tower), "vision/features/"]
            self._replace("projector//input", tensor, as_rows(tensor))

    def _replace(self, point: str, tensor: Any, rows: Any, **how: Any) -> None:
        self._joints.stream = None
        if rows is not None and (given := self._joints.given(point, rows)) is not None:
            self._joints.join(point, rows.float(), given, **how)
            tensor.copy_(like(given, tensor))

    def _head(self, _model: Any, _args: Any, output: Any) -> None:
        joints, logits = self._joints, getattr(output, "logits", None)
        if logits is None or logits.ndim != 3:
            return
        first = self._count - logits.shape[1]
        positions, given = joints.logits(first, logits.shape[1])
        if given is None:
            return
        width = min(given.shape[1], logits.shape[2])
        own, given = (
            logits[0, [at - first for at in positions], :width].float(),
            given[:, :width].to(logits.device),
        )
        is_open = (own > MASKED) & ~(given <= MASKED)

        def centred(rows: Any) -> Any:
            """Logprobs are the same whatever is added to all logits."""
            rows = rows.where(is_open, 0)
            return (rows - rows.sum(dim=1, keepdim=True) / is_open.sum(dim=1, keepdim=True)).where(is_open, 0)

        joints.blocks.append("head//")
        joints.stream, rounded = None, joints.rounded(f"{LOGITS} whole", own.where(is_open, 0))
        columns = {"position": torch.tensor(positions), "whole": own.where(is_open, 0).norm(dim=1)}
        noisy = None if rounded is None else centred(rounded.to(own))
        joints.join(LOGITS, centred(own), centred(given), columns=columns, rounded=noisy)


def _find_middle(layer: structure.Layer, call: Callable[[], Any], hidden: Any) -> str | None:
    """By the rule that `engines.worker.activations` applies to vLLM."""
    *before, (_, mlp) = layer.blocks.values()
    seen: dict[str, Any] = {}

    def norm_done(norm: Any, args: Any, kwargs: Any, output: Any) -> None:
        if "block" in seen and "site" not in seen:
            seen.update(norm=norm, entered=inputs_of(args, kwargs)[0], normed=outputs_of(output)[0])

    def mlp_begins(_module: Any, args: Any, kwargs: Any) -> None:
        if "norm" in seen and not torch.equal(seen["entered"], hidden):
            is_post_norm = (
                seen["entered"] is seen["block"] and inputs_of(args, kwargs)[0] is not seen["normed"]
            )
            seen["site"] = mlp if is_post_norm else seen["norm"]
        seen.setdefault("site", None)

    with ExitStack() as undo:
        for _, block in before:
            hook = block.register_forward_hook(lambda _m, _a, out: seen.update(block=outputs_of(out)[0]))
            undo.enter_context(hook)
        for norm in layer.norms:
            undo.enter_context(norm.register_forward_hook(norm_done, with_kwargs=True))
        undo.enter_context(mlp.register_forward_pre_hook(mlp_begins, with_kwargs=True))
        call()
    return next((key for key, child in layer.module.named_children() if child is seen.get("site")), None)
