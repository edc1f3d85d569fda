"""Prints what identifies this interpreter's Transformers, without importing it."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import platform
import shutil
import subprocess
from pathlib import Path

from harness.workers.settings import package_versions


def fingerprint() -> dict[str, object]:
    # Source is read because a checkout, or a file patched in place, changes with no change of version.
    spec = importlib.util.find_spec("transformers")
    roots = [Path(spec.origin).parent] if spec and spec.origin else []
    source = hashlib.sha256()
    roots += [Path(__file__).parent.parent / name for name in ("workers", "families", "media", "core")]
    for root in roots:
        for path in sorted(root.rglob("*.py")):
            source.update(path.read_bytes())
    gpus = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return {
        "packages": package_versions(),
        "source": source.hexdigest(),
        "machine": platform.machine(),
        "gpus": gpus,
    }


def main() -> None:
    print(json.dumps(fingerprint()))
