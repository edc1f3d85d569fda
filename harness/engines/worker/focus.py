"""Keeps one place of a model in full: a point, and all that its layer computes and has loaded.

The file that this writes is what `hf_trial` holds against the reference. In it, `MODULE in N` and
`MODULE out N` are a module's arguments and results, with a row for each token.
"""

from __future__ import annotations

import io
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness.core.capture import ALONE
from harness.core.system.files import store
from harness.engines.worker import structure
from harness.engines.worker.activations import Recorder
from harness.engines.worker.rows import as_rows, inputs_of, outputs_of

SMALL = 1 << 17
"""A parameter of at most this many values is kept whole."""
PROBES = 8
MOST_BYTES = 1 << 31
"""Of a layer's values. Past that, what is missing counts as unseen, and no step is named from it."""


class Focus(Recorder):
    def __init__(self, model: Any, point: str, found: structure.Structure | None = None) -> None:
        super().__init__(model, found)
        self._layer, self._part = layer_at(self.found, point), point.partition("/")[0]
        output = f"{point.rpartition('/')[0]}/output"
        self._wanted = {point, *((output, output + ALONE) if self._layer else ())}
        self._is_inside, self._room = False, MOST_BYTES
        if self._layer is None:
            return
        layer = self._layer.module
        self._hooks.append(layer.register_forward_pre_hook(lambda *_: setattr(self, "_is_inside", True)))
        for name, module in layer.named_modules(prefix=self._layer.name):
            if hasattr(module, "impl"):  # vLLM may call its attention's `forward` itself, past any hook.
                watched = partial(self._through, name, module.forward)
                self._undo.enter_context(mock.patch.object(module, "forward", watched))
                continue
            enters = module.register_forward_pre_hook(partial(self._enters, name), with_kwargs=True)
            self._hooks += [enters, module.register_forward_hook(partial(self._leaves, name))]
        self._hooks.append(layer.register_forward_hook(lambda *_: setattr(self, "_is_inside", False)))

    def finish(self, spool: str) -> dict[str, Any]:
        found = super().finish(spool)
        arrays: dict[str, Any] = {
            key.partition("|")[2]: np.concatenate(pieces)
            for key, pieces in self._kept.items()
            if "|" in key and len({piece.shape[1] for piece in pieces}) == 1
        }
        arrays |= _weights(self._layer) if self._layer else {}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        settings = layer_settings(self._layer) if self._layer else {}
        return {**found, "settings": settings, "focus": str(store(Path(spool), buffer.getvalue(), ".npz"))}

    def _see(self, point: str, rows: Any) -> None:
        super()._see(point, rows)
        if point in self._wanted:
            self._keep(point, rows)

    def _keep(self, key: str, rows: Any) -> None:
        # The part comes first, since it decides how a batch's rows are cut.
        self._step[f"{self._part}|{key}"].append(_array(rows))

    def _through(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self._enters(name, None, args, kwargs)
        self._leaves(name, None, None, output := forward(*args, **kwargs))
        return output

    def _enters(self, name: str, _module: Any, args: Any, kwargs: Any) -> None:
        self._keep_each(f"{name} in", inputs_of(args, kwargs))

    def _leaves(self, name: str, _module: Any, _args: Any, output: Any) -> None:
        self._keep_each(f"{name} out", outputs_of(output))

    def _keep_each(self, label: str, tensors: list[Any]) -> None:
        """Layers may share a module, such as the rope, so only calls from inside this one count."""
        for number, tensor in enumerate(tensors if self._is_inside else ()):
            self._room -= 4 * tensor.numel()
            if self._room >= 0 and (rows := as_rows(tensor, self._count)) is not None:
                self._keep(f"{label} {number}", rows)


def recorder_for(model: Any, point: str) -> Recorder:
    return Focus(model, point) if point else Recorder(model)


def layer_at(found: structure.Structure, point: str) -> structure.Layer | None:
    part, index, _ = point.split("/")
    return getattr(found, part)[int(index)] if index else None


def probes(width: int) -> Any:
    """Fixed random inputs. What a linear layer makes of them stands for its matrix, packed or not."""
    return torch.from_numpy(np.random.RandomState(1).standard_normal((PROBES, width))).float()


def matrix_of(module: Any) -> Any:
    """The weight of one of Transformers' linear layers, as inputs by outputs. None for another module."""
    weight = getattr(module, "weight", None)
    if not (isinstance(weight, torch.Tensor) and weight.ndim == 2 and weight.is_floating_point()):
        return None
    return weight.detach() if type(module).__name__ == "Conv1D" else weight.detach().T


def layer_settings(layer: structure.Layer) -> dict[str, Any]:
    """What the layer's own modules compute with, whatever the config says. None is left out as unread."""
    attention = layer.blocks.get("attention", ("", None))[1]
    norm, kernel = layer.norms[0] if layer.norms else None, getattr(attention, "attn", attention)
    values = {
        "norm epsilon": getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None),
        "attention scale": getattr(getattr(kernel, "impl", None), "scale", None)
        or getattr(attention, "scaling", None),
        "window": getattr(kernel, "sliding_window", None) or getattr(attention, "sliding_window", None),
        "rope theta": getattr(getattr(attention, "rotary_emb", None), "base", None),
    }
    return {name: value for name, value in values.items() if isinstance(value, (int, float))}


def _weights(layer: structure.Layer) -> dict[str, np.ndarray]:
    found = {}
    for name, module in layer.module.named_modules(prefix=layer.name):
        for key, value in module.named_parameters(recurse=False):
            if value.ndim == 1 and 0 < value.numel() <= SMALL:
                found[f"{name} {key}"] = _array(value)
            elif value.ndim == 3 and value.is_floating_point() and "expert" in name:
                found[f"{name} norms {key}"] = _array(expert_norms(value))
        with suppress(Exception), torch.no_grad():  # A layer that cannot be called by itself is left unread.
            if hasattr(module, "quant_method") and hasattr(module, "input_size"):
                inputs = probes(module.input_size).to(module.weight.device, module.params_dtype)
                found[f"{name} matrix"] = _array(module.quant_method.apply(module, inputs, None))
            elif (matrix := matrix_of(module)) is not None and not hasattr(module, "base_layer"):
                found[f"{name} matrix"] = _array(probes(len(matrix)).to(matrix) @ matrix)
    return found


def expert_norms(weights: Any) -> Any:
    """One for each expert. Packing reorders a matrix, and leaves this as it is."""
    return torch.stack([each.detach().double().norm() for each in weights])


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()
