"""The tensors that an engine makes of images, audio and video."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

TENSOR_KEYS = ("pixel_values", "input_features", "image_patches", "flattened_patches", "pixel_values_flat")
VIDEO_KEYS = ("pixel_values_videos", "pixel_values_flat_video", "video_pixel_values")


def media_tensors(inputs: Mapping[str, Any]) -> list[Any]:
    """The image or audio tensors among a model's inputs, and then those of video."""
    found = (
        [inputs[key] for key in keys if inputs.get(key) is not None] for keys in (TENSOR_KEYS, VIDEO_KEYS)
    )
    return _leaves([values[:1] for values in found])


def to_array(tensor: Any, normalisation: Mapping[str, Any] | None = None) -> np.ndarray:
    """As float32. Bytes that an engine would normalise on its device are normalised here."""
    array = tensor.detach().cpu().float().numpy()
    if tensor.is_floating_point() or not normalisation:
        return array
    weight, bias = (np.asarray(normalisation[key], np.float32).reshape(-1, 1) for key in ("weight", "bias"))
    # Flattened patches hold their channels one after another, and so do whole images.
    is_image = array.ndim > 2 and array.shape[-3] == len(weight)
    size = int(np.prod(array.shape[-3:])) if is_image else array.shape[-1]
    return (array.reshape(-1, len(weight), size // len(weight)) * weight + bias).reshape(array.shape)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def watch_codes(model: Any, seen: list[list[int]]) -> list[Any]:
    """Append each image's codebook indices to `seen`, if the model quantises images. Gives the hooks."""

    def keep(_module: Any, inputs: Any, output: Any) -> None:
        seen.extend(output[-1].reshape(len(inputs[0]), -1).tolist())

    modules = (module for name, module in model.named_modules() if name.endswith("vqmodel.quantize"))
    return [module.register_forward_hook(keep) for module in modules]
