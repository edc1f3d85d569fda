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


_GELUS: dict[str, Callable[[Any], Any]] = {
    "exact": torch.nn.functional.gelu,
    "tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "quick": lambda values: values * torch.sigmoid(1.702 * values),
}


def _other_gelu(swaps: dict[str, str], layer: Layer) -> Iterator[Change]:
    """A module's formula is told by what it computes."""
    probe = torch.tensor([2.7])
    for module in layer.module.modules():
        if "gelu" in type(module).__name__.lower() and not any(module.children()):
            for own, other in swaps.items():
                if torch.allclose(module(probe), _GELUS[own](probe), rtol=1e-5):
                    yield module, "forward", _GELUS[other]


RIVALS: dict[str, tuple[Callable[[Layer], Iterator[Change]], str, float]] = {
    "sharpness": (_sharper, "attention", SHARPER),
    "gelu": (partial(_other_gelu, {"exact": "tanh", "tanh": "exact"}), "mlp", 1.0),
    "quick_gelu": (partial(_other_gelu, {"exact": "quick", "tanh": "quick", "quick": "exact"}), "mlp", 1.0),
}
"""By name: what it changes, the block that this is in, and how many units of its direction that is."""


@contextmanager
def changed(changes: list[Change]) -> Iterator[None]:
    with ExitStack() as undo:
        for change in changes:
            undo.enter_context(mock.patch.object(*change))
        yield
