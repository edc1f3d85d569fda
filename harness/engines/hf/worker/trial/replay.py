"""Runs one layer of Transformers again and again, with the values at some of its sites replaced."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

from harness.core.trace import Trace
from harness.engines.hf.worker.trial.products import FirstProduct
from harness.engines.worker import structure
from harness.engines.worker.activations import Recorder
from harness.engines.worker.precision import full_float32
from harness.engines.worker.rows import as_rows, floats, inputs_of, like, outputs_of, swapped

Changes = Mapping["Site", list[Any]]


@dataclass(frozen=True)
class Site:
    """A place where values can be read, and as a rule replaced."""

    module: str
    """Its name within the layer."""
    what: str
    """`in` or `out` of a module, `core` for an attention's queries, keys and, if they go in with those,
    values, or `rope in` and `rope out`, which are only read."""


@dataclass
class Run:
    sites: dict[Site, list[Any]]
    """In the order in which they ran, up to the point."""
    result: Any
    """The rows at the point."""


class Replay(Recorder):
    def __init__(
        self,
        model: Any,
        found: structure.Structure,
        layer: structure.Layer,
        point: str,
        run: Callable[[], Trace],
    ) -> None:
        super().__init__(model, found)
        self.layer, self.point, self._run_model = layer, point, run
        self.parts = dict(_parts(layer.module))
        self.arguments: dict[str, Any] = {}
        """Those of each of the `parts`, in the last run."""
        self._call: tuple[Any, Any] = ((), {})
        self._changes: Changes = {}
        self._run = Run({}, None)
        self._inside: list[str] = []
        self._products: AbstractContextManager[Any] = nullcontext()
        self.head_size = 1
        """Of the queries at the core."""

    def __enter__(self) -> Replay:
        try:
            self._begin()
        except BaseException:
            self.unhook()
            raise
        return self

    def __exit__(self, *_error: object) -> None:
        self.unhook()

    def __call__(self, changes: Changes) -> Run:
        self._changes, self._run, self._inside = changes, Run({}, None), []
        args, kwargs = self._call
        with torch.no_grad(), full_float32(), self._products:
            self.layer.module(*map(_copy, args), **{key: _copy(value) for key, value in kwargs.items()})
        return self._run

    def _begin(self) -> None:
        def keep(_module: Any, args: Any, kwargs: Any) -> None:
            self._call = [*map(_copy, args)], {key: _copy(value) for key, value in kwargs.items()}

        with self.layer.module.register_forward_pre_hook(keep, with_kwargs=True):
            self._run_model()
        blocks = {n: m for n, m in self.layer.module.named_children() if structure.kind_of(n, m)}
        for name, module in {**blocks, **self.parts}.items():
            self._hooks.append(
                module.register_forward_pre_hook(partial(self._enters, name), with_kwargs=True)
            )
            self._hooks.append(module.register_forward_hook(partial(self._leaves, name), prepend=True))
        self._wrap(torch.nn.functional, "linear", self._linear)
        if "attention" not in self.layer.blocks:
            return
        code = sys.modules[type(self.layer.blocks["attention"][1]).__module__]
        for name in [name for name in vars(code) if re.match(r"apply_.*(rotary|rope)", name)]:
            self._wrap(code, name, self._rope)
        if hasattr(code, "eager_attention_forward"):
            self._wrap(code, "eager_attention_forward", self._core)
        if kernels := getattr(getattr(transformers, "AttentionInterface", None), "_global_mapping", None):
            self._undo.enter_context(mock.patch.dict(kernels, sdpa=partial(self._core, kernels["sdpa"])))
        if not any(site.what == "core" for site in self({}).sites):
            self._products = FirstProduct(self._at_core, self._tokens_before_core)

    def _tokens_before_core(self) -> int | None:
        block = self.layer.blocks["attention"][0].rpartition(".")[2]
        return self._count if self._inside == [block] and Site(block, "core") not in self._run.sites else None

    def _at_core(self, tensors: list[Any]) -> list[Any]:
        self.head_size = tensors[0].shape[-1]
        return self._at("core", tensors)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._undo.enter_context(mock.patch.object(owner, name, partial(around, getattr(owner, name))))

    def _see(self, point: str, rows: Any) -> None:
        if point == self.point:
            self._run.result = _kept(rows)

    def _at(self, what: str, tensors: list[Any]) -> list[Any]:
        """The tensors to go on with."""
        site, rows = Site(self._inside[-1], what), [as_rows(tensor, self._count) for tensor in tensors]
        if self._run.result is not None or not rows or any(each is None for each in rows):
            return tensors
        if site in self._changes:
            rows = self._changes[site]
            tensors = [like(each, tensor) for each, tensor in zip(rows, tensors, strict=True)]
        self._run.sites.setdefault(site, []).extend(map(_kept, rows))
        return tensors

    def _enters(self, name: str, _module: Any, args: Any, kwargs: Any) -> Any:
        self._inside.append(name)
        self.arguments[name] = args
        for old in inputs_of(args, kwargs)[:1]:
            [new] = self._at("in", [old])
            return swapped(args, old, new), swapped(kwargs, old, new)
        return None

    def _leaves(self, name: str, _module: Any, _args: Any, output: Any) -> Any:
        for old in outputs_of(output)[:1] if Site(name, "out") not in self._run.sites else ():
            [new] = self._at("out", [old])
            output = output if new is old else swapped(output, old, new)
        self._inside.pop()
        return output

    def _linear(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A router goes on to choose its experts, so its logits must be replaced before it returns."""
        output, name = original(*args, **kwargs), self._inside[-1] if self._inside else ""
        is_router = name in self.parts and is_router_name(name) and Site(name, "out") not in self._run.sites
        return self._at("out", [output])[0] if is_router else output

    def _rope(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if self._inside:
            self._at("rope in", floats(args)[: len(outputs_of(output))])
            self._at("rope out", outputs_of(output))
        return output

    def _core(self, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        given = self._at_core(list(args[:3])) if self._inside and len(floats(args[:3])) == 3 else args[:3]
        return original(module, *given, *args[3:], **kwargs)


def is_router_name(name: str) -> bool:
    return bool(re.search(r"(^|\.)(gate|router)(\.|$)", name)) and "shared" not in name


def is_experts_name(name: str) -> bool:
    return name.rpartition(".")[2] == "experts"


def _parts(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules that each make one step: norms, linear layers, routers, and all experts as one."""
    for key, child in module.named_children():
        name = prefix + key
        is_leaf = not any(child.children()) and any(True for _ in child.parameters())
        if is_leaf or structure.is_norm(child) or is_experts_name(name) or hasattr(child, "base_layer"):
            yield name, child
        else:
            yield from _parts(child, f"{name}.")


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _kept(rows: Any) -> Any:
    return rows.to("cpu", torch.float32, copy=True)
