"""Other formulas that a block may have been given. Each moves a row by less than its rounding does.

They show all the same, since rounding has no direction and they have one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from harness.engines.worker.structure import Layer

SHARPER = 0.02
Change = tuple[Any, str, Any]


def _sharper(layer: Layer) -> Iterator[Change]:
    """A factor on the attention's scale is also one on its queries, or on its keys."""
    for module in layer.module.modules():
        for name in ("scaling", "scale") if "Attention" in type(module).__name__ else ():
            if isinstance(value := getattr(module, name, None), float):
                yield module, name, value * (1 + SHARPER)


def _other_gelu(layer: Layer) -> Iterator[Change]:
    """The exact one for its approximation by tanh, and the reverse."""
    probe, gelu = torch.tensor([2.7]), torch.nn.functional.gelu
    for module in layer.module.modules():
        if "gelu" in type(module).__name__.lower() and not any(module.children()):
            for own, other in (("none", "tanh"), ("tanh", "none")):
                if torch.allclose(module(probe), gelu(probe, approximate=own), rtol=1e-5):
                    yield module, "forward", partial(gelu, approximate=other)


RIVALS: dict[str, tuple[Callable[[Layer], Iterator[Change]], str, float]] = {
    "sharpness": (_sharper, "attention", SHARPER),
    "gelu": (_other_gelu, "mlp", 1.0),
}
"""By name: what it changes, the block that this is in, and how many units of its direction that is."""


@contextmanager
def changed(changes: list[Change]) -> Iterator[None]:
    with ExitStack() as undo:
        for change in changes:
            undo.enter_context(mock.patch.object(*change))
        yield
