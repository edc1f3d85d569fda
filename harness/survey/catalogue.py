"""Which model types a survey covers."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from harness.core.errors import InputError
from harness.core.options import Options
from harness.engines.hf.engine import TINY, HfEngine
from harness.engines.local.engine import LocalEngine
from harness.engines.registry import engine_named
from harness.known.survey import Row
from harness.runtime.devices import has_nvidia_gpu

SECONDS_TO_LIST = 600
CONVERTED = {
    "llama": ("classify", "score"),
    "qwen2": ("score", "token-classify"),
    "qwen3": ("embed", "score", "token-classify"),
}
"""vLLM makes a pooling model of any decoder that it has. These stand for the rest."""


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


def catalogue(
    model_types: Sequence[str], kind: str | None, options: Mapping[str, Any], pools: bool = False
) -> list[Row]:
    """A row for each type. One with a `reason` cannot be run, and a check fills in the others.

    With no types named, it has those that Transformers and each side's vLLM have. With `pools`, a type
    also has a row for each of its pooling tasks.
    """
    engines = sides(options)
    for engine in (HfEngine(), *engines.values()):
        engine.warm_up()
    types = HfEngine().call(TINY, "model_types", SECONDS_TO_LIST)
    may_pool = kind == "pooling" or (kind is None and not (model_types and set(model_types) <= types.keys()))
    pooling = HfEngine().call(TINY, "pooling_types", SECONDS_TO_LIST) if pools and may_pool else {}
    for name in model_types:
        if name not in (known := types | pooling):
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise InputError(
                f"Transformers has no model type {name!r} that generates or pools.{close} Give the "
                "`model_type` of a config.json, or none for all of them."
            )
    registries = {role: engine.architectures() for role, engine in engines.items()}
    versions = {
        role: engine.call("engines.worker.settings", "label", SECONDS_TO_LIST, engine=engine.title.lower())
        for role, engine in engines.items()
    }
    device: Literal["cpu", "gpu"] = "gpu" if has_nvidia_gpu() else "cpu"
    rows = []
    for row, registered in _possible(model_types, kind, types, pooling):
        row.versions, row.device = versions, device
        has = {role: registered in listed for role, listed in registries.items() if listed is not None}
        if kind not in (None, row.kind):
            continue
        if model_types:
            rows.append(row)  # vLLM may run a type that it does not list, on Transformers' code.
        elif any(has.values()) or not has:
            rows.append(_as_registered(row, has))
    if not rows:
        raise InputError(f"None of these model types is of the kind {kind}. Leave out --kind.")
    return rows


def _possible(
    named: Sequence[str], kind: str | None, types: Mapping[str, Any], pooling: Mapping[str, Any]
) -> Iterator[tuple[Row, str]]:
    """Each row, with the architecture that vLLM must list. A named type pools only if it must."""
    for name in dict.fromkeys(named) or sorted({*types, *pooling}):
        if facts := types.get(name):
            row = Row(name, verdict="error", kind=facts["kind"], architecture=facts["architecture"])
            yield replace(row, reason=facts["unwritten"] or None), row.architecture
        for task, architecture in pooling.get(name, {}).items() if kind or not (named and facts) else ():
            row = Row(name, task, verdict="error", kind="pooling", architecture=architecture)
            yield row, types[name]["architecture"] if task in CONVERTED.get(name, ()) else architecture


def _as_registered(row: Row, has: Mapping[str, bool]) -> Row:
    """Between two versions of vLLM, a type that was dropped is a failure, and one that is new is not."""
    if row.reason:
        return replace(row, status="left out")
    if has.get("reference") is False:
        return replace(row, status="left out", reason=f"Only the candidate has {row.architecture}.")
    if has.get("candidate") is False:
        return replace(row, reason=f"Only the reference has {row.architecture}.")
    return row
