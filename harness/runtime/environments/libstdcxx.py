"""A newer libstdc++ for builds of vLLM that were compiled against one. Debian 12's is too old for 0.8.5."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from harness.core.errors import EngineError
from harness.runtime.environments.store import provide, run_installer

_PACKAGE = "libstdcxx>=14"
_LIBRARIES = ("libstdc++.so.6", "libgcc_s.so.1")


def newer_libstdcxx(needed: int, say: Callable[[str], None]) -> dict[str, str]:
    """The variables under which a process loads conda-forge's libstdc++, which is installed on first use."""

    def build(folder: Path) -> None:
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            raise too_old(needed)
        say(f"This vLLM needs GLIBCXX_3.4.{needed}. Installing conda-forge's libstdcxx, about 25 MB.")
        prefix = folder / "conda"
        folder.mkdir()
        channel = ["--override-channels", "--channel", "conda-forge"]
        run_installer([conda, "create", "--yes", "--prefix", prefix, *channel, _PACKAGE], "install libstdcxx")
        # Only these two are kept: the package's OpenMP runtime must not take the place of torch's.
        for library in _LIBRARIES:
            shutil.copyfile(prefix / "lib" / library, folder / library)
        shutil.rmtree(prefix)

    folder = provide("libstdcxx", f"{_PACKAGE}\n", _LIBRARIES[0], build, say)
    # Unlike LD_PRELOAD, this takes a path with spaces in it.
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    }


def too_old(needed: int) -> EngineError:
    return EngineError(
        f"This build of vLLM needs GLIBCXX_3.4.{needed}, and the libstdc++ found here is older. "
        "Put micromamba, mamba or conda on PATH, so that conda-forge's libstdcxx can be installed, "
        "or set LD_PRELOAD to the path of a newer libstdc++.so.6."
    )
