"""Turns a pair of traces into an observation, while its tensors and its family are still at hand.

Tensors are too large to keep as evidence, so the `pixels` stage is compared here.
"""

from __future__ import annotations

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from harness.checking.plan import CheckPlan
from harness.checking.prompts import PromptReader
from harness.checkpoints.checkpoint import WEIGHT_SUFFIXES
from harness.compare.inputs import code_finding, few_levels_apart, pixel_finding, who_follows, without_filler
from harness.compare.settings.resolved import differences
from harness.core.errors import InputError
from harness.core.evidence import Evidence, Observation, Pair
from harness.core.job import Job
from harness.core.request import WHOLE_PROMPT
from harness.core.result import Finding, Remark
from harness.core.system.files import digest
from harness.core.trace import Trace, load_array
from harness.engines.worker.text import whole_pieces
from harness.families import Family
from harness.families.base import Prepared
from harness.media import media_of
from harness.media.image import open_image
from harness.media.picks import parted_frames
from harness.media.pictures import pixel_views, unpatched

VIEWS = 20
"""So many cases get pictures of their differing pixels."""


class Observer:
    def __init__(self, plan: CheckPlan, evidence: Evidence) -> None:
        self._plan, self._family, self._evidence = plan, plan.family, evidence
        self._dtypes = (plan.reference.dtype, plan.candidate.dtype)
        self._thumbnails: dict[str, str] = {}
        self._views_left = VIEWS
        self._prompts = PromptReader(plan.reference, plan.candidate)

    def add(self, job: Job, pair: Pair) -> None:
        pair = replace(pair, reference=self._aligned(pair.reference), candidate=self._aligned(pair.candidate))
        seen = Observation(job, pair, thumbnails=self._thumbnails_of(job), texts=self._texts(job, pair))
        ours, theirs = pair.reference, pair.candidate
        if ours.pixels and theirs.pixels:
            finding, views = self._compare_pixels(job, pair)
            seen = replace(seen, pixels_compared=True, pixel_difference=finding, pixel_views=views)
        shown = {*ours.output_ids, *theirs.output_ids}
        for rows in (pair.reference_rows, pair.candidate_rows, ours.logprobs, theirs.logprobs):
            shown.update(rows.ids[rows.ids >= 0].tolist())
        if pair.ran and (ours.prompt_ids, ours.encoder_ids) != (theirs.prompt_ids, theirs.encoder_ids):
            shown.update(ours.prompt_ids, theirs.prompt_ids, ours.encoder_ids or (), theirs.encoder_ids or ())
            seen = self._prompts.read(seen)
            counts = [prepared.placeholders for prepared in self._recipe(job)]
            if counts and None not in counts:
                seen = replace(seen, recipe_placeholders=sum(filter(None, counts)))
        shown.update(*(ours.disputed_ids or ()), *(theirs.disputed_ids or ()))
        tokens = self._evidence.tokens
        tokens.update({token: self._family.checkpoint.token_text(token) for token in shown - tokens.keys()})
        self._evidence.observations.append(seen)

    def name_end_tokens(self) -> None:
        own = self._plan.candidate.checkpoint
        self._evidence.unlisted_end_tokens = [t for t in own.tokenizer_end_tokens if t not in own.end_tokens]
        for setup in filter(None, (self._evidence.reference, self._evidence.candidate)):
            for token in setup.facts.end_tokens or ():
                self._evidence.tokens.setdefault(token, self._family.checkpoint.token_text(token))

    def compare_weights(self) -> None:
        """By their files, which are read only if a setting differs that a conversion might explain."""
        sides = (self._plan.reference, self._plan.candidate)
        folders = [side.checkpoint.folder for side in sides]
        if self._plan.follows or folders[0] == folders[1] or not differences(self._evidence):
            return
        files = [[f for f in folder.iterdir() if f.suffix in WEIGHT_SUFFIXES] for folder in folders]
        one, other = (sorted(own, key=lambda file: file.name) for own in files)
        alike = len(one) == len(other) and all(map(partial(filecmp.cmp, shallow=False), one, other))
        self._evidence.other_weights = bool(one and other) and not alike

    def _aligned(self, trace: Trace) -> Trace:
        trace = _one_spelling(trace, self._family)
        return replace(
            trace, encoder_ids=trace.encoder_ids and self._family.align_encoder_ids(trace.encoder_ids)
        )

    def _texts(self, job: Job, pair: Pair) -> tuple[str, str] | None:
        ours, theirs = pair.reference, pair.candidate
        if theirs.token_texts and job.request.scoring.prompt_positions == [WHOLE_PROMPT]:
            pieces = whole_pieces(self._family.checkpoint.tokenizer, {*theirs.output_ids})
            given = zip(theirs.output_ids, theirs.token_texts, strict=False)
            both = [(pieces[token], text) for token, text in given if token in pieces]
            return ("|".join(own for own, _ in both), "|".join(text for _, text in both)) if both else None
        if ours.text is None or theirs.text is None or ours.output_ids != theirs.output_ids:
            return None
        own = self._plan.options.sanitizer or str
        return own(self._family.sanitize(ours.text)), own(self._family.sanitize(theirs.text))

    def _compare_pixels(self, job: Job, pair: Pair) -> tuple[Finding | None, dict[str, str]]:
        files = (pair.reference.pixels or [], pair.candidate.pixels or [])
        # Files are named after their content.
        if [Path(file).name for file in files[0]] != [Path(file).name for file in files[1]]:
            ours, theirs = without_filler(*([load_array(file) for file in side] for side in files))
            if finding := pixel_finding(ours, theirs, self._dtypes):
                finding.remarks += self._against_recipe(job, ours, theirs)
                if job.request.images and finding.size is not None and few_levels_apart(ours, theirs):
                    finding.remarks.append(Remark("resize_back_end"))
                self._views_left -= 1
                views = self._views(job, pair, finding, ours, theirs) if self._views_left >= 0 else {}
                return finding, {name: self._keep(picture) for name, picture in views.items()}
        # In 16 bits, rounding alone moves some cells to a neighbouring code, so the logprobs must tell.
        if pair.reference.codes and pair.candidate.codes and self._plan.noisy_dtype == "float32":
            return code_finding(pair.reference.codes, pair.candidate.codes), {}
        return None, {}

    def _views(self, job: Job, pair: Pair, finding: Finding, *sides: Sequence[np.ndarray]) -> dict[str, str]:
        if frames := parted_frames(job, pair):
            return pixel_views(frames[0], frames[1])
        images = job.request.images if job.request.files == job.request.images else []
        sizes = [open_image(path).size for path in images]
        ours, theirs = unpatched(sides, self._family.checkpoint.image_processor_config, sizes)
        return pixel_views(ours, theirs, finding.size)

    def _against_recipe(self, job: Job, *sides: Sequence[np.ndarray]) -> list[Remark]:
        if not (expected := [prepared.pixels for prepared in self._recipe(job)]):
            return []
        follows = [pixel_finding(expected, side, self._dtypes) is None for side in sides]
        if not any(follows):
            # Recipes resize with Pillow, so a side may follow one and still be a level or two away.
            follows = [few_levels_apart(expected, side) for side in sides]
        return [who_follows(follows[0], follows[1], "pixels")]

    def _recipe(self, job: Job) -> list[Prepared]:
        """Each image as the model's authors prepare it, or nothing if that is not known."""
        images, processor_args = job.request.images, self._plan.reference.processor_args
        if job.request.videos or (len(images) > 1 and not self._family.recipe_takes_several):
            return []
        try:
            prepared = [self._family.recipe(open_image(path), processor_args) for path in images]
        except ValueError:
            return []  # The recipe refuses this image, and so has no opinion.
        return [item for item in prepared if item] if all(prepared) else []

    def _thumbnails_of(self, job: Job) -> list[str]:
        for medium, files in media_of(job.request):
            for path in set(files) - self._thumbnails.keys():
                if medium.thumbnail:
                    with suppress(InputError):
                        self._thumbnails[path] = self._keep(medium.thumbnail(path))
        return [self._thumbnails[path] for path in job.request.files if path in self._thumbnails]

    def _keep(self, picture: str) -> str:
        key = digest(picture.encode())[:12]
        self._evidence.pictures[key] = picture
        return key


def _one_spelling(trace: Trace, family: Family) -> Trace:
    """InternVL has no placeholder for video. Transformers uses the image's, and vLLM the video's own tag.

    The model sees neither, as the frames' embeddings take their place.
    """
    checkpoint, image = family.checkpoint, family.placeholder_id()
    if not trace.frames or checkpoint.video_token_id or image is None or not checkpoint.tokenizer:
        return trace
    tag = checkpoint.tokenizer.token_to_id(family.video_placeholder())
    return replace(trace, prompt_ids=[image if token == tag else token for token in trace.prompt_ids])
