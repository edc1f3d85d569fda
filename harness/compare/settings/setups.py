"""What differs between two sides' versions and settings."""

from __future__ import annotations

from typing import Any

from harness.compare.settings.config_keys import leaf, same
from harness.core.reported import CONFIG, PROCESSOR
from harness.core.result import Setup

FACTORS = ("factor", "long_factor")
Change = tuple[str, Any, Any]
"""A name, the reference's value and the candidate's."""


def changes(reference: Setup, candidate: Setup) -> list[Change]:
    """In their versions, checkpoints and arguments."""
    one, other = _facts(reference), _facts(candidate)
    return [
        (name, one.get(name), other.get(name)) for name in one | other if one.get(name) != other.get(name)
    ]


def _facts(setup: Setup) -> dict[str, Any]:
    names = ("engine", "version", "dtype", "device", "model", "checkpoint")
    given = {f"{kind} argument {k}": v for kind, values in setup.arguments.items() for k, v in values.items()}
    return {name: getattr(setup, name) for name in names} | setup.packages | given


def differing_settings(reference: dict[str, Any], candidate: dict[str, Any]) -> list[Change]:
    """Of those that both sides report."""
    both = [(name, value, candidate[name]) for name, value in reference.items() if name in candidate]
    return [
        (name, one, other)
        for name, one, other in both
        if name not in (CONFIG, PROCESSOR)
        and not (_same_scaling if name == "rope scaling" else same)(one, other)
    ]


def _same_scaling(reference: Any, candidate: Any) -> bool:
    """Engines and versions add keys of their own to a rope, or nest it by the kind of layer."""
    one, other = _flat(reference or {}), _flat(candidate or {})
    scales = [
        any(leaf(k) in FACTORS and v not in (None, 1) for k, v in side.items()) for side in (one, other)
    ]
    shared = (path for path in one.keys() & other.keys() if leaf(path) != "type")
    return scales[0] == scales[1] and all(same(one[path], other[path]) for path in shared)


def _flat(rope: dict[str, Any]) -> dict[str, Any]:
    nested = {f"{k}.{key}": v for k, own in rope.items() if isinstance(own, dict) for key, v in own.items()}
    return nested or rope
