"""Answers calls from the checking process, one line of JSON each way.

A call names a method of the backend. A method that is a generator sends each `item` as it comes, and an
item of None only shows that the engine is still at work.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import json
import socket
import traceback
from typing import Any

from harness.core.trace import Request, Target


def import_engine(module: str) -> Any:
    """Import a backend with Python's garbage collector paused, which would spend seconds on its objects."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def serve(module: str, descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)

    def send(**message: Any) -> None:
        channel.sendall(json.dumps(message, default=_encode).encode() + b"\n")

    backend = None
    for line in channel.makefile("rb"):
        call = json.loads(line)
        arguments = call["arguments"]
        for name, kind in (("requests", Request), ("targets", Target)):
            if arguments.get(name) is not None:
                arguments[name] = [kind(**item) for item in arguments[name]]
        try:
            if call["method"] == "load":
                backend = import_engine(module).Backend(**arguments)
                value = backend.describe()
            else:
                value = getattr(backend, call["method"])(**arguments)
            if inspect.isgenerator(value):
                for item in value:
                    send(item=item)
                value = None
            send(done=value)
        except Exception as error:
            traceback.print_exc()
            send(error=describe_error(error), needs=getattr(error, "needs", None))


class ContextTooShort(Exception):
    """The engine was sized for shorter prompts, and has to be started again."""

    def __init__(self, needs: int) -> None:
        super().__init__(f"a case needs a context of {needs} tokens")
        self.needs = needs


def is_refusal(error: Exception) -> bool:
    """Whether an error in preparing an input speaks of the input, and not of the machine or the install."""
    return not isinstance(error, (MemoryError, OSError, ImportError, AttributeError, ContextTooShort))


def describe_error(error: BaseException) -> str:
    """The error with its first cause, which is where engines tend to keep the useful words."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    text = f"{type(error).__name__}: {str(error)[:1500]}"
    return text if root is error else f"{text} (from {type(root).__name__}: {str(root)[:1000]})"


def _encode(value: Any) -> Any:
    return value.to_json() if hasattr(value, "to_json") else repr(value)
