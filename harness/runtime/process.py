"""Worker processes, from the side that starts them. `harness.runtime.worker.launcher` is the other side."""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from harness.checkpoints.stamps import first_change
from harness.core.errors import EngineError
from harness.core.system.files import cache_folder, private_folder, write_atomic
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.environments import Environment
from harness.runtime.scratch import scratch_folder
from harness.runtime.share import usable_cores

PACKAGE = Path(__file__).resolve().parent.parent
SECONDS_TO_ENTER = 600
LOGS_KEPT = 100
LOG_LINES_SHOWN = 20
# Left to itself, glibc maps each large tensor afresh, in small pages: a tenth of an engine's time on a CPU.
ALLOCATOR = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={1 << 28}:glibc.malloc.trim_threshold={1 << 30}"
)
STARTER = """\
import importlib, sys
if __name__ == "__main__":
    importlib.import_module(sys.argv.pop(1)).main()
"""


class WorkerError(EngineError):
    kinds: Sequence[str] = ()
    """The classes of the error that the engine raised, if it raised one."""

    def __init__(self, cause: str, log: Path, *, needs: int | None = None, hung: bool = False) -> None:
        if _is_full(log.parent):
            cause += f" The disk that holds {log.parent} is full: free some space."
        super().__init__(f"{cause}\nThe end of its log, {log}:\n{_tail(log)}")
        self.cause, self.needs, self.hung = cause, needs, hung


