"""`VllmRunner.llm`: stands for the `LLM` in the worker, and for whatever a test reaches from there."""

from __future__ import annotations

import copy
import operator
import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, Protocol

from harness.core.errors import EngineError, InputError
from harness.engines.local.engine import LocalSession
from harness.runtime.worker import pickles, remote
from harness.runtime.worker.remote import Path

LLM: Path = (0,)
_CONTAINERS = ("builtins:dict", "builtins:list", "builtins:set")
_READS = ("get", "keys", "values", "items", "copy", "index", "count")


class Made:
    """An object of one of vLLM's classes, which is made only once it is in the worker."""

    def __init__(self, name: str, /, **keywords: Any) -> None:
        self.name, self.keywords = name, keywords

    def __reduce__(self) -> tuple[Any, ...]:
        return remote.make, (self.name, self.keywords)


class Owner(Protocol):
    def _call_llm(self, method: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any: ...

    def _before_change(self) -> None: ...


class Link:
    """One runner's line to its worker."""

    def __init__(self, session: LocalSession, owner: Owner) -> None:
        self._session: LocalSession | None = session
        self.owner: Owner = weakref.proxy(owner)
        self.needs_reset = True
        """The caches may hold what an earlier test, or a check, has left there."""
        self._configs: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()
        self._copies: dict[Path, str] = {}

    def send(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], harmless: bool) -> Any:
        """Call a function in the worker. Unless that is `harmless` and ends well, no later test gets it."""
        if self._session and not harmless:
            self.owner._before_change()
            self._session.hand_over()
        answer = self._ask(function, arguments, keywords, is_read=False)
        assert self._session is not None
        if "value" not in answer:
            self._session.patched = True
        return self._value(answer, (answer.get("root"),), "")

    def read(self, owner: Proxy, step: Callable[[Any, Any], Any], key: Any) -> Any:
        """An attribute or an item. What can change stays in the worker, so that the test sees it change."""
        if self._session is None:
            return step(self.copy_of(owner._path), key)
        answer = self._ask(step, (owner, key), {}, is_read=True)
        return self._value(answer, (*owner._path, (step, key)), owner._kind)

    def copy_of(self, path: Path) -> Any:
        if self._session is not None:
            return self.send(copy.copy, [Proxy(self, path)], {}, harmless=True)
        for length in range(len(path), 0, -1):
            if kept := self._copies.get(path[:length]):
                return reduce(lambda value, s: s[0](value, s[1]), path[length:], pickles.loads_answer(kept))
        raise InputError("This runner is closed. Use its `llm` inside its `with` block.")

    def close(self) -> None:
        """Tests go on reading a config after the `with` block, so those that are still held are copied."""
        if self._session and self._session.worker:
            for config in list(self._configs.values()):
                with suppress(EngineError, KeyError):
                    self._copies[config._path] = self._ask(copy.copy, [config], {}, is_read=False)["value"]
        self._session = None

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def _ask(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], is_read: bool) -> Any:
        if self._session is None:
            raise InputError("This runner is closed. Use its `llm` inside its `with` block.")
        own = [item for item in (*arguments, *keywords.values()) if type(item) is not Proxy]
        message = pickles.dumps((function, arguments, keywords, is_read), own)
        resets, self.needs_reset = self.needs_reset, False
        return self._session.remote(message, resets)

    def _value(self, answer: dict[str, Any], path: Path, parent_kind: str) -> Any:
        if "error" in answer:
            raise engine_error(f"vLLM raised {answer['error']}", answer["kinds"])
        if "value" in answer:
            return pickles.loads_answer(answer["value"])
        proxy = Proxy(self, path, answer["kind"], parent_kind)
        if answer["kind"].endswith("Config"):
            self._configs[id(proxy)] = proxy
        return proxy


class Proxy:
    """An object in the worker. Reading, writing, indexing and calling it all happen there."""

    _link: Link
    _path: Path
    _kind: str
    _parent_kind: str

    def __init__(self, link: Link, path: Path, kind: str = "", parent_kind: str = "") -> None:
        vars(self).update(_link=link, _path=path, _kind=kind, _parent_kind=parent_kind)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._link.read(self, getattr, name)

    def __getitem__(self, key: Any) -> Any:
        return self._link.read(self, operator.getitem, key)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        link, (*owner, last) = self._link, self._path
        if not link.is_open:
            return link.copy_of(self._path)(*arguments, **keywords)
        name = last[1] if owner else ""
        if tuple(owner) == LLM:
            return link.owner._call_llm(name, arguments, keywords)
        if self._parent_kind in _CONTAINERS and name in _READS:
            return getattr(link.copy_of(tuple(owner)), name)(*arguments, **keywords)
        only_reads = self._parent_kind.endswith("Config") and name.startswith(("get_", "is_", "using_"))
        return link.send(self, arguments, keywords, harmless=only_reads)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.send(setattr, (self, name, value), {}, harmless=False)

    def __delattr__(self, name: str) -> None:
        self._link.send(delattr, (self, name), {}, harmless=False)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._link.send(operator.setitem, (self, key, value), {}, harmless=False)

    def __delitem__(self, key: Any) -> None:
        self._link.send(operator.delitem, (self, key), {}, harmless=False)

    def __len__(self) -> int:
        return _look(self, len)

    def __bool__(self) -> bool:
        return _look(self, bool)

    def __contains__(self, item: Any) -> bool:
        return _look(self, operator.contains, item)

    def __eq__(self, other: object) -> Any:
        return _look(self, operator.eq, other)

    def __iter__(self) -> Iterator[Any]:
        """Over the items themselves where they have numbers, so that a write to one reaches the worker."""
        if self._kind.endswith((":list", ":tuple", ":ModuleList", ":Sequential")):
            return (self[at] for at in range(len(self)))
        return iter(_look(self, list))

    def __str__(self) -> str:
        return _look(self, str)

    def __repr__(self) -> str:
        return f"<{self._kind.partition(':')[2] or 'LLM'} in vLLM's process>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A class that the test has not imported cannot be the one that it asks about."""
        return _imported(self._kind) or Proxy

    def __deepcopy__(self, _memo: Any) -> Any:
        return self._link.copy_of(self._path)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return remote.resolve, (self._path,)


def _look(proxy: Proxy, function: Callable[..., Any], *arguments: Any) -> Any:
    if not proxy._link.is_open:
        return function(proxy._link.copy_of(proxy._path), *arguments)
    return proxy._link.send(function, (proxy, *arguments), {}, harmless=True)


def engine_error(message: str, kinds: Sequence[str]) -> EngineError:
    """An `EngineError` that is also of the class that vLLM raised, which is what a test may expect."""
    plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    for kind in filter(None, map(_imported, kinds)):
        if issubclass(kind, SyntaxError | BaseExceptionGroup):
            break  # Python prints these from fields that ours would lack.
        with suppress(TypeError):  # Some classes cannot be extended, and some are EngineError's own bases.
            return type("EngineError", (EngineError, kind), {**plain, "__module__": "harness"})(message)
    return EngineError(message)


def _imported(kind: str) -> type | None:
    with suppress(AttributeError, ValueError):
        if kind.partition(":")[0] in sys.modules:
            return pkgutil.resolve_name(kind)
    return None
