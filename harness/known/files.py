"""Reads a file of known differences, which has the form of a survey's JSON."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.core.errors import InputError
from harness.known.entries import Entry, Known
from harness.known.history import range_of

SHIPPED = Path(__file__).with_name("known.json")
REMEDY = "Give a file from `vllm-parity survey --json FILE`, or `default` for the one that we ship."


def read_known(given: str | Path | None) -> Known:
    """`given` is a path, `default`, or None for nothing known."""
    if given is None:
        return Known([])
    return _shipped() if given == "default" else _read(Path(given).expanduser())


@cache
def _shipped() -> Known:
    return _read(SHIPPED)


def _read(path: Path) -> Known:
    try:
        known = TypeAdapter(Known).validate_python(migrated(json.loads(path.read_bytes())))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {REMEDY}") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(
            f"{path} is not a list of known differences: {place}: {first['msg']}. {REMEDY}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). {REMEDY}") from None
    for entry in known.architectures:
        if entry.verdict != "equivalent" and entry.status != "left out" and (lack := _lack(entry)):
            raise InputError(
                f"In {path}, {entry.name} needs {lack}, or it could cover another fault. {REMEDY}"
            )
    return known


def migrated(data: Any) -> Any:
    """In format 1, which a survey also saves, an entry covers only its own `versions`."""
    if not isinstance(data, dict) or data.get("format", 1) != 1:
        return data
    rows, causes = data.get("architectures"), data.get("causes")
    for one in [
        *(rows if isinstance(rows, list) else ()),
        *(causes.values() if isinstance(causes, dict) else ()),
    ]:
        if isinstance(one, dict):
            one["history"] = {"only_as_seen": True}
    return data | {"format": 2}


def _lack(entry: Entry) -> str | None:
    if entry.verdict == "different" and entry.stage is None:
        return "a `stage`"
    if entry.verdict == "error" and not (entry.reason or "").strip():
        return "a `reason`, which may be a part of the message"
    if set(entry.versions) != {"candidate", "reference"} or None in map(range_of, entry.versions.values()):
        return '`versions`, such as {"candidate": "vllm 0.32.0", "reference": "transformers >=5.19,<6"}'
    engines = {name.partition(" ")[0] for name in entry.versions.values()}
    if entry.history.fixed and entry.history.fixed.partition(" ")[0] not in engines:
        return "one of its own engines in `fixed`"
    return None
