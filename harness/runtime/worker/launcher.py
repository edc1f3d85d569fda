"""The launcher: imports an engine once, then forks a fresh process for each engine that is asked for.

Every process here runs under a keeper, which holds one end of a socket whose other end only the checking
process has. When that end closes, for whatever reason, the keeper kills the whole process group. The keeper
runs no engine code, so it acts even when the engine hangs.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from harness.core.system.files import write_atomic
from harness.runtime.worker.reads import LEDGER
from harness.runtime.worker.serve import import_engine, serve


def keep(lifeline: int, work: Callable[[], None], handed_over: int) -> NoReturn:
    """Run `work` in a child, and send the child's exit code down the lifeline if it ends first."""
    child = os.fork()
    if child == 0:
        os.close(lifeline)
        _end_with_parent()
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(handed_over)
    with suppress(OSError):
        os.write(lifeline, f"{os.getpid()} {child}\n".encode())
        if (code := _wait(child, lifeline)) is None:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        else:
            os.write(lifeline, f"{code}\n".encode())
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _wait(child: int, lifeline: int) -> int | None:
    """The child's exit code, or None if the lifeline closes first. Polling would slow a busy engine."""
    signalled, signals = os.pipe()
    os.set_blocking(signals, False)
    signal.set_wakeup_fd(signals)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if lifeline in select.select([lifeline, signalled], [], [])[0]:
            return None
        os.read(signalled, 64)


def _end_with_parent() -> None:
    """Covers the one case that the keeper cannot: its own death."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def noted_import(module: str, imports: bool) -> dict[str, Any]:
    """Import the engine if asked to, and give what tells later whether this process is still current."""
    LEDGER.begin()
    is_whole = True
    try:
        if imports:
            import_engine(module)
    except Exception:
        # Each engine meets the same error when it imports for itself, and can report it.
        traceback.print_exc()
        is_whole = False
    return {"stamps": LEDGER.news()["files"], "is_whole": is_whole, "imports": imports}


def fork_engine(module: str, descriptors: list[int], sockets: Iterable[socket.socket]) -> None:
    """`sockets` are the launcher's own, which the engine must not keep open."""
    channel, lifeline, log = descriptors
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for one in sockets:
            one.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.set_inheritable(channel, False)
        keep(lifeline, partial(serve, module, channel), channel)
    for descriptor in descriptors:
        os.close(descriptor)


def launch(module: str, control: int, preload: bool, report: Path) -> None:
    write_atomic(report, json.dumps(noted_import(module, preload)).encode())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=control)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        fork_engine(module, descriptors, [requests])


def main() -> None:
    backend, control, lifeline, preload, report = sys.argv[1:]
    work = partial(launch, backend, int(control), preload == "preload", Path(report))
    keep(int(lifeline), work, int(control))
