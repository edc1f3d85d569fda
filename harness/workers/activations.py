"""Records a model's activations in the same form on both engines.

Each row is kept as its projection on a few fixed random directions. That keeps relative errors to within
about a fifth, and memory at 256 bytes for each row and point, however wide the model is.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.core.trace import ALONE, save_array
from harness.workers import structure

DIRECTIONS = 32


class Recorder:
    """Hooks on a model, until `finish`. Points are named `PART/LAYER/WHAT`, in the order of the data."""

    def __init__(self, model: Any, found: structure.Structure | None = None) -> None:
        self._modules: dict[str, str] = {}
        self._kept: dict[str, list[np.ndarray]] = defaultdict(list)
        self._step: dict[str, list[np.ndarray]] = defaultdict(list)
        self._directions: dict[tuple[int, Any], Any] = {}
        self._hooks: list[Any] = []
        self._norm_input: np.ndarray | None = None
        found = found or structure.find(model)
        self._watch_stack("vision", found.vision)
        if found.projector:
            self._before("projector//input", *found.projector)
            self._after("projector//output", *found.projector)
        self._watch_stack("decoder", found.decoder)
        if found.final_norm:
            self._after("head//norm", *found.final_norm)
        self._settings = _settings(found)

    def keep_rows(self, rows: slice) -> None:
        """End a step of a batch. Of the decoder's rows, only these are the watched request's."""
        for point, pieces in self._step.items():
            of_decoder = point.startswith(("decoder", "head"))
            self._kept[point] += [piece[rows] if of_decoder else piece for piece in pieces]
        self._step.clear()

    def finish(self, spool: str) -> dict[str, Any]:
        for hook in self._hooks:
            hook.remove()
        self.keep_rows(slice(None))
        points = {
            point: {"module": module, "file": save_array(spool, np.concatenate(self._kept[point]))}
            for point, module in self._modules.items()
            if self._kept[point]
        }
        return {"points": points, "settings": self._settings}

    def _watch_stack(self, part: str, layers: list[structure.Layer]) -> None:
        for index, layer in enumerate(layers):
            if index == 0:
                self._before(f"{part}//input", layer.name, layer.module)
            self._after(f"{part}/{index}/attention", *layer.attention)
            # What enters the last norm before the MLP is the stream that the attention block left.
            self._modules[f"{part}/{index}/middle"] = layer.attention[0]
            self._hooks += [
                n.register_forward_pre_hook(self._see_norm, with_kwargs=True) for n in layer.norms
            ]
            middle = partial(self._keep_norm_input, f"{part}/{index}/middle")
            self._hooks.append(layer.mlp[1].register_forward_pre_hook(middle))
            self._after(f"{part}/{index}/mlp", *layer.mlp)
            self._after(f"{part}/{index}/output", layer.name, layer.module, with_residual=True)
            self._after(f"{part}/{index}/output{ALONE}", layer.name, layer.module)

    def _before(self, point: str, name: str, module: Any) -> None:
        def hook(_module: Any, args: Any, kwargs: Any) -> None:
            # vLLM passes positions first, which are integers.
            if tensors := _floats([kwargs.get("hidden_states"), *args, *kwargs.values()]):
                self._step[point].append(self._sketch(tensors[0]))

        self._modules[point] = name
        self._hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _after(self, point: str, name: str, module: Any, with_residual: bool = False) -> None:
        def hook(_module: Any, _args: Any, output: Any) -> None:
            if tensors := _floats(output if isinstance(output, (tuple, list)) else [output]):
                self._step[point].append(self._stream(tensors) if with_residual else self._sketch(tensors[0]))

        self._modules[point] = name
        self._hooks.append(module.register_forward_hook(hook))

    def _see_norm(self, _module: Any, args: Any, kwargs: Any) -> None:
        tensors = _floats([*args, *kwargs.values()])
        self._norm_input = self._stream(tensors) if tensors else None

    def _keep_norm_input(self, point: str, _module: Any, _args: Any) -> None:
        if self._norm_input is not None:
            self._step[point].append(self._norm_input)
        self._norm_input = None

    def _stream(self, tensors: list[Any]) -> np.ndarray:
        """vLLM carries the residual stream as two tensors, whose sum is the stream of Transformers."""
        split = len(tensors) == 2 and tensors[0].shape == tensors[1].shape
        return self._sketch(tensors[0]) + self._sketch(tensors[1]) if split else self._sketch(tensors[0])

    def _sketch(self, tensor: Any) -> np.ndarray:
        """A copy, made at once, since vLLM goes on to write over its tensors."""
        key = (tensor.shape[-1], tensor.device)
        if key not in self._directions:
            directions = np.random.RandomState(0).standard_normal((tensor.shape[-1], DIRECTIONS))
            self._directions[key] = torch.from_numpy(directions).to(tensor.device)
        return (tensor.detach().reshape(-1, tensor.shape[-1]).double() @ self._directions[key]).cpu().numpy()


def _floats(values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def _settings(found: structure.Structure) -> dict[str, Any]:
    """What the first decoder layer really computes with, whatever the config says."""
    if not found.decoder:
        return {}
    layer = found.decoder[0]
    attention, norm = layer.attention[1], layer.norms[0] if layer.norms else None
    kernel = getattr(getattr(attention, "attn", None), "impl", None)
    values = {
        "norm epsilon": getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None),
        "attention scale": getattr(kernel, "scale", None) or getattr(attention, "scaling", None),
        "rope theta": getattr(getattr(attention, "rotary_emb", None), "base", None),
    }
    return {name: value for name, value in values.items() if isinstance(value, (int, float))}
