"""Notes all that this process imports and reads, so that whoever uses it can tell when it is out of date.

A launcher begins this before it imports an engine, and each engine that it forks carries on from there.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from harness.checkpoints.stamps import ABSENT, Stamps, sealed, stamp
from harness.runtime.worker.sources import sources

OF_INSTALLATIONS = ("*.pth", "*-info/entry_points.txt", "*-info/METADATA", "*-info/PKG-INFO")
CLOCK_STEP = 10**8
"""In nanoseconds. A file's times come from a coarser clock than ours."""
UNSETTLED = "changed while it was loaded"
SCRATCH = ("/proc", "/sys", "/dev", "/run", "~/.cache", "~/.triton", "~/.nv", "~/.config/vllm")
"""What lies there is no input. Nor is what lies in a folder that a variable names as a cache."""


class Ledger:
    def __init__(self) -> None:
        self._stamps: Stamps = {}
        self._written: set[str] = set()
        self._told: set[str] = set()
        self._variables: set[str] = set()
        self._roots: list[str] = []
        self._since = self._modules = 0
        self._start_folder = sys.path[0]
        """Each command makes its own, to offer `harness` from. It is on PYTHONPATH too, but is no input."""

    def begin(self) -> None:
        """Each file is stamped just before it is read, so a write during the read shows as a change."""
        folders = [folder for folder in sys.path if folder != self._start_folder]
        self._since, self._roots = time.time_ns(), [sys.prefix, *folders]
        for folder in folders:
            for path in (f"{folder}/", *(p for form in OF_INSTALLATIONS for p in Path(folder).glob(form))):
                self._note(str(path))
        get_code = SourceFileLoader.get_code

        def noting(loader: SourceFileLoader, name: str) -> Any:
            # Python may open only its bytecode, and a failed import leaves no module.
            self._note(loader.path)
            return get_code(loader, name)

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and not isinstance(arguments[0], int):
                self._opened(os.fsdecode(arguments[0]), arguments[2])

        SourceFileLoader.get_code = noting  # type: ignore[method-assign, assignment]
        sys.addaudithook(audit)
        _watch_variables(self._variables)
        os.register_at_fork(after_in_child=self._forked)

    def news(self) -> dict[str, Any]:
        """The `files` that were read since the last call, with their stamps, and all `variables` so far.

        The stamps are sealed, since any use of uv on the machine may link to an engine's files and unlink.
        """
        self._settle()
        is_input, temporary = self._input_test(), tempfile.gettempdir() + "/"
        files = {}
        for name, known in [item for item in list(self._stamps.items()) if item[0] not in self._told]:
            self._told.add(name)
            path = self._lasting(name)
            is_gone = path.startswith(temporary) and known != ABSENT and not os.path.exists(path)
            if is_input(path) and (path not in self._written or path.endswith(".py")) and not is_gone:
                # It is kept, so that the engines that are forked from here need not read the file again.
                files[path] = self._stamps[name] = sealed(name, known)
        return {"files": files, "variables": sorted(self._variables)}

    def _note(self, path: str) -> None:
        if path not in self._stamps:
            self._stamps[path] = stamp(path)

    def _opened(self, path: str, flags: int) -> None:
        if not path.endswith(".pyc"):
            with suppress(OSError):  # The working folder may be gone.
                if flags & (os.O_WRONLY | os.O_RDWR):
                    self._written.add(os.path.abspath(path))
                elif not os.path.isdir(path):
                    self._note(os.path.abspath(path))

    def _forked(self) -> None:
        self._since, self._told = time.time_ns(), set()

    def _settle(self) -> None:
        """Add what was loaded unseen. It cannot have been stamped first, so a recent write counts."""
        if self._modules == len(sys.modules) or not self._since:
            return
        since, self._since, self._modules = self._since, time.time_ns(), len(sys.modules)
        # What ranks in other processes import cannot be seen from here, so all that they might import counts.
        scanned = sources() if multiprocessing.active_children() else []
        # Transformers lists all of its models' folders as it is imported, to learn which classes there are.
        scanned += getattr(sys.modules.get("transformers"), "__path__", ())
        for path in {*_loaded(), *_source_files([root for root in scanned if root not in self._roots])}:
            if path not in self._stamps:
                self._stamps[path] = found = stamp(path)
                written = int(found.split()[2]) if found and not path.endswith("/") else 0
                if since - CLOCK_STEP <= written <= time.time_ns() + 60 * 10**9:
                    self._stamps[path] = UNSETTLED
        self._roots += [root for root in scanned if root not in self._roots]

    def _lasting(self, path: str) -> str:
        """Our own package is imported through a link in a temporary folder."""
        if not path.startswith(f"{self._start_folder}/harness/"):
            return path
        return os.path.realpath(path) + "/" * path.endswith("/")

    def _input_test(self) -> Any:
        """The nearest folder decides, since an environment may lie in a cache, or a cache on PYTHONPATH."""
        named = [v for k, v in os.environ.items() if "CACHE" in k or k in ("HF_HOME", "VLLM_PARITY_SCRATCH")]
        scratch = (*SCRATCH, *named, self._start_folder)
        kinds = {os.path.expanduser(path): False for path in scratch if len(path) > 1}
        kinds |= dict.fromkeys([*self._roots, os.path.realpath(Path(__file__).parents[2])], True)
        nearest = sorted(((path.rstrip("/") + "/", kind) for path, kind in kinds.items()), reverse=True)
        return lambda path: next((kind for folder, kind in nearest if path.startswith(folder)), True)


class _Listed(str):
    """A variable's name that came from going through all of them, as a copy does."""


def _watch_variables(read: set[str]) -> None:
    kind: Any = type(os.environ)
    get, names = kind.__getitem__, kind.__iter__

    def getting(environ: Any, name: str) -> str:
        if type(name) is str:
            read.add(name)
        return get(environ, name)

    kind.__getitem__ = getting
    kind.__iter__ = lambda environ: (_Listed(n) if isinstance(n, str) else n for n in names(environ))


def _source_files(roots: list[str]) -> Iterator[str]:
    for root in roots:
        yield from [root] * os.path.isfile(root)
        for folder, inner, names in os.walk(root):
            inner[:] = set(inner) - {"__pycache__"}
            yield from (f"{folder}/", *(f"{folder}/{name}" for name in names if name.endswith(".py")))


def _loaded() -> Iterator[str]:
    """The modules and their folders, and the libraries that the system loaded."""
    yield from (f"{folder}/" for folder in list(sys.path_importer_cache) if os.path.isdir(folder))
    for module in list(sys.modules.values()):
        with suppress(AttributeError):  # Asked in the usual way, a lazy module would import itself.
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield from [file] * os.path.isabs(file)
    for maps in Path("/proc/self").glob("maps"):
        for line in os.fsdecode(maps.read_bytes()).splitlines():
            _, permissions, *_, path = line.split(maxsplit=5)
            if "x" in permissions and path.startswith("/") and not path.startswith("/memfd:"):
                yield path.removesuffix(" (deleted)")


LEDGER = Ledger()
news = LEDGER.news
