"""The packages that only some checks need."""

from __future__ import annotations

from importlib.util import find_spec

from harness.core.errors import InputError

EXTRAS = {
    "lora": ("peft", "peft"),
    "pooling": ("sentence_transformers", "sentence-transformers"),
    "video": ("av", "av"),
}
"""For each extra, the module that it brings and the package that has it."""


def require_extra(extra: str, purpose: str) -> None:
    """Raises InputError if this Python lacks the extra. It imports nothing, so a plan can ask."""
    module, package = EXTRAS[extra]
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {package}, which the extra [{extra}] brings. Install it: pip install {package}"
        )
