"""`--keep-warm`: connects to a launcher that an earlier command left, or starts one that will stay.

An engine that is out of date could pass a check that the present one fails. So a launcher is used again only
if it was started in the same surroundings, and no file that its import read has changed since.
"""

from __future__ import annotations

import json
import os
import resource
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.checkpoints.stamps import first_change
from harness.core.errors import EngineError
from harness.core.system.files import digest, write_json
from harness.core.system.progress import say
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.environments import Environment
from harness.runtime.process import (
    PACKAGE,
    STARTER,
    backend_module,
    import_folder,
    launcher_variables,
    new_log,
    worker_command,
)
from harness.runtime.warm_store import TITLES, Kept, address, locked, start_of, warm_folder

IDLE_SECONDS = 20 * 60
IDLE_LAUNCHERS = 4
"""Starting one more ends those that have been idle longest, down to this many."""
KEPT_FOR = "VLLM_PARITY_KEPT_FOR"
"""The id of a process. The launchers that are started under this variable end with that process."""
HANDED_ON = {"_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PS1", "STY", "WINDOW", "WINDOWID", "GPG_TTY"}
HANDED_ON_PREFIXES = (
    "VLLM_PARITY_",
    "PYTEST_",
    "__KMP_",
    "SSH_",
    "TERM",
    "TMUX",
    "XDG_SESSION_",
    "VSCODE_",
    "ATUIN_",
    "STARSHIP_",
    "DIRENV_",
    "__MISE_",
    "MAKEFLAGS",
    "MAKELEVEL",
    "MFLAGS",
)
"""Our own variables, and those of shells and terminals. The engine is imported without them, and each check
brings its own. Any other might be read at import, by compiled code too, where that cannot be seen."""


