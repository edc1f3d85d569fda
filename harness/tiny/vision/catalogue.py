"""Every vision architecture that has a tiny checkpoint."""

from __future__ import annotations

from harness.tiny.vision import gemma, others, qwen, tiled
from harness.tiny.vision.description import Description

DESCRIPTIONS: dict[str, Description] = {
    **gemma.DESCRIPTIONS,
    **qwen.DESCRIPTIONS,
    **tiled.DESCRIPTIONS,
    **others.DESCRIPTIONS,
}

FAMILY_WRITERS = {
    "llava": ("LlavaForConditionalGeneration", "llava:write_llava"),
    "llava_next": ("LlavaNextForConditionalGeneration", "llava:write_llava_next"),
    "llava_onevision": ("LlavaOnevisionForConditionalGeneration", "llava:write_llava_onevision"),
    "qwen2_vl": ("Qwen2VLForConditionalGeneration", "qwen2_vl:write_qwen2_vl"),
}
"""The types that a family writes: the architecture, and the function's name under `harness.tiny.families`."""
