"""Runs the installed command, as a user would."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("vllm-parity"))


def start(*arguments, prefix=(), **variables):
    return subprocess.Popen(
        [*prefix, COMMAND, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell's background job ignores Ctrl-C, and the command would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run(*arguments, **options):
    """The exit code, and all that was printed."""
    with start(*arguments, **options) as process:
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
    return process.returncode, output


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))
