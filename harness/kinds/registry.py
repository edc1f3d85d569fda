"""Which kind a check is, and which method judges its evidence."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.hub import find_checkpoint
from harness.checkpoints.tasks import engine_task
from harness.core.errors import InputError
from harness.core.options import Options
from harness.engines.base import Preset
from harness.kinds.base import Kind, Method
from harness.kinds.generate.greedy import Greedy
from harness.kinds.generate.inputs_only import InputsOnly
from harness.kinds.generate.kind import Generating
from harness.kinds.generate.sampled import Sampled
from harness.kinds.pooling.jobs import PoolingKind, settle_task
from harness.kinds.pooling.method import Pooling
from harness.kinds.rollouts.method import Rollouts

METHODS: dict[str, Method] = {
    method.name: method for method in (Greedy(), Sampled(), InputsOnly(), Pooling(), Rollouts())
}


def expected_kind(options: Options, presets: Sequence[Preset], notes: list[str]) -> Kind:
    """Before any weights are fetched, so that bad files are refused first. Only a case file needs it."""
    task = "generate"
    if options.cases:
        options = _as_told(options, presets)
        task = "generate" if options.task == "auto" else options.task
        with suppress(InputError):  # It comes again, in its proper turn.
            checkpoint = find_checkpoint(options.model, options.revision, weights=False)
            task = engine_task(checkpoint, options.task, options.engine_args)
    return Generating(options, notes) if task == "generate" else PoolingKind(options, task)


def settled_kind(
    expected: Kind, options: Options, presets: Sequence[Preset], checkpoint: Checkpoint, notes: list[str]
) -> Kind:
    """Raises InputError if the checkpoint or an option does not fit the task."""
    if (task := settle_task(told := _as_told(options, presets), checkpoint)) != "generate":
        return PoolingKind(told, task)
    return expected if expected.task == task else Generating(options, notes)


def _as_told(options: Options, presets: Sequence[Preset]) -> Options:
    """The options, with what a recording or a running engine has already settled about the task."""
    recorded = {
        job.request.pooling.task if job.request.pools else "generate" for p in presets for job in p.jobs
    }
    if recorded and not options.names_cases:
        if options.task not in ("auto", *recorded):
            raise InputError(
                f"The recording is of the task {min(recorded)}. Leave out --task, or record again."
            )
        options = replace(options, task=min(recorded - {"score"}, default="score"))
    running = {key: value for preset in presets for key, value in preset.engine_args.items()}
    return replace(options, engine_args={**options.engine_args, **running})
