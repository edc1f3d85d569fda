"""A launcher that outlives the command that started it, and forks engines for whoever connects next.

It keeps its files in a folder that `harness.runtime.warm_store` describes. It ends when nobody is connected
and it has been idle too long, its socket has been removed, or the process that it was kept for has gone.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.system.files import write_atomic
from harness.runtime.worker.launcher import fork_engine, noted_import

SECONDS_TO_IMPORT = 1200
CUDA_NOT_INITIALISED = 3


def has_started_cuda() -> bool:
    """If so, this process may hold GPU memory, and one that is forked from it cannot use CUDA."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_NOW)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_NOT_INITIALISED


def prepare(about: dict[str, Any], imports: bool) -> dict[str, Any]:
    """Import the engine, and give what a command needs in order to know whether it is still current."""
    signal.alarm(SECONDS_TO_IMPORT)
    imported = noted_import(about["module"], imports)
    signal.alarm(0)
    if imports and about["on_gpu"] and has_started_cuda():
        os.execv(sys.executable, [*sys.orig_argv, "plain"])
    return imported


def answer(listener: socket.socket, home: Path, about: dict[str, Any]) -> None:
    clients: list[socket.socket] = []
    last_used = time.monotonic()
    while True:
        if not (ready := select.select([listener, *clients], [], [], None if clients else 1)[0]):
            is_wanted = (home / "socket").exists() and Path("/proc", str(about["kept_for"] or "")).exists()
            if not is_wanted or time.monotonic() - last_used > about["idle_seconds"]:
                return
            continue
        for one in ready:
            if one is listener:
                clients.append(listener.accept()[0])
                with suppress(OSError):
                    clients[-1].send(b"r")
            elif descriptors := _request(one):
                fork_engine(about["module"], descriptors, [listener, *clients])
            else:
                clients.remove(one)
                one.close()
        last_used = time.monotonic()
        with suppress(OSError):
            (home / "idle").unlink(missing_ok=True) if clients else (home / "idle").touch()


def _request(client: socket.socket) -> list[int]:
    try:
        return socket.recv_fds(client, 1, 3)[1]
    except OSError:
        return []


def main() -> None:
    home, about = Path(sys.argv[1]), json.loads(sys.argv[2])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        write_atomic(home / "import.json", json.dumps(prepare(about, sys.argv[-1] != "plain")).encode())
        os.chdir("/")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        answer(socket.socket(fileno=about["listener"]), home, about)
    finally:
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)
