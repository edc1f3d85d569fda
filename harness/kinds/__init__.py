"""How each kind of output is obtained from two engines, and compared."""

from __future__ import annotations

from collections.abc import Sequence

from harness.core.job import Job
from harness.core.options import Options
from harness.kinds.base import Method
from harness.kinds.generate.greedy import Greedy
from harness.kinds.generate.inputs_only import InputsOnly
from harness.kinds.generate.sampled import Sampled
from harness.kinds.pooling.method import Pooling

METHODS: dict[str, Method] = {
    method.name: method for method in (InputsOnly(), Pooling(), Sampled(), Greedy())
}


def method_for(options: Options, jobs: Sequence[Job] = ()) -> Method:
    return next(method for method in METHODS.values() if method.is_chosen(options, jobs))
