"""Reads a saved JSON result, from one check or from a whole pytest run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.errors import InputError
from harness.report.schema import StoredResult
from harness.result import FORMAT

REMEDY = "Save a result with `vllm-parity check MODEL --json FILE` or `pytest --parity-json FILE`."


def load_results(path: str | Path) -> list[dict[str, Any]]:
    """The file's results in the form of `Result.to_json`. Those of a pytest run also have `test`."""
    data = _read(Path(path))
    if not isinstance(data, dict) or "results" not in data:
        return [_validated(data, path, ())]
    _check_format(data, path)
    if not isinstance(data["results"], list):
        raise InputError(f"{path} is not a result: `results` is not a list. {REMEDY}")
    return [_validated(item, path, ("results", index)) for index, item in enumerate(data["results"])]


def _read(path: Path) -> Any:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path. {REMEDY}") from None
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
    raise InputError(f"{path} {cause}. {REMEDY}")


def _check_format(data: dict[str, Any], path: str | Path) -> None:
    found = data.get("format")
    if type(found) not in (int, float) or not data["format"] >= 1:
        raise InputError(f"{path} is not a result: it has no valid `format` number. {REMEDY}")
    if data["format"] > FORMAT:
        raise InputError(
            f"{path} has format {found}, and this release reads format {FORMAT}. "
            "Upgrade with `pip install --upgrade vllm-parity`."
        )


def _validated(data: Any, path: str | Path, within: tuple[str | int, ...]) -> dict[str, Any]:
    if not isinstance(data, dict):
        place = f"`{_dotted(within)}`" if within else "its content"
        raise InputError(f"{path} is not a result: {place} is not a JSON object. {REMEDY}")
    if within:
        data = {"format": FORMAT, **data}
    # First, since a newer file's other keys may have any shape.
    _check_format(data, path)
    try:
        return StoredResult.model_validate(data).model_dump()
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = _dotted((*within, *first["loc"]))
        problem = "is missing" if first["type"] == "missing" else f"is wrong ({first['msg']})"
        raise InputError(f"{path} is not a valid result: `{place}` {problem}. {REMEDY}") from None


def _dotted(keys: tuple[str | int, ...]) -> str:
    return ".".join(map(str, keys))
