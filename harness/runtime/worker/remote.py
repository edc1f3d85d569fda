"""The worker's end of `VllmRunner.llm`. `harness.vllm_compat.proxy` is the test's end.

A message is a pickled function with its arguments. An object that lives here is named by its *path*: the
number of a root, where 0 is the `LLM`, and then the steps that lead from that root to it.
"""

from __future__ import annotations

import enum
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from harness.runtime.worker import pickles
from harness.runtime.worker.serve import describe_error, error_kinds

Path = tuple[Any, ...]

OUTPUT_FIELDS = (
    *("prompt", "prompt_token_ids", "encoder_prompt_token_ids", "prompt_logprobs", "outputs"),
    *("token_ids", "text", "logprobs", "finish_reason", "stop_reason", "logprob", "rank", "decoded_token"),
    *("embedding", "probs", "score", "data", "sequences", "tokens"),
)
_roots: list[Any] = [None]


def answer(llm: Any, message: str, search_path: list[str]) -> dict[str, Any]:
    """An error is an answer too, since a test may expect it and go on with the engine."""
    _roots[0] = llm
    try:
        function, arguments, keywords, is_read = pickles.loads(message, search_path)
        value = function(*arguments, **keywords)
    except Exception as error:
        traceback.print_exc()
        return {"error": describe_error(error), "kinds": error_kinds(error)}
    kind = f"{type(value).__module__}:{type(value).__qualname__}"
    if is_read and not _is_constant(value):
        return {"kind": kind}
    if not hasattr(value, "named_parameters"):  # A model stays where it is.
        try:
            return {"value": pickles.dumps(value)}
        except Exception as error:
            print(f"A {kind} stays in this process: {error}", file=sys.stderr)
    _roots.append(value)
    return {"kind": kind, "root": len(_roots) - 1}


def resolve(path: Path) -> Any:
    value = _roots[path[0]]
    for step, key in path[1:]:
        value = step(value, key)
    return value


def make(name: str, keywords: dict[str, Any]) -> Any:
    return pkgutil.resolve_name(name)(**keywords)


def call_for_data(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """The outputs of a method of `LLM`, in a form that the test's process reads without importing vLLM."""
    return _as_data(method(*arguments, **keywords))


def _as_data(value: Any) -> Any:
    is_vllms = type(value).__module__.startswith("vllm.")
    if isinstance(value, list) or (is_vllms and isinstance(value, Sequence)):
        return [_as_data(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if is_vllms:
        return SimpleNamespace(**{n: _as_data(getattr(value, n)) for n in OUTPUT_FIELDS if hasattr(value, n)})
    return value


def _is_constant(value: Any) -> bool:
    """Whether a copy is as good as the thing itself, now and later."""
    if isinstance(value, (tuple, frozenset)):
        return all(map(_is_constant, value))
    plain = (type(None), bool, int, float, str, bytes, enum.Enum, type)
    return isinstance(value, plain) or type(value).__name__ in ("dtype", "device")
