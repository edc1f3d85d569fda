"""Each side prepares its prompts and pixels, and no model runs."""

from __future__ import annotations

from harness.core.errors import InputError
from harness.engines.base import Capability, Side
from harness.kinds.base import Method


class InputsOnly(Method):
    name = "inputs only"
    runs_model = False

    def accept(self, side: Side) -> None:
        if not side.can(Capability.PIXELS):
            raise InputError(
                "--inputs-only needs engines that show their pixels, which a server does not. Leave it out."
            )
