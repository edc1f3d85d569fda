"""What an engine shows of its insides, for `--explain`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.core.trace import Trace

ALONE = " alone"
"""Ends the name of a captured layer's output without its residual. Some of vLLM's layers return a residual
that they have already added."""
LOGITS = "head//logits"
HIDDEN, POOLED = "head//norm", "pooler//output"
"""The captured points of a pooling model's last hidden states and of its pooled vector."""


@dataclass(frozen=True)
class Step:
    """What a trial found inside a layer."""

    substituted: bool = False
    """Whether the other side's values could be put in at the suspect point."""
    name: str | None = None
    block: str | None = None
    errors: Sequence[float] = ()
    """At the suspect point, before and after the step got the other side's output."""
    modules: Sequence[str] = ()
    """Its module in Transformers, and the one that holds it on the other side."""
    others: Sequence[str] = ()
    """Later steps that differ as well."""
    idle: Sequence[str] = ()
    """Earlier steps that differ, and together change nothing."""
    ruled_out: Sequence[str] = ()
    weights: Sequence[Mapping[str, Any]] = ()
    """For each tensor that something is known of, a `code` and its facts."""
    is_in_block: bool = True
    """False if a module outside the layer's blocks could be the cause."""
    failure: str | None = None


@dataclass(frozen=True)
class Capture:
    """One request's activations, by the name of the point in the model where each was taken."""

    values: Mapping[str, np.ndarray]
    modules: Mapping[str, str]
    """The engine's own name for the module at each point."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    trace: Trace = field(default_factory=Trace)
    focus: str = ""
    """A file with one place's values in full, if that was asked for."""
    step: Step = field(default_factory=Step)
