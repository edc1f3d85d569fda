"""A test's id, which worker and shard runs it, and with which devices. xdist does the scheduling."""

from __future__ import annotations

import ast
import inspect
import os
import re
import textwrap
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

PLACE = pytest.StashKey[str]()
"""As `places` gives it, until the worker has taken its share."""
MODEL = pytest.StashKey[str]()
"""As `model_of` gives it. A test is no safe key: pytest 8 hashes it by its node id, which xdist rewrites."""
GROUP_PREFIX = "parity-"
ENGINE_CALLS = ("parity.check", "vllm_runner", "hf_runner")
MODEL_PARAMETERS = ("model", "model_name", "model_id", "model_path", "checkpoint")
SWEPT = "size_factors"


def plain_id(nodeid: str) -> str:
    """A test's id without the group that xdist appends."""
    return re.sub(rf"@{GROUP_PREFIX}[\w.-]*$", "", nodeid)


def sweep_id(value: object) -> str | None:
    """`0.25-0.5-1` for a list of size factors, and None for anything else."""
    if not isinstance(value, list | tuple) or not all(type(factor) in (int, float) for factor in value):
        return None
    return "-".join(f"{factor:g}" for factor in value) or "no-image"


def parameters_of(item: pytest.Item) -> dict[str, Any]:
    return getattr(getattr(item, "callspec", None), "params", {})


def model_of(item: pytest.Item) -> str:
    """The model that a test will ask for, as far as can be told before it runs. Failing that, its file."""
    parameters = parameters_of(item)
    function: Any = getattr(item, "function", None)
    known = {**getattr(function, "__globals__", {}), **parameters}
    found = [parameters.get(name) for name in MODEL_PARAMETERS]
    with suppress(OSError, TypeError, SyntaxError):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in ENGINE_CALLS:
                name = node.args[0]
                found.append(name.value if isinstance(name, ast.Constant) else known.get(ast.unparse(name)))
    return next((str(model) for model in found if isinstance(model, str | Path)), _file_of(item))


def mark_groups(items: Sequence[pytest.Item]) -> None:
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            dtype = parameters_of(item).get("dtype", "")
            # Only the name's end, since a folder may lie elsewhere on each worker and their ids must agree.
            name = re.sub(r"[^\w.-]+", "_", f"{Path(item.stash[MODEL]).name} {dtype}".strip())
            item.add_marker(pytest.mark.xdist_group(GROUP_PREFIX + name))


def keep_shard(config: pytest.Config, items: list[pytest.Item], shard: str) -> None:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise pytest.UsageError(
            f"--parity-shard is {shard!r}. Write it as I/N, with I from 1 to N, such as 2/4."
        )
    kept = set(sorted(set(map(_shard_key, items)))[int(match[1]) - 1 :: int(match[2])])
    config.hook.pytest_deselected(items=[item for item in items if _shard_key(item) not in kept])
    items[:] = [item for item in items if _shard_key(item) in kept]


def places(specs: Sequence[Any]) -> list[str]:
    """For each worker, `I/N`: its number among those on its machine, and how many they are."""
    machines = [spec.ssh or (spec.socket or "").rpartition(":")[0] or spec.via or "" for spec in specs]
    return [
        f"{machines[:at].count(machine)}/{machines.count(machine)}" for at, machine in enumerate(machines)
    ]


def mentions(config: pytest.Config, fixtures: Collection[str]) -> bool:
    """Whether a file that may be collected names one of these. Other runs keep all their GPUs and cores."""
    asks = re.compile(rf"[(,\s]({'|'.join(fixtures)})\s*[,):]".encode())
    given = [argument.partition("::")[0] for argument in config.known_args_namespace.file_or_dir]
    for path in [*map(Path, given)] or [config.rootpath / p for p in config.getini("testpaths")] or [Path()]:
        files = [path] if path.is_file() else []
        for folder, folders, names in os.walk(path):
            folders[:] = [] if "pyvenv.cfg" in names else [name for name in folders if name[0] != "."]
            files += [Path(folder, name) for name in names if "test" in name and name.endswith(".py")]
        if any(file.is_file() and asks.search(file.read_bytes()) for file in files):
            return True
    return False


def take_share(config: pytest.Config) -> None:
    """Keep this worker, and the engines that it starts, to its own GPUs and its share of the cores."""
    if place := config.stash.get(PLACE, None):
        from harness.core.errors import EngineError
        from harness.runtime import share

        with suppress(EngineError):  # If the GPUs cannot be probed, each test that needs to know says so.
            share.take_share(*map(int, place.split("/")))
        del config.stash[PLACE]


def _shard_key(item: pytest.Item) -> str:
    return Path(item.stash[MODEL]).name if MODEL in item.stash else _file_of(item)


def _file_of(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[0]
