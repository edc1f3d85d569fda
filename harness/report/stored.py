"""Reads a saved JSON result, from one check or from a whole pytest run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.core.errors import InputError
from harness.core.result import FORMAT, Result, StageSummary

REMEDY = "Save a result with `vllm-parity check MODEL --json FILE` or `pytest --parity-json FILE`."
_READER = TypeAdapter(Result)


def load_results(path: str | Path) -> list[Result]:
    data = read_json(Path(path))
    if not isinstance(data, dict) or "results" not in data:
        return [read_result(data, path)]
    _check_format(data, path)
    if not isinstance(data["results"], list):
        raise InputError(f"{path} is not a result: `results` is not a list. {REMEDY}")
    return [read_result(item, path, ("results", index)) for index, item in enumerate(data["results"])]


def read_json(path: Path, remedy: str = REMEDY) -> Any:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path. {remedy}") from None
    try:
        # Given bytes, `json` detects UTF-16, UTF-32 and byte order marks.
        return json.loads(raw)
    except json.JSONDecodeError as error:
        text = error.doc.strip()
        if not text:
            cause = "is empty"
        elif text.startswith("{"):
            cause = f"is cut short or damaged at line {error.lineno}, column {error.colno} ({error.msg})"
        else:
            cause = "is not JSON"
    except UnicodeDecodeError:
        cause = "is not JSON in UTF-8 or UTF-16, or is cut short"
    except (RecursionError, ValueError):
        cause = "is not a result: it is nested too deeply or holds an oversized number"
    raise InputError(f"{path} {cause}. {remedy}")


def _check_format(data: dict[str, Any], path: str | Path) -> None:
    found = data.get("format")
    if type(found) not in (int, float) or not data["format"] >= 1:
        raise InputError(f"{path} is not a result: it has no valid `format` number. {REMEDY}")
    if data["format"] > FORMAT:
        raise InputError(
            f"{path} has format {found}, and this release reads format {FORMAT}. "
            "Upgrade with `pip install --upgrade vllm-parity`."
        )


def read_result(data: Any, path: str | Path = "", within: tuple[str | int, ...] = ()) -> Result:
    """From the form of `Result.to_json`. Keys that a later release added are ignored."""
    if not isinstance(data, dict):
        place = f"`{_dotted(within)}`" if within else "its content"
        raise InputError(f"{path} is not a result: {place} is not a JSON object. {REMEDY}")
    if within:
        data = {"format": FORMAT, **data}
    # First, since a newer file's other keys may have any shape.
    _check_format(data, path)
    if absent := [key for key in ("verdict", "stage", "cases") if key not in data]:
        raise InputError(
            f"{path} is not a valid result: `{_dotted((*within, absent[0]))}` is missing. {REMEDY}"
        )
    try:
        result = _READER.validate_python(data)
        result.stages.setdefault("response", StageSummary())  # A file of format 1 may lack this stage.
        return result
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = _dotted((*within, *first["loc"]))
        problem = "is missing" if first["type"] == "missing" else f"is wrong ({first['msg']})"
        raise InputError(f"{path} is not a valid result: `{place}` {problem}. {REMEDY}") from None


def _dotted(keys: tuple[str | int, ...]) -> str:
    return ".".join(map(str, keys))
