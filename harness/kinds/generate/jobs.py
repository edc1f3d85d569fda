"""From options to jobs. All of a user's input is read and checked here, before any model loads."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from harness.cases.assets import ImageAsset
from harness.cases.clips import clip_grid, default_clip, edge_clips, own_clips, swept
from harness.cases.edge import sized_picture
from harness.cases.files.case_files import cases_by_row
from harness.cases.files.rows import with_marks
from harness.cases.files.selection import Selection
from harness.cases.suites import at_factors, default_pictures, grid, suite_cases
from harness.core.case import IMAGE_MARK, VIDEO_TAG, Case, Picture, Turn
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options
from harness.engines.base import Capability
from harness.engines.context_limit import Room
from harness.families import Family
from harness.kinds.base import select
from harness.kinds.generate.adapters import with_adapters
from harness.kinds.generate.aim import Aim
from harness.kinds.generate.gates import passage_jobs
from harness.kinds.generate.load import load_cases
from harness.kinds.generate.requests import JobMaker, numbered
from harness.kinds.generate.videos import QUIRK_NOTES
from harness.media.image import picture_from_file

SWEEP_SIZES = 500


class OwnCases(NamedTuple):
    pictures: list[Picture]
    of_videos: list[Case]
    rows: dict[str, list[Case]]
    """The file's cases, by their row's place."""
    selection: Selection


def read_own_cases(options: Options, notes: list[str]) -> OwnCases:
    """None of these depends on the model."""
    selection = Selection.of(options)
    pictures = [_picture(image, number) for number, image in enumerate(options.images, start=1)]
    rows = cases_by_row(options.cases, notes.append, options.raw_prompts, selection) if options.cases else {}
    clips = own_clips(options.videos)
    if options.frame_counts and not (clips or options.cases):
        clips = [default_clip()]
    prompts = {f"prompt {number}": text for number, text in enumerate(options.prompts, start=1)}
    return OwnCases(pictures, [*clip_grid(prompts or {"": ""}, clips)], rows, selection)


def make_jobs(
    aim: Aim,
    own: OwnCases,
    processor_args: dict[str, Any],
    spool: Path,
    notes: list[str],
    is_merged: bool = False,
) -> list[Job]:
    options, family = aim.options, aim.family
    if options.in_order and not options.cases:
        raise InputError("--in-order is for the rows of a file. Give that as --cases, or leave it out.")
    factors, maker = options.size_factors, JobMaker(options, family, spool)
    asked = _own_cases(options, own.pictures, own.of_videos, family)
    jobs = [*_jobs(asked, aim, maker, is_own=True), *_jobs_of_file(own, aim, maker, notes)]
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
        built_in += load_cases(aim, spool)
        built_in += [
            case for case in aimed if factors != () or not (case.images or case.videos) or family.needs_media
        ]
        if options.raw_prompts:
            built_in = [case for case in built_in if len(case.turns) == 1 and "chat" not in case.settings]
        jobs += _jobs(built_in, aim, maker, is_own=False)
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


def _jobs(cases: Iterable[Case], aim: Aim, maker: JobMaker, is_own: bool) -> list[Job]:
    if needs_blank_image(aim.options, aim.family):
        cases = [case if case.images else _with_blank_image(case) for case in cases]
    return [job for case in cases for job in maker.jobs(case, is_own)]


def _jobs_of_file(own: OwnCases, aim: Aim, maker: JobMaker, notes: list[str]) -> list[Job]:
    """A row gives all of its jobs, or none."""
    options, selection, jobs = aim.options, deepcopy(own.selection), []
    room = Room(aim.family.checkpoint, aim.engines, options) if selection.skips else None
    may_be_served = any(
        Capability.SERVES in engine.capabilities or Capability.LOAD not in engine.capabilities
        for engine in aim.engines
    )
    for place, cases in own.rows.items():
        with selection.row(place, cases[0].name):
            made = _jobs(_at_each_size(cases, options), aim, maker, is_own=True)
            for job in made:
                if room:
                    room.check(job.request, job.earlier)
                if "tool_choice" in job.request.sampling and not may_be_served:
                    raise InputError(
                        "Its 'tool_choice' forces a call, which needs a server's tool parser. Give a "
                        "server's URL as --candidate, or set it to auto."
                    )
            jobs += made
    notes += selection.notes()
    # No job is moved to the end, so that a row's answer and what it generates stay together.
    if options.in_order:
        return [replace(job, schedule="warm", is_added=False) for job in jobs]
    return jobs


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
    options: Options, pictures: list[Picture], of_videos: list[Case], family: Family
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
    yield from _at_each_size(of_videos, options)


def _at_each_size(cases: list[Case], options: Options) -> Iterator[Case]:
    factors = options.size_factors
    for case in cases:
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
    distinct = list(dict.fromkeys(sizes))[:SWEEP_SIZES]
    return [Case(f"size {w}x{h}", turns, (sized_picture(w, h),)) for w, h in distinct]
