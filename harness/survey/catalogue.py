"""Which model types a survey covers."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.survey import Row
from harness.engines.hf import HfEngine
from harness.engines.local import LocalEngine
from harness.engines.registry import engine_named
from harness.environments.gpu import has_nvidia_gpu

SECONDS_TO_LIST = 600


def sides(options: Mapping[str, Any]) -> dict[str, LocalEngine]:
    """Raises InputError unless both sides can load any checkpoint."""
    given = Options("", **options)
    found = {}
    for role, name in (("candidate", given.candidate or "vllm"), ("reference", given.reference)):
        engine = engine_named(str(name))
        if not isinstance(engine, LocalEngine):
            raise InputError(
                f"A survey writes its own checkpoints, which {str(name)!r} cannot load. As the {role}, give "
                "vllm or hf, with @VERSION or @path/to/python if you like."
            )
        found[role] = engine
    return found


def catalogue(model_types: Sequence[str], kind: str | None, options: Mapping[str, Any]) -> list[Row]:
    """A row for each type. One with a `reason` cannot be run, and a check fills in the others.

    With no types named, it has those that Transformers and each side's vLLM have.
    """
    engines = sides(options)
    for engine in (HfEngine(), *engines.values()):
        engine.warm_up()
    types = HfEngine().call("tiny", "model_types", SECONDS_TO_LIST)
    for name in model_types:
        if name not in types:
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, types, 1))
            raise InputError(
                f"Transformers has no model type {name!r} that generates.{close} Give the `model_type` of a "
                "config.json, or none for all of them."
            )
    registries = {role: engine.architectures() for role, engine in engines.items()}
    versions = {
        role: engine.call("settings", "label", SECONDS_TO_LIST, engine=engine.title.lower())
        for role, engine in engines.items()
    }
    device: Literal["cpu", "gpu"] = "gpu" if has_nvidia_gpu() else "cpu"
    rows = []
    for name in dict.fromkeys(model_types) or sorted(types):
        facts = types[name]
        row = Row(name, verdict="error", versions=versions, device=device, kind=facts["kind"])
        row.architecture, row.reason = facts["architecture"], facts["unwritten"] or None
        has = {role: row.architecture in listed for role, listed in registries.items() if listed is not None}
        if kind not in (None, row.kind):
            continue
        if model_types:
            rows.append(row)  # vLLM may run a type that it does not list, on Transformers' code.
        elif any(has.values()) or not has:
            rows.append(_as_registered(row, has))
    if not rows:
        raise InputError(f"None of these model types is of the kind {kind}. Leave out --kind.")
    return rows


def _as_registered(row: Row, has: Mapping[str, bool]) -> Row:
    """Between two versions of vLLM, a type that was dropped is a failure, and one that is new is not."""
    if row.reason:
        return replace(row, status="left out")
    if has.get("reference") is False:
        return replace(row, status="left out", reason=f"Only the candidate has {row.architecture}.")
    if has.get("candidate") is False:
        return replace(row, reason=f"Only the reference has {row.architecture}.")
    return row
