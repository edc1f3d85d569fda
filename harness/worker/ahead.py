"""Runs the reference's image or audio encoder early, on the cores that the candidate's start leaves idle.

A layer's kept output is used once, and only in place of a call with equal arguments.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_flatten, tree_map

from harness.worker import structure

BYTES_KEPT = 1 << 28
NICENESS = 10
PLAIN = (type(None), bool, int, float, str)


class _Enough(BaseException):
    """Leaves a forward pass. No `except Exception` in a model's code can catch it."""


class Ahead:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._kept: list[tuple[Any, Any, Any]] = []
        """A layer, its arguments and its output."""

    def work(self, passes: Iterable[Callable[[], Any]], has_time: Callable[[], bool]) -> None:
        """Run each forward pass to the end of the encoder, for as long as there is time."""
        layers, threads, size = self._layers(), torch.get_num_threads(), 0
        if not layers or threads == 1:
            return

        def leave_in_time(*_: Any) -> None:
            if size >= BYTES_KEPT or not has_time():
                raise _Enough

        def keep(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal size
            arguments = _cloned((args, kwargs))
            output = forward(*args, **kwargs)
            self._kept.append((layer, arguments, _cloned(output)))
            size += sum(getattr(leaf, "nbytes", 0) for leaf in tree_flatten((arguments, output))[0])
            if layer is layers[-1]:
                raise _Enough
            return output

        def run_all() -> None:
            if sys.platform == "linux":
                os.nice(NICENESS)  # There it is the thread's own, and ends with it.
            torch.set_num_threads(threads // 2)
            for run in passes:
                with suppress(_Enough):
                    leave_in_time()
                    run()

        with _through(layers, keep), ExitStack() as undo:
            undo.callback(torch.set_num_threads, threads)
            undo.callback(register_module_forward_pre_hook(leave_in_time).remove)
            undo.enter_context(ThreadPoolExecutor(1)).submit(run_all).result()

    @contextmanager
    def spent(self) -> Iterator[None]:
        """Use what was kept, and then drop the rest. Hooks inside a layer do not see it run."""
        kept, self._kept = self._kept, []

        def recall(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            for at, (owner, arguments, _) in enumerate(kept):
                if owner is layer and _equal(arguments, (args, kwargs)):
                    return kept.pop(at)[2]
            return forward(*args, **kwargs)

        with _through(self._layers() if kept else [], recall):
            yield

    def _layers(self) -> list[Any]:
        return [layer.module for layer in structure.find(self._model).vision]


@contextmanager
def _through(layers: list[Any], call: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(mock.patch.object(layer, "forward", partial(call, layer, layer.forward)))
        yield


def _cloned(values: Any) -> Any:
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, values)


def _equal(one: Any, other: Any) -> bool:
    """Objects that may hold state, such as a cache, equal nothing."""
    (ours, our_shape), (theirs, their_shape) = tree_flatten(one), tree_flatten(other)
    return our_shape == their_shape and all(
        type(a) is type(b)
        and (
            a.dtype == b.dtype and a.equal(b) if isinstance(a, torch.Tensor) else type(a) in PLAIN and a == b
        )
        for a, b in zip(ours, theirs, strict=True)
    )
