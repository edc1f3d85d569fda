"""How each kind of media is read, stored, sent and pictured."""

from __future__ import annotations

from harness.core.request import Request
from harness.media.audio import AUDIO
from harness.media.base import Medium
from harness.media.image import IMAGE
from harness.media.video import VIDEO

MEDIA = {medium.name: medium for medium in (IMAGE, AUDIO, VIDEO)}


def media_of(request: Request) -> list[tuple[Medium, list[str]]]:
    """Each medium that the request has, with its files."""
    return [(medium, files) for medium in MEDIA.values() if (files := getattr(request, medium.field))]
