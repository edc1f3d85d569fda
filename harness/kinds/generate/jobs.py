"""From options to jobs. All of a user's input is read and checked here, before any model loads."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from harness.cases.assets import ImageAsset
from harness.cases.clips import clip_grid, default_clip, edge_clips, own_clips, swept
from harness.cases.edge import sized_picture
from harness.cases.files.case_files import read_cases
from harness.cases.files.rows import with_marks
from harness.cases.suites import at_factors, default_pictures, grid, suite_cases
from harness.core.case import IMAGE_MARK, VIDEO_TAG, Case, Picture, Turn
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options
from harness.families import Family
from harness.kinds.base import select
from harness.kinds.generate.adapters import with_adapters
from harness.kinds.generate.aim import Aim
from harness.kinds.generate.gates import passage_jobs
from harness.kinds.generate.requests import JobMaker, numbered
from harness.kinds.generate.videos import QUIRK_NOTES
from harness.media.image import picture_from_file

SWEEP_SIZES = 500


def read_own_cases(options: Options, notes: list[str]) -> tuple[list[Picture], list[Case]]:
    """The user's images, and the cases of their videos and file. None of these depends on the model."""
    pictures = [_picture(image, number) for number, image in enumerate(options.images, start=1)]
    from_file = read_cases(options.cases, notes.append, options.raw_prompts) if options.cases else []
    clips = own_clips(options.videos)
    if options.frame_counts and not (clips or options.cases):
        clips = [default_clip()]
    prompts = {f"prompt {number}": text for number, text in enumerate(options.prompts, start=1)}
    return pictures, [*clip_grid(prompts or {"": ""}, clips), *from_file]


def make_jobs(
    aim: Aim,
    own: tuple[list[Picture], list[Case]],
    processor_args: dict[str, Any],
    spool: Path,
    notes: list[str],
    is_merged: bool = False,
) -> list[Job]:
    options, family = aim.options, aim.family
    factors, maker = options.size_factors, JobMaker(options, family, spool)
    cases = [(case, True) for case in _own_cases(options, *own, family)]
    if options.suite or not options.has_own_cases:
        built_in = suite_cases(
            options.suite or "quick", family, factors, processor_args, spool, maker.template
        )
        names = {case.name for case in built_in}
        aimed = [case for case in aim.cases(processor_args, spool, notes) if case.name not in names]
        if options.inputs_only and options.suite == "full" and family.checkpoint.takes_images:
            built_in += _size_sweep()
        if options.suite in ("edge", "full") and factors != ():
            built_in += _built_in_videos(family, maker.template, notes)
        built_in += [
            case for case in aimed if factors != () or not (case.images or case.videos) or family.needs_media
        ]
        if options.raw_prompts:
            built_in = [case for case in built_in if len(case.turns) == 1 and "chat" not in case.settings]
        cases += [(case, False) for case in built_in]
    if needs_blank_image(options, family):
        cases = [(case if case.images else _with_blank_image(case), is_own) for case, is_own in cases]
    jobs = [job for case, is_own in cases for job in maker.jobs(case, is_own)]
    jobs += passage_jobs(options, family, maker, jobs)
    if maker.unread:
        notes.append(
            f"With no chat template, these fields were set aside: {', '.join(sorted(maker.unread))}."
        )
    notes += [QUIRK_NOTES[quirk] for quirk in sorted(maker.video_quirks)]
    if not options.inputs_only:
        jobs = with_adapters(jobs, family.checkpoint, is_merged, options.suite)
    jobs.sort(key=lambda job: job.is_added)
    return select(numbered(jobs, options), options.only)


def _built_in_videos(family: Family, template: str, notes: list[str]) -> list[Case]:
    is_named = "video" in (template or family.checkpoint.chat_templates)
    if not (family.checkpoint.takes_video and (is_named or family.vllm_lacks_video)):
        return []
    if family.vllm_lacks_video or not find_spec("av"):
        why = (
            "vLLM takes none for this model" if family.vllm_lacks_video else "they need PyAV: pip install av"
        )
        notes.append(f"The suite's videos were left out, since {why}.")
        return []
    return list(edge_clips())


def needs_blank_image(options: Options, family: Family) -> bool:
    """No size factors ask for no image. For a model that cannot run without one, a blank is the nearest."""
    return options.size_factors == () and family.needs_media and family.checkpoint.takes_images


def _with_blank_image(case: Case) -> Case:
    first, *rest = case.turns
    blank = Picture("blank", lambda: Image.new("RGB", (64, 64), "white"))
    return replace(case, turns=(replace(first, text=IMAGE_MARK + first.text), *rest), images=(blank,))


def _picture(image: Any, number: int) -> Picture:
    if isinstance(image, ImageAsset):
        return image.picture
    if isinstance(image, Image.Image):
        return Picture(f"image {number}", lambda: image)
    if isinstance(image, str | Path):
        return picture_from_file(image)
    raise InputError(f"Image {number} is a {type(image).__name__}. Give a path, an asset or a Pillow image.")


def _own_cases(
    options: Options, pictures: list[Picture], from_file: list[Case], family: Family
) -> Iterator[Case]:
    factors = options.size_factors
    prompts = {f"prompt {number}": text for number, text in enumerate(options.prompts, start=1)}
    has_clips = options.videos or (options.frame_counts and not options.cases)
    if has_clips:  # Their cases have the prompts already.
        prompts = {name: text.replace(VIDEO_TAG, "") for name, text in prompts.items() if pictures}
    if prompts and not pictures and factors and family.checkpoint.takes_images:
        pictures = default_pictures()
    if options.raw_prompts and not (pictures or options.audio):
        yield from (Case(name, (Turn("user", text),)) for name, text in prompts.items())
        prompts = {}
    for name, text in prompts.items():
        try:
            with_marks(text, 1 if pictures or (factors == () and IMAGE_MARK in text) else 0)
        except InputError as error:
            raise InputError(
                f"{name.capitalize()}: {error} For several images in a prompt, use --cases."
            ) from None
    if pictures or (prompts and not options.audio):
        yield from grid(prompts or {"prompt": ""}, pictures, (1.0,) if factors is None else factors)
    for path in options.audio:
        for text in options.prompts or [""]:
            yield Case(Path(path).stem, (Turn("user", text),), audio=Path(path))
    for case in from_file:
        if case.images and factors and not case.videos:
            yield from at_factors(case, factors)
        else:
            yield from swept(case, options.frame_counts, factors)


def _size_sweep() -> list[Case]:
    choose = random.Random(0)
    sizes = [
        (round(2 ** choose.uniform(3, 10)), round(2 ** choose.uniform(3, 10))) for _ in range(2 * SWEEP_SIZES)
    ]
    turns = (Turn("user", IMAGE_MARK),)
    return [
        Case(f"size {w}x{h}", turns, (sized_picture(w, h),))
        for w, h in list(dict.fromkeys(sizes))[:SWEEP_SIZES]
    ]
