"""Does vLLM compute the same thing as Transformers, and if not, where do they part?

Each name is imported when it is first used, so that loading the pytest plugin costs next to nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import check
    from harness.cases.assets import IMAGE_ASSETS, SIZE_FACTORS, ImageTestAssets, _ImageAssets
    from harness.cases.pixels import rescale_image_size
    from harness.errors import EngineError, InputError
    from harness.families import Family, register_family
    from harness.runners.checks import check_logprobs_close, check_outputs_equal
    from harness.runners.hf import HfRunner
    from harness.runners.shapes import ExplicitEncoderDecoderPrompt, SampleLogprobs, TextPrompt
    from harness.runners.vllm import VllmRunner

__all__ = [
    "IMAGE_ASSETS",
    "SIZE_FACTORS",
    "EngineError",
    "ExplicitEncoderDecoderPrompt",
    "Family",
    "HfRunner",
    "ImageTestAssets",
    "InputError",
    "SampleLogprobs",
    "TextPrompt",
    "VllmRunner",
    "_ImageAssets",
    "check",
    "check_logprobs_close",
    "check_outputs_equal",
    "register_family",
    "rescale_image_size",
]

_HOMES = {
    "api": ("check",),
    "cases.assets": ("IMAGE_ASSETS", "SIZE_FACTORS", "ImageTestAssets", "_ImageAssets"),
    "cases.pixels": ("rescale_image_size",),
    "errors": ("EngineError", "InputError"),
    "families": ("Family", "register_family"),
    "runners.checks": ("check_logprobs_close", "check_outputs_equal"),
    "runners.hf": ("HfRunner",),
    "runners.shapes": ("ExplicitEncoderDecoderPrompt", "SampleLogprobs", "TextPrompt"),
    "runners.vllm": ("VllmRunner",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
