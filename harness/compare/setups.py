"""What differs between two sides' versions and settings."""

from __future__ import annotations

from typing import Any

from harness.core.result import Setup

Change = tuple[str, Any, Any]
"""A name, the reference's value and the candidate's."""


def changes(reference: Setup, candidate: Setup) -> list[Change]:
    ours, theirs = _facts(reference), _facts(candidate)
    found = [(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
    return [(name, a, b) for name, a, b in found if a != b] + differing_settings(
        reference.settings, candidate.settings
    )


def _facts(setup: Setup) -> dict[str, Any]:
    names = ("engine", "version", "dtype", "device", "model", "checkpoint")
    given = {f"{kind} argument {k}": v for kind, values in setup.arguments.items() for k, v in values.items()}
    return {name: getattr(setup, name) for name in names} | setup.packages | given


def differing_settings(reference: dict[str, Any], candidate: dict[str, Any]) -> list[Change]:
    """Of those that both sides report."""
    both = [(name, value, candidate[name]) for name, value in reference.items() if name in candidate]
    return [(name, ours, theirs) for name, ours, theirs in both if not _same(ours, theirs)]


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return abs(ours - theirs) <= 1e-6 * abs(ours)
    return bool(ours == theirs)
