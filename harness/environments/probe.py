"""What an interpreter has installed, found without importing any of it.

Other interpreters run this file's text, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

# An ELF file names the symbol versions that it needs or offers near its start, and a CUDA build's are huge.
_HEAD_BYTES = 4 << 20


def describe(package: str) -> dict[str, Any]:
    """Whether `package` is there, and which libstdc++ it needs and would get, as the N of GLIBCXX_3.4.N."""
    spec = importlib.util.find_spec(package)
    # A bare folder of that name is found too, but has no origin.
    origin = spec.origin if spec else None
    needed = max(map(_glibcxx, Path(origin).parent.glob("_C*.so")), default=0) if origin else 0
    return {"found": bool(origin), "glibcxx_needed": needed, "glibcxx": _loaded_glibcxx() if needed else 0}


def _glibcxx(library: Path) -> int:
    with library.open("rb") as file:
        return max(map(int, re.findall(rb"GLIBCXX_3\.4\.(\d+)", file.read(_HEAD_BYTES))), default=0)


def _loaded_glibcxx() -> int:
    try:
        ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return 0
    mapped = re.findall(r" (/.*/libstdc\+\+\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return max((_glibcxx(Path(path)) for path in set(mapped)), default=0)


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1])))
