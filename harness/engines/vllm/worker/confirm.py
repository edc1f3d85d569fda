"""Confirms what vLLM's private names did, where a change to them would otherwise go unseen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"this vLLM does not work as vllm-parity expects: {what}. Upgrade vllm-parity, or name an earlier "
        "vllm@VERSION"
    )


def has_names(owner: type, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise changed(f"{owner.__name__} has no {' and no '.join(missing)}")


def caches_are_empty(scheduler: Any) -> None:
    """Or a run that is meant to be cold would use what an earlier one computed."""
    if len(scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block):
        raise changed("its prefix cache is not empty after a reset")
    encoder = scheduler.encoder_cache_manager
    if encoder.num_free_slots != encoder.cache_size:
        raise changed("its encoder's cache is not empty after a reset")


def media_is_fresh(items: Mapping[str, Any]) -> None:
    """For the first prompt with media after a reset. An item that comes from the cache is None."""
    if any(len(some) and all(item is None for item in some) for some in items.values()):
        raise changed("its processor's cache is not empty after a reset")


def compiled_modules(model: Any, count: int) -> list[str]:
    """Their names. If vLLM counts some and marks none either way, the whole model is taken to be compiled."""
    marks = {name: vars(module).get("do_not_compile") for name, module in model.named_modules()}
    by_vllm = [name for name, mark in marks.items() if mark is False]
    by_torch = [name for name, module in model.named_modules() if module._compiled_call_impl]
    return [""] if count and set(marks.values()) == {None} else by_vllm + by_torch
