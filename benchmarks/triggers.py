"""The fewest tokens, over all prompts and outputs, that can set off each fault.

Each count follows from the fault's trigger, and none from what `--repro` leaves.
"""

from __future__ import annotations

import re

from benchmarks.faults import Fault

UNDER_LOAD = {
    "crosses 4,096": 4098, "chunk of 8,192": 8194, "past 32,768": 32770, "window of 2,000": 2002,
    "long cached prefix": 4099, "resumes from the cache": 259, "long shared prefixes": 4016,
    "its parent's": 387, "its last token": 259, "its image": 259, "evicted block": 259, "ended early": 130,
    "is half read": 100, "last chunk": 18, "padded batch": 99, "resum": 130,
    "stays in .* row|first request": 6, "one seed|draft": 5,
}  # fmt: skip
BY_NAME = {
    **UNDER_LOAD,
    "past 512": 514,
    "window off by one": 49,  # Of 48.
    "stale prefix cache|lost where cached": 258,  # A block of 128 and one more token, twice.
    "image cache": 130,  # Two images.
    "template changed": 24,  # The template around no text.
    "temporal rope": 11,  # Two pairs of frames.
    "frames reversed": 34,  # Two frames of 16 tokens, and a separator.
    "positions one late": 4,  # A prompt of one token would be late too.
    "only in batches|a whole batch": 4,
    "extra BOS": 3,
    # Queries and keys have no say until there are two positions.
    "attention scale|rope (theta|scaling|pairs)|query norm|layers.2.self_attn.q_proj": 3,
    "a position late": 3,  # Two scored tokens.
}
BY_MODEL = {"SmolVLM": 68, "llava-next": 82, "onevision": 18, "llava": 65, r"qwen\w+[-_]vl": 7}
"""The smallest image or video with its marks, and one token of output. No chat template is needed."""
WITHOUT_MEDIA = "text embeddings|behind an image|a position late"
"""These are in a vision model's decoder, which text reaches too."""


def fewest_tokens(fault: Fault) -> int:
    """One token of prompt and one of output, unless the first pattern that matches says more."""
    counts = [count for pattern, count in BY_NAME.items() if re.search(pattern, fault.name)]
    if not re.search(WITHOUT_MEDIA, fault.name):
        counts += [count for pattern, count in BY_MODEL.items() if re.search(pattern, fault.model)]
    return next(iter(counts), 2)
