"""How each kind of output is obtained from two engines, and compared."""

from __future__ import annotations

from harness.core.options import Options
from harness.methods.base import Method
from harness.methods.greedy import Greedy
from harness.methods.inputs_only import InputsOnly

METHODS: dict[str, Method] = {method.name: method for method in (InputsOnly(), Greedy())}


def method_for(options: Options) -> Method:
    return next(method for method in METHODS.values() if method.is_chosen(options))