class WarmLauncher:
    def __init__(self, backend: str, environment: Environment) -> None:
        self._backend, self._environment = backend, environment
        self._imports = warm_folder() / f"path-{digest(os.fsencode(PACKAGE) + STARTER.encode())[:8]}"
        try:
            self._control, self._kept = self._connect()
        except OSError as error:
            raise EngineError(
                f"{TITLES[backend]} cannot be kept warm in {warm_folder()}: {error}. Set VLLM_PARITY_CACHE "
                "to a local folder that you can write to."
            ) from None
        self.log = Path(self._kept.about["log"])

    @property
    def alive(self) -> bool:
        try:
            return bool(self._control.recv(1, socket.MSG_DONTWAIT)) and self.alive
        except OSError as error:
            return isinstance(error, BlockingIOError)

    @property
    def is_current(self) -> bool:
        imported = self._kept.imported()
        return imported is None or first_change(imported["stamps"]) is None

    def fork(self, descriptors: list[int]) -> dict[str, Any]:
        socket.send_fds(self._control, [b"f"], descriptors)
        return {"folder": os.getcwd(), "variables": self._variables(handed_on=True)}

    def close(self) -> None:
        self._control.close()

    def _variables(self, *, handed_on: bool) -> dict[str, str]:
        variables = launcher_variables(self._backend, self._environment, self._imports)
        return {name: value for name, value in variables.items() if is_handed_on(name) == handed_on}

    def _connect(self) -> tuple[socket.socket, Kept]:
        surroundings, cause = _surroundings(self._variables(handed_on=False)), ""
        mine = {"backend": self._backend, "python": str(self._environment.python)}
        mine["kept_for"] = os.environ.get(KEPT_FOR, "")
        while True:
            with locked() as alive:
                similar = [one for one in alive if mine.items() <= one.about.items() and not one.is_retired]
                kept = next((one for one in similar if one.about["surroundings"] == surroundings), None)
                if kept is None:
                    cause = cause or _difference(surroundings, similar)
                    say(f"Importing {TITLES[self._backend]}, to keep it warm.{cause}")
                    for surplus in _longest_idle_last(alive)[IDLE_LAUNCHERS:]:
                        surplus.retire()
                    return self._start({**mine, "surroundings": surroundings})
            control = socket.socket(socket.AF_UNIX)
            with suppress(OSError), address(kept.home) as path:
                control.connect(path)
                # It answers once it has imported the engine, and then stays for as long as we are connected.
                if control.recv(1) and (imported := kept.imported()) and imported["is_whole"]:
                    if (changed := first_change(imported["stamps"])) is None:
                        return control, kept
                    cause = f" {changed} has changed."
            control.close()
            kept.retire()

    def _start(self, about: dict[str, Any]) -> tuple[socket.socket, Kept]:
        """Returns at once. Requests wait in the socket until the engine is imported."""
        home = Path(tempfile.mkdtemp(prefix="launcher-", dir=warm_folder()))
        log, control = new_log(f"{self._backend}-launcher"), socket.socket(socket.AF_UNIX)
        variables, on_gpu = self._variables(handed_on=False), has_nvidia_gpu()
        if on_gpu:  # torch then counts the GPUs without starting CUDA. vLLM sets this itself.
            variables.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        with socket.socket(socket.AF_UNIX) as listener, address(home) as path, log.open("ab") as output:
            listener.bind(path)
            os.chmod(path, 0o600)
            listener.listen(128)
            control.connect(path)
            told = {
                "module": backend_module(self._backend),
                "listener": listener.fileno(),
                "began": time.time_ns(),
                "idle_seconds": IDLE_SECONDS,
                "kept_for": about["kept_for"],
                "on_gpu": on_gpu,
            }
            command = worker_command(self._environment, "warm_launcher", import_folder(self._imports))
            process = subprocess.Popen(
                [*command, home, json.dumps(told)],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        about |= told | {"pid": process.pid, "start": start_of(process.pid), "log": str(log)}
        threading.Thread(target=process.wait, daemon=True).start()
        write_json(home / "about.json", about)
        return control, Kept(home, about)


def is_handed_on(name: str) -> bool:
    return name in HANDED_ON or name.startswith(HANDED_ON_PREFIXES)


def _surroundings(variables: dict[str, str]) -> dict[str, str]:
    """What a forked engine inherits, by a name for users. Values are digests, since some are secrets."""
    found: dict[str, Any] = {name: [value, _relative_paths(name, value)] for name, value in variables.items()}
    status = Path("/proc/self/status").read_text(errors="replace").splitlines()
    limits = [
        resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")
    ]
    found["the choice of cores"] = sorted(os.sched_getaffinity(0))
    found["the process's limits"] = [limits, os.getpriority(os.PRIO_PROCESS, 0)]
    found["the process's rights"] = [line for line in status if line.startswith(("Umask", "Gid", "Groups"))]
    found["the control group"] = [path.read_text() for path in Path("/proc/self").glob("cgroup")]
    found["the container"] = sorted(str(path.readlink()) for path in Path("/proc/self/ns").glob("[mn][ne]t"))
    return {name: digest(json.dumps(value).encode()) for name, value in found.items()}


def _relative_paths(name: str, value: str) -> list[str]:
    """With PYTHONPATH=. for one, the same value means other code in another folder."""
    parts = [part or "." * name.endswith("PATH") for part in value.split(os.pathsep)]
    return [os.path.abspath(part) for part in parts if not os.path.isabs(part) and os.path.exists(part)]


def _difference(surroundings: dict[str, str], others: list[Kept]) -> str:
    differing = [{name for name, _ in surroundings.items() ^ o.about["surroundings"].items()} for o in others]
    names = sorted(sorted(differing, key=len)[0]) if differing else []
    return f" The one that is waiting differs in {', '.join(names[:4])}." if names else ""


def _longest_idle_last(alive: list[Kept]) -> list[Kept]:
    idle = [(since, one) for one in alive if (since := one.idle_since) and not one.is_retired]
    return [one for _, one in sorted(idle, key=lambda pair: -pair[0])]
