"""The signals that end a run as Ctrl-C does, so that what it has finished is still saved."""

from __future__ import annotations

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
"""CI cancels a job with the first. A terminal that closes, or a dropped ssh, sends the second."""


def end_as_ctrl_c() -> ExitStack:
    """Until what it gives is closed. A signal that is ignored, as under nohup, or handled, is left alone."""
    return _handling([one for one in ENDINGS if signal.getsignal(one) == signal.SIG_DFL], _interrupt)


@contextmanager
def undisturbed() -> Iterator[None]:
    """For saving a result. An interruption waits until the block has ended."""
    came: list[int] = []
    active = [one for one in (signal.SIGINT, *ENDINGS) if callable(signal.getsignal(one))]
    with _handling(active, lambda number, _: came.append(number)):
        yield
    for number in came[:1]:
        signal.raise_signal(number)


def _handling(numbers: list[Any], handler: Any) -> ExitStack:
    stack = ExitStack()
    for number in numbers if threading.current_thread() is threading.main_thread() else ():
        stack.callback(signal.signal, number, signal.signal(number, handler))
    return stack


def _interrupt(number: int, _frame: object) -> None:
    if number != signal.SIGTERM:
        # The shell and the kernel each send one, and the second must not cut the clean-up short.
        signal.signal(number, lambda *_: None)
        for descriptor in (1, 2):
            _discard_if_closed(descriptor)
    raise KeyboardInterrupt


def _discard_if_closed(descriptor: int) -> None:
    """Each write to a terminal that has hung up, or to a pipe whose reader has, is an error."""
    poll = select.poll()
    poll.register(descriptor, select.POLLERR | select.POLLHUP)
    if poll.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
