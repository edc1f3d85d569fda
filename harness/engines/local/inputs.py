"""What an engine's results rest on.

One rule holds for running engines and cached results alike: they are used again only if all that they really
read and imported is unchanged. And a run whose inputs changed under it gives no verdict and stores nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.checkpoints.stamps import ABSENT, Stamps, argument_stamps, first_change
from harness.engines.base import Side


class Inputs:
    def __init__(self, side: Side) -> None:
        self.given = side_stamps(side) | argument_stamps([side.engine_args, side.processor_args])
        """The models' and the arguments' files, which compiled code reads where that cannot be seen."""
        self.read: Stamps = {}
        """What its workers reported."""
        self.variables: set[str] = set()
        """The names of the environment variables that they asked for."""

    def add(self, news: Mapping[str, Any]) -> None:
        """A file keeps its first stamp, so that a worker that was started again cannot hide a change."""
        self.read = {**news["files"], **self.read}
        self.variables.update(news["variables"])

    @property
    def are_current(self) -> bool:
        """Whether a new start would read the same."""
        return first_change(self.given) is None and first_change(self.read) is None

    def changed(self, side: Side) -> str | None:
        """A file that appears meanwhile, in a place where the engine found none, spoils nothing it did."""
        existing = {path: known for path, known in self.read.items() if known != ABSENT and path[-1] != "/"}
        return first_change(side_stamps(side)) or first_change(self.given) or first_change(existing)


def side_stamps(side: Side) -> Stamps:
    checkpoints = (side.checkpoint, *side.checkpoint.adapters)
    return {path: known for checkpoint in checkpoints for path, known in checkpoint.stamps.items()}
