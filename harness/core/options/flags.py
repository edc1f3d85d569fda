"""How an option is given on a command line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.core.options.uses import Use


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    """None for a switch."""
    name: str = ""
    """Without dashes in front. By default it is the field's name."""
    kind: type = str
    repeatable: bool = False
    parse: Callable[[Any], Any] = lambda value: value
    bounds: tuple[float, float] | None = None
    """The least and the most that a number may be. By default it may be anything above 0."""
    repeated: bool = True
    """Whether it goes into the command that repeats a check."""
    record: bool = True
    """Whether `vllm-parity record` takes it too."""
    survey: bool = False
    """Whether `vllm-parity survey` takes it too."""

    @property
    def commands(self) -> list[str]:
        return ["check", *["record"] * self.record, *["survey"] * self.survey]


def option(default: Any, use: Use, *flag: Any, **details: Any) -> Any:
    """A field of `Declared`. What follows `use` is given to its `Flag`."""
    return field(default_factory=lambda: default, metadata={"use": use, "flag": Flag(*flag, **details)})
