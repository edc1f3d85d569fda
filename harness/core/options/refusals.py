"""Refuses an option that a kind of check would otherwise ignore."""

from __future__ import annotations

from harness.core.errors import InputError
from harness.core.options.declared import FLAGS, USES
from harness.core.options.settled import Options


def refuse_inapplicable(options: Options, kind: str, why: str) -> None:
    """`kind` is one of `KINDS`. `why` is a clause that says what this check is, and follows "but"."""
    defaults = Options("")
    for name, use in USES.items():
        if kind not in use.kinds and getattr(options, name) != getattr(defaults, name):
            shown = f"--{FLAGS[name].name}" if name in FLAGS else name
            raise InputError(f"{shown} does not apply. It {use.purpose}, but {why}. Leave it out.")
