"""Each side prepares its prompts and pixels, and no model runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.core.evidence import Pair
from harness.core.job import Job
from harness.core.options import Options
from harness.core.trace import Trace
from harness.engines.base import Capability, Side
from harness.kinds.base import Method, Pairs, Rounds, Sessions


class InputsOnly(Method):
    name = "inputs only"
    runs_model = False

    def is_chosen(self, options: Options, jobs: Sequence[Job]) -> bool:
        return options.inputs_only

    def accept(self, side: Side) -> None:
        if not side.can(Capability.PIXELS):
            raise InputError(
                "--inputs-only needs engines that show their pixels, which a server does not. Leave it out."
            )

    def notes(self, checkpoint: Checkpoint, candidate: Side) -> Iterator[str]:
        yield "No weights were loaded, so the model, sampling and text stages were left out."

    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        reference = sessions.generate("reference", rounds, {})
        for job in chain(*rounds):
            if job.index in reference:
                yield job, Pair(reference[job.index], candidate[job.index])
