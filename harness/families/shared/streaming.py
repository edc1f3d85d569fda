"""A model of Transformers that reads each layer from the checkpoint's files while that layer runs."""

from __future__ import annotations

import ctypes
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate import init_empty_weights
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import PrefixedDataset

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def streaming_arguments(
    model_class: Any, config: Any, device: Any, trust_remote_code: bool
) -> dict[str, Any]:
    """For `from_pretrained`. Weights that Transformers rearranges, such as experts', are saved again."""
    if platform.libc_ver()[0] == "glibc":  # From now on, the memory of a freed matrix goes back at once.
        for setting in (M_MMAP_THRESHOLD, M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 22)
    with init_empty_weights():
        empty = model_class.from_config(config, trust_remote_code=trust_remote_code)
    layers = _layers(empty)
    places: dict[str, Any] = dict.fromkeys(layers, "disk")

    head = empty.get_output_embeddings()
    is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, config.get_text_config()))

    def place(name: str, module: Any) -> None:
        if name in places:
            return
        if not any(layer.startswith(f"{name}.".lstrip(".")) for layer in layers):
            # Some models use their embeddings' weights without calling them, so those must stay.
            places[name] = "disk" if module is head and not is_tied else device
            return
        for own in (module.named_parameters(name, recurse=False), module.named_buffers(name, recurse=False)):
            places.update({key: device for key, _ in own})
        for key, child in module.named_children():
            place(f"{name}.{key}".lstrip("."), child)

    place("", empty)
    folder = tempfile.mkdtemp(dir=os.environ.get("VLLM_PARITY_SCRATCH"))
    return {"device_map": places, "offload_folder": folder}


@contextmanager
def holding_little() -> Iterator[None]:
    """While it loads, Transformers reads even the weights that stay on disk. None of those may linger."""
    opens = transformers.modeling_utils.safe_open
    if "backend" not in (opens.__text_signature__ or ""):
        yield
        return
    # The pages of a mapped file would count as ours until all files have been read.
    unmapped = lambda *args, **kwargs: opens(*args, **kwargs | {"backend": "pread"})  # noqa: E731
    with mock.patch.object(transformers.modeling_utils, "safe_open", unmapped):
        yield


def read_whole_layers(model: Any) -> None:
    """accelerate reads a module's weights when it is called, but a layer may use them without calling it."""
    for name in _layers(model):
        layer = model.get_submodule(name)
        hooks = (getattr(module, "_hf_hook", None) for module in layer.modules())
        hooks = (inner for hook in hooks for inner in getattr(hook, "hooks", [hook]))
        reading = next(hook for hook in hooks if getattr(hook, "offload", False))
        weights = PrefixedDataset(reading.weights_map.dataset, f"{name}.")
        for module in layer.modules():
            for hook in getattr(own := getattr(module, "_hf_hook", None), "hooks", [own] if own else []):
                hook.offload = False  # Or else its removal would read the weights.
        remove_hook_from_module(layer, recurse=True)
        whole = AlignDevicesHook(reading.execution_device, True, weights_map=weights, place_submodules=True)
        add_hook_to_module(layer, whole)


def _layers(model: Any) -> list[str]:
    """The members of the outermost lists of modules."""
    found: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and not name.startswith(tuple(f"{n}." for n in found)):
            found += [f"{name}.{key}" for key, child in module.named_children() if any(child.state_dict())]
    return found
