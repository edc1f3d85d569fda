"""From options to jobs. All of a user's input is read and checked here, before any model loads."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from harness.cases.assets import ImageAsset
from harness.cases.case_files import read_cases
from harness.cases.edge import sized_picture
from harness.cases.rows import with_marks
from harness.cases.suites import TOKENS, at_factors, default_pictures, grid, suite_cases
from harness.core.case import IMAGE_MARK, Case, Picture, Turn
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options
from harness.core.trace import Request
from harness.families import Family
from harness.families.base import chat_messages
from harness.media import media_of
from harness.media.audio import prepare_audio
from harness.media.image import picture_from_file, picture_preparer

SWEEP_SIZES = 500


def read_own_cases(options: Options, notes: list[str]) -> tuple[list[Picture], list[Case]]:
    """The user's images and case file, which can be checked without knowing the model."""
    pictures = [_picture(image, number) for number, image in enumerate(options.images, start=1)]
    return pictures, read_cases(options.cases, notes.append) if options.cases else []


def make_jobs(
    options: Options,
    own: tuple[list[Picture], list[Case]],
    family: Family,
    processor_args: dict[str, Any],
    spool: Path,
) -> list[Job]:
    factors = options.size_factors
    cases = [(case, True) for case in _own_cases(options, *own, family)]
    if options.suite or not options.has_own_cases:
        built_in = suite_cases(options.suite or "quick", family, factors, processor_args, spool)
        if options.inputs_only and options.suite == "full" and family.checkpoint.takes_images:
            built_in += _size_sweep()
        cases += [(case, False) for case in built_in]
    if needs_blank_image(options, family):
        cases = [(case if case.images else _with_blank_image(case), is_own) for case, is_own in cases]
    prepare = picture_preparer(options.raw_images, spool)
    jobs = [job for case, is_own in cases for job in _jobs(case, is_own, options, family, spool, prepare)]
    jobs.sort(key=lambda job: job.is_extra)
    return select([replace(job, index=index) for index, job in enumerate(jobs)], options.only)


def needs_blank_image(options: Options, family: Family) -> bool:
    """No size factors ask for no image. For a model that cannot run without one, a blank is the nearest."""
    return options.size_factors == () and family.needs_media and family.checkpoint.takes_images


def _with_blank_image(case: Case) -> Case:
    first, *rest = case.turns
    blank = Picture("blank", lambda: Image.new("RGB", (64, 64), "white"))
    return replace(case, turns=(replace(first, text=IMAGE_MARK + first.text), *rest), images=(blank,))


def as_recorded(jobs: list[Job], recorded: Sequence[Job], notes: list[str]) -> list[Job]:
    """The jobs, with a recording's own files where another library made those from the same source."""
    old_of = {job.index: job.request for job in recorded}
    if recorded and any(job.is_extra and job.index not in old_of for job in jobs):
        jobs = [job for job in jobs if job.index in old_of or not job.is_extra]
        notes.append("The recording only scored its cases' answers. Record it again to check generating too.")
    swaps = {
        path: old
        for job in jobs
        if job.index in old_of
        for medium, files in media_of(job.request)
        for path, old in zip(files, getattr(old_of[job.index], medium.field), strict=False)
        if Path(path).name != Path(old).name and medium.alike(path, old)
    }
    if swaps:
        notes.append("The recording's audio is the same sound, resampled differently. Both sides got that.")
    return [replace(job, request=job.request.with_files(lambda path: swaps.get(path, path))) for job in jobs]


def select(jobs: Sequence[Job], names: Sequence[str]) -> list[Job]:
    known = [job.name for job in jobs]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"No case is named {unknown[0]!r}. Give --only one such as {known[0]!r}.")
    return [job for job in jobs if not names or job.name in names]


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
    if prompts and not pictures and factors and family.checkpoint.takes_images:
        pictures = default_pictures()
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
        yield from at_factors(case, factors) if case.images and factors else [case]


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


def _check_fit(case: Case, family: Family) -> None:
    model = family.checkpoint.name
    if case.images and not family.checkpoint.takes_images:
        raise InputError(
            f"{case.name} has an image, and {model} takes none. Leave it out, or name a vision model."
        )
    if case.audio and not family.takes_audio:
        raise InputError(
            f"{case.name} has audio, and {model} takes none. Leave it out, or name a speech model."
        )
    if family.max_images is not None and len(case.images) > family.max_images:
        raise InputError(
            f"{case.name} has {len(case.images)} images. Give {model} at most {family.max_images}."
        )
    if family.needs_media and not (case.images or case.audio):
        remedy = "--audio" if family.takes_audio else "--image"
        raise InputError(f"{case.name} is text alone, which {model} cannot run. Give {remedy}.")


def _jobs(
    case: Case,
    score_answers: bool,
    options: Options,
    family: Family,
    spool: Path,
    prepare: Callable[[Picture, float], tuple[Path, list[str]]],
) -> Iterator[Job]:
    """One job for each answer that the case brings, and one that generates an answer to its last question."""
    _check_fit(case, family)
    turns = [
        replace(turn, text=turn.text + family.default_prompt)
        if turn.role == "user" and not turn.text.replace(IMAGE_MARK, "") and not case.audio
        else turn
        for turn in case.turns
    ]
    prepared = [prepare(picture, case.size_factor) for picture in case.images]
    budgets = [budget for budget in (case.max_tokens, options.max_tokens) if budget]
    asks: list[tuple[str, list[Turn], str | None]] = [
        (f"{case.name}, answer in turn {at + 1}", turns[:at], turn.text)
        for at, turn in enumerate(turns)
        if score_answers and at and turn.role == "assistant"
    ]
    is_answered = turns[-1].role == "assistant"
    if len(turns) > is_answered:
        asks.append((case.name, turns[: len(turns) - is_answered], None))
    for name, asked, answer in asks:
        shown = prepared[: sum(turn.text.count(IMAGE_MARK) for turn in asked)]
        prompt = family.prompt(asked)
        request = Request(
            messages=chat_messages(asked) if prompt is None else None,
            prompt=prompt,
            decoder_prompt=family.decoder_prompt(),
            images=[str(path) for path, _ in shown],
            audio=[str(prepare_audio(case.audio, spool))] if case.audio else [],
            max_tokens=min(budgets, default=TOKENS[options.suite or "quick"]),
            num_logprobs=options.num_logprobs or 5,
            stop=list(case.stop),
            allowed_ids=list(case.allowed_ids),
            answer=answer,
            length=case.length,
            skip_special_tokens=family.skip_special_tokens,
        )
        yield Job(
            index=0,
            name=name,
            request=request,
            schedule=case.schedule,
            prompt="\n".join(f"{t.role}: {t.text}" for t in asked) if len(asked) > 1 else asked[0].text,
            images=[picture.name for picture in case.images[: len(shown)]],
            size_factor=case.size_factor if shown else None,
            quirks=sorted({quirk for _, quirks in shown for quirk in quirks}),
            raw=options.raw_images,
            is_extra=is_answered and answer is None,
        )
