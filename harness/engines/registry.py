"""From the name that a user gives to an engine."""

from __future__ import annotations

import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from harness.core.errors import InputError, loaded
from harness.core.secrets import without_credentials
from harness.engines.base import Capability, Engine
from harness.engines.hf.engine import HfEngine
from harness.engines.recording.engine import RecordedEngine
from harness.engines.vllm.engine import VllmEngine

ENTRY_POINT_GROUP = "vllm_parity.engines"
BUILT_IN = {"hf": HfEngine, "vllm": VllmEngine}
_LIKE_AN_ADDRESS = re.compile(
    r"""(?xs) :.*@ | \?.*= | /v1/?([?\#]|$)            # a password, a query or the route
    | (^|@|//) [\w.\[\]:-]+ :\d+ ([/?\#]|$)            # a host and a port
    | @[a-z][\w-]* ($ | (\.[\w-]+)*\.[a-z]{2,} (/|$))  # a host after a user"""
)


def find_engine(given: Any, folder: Path) -> Engine:
    """`given` is a name, a URL, a recording or an open runner. A recording will be unpacked in `folder`."""
    if isinstance(engine := getattr(given, "_engine", given), Engine):
        return engine
    if not isinstance(given, str | Path):
        raise InputError(
            f"A {type(given).__name__} is not an engine. Give a name, a path or an open VllmRunner."
        )
    if isinstance(given, str) and (engine := engine_named(given)):
        return engine
    if (path := Path(given).expanduser()).is_file():
        return RecordedEngine(path, folder)
    if _LIKE_AN_ADDRESS.search(str(given)):
        # It is not repeated, since it may hold a secret.
        raise InputError(
            "An engine is given as an address with no http://. A server's URL must look like "
            "http://host:port/v1. Put its key in VLLM_API_KEY."
        )
    installed = "".join(f"{name}, " for name in sorted(entry_points(group=ENTRY_POINT_GROUP).names))
    raise InputError(
        f"{without_credentials(given)!r} is neither an engine nor a file. Give hf, vllm, {installed}"
        "hf@VERSION, vllm@VERSION, vllm@path/to/python, a server's URL, or the path of a recording."
    )


def engine_named(text: str) -> Engine | None:
    """For a URL, `NAME` or `NAME@WHERE`. An entry point cannot take the place of a built-in engine."""
    if text.lower().startswith(("http://", "https://")):
        from harness.engines.server.engine import ServerEngine

        return ServerEngine(text)
    name, at, where = text.partition("@")
    engine = BUILT_IN.get(name) or _installed(name)
    return engine(where if at else None) if engine else None


def _installed(name: str) -> type[Engine] | None:
    for point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        with loaded(point) as engine:
            if not (isinstance(engine, type) and issubclass(engine, Engine)) or engine.__abstractmethods__:
                raise TypeError("it is not a subclass of harness.Engine with a `start` method")
            if Capability.GENERATE not in engine.capabilities:
                raise TypeError("its `capabilities` lack Capability.GENERATE")
        return engine
    return None
