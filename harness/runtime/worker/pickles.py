"""How a test's own objects cross to a worker and back. Traces, results and recordings never use this."""

from __future__ import annotations

import base64
import json
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

PICKLED = "pickled object"
"""The key that marks an engine argument which JSON cannot hold."""
NAMES_A_CLASS = ("worker_cls", "worker_extension_cls", "scheduler_cls", "logits_processors")
"""The engine arguments that may name one of the test's own modules, which vLLM then imports."""


def dumps(value: Any, functions: Iterable[Any] = ()) -> str:
    """A worker may be unable to import a test's module, so those of `functions` travel whole."""
    import cloudpickle

    with ExitStack() as stack:
        for module in set(filter(None, map(_own_module, functions))):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return base64.b64encode(cloudpickle.dumps(value)).decode()


def loads(text: str, search_path: Iterable[str] = ()) -> Any:
    import cloudpickle

    sys.path += [folder for folder in search_path if folder not in sys.path]
    return cloudpickle.loads(base64.b64decode(text))


def loads_answer(text: str) -> Any:
    """In the test's process, whose environment variables stay as they were.

    Reading one of vLLM's objects imports vLLM, which sets several. Later engines would inherit them, and
    one that is idle would no longer match.
    """
    before = dict(os.environ)
    try:
        return loads(text)
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


def packed(arguments: Mapping[str, Any], search_path: list[str]) -> dict[str, Any]:
    """Engine arguments as JSON data. One that JSON would change, such as a `PoolerConfig`, is pickled."""

    def pack(name: str, value: Any) -> Any:
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(value)) == value and not (value and name in NAMES_A_CLASS):
                return value
        return {PICKLED: dumps(value, value if isinstance(value, list) else [value]), "path": search_path}

    return {name: pack(name, value) for name, value in arguments.items()}


def unpacked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: loads(v[PICKLED], v["path"]) if is_packed(v) else v for name, v in arguments.items()}


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For a result, which holds no pickle."""
    return {name: "(a Python object)" if is_packed(value) else value for name, value in arguments.items()}


def is_packed(value: Any) -> bool:
    return isinstance(value, dict) and PICKLED in value


def _own_module(function: Any) -> Any:
    """The module that defines a function or a class, if that is neither installed nor Python's own."""
    function = getattr(function, "func", function) if type(function).__name__ == "partial" else function
    name = getattr(function, "__module__", None) or ""
    if not callable(function) or name.partition(".")[0] in ("vllm", "harness", *sys.stdlib_module_names):
        return None
    module = sys.modules.get(name)
    return None if "site-packages" in (getattr(module, "__file__", None) or "") else module
