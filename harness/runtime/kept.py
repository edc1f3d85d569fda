"""A long-running process that ends, with all that it has started, when this one ends in any way."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harness.runtime.environments import Environment
from harness.runtime.process import new_log, worker_command, worker_variables

SECONDS_TO_END = 10


class Kept:
    """Its arguments go by a pipe, so that no list of processes shows them."""

    def __init__(
        self,
        name: str,
        environment: Environment,
        variables: Mapping[str, str],
        function: str,
        /,
        **arguments: Any,
    ) -> None:
        self.log = new_log(name)
        self._lifeline, lifeline = socket.socketpair()
        with lifeline, self.log.open("ab") as log:
            self._keeper = subprocess.Popen(
                [*worker_command(environment, "kept"), function, str(lifeline.fileno())],
                env=worker_variables(environment, given=variables),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lifeline.fileno()],
                start_new_session=True,
            )
        assert self._keeper.stdin
        with suppress(OSError), self._keeper.stdin as pipe:
            pipe.write(json.dumps(arguments, default=str).encode())

    @property
    def alive(self) -> bool:
        return self._keeper.poll() is None

    def close(self) -> None:
        """It is asked first, since ranks that are killed leave their shared memory behind."""
        try:
            with suppress(OSError, IndexError, subprocess.TimeoutExpired):
                self._lifeline.settimeout(1)
                if self.alive:
                    os.kill(int(self._lifeline.recv(256).split()[1]), signal.SIGTERM)
                    self._keeper.wait(SECONDS_TO_END)
        finally:
            self._lifeline.close()
            with suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.wait()
