"""Shows on stderr that long work goes on: a spinner on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from typing import Any

SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self) -> None:
        self._spinner: Any = None
        self._began = time.monotonic()
        self._last_line = -float("inf")
        self._activities: set[str] = set()

    def __enter__(self) -> Progress:
        if sys.stderr.isatty():
            from rich.console import Console

            self._spinner = Console(stderr=True).status("")
            self._spinner.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if self._spinner:
            self._spinner.stop()

    def show(self, activity: str, done: int | None = None, total: int | None = None) -> None:
        now = time.monotonic()
        text = f"[{now - self._began:3.0f} s] {activity}" + (f": {done} of {total} cases" if total else "")
        if self._spinner:
            from rich.text import Text

            self._spinner.update(Text(text))
        elif activity not in self._activities or now - self._last_line > SECONDS_BETWEEN_LINES:
            self._activities.add(activity)
            self._last_line = now
            say(text)


def say(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)
