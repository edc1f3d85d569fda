"""Which releases a package has. uv is asked, so they come from the index that environments are built from.

uv has no command that lists them. It resolves the newest below a bound, and passes over yanked ones.
"""

from __future__ import annotations

import re
import sys

from packaging.version import Version

from harness.core.errors import EngineError
from harness.runtime.environments.recipes import COMMUNITY_PACKAGE, run_uv
from harness.runtime.environments.temporary import TemporaryStore

_ASK = ("pip", "compile", "-", "--no-deps", "--universal", "--resolution", "highest")


def releases_between(package: str, older: Version, newer: Version) -> list[Version]:
    """Oldest first, without those two, and without pre-releases."""
    if newest(package) is None:
        raise EngineError(
            f"The package index has no {package}, or refuses to show it. Check uv's index and its "
            "credentials, which UV_DEFAULT_INDEX or uv.toml set. pip's settings are not read."
        )
    found, bound = [], as_built(package, newer)
    while (below := newest(f"{package}<{bound.public}")) and as_built(package, below) > older:
        if below >= bound:
            raise EngineError(
                f"uv is told to take {package} {below} whatever is asked. Remove that override."
            )
        bound = as_built(package, below)
        found += [bound] * (not bound.is_prerelease)
    return found[::-1]


def newest(requirement: str) -> Version | None:
    """None if no release meets it."""
    cache = ["--cache-dir", str(store.downloads)] if (store := TemporaryStore.current) else []
    done = run_uv([*_ASK, *cache, "--python", sys.executable], requirement)
    if pins := re.findall(r"^[\w.-]+==([\w.!+]+)", done.stdout, re.MULTILINE):
        return max(map(Version, pins))
    if "No solution found" in done.stdout:
        return None
    raise EngineError(
        f"Could not ask the package index for {requirement}. Check the network, and uv's index, which "
        f"UV_DEFAULT_INDEX or uv.toml set. uv exited with {done.returncode}:\n{done.stdout.strip()}"
    )


def as_built(package: str, version: Version) -> Version:
    """The community build's post-releases repackage one vLLM, and its version builds the last of them."""
    is_repackaged = package == COMMUNITY_PACKAGE and version.is_postrelease
    return Version(version.base_version) if is_repackaged else version
