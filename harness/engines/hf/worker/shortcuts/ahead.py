"""Runs a model's vision or audio tower before the candidate's tokens are known, and keeps what it gave.

The tower is most of a pass, and sees no token. It runs inside the same pass as ever, which is cut short after
it. A later pass takes the result only if it calls the tower with the same values, so no figure changes.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

TOWERS = ("get_image_features", "get_video_features", "get_audio_features")
MOST_BYTES = 1 << 28
_PLAIN = (type(None), bool, int, float, str)


class _CutShort(BaseException):
    pass


class Ahead:
    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}
        self._bytes = 0

    def can_keep(self, model: Any) -> bool:
        return self._bytes < MOST_BYTES and bool(_towers(model))

    def keep(self, model: Any, adapter: object, run: Callable[[], object]) -> None:
        """`run` begins a pass. If that fails, so will the real one, which then says why."""

        def keeping(name: str, tower: Any, /, *args: Any, **kwargs: Any) -> None:
            if (key := _key(name, adapter, args, kwargs)) and key not in self._kept:
                found = tower(*args, **kwargs)
                self._bytes += sum(t.nbytes for t in tree_leaves(found) if isinstance(t, torch.Tensor))
                self._kept[key] = found
            raise _CutShort

        with _through(model, keeping), suppress(_CutShort, Exception):
            run()

    @contextmanager
    def used(self, model: Any, adapter: object) -> Iterator[None]:
        """Not for a pass that watches or changes the tower's modules, since those may not run."""

        def recalling(name: str, tower: Any, /, *args: Any, **kwargs: Any) -> Any:
            key = _key(name, adapter, args, kwargs)
            return copy.deepcopy(self._kept[key]) if key in self._kept else tower(*args, **kwargs)

        with _through(model, recalling) if self._kept else ExitStack():
            yield


def _towers(model: Any) -> list[tuple[Any, str]]:
    """Only Transformers' own, which leave nothing behind in the model. A codebook's choices are watched."""
    if any(name.endswith("vqmodel") for name, _ in model.named_modules()):
        return []
    owners = dict.fromkeys([model, getattr(model, "base_model", model)])
    methods = ((owner, name, getattr(owner, name, None)) for owner in owners for name in TOWERS)
    return [(o, name) for o, name, m in methods if m and m.__module__.startswith("transformers.models.")]


@contextmanager
def _through(model: Any, call: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name in _towers(model):
            through = partial(call, f"{type(owner).__name__}.{name}", getattr(owner, name))
            undo.enter_context(mock.patch.object(owner, name, through))
        yield


def _key(*call: Any) -> str:
    """Empty if an argument's value cannot be told."""
    leaves, shape = tree_flatten(call)
    whole = hashlib.sha256(repr(shape).encode())
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            whole.update(repr((leaf.dtype, leaf.shape, leaf.stride())).encode())
            whole.update(leaf.contiguous().cpu().view(-1).view(torch.uint8).numpy())
        elif isinstance(leaf, _PLAIN):
            whole.update(repr([leaf]).encode())
        else:
            return ""
    return whole.hexdigest()
