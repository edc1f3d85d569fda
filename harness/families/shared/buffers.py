"""Refuses a model whose buffers Transformers 5 has left as whatever was in memory.

Transformers 4 kept what a module computed for a buffer that is not saved, such as a rope's frequencies.
Transformers 5 drops it, and asks the model to compute it again. Older remote code does not, and says nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers

from harness.checkpoints.outdated import AS_REFERENCE, REMOTE
from harness.core.errors import InputError

EMPTIES = "_move_missing_keys_from_meta_to_device"


@contextmanager
def refusing_unset() -> Iterator[None]:
    """Around the loading of a model. Its empty buffers are filled with NaN, so that one left empty shows."""
    base, marked = transformers.PreTrainedModel, list[Any]()
    if not (hasattr(base, EMPTIES) and hasattr(base, "named_non_persistent_buffers")):
        yield
        return
    empty = getattr(base, EMPTIES)

    def marking(model: Any, *args: Any, **kwargs: Any) -> None:
        empty(model, *args, **kwargs)
        marked.append(model)
        for _, buffer in _own_buffers(model):
            buffer.fill_(torch.nan)

    with mock.patch.object(base, EMPTIES, marking):
        yield
    for name, buffer in (pair for model in marked for pair in _own_buffers(model)):
        if buffer.isnan().all():
            raise InputError(
                f"The checkpoint's own code computes {name} only while its model is built, and Transformers "
                f"{transformers.__version__} then leaves it unset. If the code was written for Transformers "
                f"4, {AS_REFERENCE}. Otherwise set that buffer in its _init_weights."
            )


def _own_buffers(model: Any) -> Iterator[tuple[str, Any]]:
    for name, buffer in model.named_non_persistent_buffers():
        is_own = type(model.get_submodule(name.rpartition(".")[0])).__module__.startswith(REMOTE)
        if is_own and buffer.is_floating_point() and buffer.numel() and not buffer.is_meta:
            yield name, buffer
