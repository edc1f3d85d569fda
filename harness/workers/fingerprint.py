"""Prints what identifies this interpreter's Transformers, without importing it."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

from harness.core.files import remembered_digest
from harness.workers.settings import package_versions


def fingerprint() -> dict[str, object]:
    # Source is read because a checkout, or a file patched in place, changes with no change of version.
    spec = importlib.util.find_spec("transformers")
    roots = [Path(spec.origin).parent] if spec and spec.origin else []
    package = Path(__file__).resolve().parent.parent
    roots += [package / name for name in ("workers", "families", "media", "core")]
    walked = (found for root in roots for found in os.walk(root))
    files = sorted(f"{folder}/{n}" for folder, _, names in walked for n in names if n.endswith(".py"))
    gpus = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return {
        "packages": package_versions(),
        "source": remembered_digest(files),
        "machine": platform.machine(),
        "gpus": gpus,
    }


def main() -> None:
    print(json.dumps(fingerprint()))
