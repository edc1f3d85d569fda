"""Reads a file of rollouts from end to end, so that a bad row fails before the model loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness.cases.files.selection import Selection
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.hub import hub_notes
from harness.checkpoints.stamps import Stamps, argument_stamps
from harness.core.errors import InputError
from harness.core.evidence import Terms
from harness.core.options import Options, refuse_inapplicable
from harness.core.system.progress import Progress
from harness.engines.base import Capability, Side
from harness.engines.hf.fitting import float32_fits
from harness.engines.registry import find_engine
from harness.engines.sides import find_families, make_side
from harness.kinds.pooling.jobs import settle_task
from harness.kinds.rollouts.files import Rollout, read_rollouts
from harness.media.image import open_picture

WHY = "with --rollouts the file is the candidate"


@dataclass(frozen=True)
class RolloutPlan:
    options: Options
    reference: Side
    terms: Terms
    count: int
    folder: Path
    notes: tuple[str, ...]
    file: Stamps
    """From before it was first read, since it is read again."""


def plan_rollouts(options: Options, folder: Path) -> RolloutPlan:
    refuse_inapplicable(options, "rollouts", WHY)
    if lost := [key for key in options.engine_args if key != "logprobs_mode"]:
        raise InputError(f"--engine-arg {lost[0]} has no part, since {WHY}. Leave it out.")
    file = argument_stamps(str(Path(options.rollouts or "").expanduser()))
    if not options.model:
        raise InputError("No model was given. Name the one whose weights drew the rollouts.")
    engine = find_engine(options.reference, folder)
    if Capability.EXACT_SCORES not in engine.capabilities:
        raise InputError("Rollouts are checked against Transformers. Give hf or hf@VERSION as --reference.")
    next(rollouts_of(options), None)  # A wrong file is named before a download.
    family = find_families(options, takes_adapters=True)[0]
    settle_task(options, family.checkpoint)
    if len(family.checkpoint.adapters) > 1:
        raise InputError("Rollouts do not say which adapter drew them. Give one adapter, and its rollouts.")
    checkpoint, count, empty = family.checkpoint, 0, 0
    notes = hub_notes(checkpoint)
    if checkpoint.config.get("is_encoder_decoder"):
        raise InputError(f"{checkpoint.name} has an encoder, which a rollout has no ids for. Use --cases.")
    with Progress() as progress:
        for rollout in rollouts_of(options, checkpoint, notes.append):
            progress.show(f"Reading {Path(options.rollouts or '').name}")
            count, empty = count + bool(rollout.tokens), empty + (not rollout.tokens)
    if not count:
        raise InputError(f"{options.rollouts} holds no rollout to check. See its rows and masks, and --only.")
    if empty:
        notes.append(f"In {empty} rollouts the mask leaves no token, so there was nothing to compare.")
    dtype = checkpoint.dtype if options.dtype == "auto" else options.dtype
    if options.dtype == "auto":
        notes.append(
            f"The rollouts were taken to be drawn in {dtype}, the checkpoint's dtype. If not, give --dtype."
        )
    if options.explain:
        notes.append(
            "Rollouts hold no activations, so --explain names no module. Check a live vLLM for that."
        )
    own = engine.preset.dtype or ("float32" if float32_fits(family) else dtype)
    reference = make_side(engine, family, own, options)
    terms = Terms(options.model, "rollouts", family.name, dtype, own, options.tolerance, checkpoint.quantised)
    terms = replace(
        terms, has_experts=checkpoint.has_experts, layers=checkpoint.layers, command=options.command()
    )
    terms = replace(terms, vocabulary=checkpoint.text_config.get("vocab_size"))
    return RolloutPlan(options, reference, terms, count, folder, tuple(notes), file)


def rollouts_of(
    options: Options, checkpoint: Checkpoint | None = None, tell: Callable[[str], None] = lambda _: None
) -> Iterator[Rollout]:
    """Given a `checkpoint`, a row that does not fit it is a bad one."""

    def is_wanted(rollout: Rollout) -> bool:
        return not options.only or rollout.name in options.only

    def check(rollout: Rollout) -> None:
        if checkpoint and is_wanted(rollout):
            _check_fit(rollout, checkpoint)

    mode = {key: value for key, value in options.engine_args.items() if key == "logprobs_mode"}
    path, selection = Path(options.rollouts or "").expanduser(), Selection.of(options)
    yield from filter(is_wanted, read_rollouts(path, {**options.sampling, **mode}, tell, selection, check))
    for note in selection.notes():
        tell(note)


def _check_fit(rollout: Rollout, checkpoint: Checkpoint) -> None:
    size, length = checkpoint.text_config.get("vocab_size"), len(rollout.prompt_ids) + len(rollout.tokens)
    image = checkpoint.config.get("image_token_id", checkpoint.config.get("image_token_index"))
    if size and (largest := max({*rollout.prompt_ids, *rollout.tokens} - {image}, default=0)) >= size:
        raise InputError(
            f"It has the token id {largest}, and {checkpoint.name} has {size}. Name its own model."
        )
    if checkpoint.context and length > checkpoint.context:
        raise InputError(f"Its {length} tokens do not fit the context of {checkpoint.context}. Leave it out.")
    if rollout.images and not checkpoint.takes_images:
        raise InputError(f"It has an image, and {checkpoint.name} takes none. Name its own model.")
    if image in rollout.prompt_ids and not rollout.images:
        raise InputError("Its prompt has image placeholders, and it has no 'images'. Add their paths.")
    for picture in rollout.images:
        open_picture(picture)
