"""The packages that only some checks need, and the oldest release of each that computes what we rely on."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from harness.core.errors import InputError


@dataclass(frozen=True)
class Extra:
    module: str
    package: str
    oldest: str
    flaw: str
    """What is wrong with a release before the oldest."""

    @property
    def requirement(self) -> str:
        return f"{self.package}>={self.oldest}"

    def require(self, purpose: str, version: str | None, python: str = "") -> None:
        """`version` is None if it is missing, and empty if unknown. `python` is another than this one."""
        from packaging.version import Version

        pip = f"{python} -m pip" if python else "pip"
        if version is None:
            raise InputError(
                f"{purpose} needs {self.package}{f' in {python}' if python else ''}, at {self.oldest} or "
                f"later. Install it: {pip} install {self.package}"
            )
        if version and Version(version).release < Version(self.oldest).release:
            raise InputError(
                f"{purpose} needs {self.package} {self.oldest} or later, and {version} is installed, which "
                f"{self.flaw}. Upgrade it: {pip} install '{self.requirement}'"
            )


EXTRAS = {
    "lora": Extra("peft", "peft", "0.22", "passes over an adapter's tensors that fit no module"),
    "pooling": Extra(
        "sentence_transformers", "sentence-transformers", "5.4", "runs a cross-encoder without its modules"
    ),
    "video": Extra("av", "av", "14.1", "cannot tell a video's rotation"),
}


def require_extra(extra: str, purpose: str) -> None:
    """Raises InputError if this Python lacks the extra or has too old a one. It does not import the extra."""
    EXTRAS[extra].require(purpose, installed_version(EXTRAS[extra]))


def installed_version(extra: Extra) -> str | None:
    """None if it is missing, and empty if it is only on the import path, with no record of its version."""
    if find_spec(extra.module) is None:
        return None
    try:
        return metadata.version(extra.package)
    except metadata.PackageNotFoundError:
        return ""
