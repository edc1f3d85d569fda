"""A case: one request, as a user thinks of it, before any model's prompt form is applied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from PIL import Image

IMAGE_MARK = "<image>"

Schedule = Literal["batch", "alone", "warm", "split"]
"""How the candidate runs a case: in a batch; alone on cold caches; alone on the caches that the case
before it left; or with a prefill budget too small for its prompt."""


@dataclass(frozen=True)
class Picture:
    """An image that is decoded only when needed, so that a thousand cases take little memory."""

    name: str
    source: Path | bytes | Callable[[], Image.Image]
    """A file, a file's bytes, or a function that gives the image."""


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    text: str
    """Holds one `IMAGE_MARK` at the place of each image. Marks take the case's images in order."""


@dataclass(frozen=True)
class Case:
    name: str
    turns: tuple[Turn, ...]
    """A user's turn with no text beside its marks gets the family's default prompt."""
    images: tuple[Picture, ...] = ()
    audio: Path | None = None
    size_factor: float = 1.0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    schedule: Schedule = "batch"
    allowed_ids: tuple[int, ...] = ()
    """Steers the output to these tokens, to reach end tokens and text that a model seldom gives."""
    length: int | None = None
    """Pad the prompt to exactly this many tokens, to land on a window's or a block's edge."""
