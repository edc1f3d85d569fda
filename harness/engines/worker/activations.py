"""Records a model's activations in the same form on both engines.

Each row is kept as its projection on a few fixed random directions. That keeps relative errors to within
about a fifth, and memory at 256 bytes for each row and point, however wide the model is.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness.core.capture import ALONE
from harness.core.trace import save_array
from harness.engines.worker import structure
from harness.engines.worker.rows import as_rows, floats, inputs_of, like, outputs_of, swapped

DIRECTIONS = 32


class Recorder:
    """Hooks on a model, until `finish`. Points are named `PART/LAYER/WHAT`, in the order of the data."""

    def __init__(self, model: Any, found: structure.Structure | None = None) -> None:
        self._modules: dict[str, str] = {}
        self._kept: dict[str, list[np.ndarray]] = defaultdict(list)
        self._step: dict[str, list[np.ndarray]] = defaultdict(list)
        self._directions: dict[tuple[int, Any], Any] = {}
        self._hooks: list[Any] = []
        self._undo = ExitStack()
        self._count: int | None = None
        """How many rows the present stack of layers is working on."""
        self._last: dict[str, Any] = {}
        """What the present layer's last block gave, and the stream that then entered a norm."""
        self._is_past_layers = False
        self.found = found = found or structure.find(model)
        self._watch_stack("vision", found.vision)
        if found.projector:
            self._before("projector//input", *found.projector)
            self._after("projector//output", *found.projector)
        self._watch_stack("encoder", found.encoder)
        self._watch_stack("decoder", found.decoder)
        if found.outer_norms:
            self._watch_final_norm(found)

    def keep_rows(self, rows: slice) -> None:
        """End a step of a batch. Of the decoder's rows, only these are the watched request's."""
        for point, pieces in self._step.items():
            of_decoder = point.startswith(("decoder", "head"))
            self._kept[point] += [piece[rows] if of_decoder else piece for piece in pieces]
        self._step.clear()

    def unhook(self) -> None:
        self._undo.close()
        for hook in self._hooks:
            hook.remove()

    def finish(self, spool: str) -> dict[str, Any]:
        self.unhook()
        self.keep_rows(slice(None))
        points = {
            point: {"module": module, "file": save_array(spool, np.concatenate(self._kept[point]))}
            for point, module in self._modules.items()
            if len({piece.shape[1] for piece in self._kept[point]}) == 1
        }
        return {"points": points, "settings": {}}

    def _see(self, point: str, rows: Any) -> Any:
        """Keep a point's rows. A subclass may give other rows to take their place."""
        self._step[point].append(self._sketch(rows))

    def _pass(self, point: str, tensor: Any, container: Any) -> Any:
        """A hook's answer: None, or its arguments or output with the tensor replaced."""
        in_layers = not point.startswith(("projector", "head")) and self._count is not None
        if (rows := as_rows(tensor, self._count if in_layers else None)) is None:
            return None
        other = self._see(point, rows)
        return None if other is None else swapped(container, tensor, like(other, tensor))

    def _watch_stack(self, part: str, layers: list[structure.Layer]) -> None:
        for index, layer in enumerate(layers):
            if "do_not_compile" in vars(layer.module):
                self._route_through_hooks(layer.module)
            begin = partial(self._begin_layer, part)
            self._hooks.append(layer.module.register_forward_pre_hook(begin, with_kwargs=True))
            if index == 0:
                self._before(f"{part}//input", layer.name, layer.module)
            for kind, block in layer.blocks.items():
                if kind == "mlp" and len(layer.blocks) > 1:
                    self._watch_middle(f"{part}/{index}/middle", layer)
                self._after(f"{part}/{index}/{kind}", *block)
            self._after(f"{part}/{index}/output{ALONE}", layer.name, layer.module)
            self._after(f"{part}/{index}/output", layer.name, layer.module, with_residual=True)

    def _route_through_hooks(self, module: Any) -> None:
        """A module that vLLM could compile calls its own `forward`, past any hook."""
        own = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(module, "forward", own):
                return torch.nn.Module.__call__(module, *args, **kwargs)

        self._undo.enter_context(mock.patch.object(module, "forward", forward))

    def _begin_layer(self, part: str, _module: Any, args: Any, kwargs: Any) -> None:
        self._is_past_layers, self._last = False, {}
        if tensors := inputs_of(args, kwargs):
            hidden = tensors[0]
            self._count = hidden.shape[-2] if part == "decoder" else hidden.numel() // hidden.shape[-1]

    def _watch_middle(self, point: str, layer: structure.Layer) -> None:
        """The stream between the blocks is what enters the MLP's norm. Blocks side by side have none."""

        def block_done(_module: Any, _args: Any, output: Any) -> None:
            self._last = {"block": next(iter(outputs_of(output)), None)}

        def norm_begins(_module: Any, args: Any, kwargs: Any) -> None:
            if "block" in self._last and (tensors := inputs_of(args, kwargs)):
                self._last["follows block"] = len(tensors) == 1 and tensors[0] is self._last["block"]
                self._last["stream"] = _stream(tensors).clone()

        def norm_done(_module: Any, _args: Any, output: Any) -> None:
            self._last["normed"] = next(iter(outputs_of(output)), None)

        def mlp_begins(_module: Any, args: Any, kwargs: Any) -> None:
            if "stream" in self._last:
                given = inputs_of(args, kwargs)[0]
                # If the last norm was the attention's own, the MLP takes the stream itself.
                is_post_norm = self._last["follows block"] and given is not self._last["normed"]
                self._pass(point, given if is_post_norm else self._last["stream"], None)

        *before, mlp = layer.blocks.values()
        self._modules[point] = before[-1][0]
        self._hooks += [module.register_forward_hook(block_done) for _, module in before]
        self._hooks += [norm.register_forward_pre_hook(norm_begins, with_kwargs=True) for norm in layer.norms]
        self._hooks += [norm.register_forward_hook(norm_done) for norm in layer.norms]
        self._hooks.append(mlp[1].register_forward_pre_hook(mlp_begins, with_kwargs=True))

    def _watch_final_norm(self, found: structure.Structure) -> None:
        def norm_done(name: str, _module: Any, _args: Any, output: Any) -> Any:
            if not self._is_past_layers:
                return None
            self._is_past_layers, self._modules["head//norm"] = False, name
            return self._pass("head//norm", outputs_of(output)[0], output)

        last = found.decoder[-1].module
        self._hooks.append(last.register_forward_hook(lambda *_: setattr(self, "_is_past_layers", True)))
        self._hooks += [norm.register_forward_hook(partial(norm_done, n)) for n, norm in found.outer_norms]

    def _before(self, point: str, name: str, module: Any) -> None:
        def hook(_module: Any, args: Any, kwargs: Any) -> Any:
            tensors = inputs_of(args, kwargs)
            if not tensors or (other := self._pass(point, tensors[0], tensors[0])) is None:
                return None
            return swapped(args, tensors[0], other), swapped(kwargs, tensors[0], other)

        self._modules[point] = name
        self._hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _after(self, point: str, name: str, module: Any, with_residual: bool = False) -> None:
        def hook(_module: Any, args: Any, kwargs: Any, output: Any) -> Any:
            # A block of vLLM's that returns nothing has written into its last argument.
            tensors = outputs_of(output) or floats([*args, *kwargs.values()])[1:][-1:]
            if not tensors:
                return None
            return self._pass(point, _stream(tensors) if with_residual else tensors[0], output)

        self._modules[point] = name
        self._hooks.append(module.register_forward_hook(hook, with_kwargs=True))

    def _sketch(self, tensor: Any) -> np.ndarray:
        """A copy, made at once, since vLLM goes on to write over its tensors."""
        key = (tensor.shape[-1], tensor.device)
        if key not in self._directions:
            directions = np.random.RandomState(0).standard_normal((tensor.shape[-1], DIRECTIONS))
            self._directions[key] = torch.from_numpy(directions).to(tensor.device)
        return (as_rows(tensor).double() @ self._directions[key]).cpu().numpy()


def _stream(tensors: list[Any]) -> Any:
    """vLLM carries the residual stream as two tensors, whose sum is the stream of Transformers."""
    is_split = len(tensors) == 2 and tensors[0].shape == tensors[1].shape
    return tensors[0].float() + tensors[1].float() if is_split else tensors[0]
