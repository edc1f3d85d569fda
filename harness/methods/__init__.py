"""How each kind of output is obtained from two engines, and compared."""

from __future__ import annotations

from collections.abc import Sequence

from harness.core.job import Job
from harness.core.options import Options
from harness.methods.base import Method
from harness.methods.greedy import Greedy
from harness.methods.inputs_only import InputsOnly
from harness.methods.pooling import Pooling
from harness.methods.sampled import Sampled

METHODS: dict[str, Method] = {
    method.name: method for method in (InputsOnly(), Pooling(), Sampled(), Greedy())
}


def method_for(options: Options, jobs: Sequence[Job] = ()) -> Method:
    return next(method for method in METHODS.values() if method.is_chosen(options, jobs))
