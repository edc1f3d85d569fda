"""The built-in cases, and the grid that a user's prompts and images make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.cases.assets import IMAGE_ASSETS, PAGE, PHOTOS, SPEECH
from harness.cases.edge import Model, edge_cases
from harness.core.case import IMAGE_MARK, Case, Picture, Turn
from harness.media.audio import prepare_audio, read_wav

DEFAULT_FACTORS = (0.25, 0.5, 1.0)
TOKENS = {"quick": 32, "edge": 32, "full": 96, "load": 32}

PROMPTS = {
    "tides": "Explain in a few sentences why the sea has tides.",
    "story": "Tell a short story about a lighthouse keeper who loses her glasses.",
    "code": "Write a Python function that merges two sorted lists, and explain it.",
    "sums": "A train covers 84 km in 56 minutes. Work out its speed, step by step.",
    "soup": "Give me a recipe for lentil soup, with quantities.",
    "letter": "Write a polite letter to a neighbour whose tree drops plums on my roof.",
    "rome": "What were the main causes of the fall of the Roman Republic?",
    "list": "List eight things to pack for a week of winter camping, and say why.",
    "french": "Décris en français une matinée de marché dans un petit village.",
    "json": "Describe three planets as a JSON array of objects with name, mass and moons.",
    "poem": "Write a poem of four verses about rain on a tin roof.",
    "cells": "Compare plant cells with animal cells in some detail.",
}


def suite_cases(
    suite: str,
    family: Model,
    factors: Sequence[float] | None,
    processor_args: dict[str, object],
    spool: Path,
    template: str = "",
) -> list[Case]:
    cases = [] if suite in ("edge", "load") else plain_cases(family, factors, spool)
    if suite == "full" and family.checkpoint.takes_images and factors != ():
        cases += grid({"": ""}, [asset.picture for asset in (PAGE, *PHOTOS)], factors or (1.0,))
        if not family.needs_media:
            cases += grid(PROMPTS, [], ())
    if suite in ("edge", "full"):
        cases += edge_cases(family, processor_args, spool, template)
    return cases


def grid(prompts: dict[str, str], pictures: Sequence[Picture], factors: Sequence[float]) -> list[Case]:
    """Every prompt with every image at every factor. An empty prompt stands for the family's own."""
    if not pictures or not factors:
        return [Case(name, (Turn("user", text.replace(IMAGE_MARK, "")),)) for name, text in prompts.items()]
    cases = []
    for name, text in prompts.items():
        turn = Turn("user", text if IMAGE_MARK in text else IMAGE_MARK + text)
        for picture in pictures:
            label = f"{name}, {picture.name}" if len(prompts) > 1 else picture.name
            cases += at_factors(Case(label, (turn,), (picture,)), factors)
    return cases


def at_factors(case: Case, factors: Sequence[float]) -> list[Case]:
    return [replace(case, name=f"{case.name} x{factor:g}", size_factor=factor) for factor in factors]


def default_pictures() -> list[Picture]:
    return [asset.picture for asset in IMAGE_ASSETS]


def plain_cases(family: Model, factors: Sequence[float] | None, spool: Path) -> list[Case]:
    if family.takes_audio:
        samples, rate = read_wav(str(prepare_audio(SPEECH, spool)))
        third = len(samples) // 3
        clips = {"speech": samples, "speech, start": samples[: 2 * third], "speech, end": samples[third:]}
        clips["speech, quiet"] = samples / 20
        turns = (Turn("user", ""),)
        return [Case(name, turns, audio=prepare_audio((clip, rate), spool)) for name, clip in clips.items()]
    if family.checkpoint.takes_images and factors != ():
        return grid({"": ""}, default_pictures(), factors or DEFAULT_FACTORS)
    return grid(PROMPTS, [], ())
