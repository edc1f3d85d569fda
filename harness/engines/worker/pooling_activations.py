"""Records a pooling model's activations: its layers, what enters its pooler, and the pooled vector."""

from __future__ import annotations

from typing import Any

import torch

from harness.core.capture import HIDDEN, POOLED
from harness.engines.worker import structure
from harness.engines.worker.activations import Recorder


class PoolingRecorder(Recorder):
    def __init__(self, model: Any, is_encoder: bool) -> None:
        super().__init__(model, structure_of(model, is_encoder))
        self._names = {module: name for name, module in model.named_modules()}

    def watch_vllm(self, model: Any) -> None:
        self._before(HIDDEN, "pooler", model.pooler)
        # It keeps each task's pooler in a plain dictionary, where torch does not look.
        names = dict(self._names)
        for task, pooler in getattr(model.pooler, "poolers_by_task", {}).items():
            names |= {module: name for name, module in pooler.named_modules(prefix=f"pooler.{task}")}
        for module, name in names.items():
            if any(kind.__name__ == "SequencePoolingMethod" for kind in type(module).__mro__):
                self._watch_pooling(module, name, lambda output: output)

    def watch_reference(self, model: Any, library: Any) -> None:
        """`model` is Transformers', and `library` is sentence-transformers' around it, if there is one."""
        base = model.base_model
        self._modules[HIDDEN] = self._names[base] or type(base).__name__
        self._modules[POOLED] = "its pooling"
        # sentence-transformers calls its model's `forward` itself, which passes over that model's own hooks.
        owner, key = (library[0], "token_embeddings") if library is not None and base is model else (base, 0)
        self._hooks.append(
            owner.register_forward_hook(lambda _m, _a, out: self._step[HIDDEN].append(self._sketch(out[key])))
        )
        for module in self._names if library is not None else ():
            if type(module).__name__ == "Pooling":
                self._watch_pooling(module, self._names[module], lambda output: output["sentence_embedding"])
        if base is not model:
            self._watch_classifier(model)

    def keep_pooled(self, values: Any) -> None:
        rows = torch.stack(values) if isinstance(values, list) else values
        self._step[POOLED].append(self._sketch(rows))

    def _watch_pooling(self, module: Any, name: str, values_of: Any) -> None:
        def hook(_module: Any, _arguments: Any, output: Any) -> None:
            self._modules[POOLED] = name
            self.keep_pooled(values_of(output))

        self._hooks.append(module.register_forward_hook(hook))

    def _watch_classifier(self, model: Any) -> None:
        """Transformers pools with no module. Its result is the first lone vector that enters a Linear."""

        def hook(module: Any, arguments: Any) -> None:
            values = arguments[0]
            # A decoder scores every token, and then keeps the last one's scores.
            is_last = module is getattr(model, "score", None) and "Sequence" in type(model).__name__
            if not self._step[POOLED] and (values.ndim == 2 or is_last):
                self._modules[POOLED] = f"the input of {self._names[module]}"
                self.keep_pooled(values[:, -1] if values.ndim == 3 else values)

        for module, name in self._names.items():
            if isinstance(module, torch.nn.Linear) and ".layer" not in name:
                self._hooks.append(module.register_forward_pre_hook(hook))


def structure_of(model: Any, is_encoder: bool) -> structure.Structure:
    layers = _only_stack(model)
    return structure.Structure(encoder=layers) if is_encoder else structure.Structure(decoder=layers)


def _only_stack(model: Any) -> list[structure.Layer]:
    stacks = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList):
            layers = [_layer(f"{name}.{index}", child) for index, child in module.named_children()]
            if layers and all(layers):
                stacks.append([layer for layer in layers if layer])
    return stacks[0] if len(stacks) == 1 else []


def _layer(name: str, module: Any) -> structure.Layer | None:
    """BERT's MLP is two modules, of which `output` is the second. Its norms are inside its blocks."""
    children = dict(module.named_children())
    if {"attention", "intermediate", "output"} <= children.keys():
        blocks = [(f"{name}.{part}", children[part]) for part in ("attention", "output")]
        return structure.Layer(name, module, dict(zip(("attention", "mlp"), blocks, strict=True)), [])
    layer = structure.layer_of(name, module)
    return layer if structure.is_plain(layer) else None
