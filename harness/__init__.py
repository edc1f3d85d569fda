"""Does vLLM compute the same thing as Transformers, and if not, where do they part?

Each name is imported when it is first used, so that loading the pytest plugin costs next to nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import check
    from harness.cases.assets import (
        AUDIO_ASSETS,
        IMAGE_ASSETS,
        SIZE_FACTORS,
        VIDEO_ASSETS,
        AudioAsset,
        AudioTestAssets,
        ImageAsset,
        ImageTestAssets,
        VideoAsset,
        VideoTestAssets,
        _ImageAssets,
    )
    from harness.core.errors import EngineError, InputError
    from harness.core.result import Setup
    from harness.core.trace import Logprobs, Trace
    from harness.engines.base import Capability, Engine, Session
    from harness.families import Family, register_family
    from harness.media.pixels import rescale_image_size
    from harness.vllm_compat.checks import check_embeddings_close, check_logprobs_close, check_outputs_equal
    from harness.vllm_compat.hf import HfRunner
    from harness.vllm_compat.shapes import (
        ExplicitEncoderDecoderPrompt,
        PromptAudioInput,
        PromptImageInput,
        PromptVideoInput,
        SampleLogprobs,
        TextPrompt,
    )
    from harness.vllm_compat.vllm import VllmRunner

__all__ = [
    "AUDIO_ASSETS",
    "IMAGE_ASSETS",
    "SIZE_FACTORS",
    "VIDEO_ASSETS",
    "AudioAsset",
    "AudioTestAssets",
    "Capability",
    "Engine",
    "EngineError",
    "ExplicitEncoderDecoderPrompt",
    "Family",
    "HfRunner",
    "ImageAsset",
    "ImageTestAssets",
    "InputError",
    "Logprobs",
    "PromptAudioInput",
    "PromptImageInput",
    "PromptVideoInput",
    "SampleLogprobs",
    "Session",
    "Setup",
    "TextPrompt",
    "Trace",
    "VideoAsset",
    "VideoTestAssets",
    "VllmRunner",
    "_ImageAssets",
    "check",
    "check_embeddings_close",
    "check_logprobs_close",
    "check_outputs_equal",
    "register_family",
    "rescale_image_size",
]

_HOMES = {
    "api": ("check",),
    "cases.assets": (
        "AUDIO_ASSETS",
        "IMAGE_ASSETS",
        "SIZE_FACTORS",
        "VIDEO_ASSETS",
        "AudioAsset",
        "AudioTestAssets",
        "ImageAsset",
        "ImageTestAssets",
        "VideoAsset",
        "VideoTestAssets",
        "_ImageAssets",
    ),
    "media.pixels": ("rescale_image_size",),
    "core.result": ("Setup",),
    "core.trace": ("Logprobs", "Trace"),
    "engines.base": ("Capability", "Engine", "Session"),
    "core.errors": ("EngineError", "InputError"),
    "families": ("Family", "register_family"),
    "vllm_compat.checks": ("check_embeddings_close", "check_logprobs_close", "check_outputs_equal"),
    "vllm_compat.hf": ("HfRunner",),
    "vllm_compat.shapes": (
        "ExplicitEncoderDecoderPrompt",
        "PromptAudioInput",
        "PromptImageInput",
        "PromptVideoInput",
        "SampleLogprobs",
        "TextPrompt",
    ),
    "vllm_compat.vllm": ("VllmRunner",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
