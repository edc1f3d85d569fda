"""Prints the packages and modules in which this interpreter may find a model's code. It imports none."""

from __future__ import annotations

import importlib.util
import json
import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def sources() -> list[str]:
    """Both engines, their plugins and ours, and whatever is imported from outside the installed packages."""
    names, installed = {"vllm", "transformers"}, metadata.entry_points()
    for group in installed.groups:
        for entry in installed.select(group=group) if group.startswith(("vllm.", "vllm_parity.")) else ():
            names.add(entry.module.partition(".")[0])
            names.update(((entry.dist and entry.dist.read_text("top_level.txt")) or "").split())
    found: list[Path] = []
    for spec in filter(None, (importlib.util.find_spec(name) for name in names if name.isidentifier())):
        found += map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
    for folder in map(Path, sys.path[1:]):
        if not (folder.name.endswith("-packages") or folder.is_relative_to(sysconfig.get_path("stdlib"))):
            found += [*folder.glob("*.py"), *(file.parent for file in folder.glob("*/__init__.py"))]
    return sorted({str(path.resolve()) for path in found if path.name != "start.py"})


def main() -> None:
    print(json.dumps(sources()))
