"""`--watch`: checks again after each change.

Each check runs in a process of its own, so that nothing which this one has read or imported can be stale.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import cloudpickle

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.result import Result
from harness.core.secrets import hide
from harness.core.system.progress import say
from harness.report.saving import retire
from harness.report.terminal import ReadableResult, movement, printable
from harness.running.check import run_check
from harness.runtime.scratch import spool
from harness.runtime.warm import KEPT_FOR
from harness.runtime.warm_store import running

CHILD = "import sys; sys.path[:] = sys.argv[2:]; from harness.running.watch import check_once; check_once()"
FILES_NAMED = 3


def watch(
    options: Options,
    publish: Callable[[Result], None],
    show: Callable[[str], None],
    outputs: Sequence[Path] = (),
) -> NoReturn:
    """Only Ctrl-C ends it. `outputs` are the files that `publish` writes."""
    from harness.running.watched import Watched

    if not all(isinstance(side, str | Path | None) for side in (options.reference, options.candidate)):
        raise InputError("An open runner cannot see an edit, so it cannot be watched. Name an engine.")
    watched, earlier = Watched(options, outputs), list[Result]()
    kept_for = "" if options.keep_warm else str(os.getpid())
    try:
        while True:
            before = watched.look()
            for path in outputs:
                retire(path)
            result = _check_apart(replace(options, watch=False, keep_warm=True), kept_for)
            publish(result)
            if earlier:
                show(movement(earlier, result))
            earlier = [*[one for one in earlier if one.figures][-1:], result]
            say("Watching for changes. Press Ctrl-C to stop.")
            changed = watched.wait(before)
            more = f" and {len(changed) - FILES_NAMED} more" * (len(changed) > FILES_NAMED)
            say(printable(f"\nChecking again. Changed: {', '.join(changed[:FILES_NAMED])}{more}"))
    finally:
        for kept in running() if kept_for else ():
            if kept.about["kept_for"] == kept_for:
                kept.stop()


def _check_apart(options: Options, kept_for: str) -> Result:
    with spool() as folder:
        (folder / "options").write_bytes(cloudpickle.dumps(options))
        command = [sys.executable, "-c", CHILD, str(folder), *sys.path]
        # It ends when its input closes: on Ctrl-C, and also if this process is killed.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, env={**os.environ, KEPT_FOR: kept_for}, process_group=0
        ) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=30)
                process.kill()
                raise
        if process.returncode:
            return ReadableResult(options.model, errors=[f"The check ended with code {process.returncode}."])
        return pickle.loads((folder / "result").read_bytes())


def check_once() -> None:
    def end_with_input() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to the terminal from outside the foreground.
    threading.Thread(target=end_with_input, daemon=True).start()
    folder = Path(sys.argv[1])
    options = pickle.loads((folder / "options").read_bytes())
    try:
        result = run_check(options)
    except InputError as error:
        result = ReadableResult(hide(options.model), errors=[str(error)])
    except KeyboardInterrupt:
        sys.exit(130)
    (folder / "result").write_bytes(pickle.dumps(result))
