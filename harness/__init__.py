"""Does vLLM compute the same thing as Transformers, and if not, where do they part?

Each name is imported when it is first used, so that loading the pytest plugin costs next to nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from harness.api import check as check
    from harness.cases.assets import AUDIO_ASSETS as AUDIO_ASSETS
    from harness.cases.assets import IMAGE_ASSETS as IMAGE_ASSETS
    from harness.cases.assets import SIZE_FACTORS as SIZE_FACTORS
    from harness.cases.assets import VIDEO_ASSETS as VIDEO_ASSETS
    from harness.cases.assets import AudioAsset as AudioAsset
    from harness.cases.assets import AudioTestAssets as AudioTestAssets
    from harness.cases.assets import ImageAsset as ImageAsset
    from harness.cases.assets import ImageTestAssets as ImageTestAssets
    from harness.cases.assets import VideoAsset as VideoAsset
    from harness.cases.assets import VideoTestAssets as VideoTestAssets
    from harness.cases.assets import _ImageAssets as _ImageAssets
    from harness.core.errors import EngineError as EngineError
    from harness.core.errors import InputError as InputError
    from harness.core.result import Setup as Setup
    from harness.core.trace import Logprobs as Logprobs
    from harness.core.trace import Trace as Trace
    from harness.engines.base import Capability as Capability
    from harness.engines.base import Engine as Engine
    from harness.engines.base import Session as Session
    from harness.families import Family as Family
    from harness.families import register_family as register_family
    from harness.media.pixels import rescale_image_size as rescale_image_size
    from harness.vllm_compat.checks import check_embeddings_close as check_embeddings_close
    from harness.vllm_compat.checks import check_logprobs_close as check_logprobs_close
    from harness.vllm_compat.checks import check_outputs_equal as check_outputs_equal
    from harness.vllm_compat.hf import HfRunner as HfRunner
    from harness.vllm_compat.shapes import ExplicitEncoderDecoderPrompt as ExplicitEncoderDecoderPrompt
    from harness.vllm_compat.shapes import PromptAudioInput as PromptAudioInput
    from harness.vllm_compat.shapes import PromptImageInput as PromptImageInput
    from harness.vllm_compat.shapes import PromptVideoInput as PromptVideoInput
    from harness.vllm_compat.shapes import SampleLogprobs as SampleLogprobs
    from harness.vllm_compat.shapes import TextPrompt as TextPrompt
    from harness.vllm_compat.vllm import VllmRunner as VllmRunner
else:  # A type checker would take a computed list to be empty.
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __dir__() -> list[str]:
        return __all__


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
