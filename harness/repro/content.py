"""Passes over prompts that have to stay text: their messages, their words and their images."""

from __future__ import annotations

import io
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from harness.core.request import Request
from harness.core.system.files import store
from harness.media.image import open_image
from harness.repro.search import Search
from harness.repro.shrinking import fewest, least

SMALLEST_SIDE = 16


def less_content(search: Search, folder: Path) -> None:
    for index in [job.index for job in search.jobs if not job.request.prompt_ids]:

        def now(index: int = index) -> Request:
            return next(job.request for job in search.jobs if job.index == index)

        def takes(request: Request, index: int = index) -> bool:
            return search.takes_jobs(
                replace(j, request=request) if j.index == index else j for j in search.jobs
            )

        takes(replace(now(), length=None))
        for shrink in (_fewer_arguments, _fewer_parts, _fewer_words):
            shrink(now, takes)
    for path in dict.fromkeys(path for job in search.jobs for path in job.request.images):
        _plainer_image(search, path, folder)


def _fewer_arguments(now: Callable[[], Request], takes: Callable[[Request], bool]) -> None:
    request = now()
    fewest([*request.chat], lambda kept: takes(replace(request, chat={k: request.chat[k] for k in kept})))


def _fewer_parts(now: Callable[[], Request], takes: Callable[[Request], bool]) -> None:
    """A message goes with its last part, and an image with the part that stands for it."""
    request = now()
    messages = request.messages or []
    places = [(m, p) for m, message in enumerate(messages) for p in range(max(1, len(message["content"])))]
    kinds = {(m, p): part["type"] for m, one in enumerate(messages) for p, part in enumerate(one["content"])}

    def works(kept: list[tuple[int, int]]) -> bool:
        left = [
            {**message, "content": [part for p, part in enumerate(message["content"]) if (m, p) in kept]}
            for m, message in enumerate(messages)
            if m in dict(kept)
        ]
        files: dict[str, Any] = {}
        for kind, name in (("image", "images"), ("video", "videos")):
            own = zip((at for at in kinds if kinds[at] == kind), getattr(request, name), strict=True)
            files[name] = [path for at, path in own if at in kept]
        return bool(left) and takes(replace(request, messages=left, **files))

    fewest(places, works)


def _fewer_words(now: Callable[[], Request], takes: Callable[[Request], bool]) -> None:
    if (request := now()).prompt and not request.files:  # With media, a prompt holds their placeholders.
        _shorten(request.prompt, lambda text: takes(replace(request, prompt=text)))
    for m, message in enumerate(request.messages or []):
        for p, part in enumerate(message["content"]):
            if part["type"] == "text":
                _shorten(part["text"], partial(_takes_text, takes, now(), m, p))


def _takes_text(takes: Callable[[Request], bool], request: Request, m: int, p: int, text: str) -> bool:
    messages = [{**message, "content": [*message["content"]]} for message in request.messages or []]
    messages[m]["content"][p] = {"type": "text", "text": text}
    return takes(replace(request, messages=messages))


def _shorten(text: str, works: Callable[[str], bool]) -> None:
    if not works("Hi"):
        start = text[: least(len(text), lambda length: works(text[:length]))]
        least(len(start), lambda length: works(start[-length:]))


def noise_image(size: tuple[int, int]) -> Image.Image:
    """The script has the same function."""
    return Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1]))


def _plainer_image(search: Search, path: str, folder: Path) -> None:
    """Noise in place of a user's picture if that will do, and then as small as can be."""
    jobs, image = search.jobs, open_image(path)

    def works(draw: Callable[[tuple[int, int]], Image.Image], side: int) -> bool:
        width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
        draw((width, height)).save(data := io.BytesIO(), "PNG")
        new = str(store(folder, data.getvalue(), ".png"))
        return search.takes_jobs(
            replace(job, request=job.request.with_files(lambda file: new if file == path else file))
            for job in jobs
        )

    if works(noise_image, min(SMALLEST_SIDE, max(image.size))):
        return
    if works(noise_image, max(image.size)):
        least(max(image.size), partial(works, noise_image), SMALLEST_SIDE)
    elif image.mode != "CMYK":  # PNG has no such mode.
        least(max(image.size), partial(works, image.resize), SMALLEST_SIDE)
