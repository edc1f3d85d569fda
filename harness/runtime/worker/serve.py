"""Answers calls from the checking process, one line of JSON each way.

A call names a method of the backend, or a function under `harness` as `module:name`. A generator sends each
`item` as it comes. An item of None only shows that the engine has made progress, and one that is text is a
note for the result. One that is a dict holds counts for its `Coverage`.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import json
import os
import pkgutil
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from harness.checkpoints.outdated import AS_REFERENCE, VERSION_4, advice
from harness.core.request import Request
from harness.core.trace import Target, Trace
from harness.runtime.worker.log_secrets import hidden, keep_out_of_log

_REJECTIONS = {"ValueError", "VLLMClientError"}


def import_engine(module: str) -> Any:
    """Import a backend with Python's garbage collector paused, which would spend seconds on its objects."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def enter(folder: str, variables: dict[str, str]) -> None:
    """Take on the caller's surroundings, since a warm launcher was started by an earlier command."""
    os.chdir(folder)
    os.environ.update(variables)
    importlib.invalidate_caches()


def serve(module: str, descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)

    def send(**message: Any) -> None:
        channel.sendall(json.dumps(message, default=_encode).encode() + b"\n")

    backend = None
    for line in channel.makefile("rb"):
        call = json.loads(line)
        arguments = call["arguments"]
        if call["method"] == "enter":
            enter(**arguments)
            continue
        for name, read in (("requests", Request.from_json), ("targets", lambda data: Target(**data))):
            if arguments.get(name) is not None:
                arguments[name] = [read(item) for item in arguments[name]]
        try:
            keep_out_of_log(arguments)
            if call["method"] == "load":
                backend = import_engine(arguments.pop("module", module)).Backend(**arguments)
                value = backend.describe()
            elif ":" in call["method"]:
                value = pkgutil.resolve_name(f"harness.{call['method']}")(**arguments)
            else:
                value = getattr(backend, call["method"])(**arguments)
            if inspect.isgenerator(value):
                for item in value:
                    send(item=item)
                value = None
            send(done=value)
        except Exception as error:
            print(traceback.format_exc(), file=sys.stderr)
            facts = {"needs": getattr(error, "needs", None), "kinds": error_kinds(error)}
            send(error=describe_error(error), advice=_advice(error), **facts)


class ContextTooShort(Exception):
    """The engine was sized for shorter prompts, and has to be started again."""

    def __init__(self, needs: int) -> None:
        super().__init__(f"a case needs a context of {needs} tokens")
        self.needs = needs


def not_run(error: Exception) -> Trace:
    """The trace of an input that could not be prepared. It is a refusal only if the engine meant that."""
    chain: list[BaseException] = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    if any(isinstance(link, (MemoryError, OSError, ImportError, ContextTooShort)) for link in chain):
        raise error
    # vLLM wraps whatever a processor raises, as a ValueError or a RuntimeError, so the first cause counts.
    if _is_rejection(chain[-1]):
        return Trace(refusal=describe_error(error))
    print("".join(traceback.format_exception(error)), file=sys.stderr)
    return Trace.failed(". ".join(filter(None, [describe_error(error), _advice(error)])))


def _advice(error: BaseException) -> str:
    """In vLLM only a failed import is a sure sign, since a plugin may well misread a checkpoint's config."""
    if "vllm" not in sys.modules:
        return advice(error, AS_REFERENCE)
    remedy = f"{AS_REFERENCE}, and give vLLM a plugin for the model or transformers=={VERSION_4}"
    return advice(error, remedy, imports_only=True)


def _is_rejection(error: BaseException) -> bool:
    """A chat template rejects with a plain TemplateError. Its subclasses are a template's own bugs."""
    kinds = [kind.__name__ for kind in type(error).__mro__]
    return kinds[0] == "TemplateError" or bool(_REJECTIONS.intersection(kinds))


def describe_error(error: BaseException) -> str:
    """The error with its first cause, which is where engines tend to keep the useful words."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    last, first = (f"{type(each).__name__}: {hidden(_words(each))[:1500]}" for each in (error, root))
    return last if root is error else f"{last} (from {first})"


def error_kinds(error: BaseException) -> list[str]:
    """The names of its classes, from the nearest on."""
    return [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__[:-3]]


def _words(error: BaseException) -> str:
    """A bare assertion has none, so its line of code stands for them."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.msg}, in line {error.lineno} of {error.filename}: `{(error.text or '').strip()}`"
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return str(error) or "".join(f"`{frame.line}` in {Path(frame.filename).name}" for frame in frames)


def _encode(value: Any) -> Any:
    return value.to_json() if hasattr(value, "to_json") else repr(value)