def worker_variables(
    environment: Environment, imports: Path | None = None, given: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The user's environment, with usage reports off and a single machine's traffic kept on loopback."""
    imports, own = imports or import_folder(), {**os.environ, **(given or {})}
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(usable_cores()),
        "TOKENIZERS_PARALLELISM": "false",
        "GLIBC_TUNABLES": ALLOCATOR,
    }
    if "CUDA_VISIBLE_DEVICES" not in own:
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As nvidia-smi numbers them.
    fixed = {
        # Kernels that are built on first use need the environment's ninja, activated or not.
        "PATH": os.pathsep.join([str(environment.python.parent), own.get("PATH", os.defpath)]),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_PARITY_SCRATCH": str(scratch_folder()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(imports), own.get("PYTHONPATH")])),
    }
    variables = {**defaults, **own, **environment.variables, **fixed}
    variables.pop("PYTEST_CURRENT_TEST", None)
    return variables


def launcher_variables(backend: str, environment: Environment, imports: Path | None = None) -> dict[str, str]:
    """vLLM keeps its own choices, as it does for its users."""
    variables = worker_variables(environment, imports)
    if backend != "hf":
        return variables
    # It works while vLLM starts, and a thread that waits by spinning would hold the core that vLLM needs.
    return {"GOMP_SPINCOUNT": "3000", **variables, "USE_HUB_KERNELS": "NO"}


def backend_module(backend: str) -> str:
    return f"harness.engines.{backend}.worker.backend"


def worker_command(environment: Environment, module: str, imports: Path | None = None) -> list[str]:
    start = (imports or import_folder()) / "start.py"
    return [str(environment.python), str(start), f"harness.runtime.worker.{module}"]


def import_folder(folder: Path | None = None) -> Path:
    """Offers `harness` to any interpreter, and nothing else that is installed beside it."""
    folder = folder or scratch_folder() / "path"
    if not (folder / "start.py").exists():
        folder.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (folder / "harness").symlink_to(PACKAGE)
        write_atomic(folder / "start.py", STARTER.encode())
    return folder


class Launcher(Protocol):
    """A process that has imported one engine, from which workers are forked."""

    log: Path

    @property
    def alive(self) -> bool: ...

    @property
    def is_current(self) -> bool:
        """Whether all that it has imported is unchanged."""

    def fork(self, descriptors: list[int]) -> dict[str, Any]:
        """Gives what the new process must still take over from this one, for `serve.enter`."""

    def close(self) -> None: ...


class OwnLauncher:
    """A launcher that ends with this process."""

    def __init__(self, backend: str, environment: Environment) -> None:
        self.log = new_log(f"{backend}-launcher")
        self._control, control = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        # An import may touch CUDA, which a forked process cannot then use.
        preload = "preload" if sys.platform == "linux" and not has_nvidia_gpu() else "plain"
        descriptors = [control.fileno(), lifeline.fileno()]
        self._report = scratch_folder() / f"{self.log.stem}.json"
        arguments = [backend_module(backend), *map(str, descriptors), preload, str(self._report)]
        with control, lifeline, self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*worker_command(environment, "launcher"), *arguments],
                env=launcher_variables(backend, environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_current(self) -> bool:
        if not self._report.exists():
            return True  # It is still importing. Its engines will report all that it read.
        imported = json.loads(self._report.read_bytes())
        return imported["is_whole"] and first_change(imported["stamps"]) is None

    def fork(self, descriptors: list[int]) -> dict[str, Any]:
        socket.send_fds(self._control, [b"f"], descriptors)
        return {}

    def close(self) -> None:
        _hang_up(self._lifeline)
        self._lifeline.close()
        self._control.close()
        self._report.unlink(missing_ok=True)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Worker:
    """One engine's process. It ends when this object is closed, or this process ends in any way."""

    def __init__(self, launcher: Launcher, name: str) -> None:
        self.name, self.log, self._launcher = name, new_log(name), launcher
        self._channel, channel = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        self._lines = self._channel.makefile("rb")
        self._reports: list[int] = []
        """The keeper's process id, the engine's, and then the engine's exit code."""
        with channel, lifeline, self.log.open("ab") as log, suppress(OSError):
            # A dead launcher shows as the end of the channel, like any other death.
            if surroundings := launcher.fork([channel.fileno(), lifeline.fileno(), log.fileno()]):
                self.send("enter", SECONDS_TO_ENTER, **surroundings)

    @property
    def alive(self) -> bool:
        return self._listen(0) and len(self._reports) < 3

    def send(self, method: str, timeout: float, **arguments: Any) -> None:
        message = json.dumps({"method": method, "arguments": arguments}, default=asdict)
        self._channel.settimeout(timeout)
        with suppress(OSError):  # `receive` then finds out why.
            self._channel.sendall(message.encode() + b"\n")

    def receive(self, timeout: float) -> Generator[Any, None, Any]:
        """Yields the items of the answer, and returns its value."""
        self._channel.settimeout(timeout)
        while True:
            try:
                line = self._lines.readline()
            except TimeoutError:
                cause = (
                    f"{self.name} made no progress for {timeout:g} s. If it is only slow, raise --timeout."
                )
                raise WorkerError(cause, self.log, hung=True) from None
            except OSError:
                line = b""
            if not line.endswith(b"\n"):
                raise self._death()
            message = json.loads(line)
            if message.get("advice"):  # No other case, and no new start, would fare better.
                cause = f"{self.name} failed: {message['error'].rstrip('.')}."
                raise EngineError(f"{cause}\n{message['advice']}\nThe traceback is in {self.log}.")
            if "error" in message:
                error = WorkerError(
                    f"{self.name} failed: {message['error']}", self.log, needs=message["needs"]
                )
                error.kinds = message["kinds"]
                raise error
            if "done" in message:
                return message["done"]
            yield message["item"]

    def close(self) -> None:
        """Returns once the process is gone, and so has given its memory back."""
        self._listen(0)
        _hang_up(self._lifeline)
        deadline = time.monotonic() + 30
        while self._reports and time.monotonic() < deadline and self._listen(1):
            pass
        self._lines.close()
        self._channel.close()
        self._lifeline.close()

    def _listen(self, seconds: float) -> bool:
        """Take what the keeper has said. False once the keeper has gone."""
        try:
            self._lifeline.settimeout(seconds)
            data = self._lifeline.recv(256)
        except (TimeoutError, BlockingIOError):
            return True
        except OSError:
            return False
        self._reports += [int(word) for word in data.split()]
        return bool(data) and self._listen(0)

    def _death(self) -> WorkerError:
        deadline = time.monotonic() + 3
        while len(self._reports) < 3 and time.monotonic() < deadline and self._listen(0.5):
            pass
        if not self._reports:
            return WorkerError(f"{self.name} ended while it was being imported.", self._launcher.log)
        code = self._reports[2] if len(self._reports) > 2 else -signal.SIGKILL
        cause = f"exited with code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        if code == -signal.SIGKILL:
            cause += ", which is also how the system ends a process when it is out of memory"
        return WorkerError(f"{self.name} {cause}.", self.log)


def _hang_up(lifeline: socket.socket) -> None:
    with suppress(OSError):
        lifeline.shutdown(socket.SHUT_WR)


def new_log(name: str) -> Path:
    filename = f"{time.strftime('%Y%m%d-%H%M%S')}-{name.lower()}-{uuid.uuid4().hex[:6]}.log"
    folder = cache_folder() / "logs"
    if not private_folder(folder) or _is_full(folder):
        return scratch_folder() / filename
    (folder / filename).touch(0o600)
    for old in sorted(folder.glob("*.log"))[:-LOGS_KEPT]:
        with suppress(OSError):
            old.unlink()
    return folder / filename


def _is_full(folder: Path) -> bool:
    """An engine that cannot write its log ends with no word of why."""
    return folder.is_dir() and shutil.disk_usage(folder).free < 1 << 20


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16384))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        lines = []
    return "\n".join(f"  | {line[:300]}" for line in lines[-LOG_LINES_SHOWN:] or ["(empty)"])
