"""A check, from its options to its result."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness.compare.noise import Noise
from harness.engines.recording import Recording
from harness.engines.scratch import spool as open_spool
from harness.errors import EngineError
from harness.progress import Progress
from harness.report.pictures import illustrate
from harness.result import Result
from harness.run.gather import Gatherer
from harness.run.guards import vacuity
from harness.run.judge import choose_allowance, judge
from harness.run.notes import changes, run_notes
from harness.run.options import Options
from harness.run.retry import Retrier
from harness.run.sides import Sides, open_sides


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the cases that had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def run_check(options: Options) -> Result:
    """Raises InputError for bad input. An engine's failure is a result with the verdict `error`."""
    began, options = time.monotonic(), replace(options)
    result = Result(options.model)
    try:
        with ExitStack() as stack:
            spool = stack.enter_context(open_spool())
            sides = open_sides(options, stack, spool)
            result.model, result.dtype, result.family = options.model, sides.dtype, sides.family.name
            result.command = options.command()
            _run(result, sides, spool, stack.enter_context(Progress()))
    except (EngineError, OSError) as error:
        _fail(result, error)
    except KeyboardInterrupt:
        result.verdict = "error"
        result.errors.insert(0, "The run was interrupted. Its finished cases are kept.")
        raise Interrupted(result) from None
    finally:
        result.seconds = time.monotonic() - began
    return result


def _run(result: Result, sides: Sides, spool: Path, progress: Progress) -> None:
    gatherer, noise = Gatherer(sides, spool, progress), None
    try:
        _start(result, sides, spool, progress)
        gatherer.run(sides.jobs)
        result.reference = sides.reference.setup()
        noise = _noise(gatherer)
    except (EngineError, OSError) as error:
        _fail(result, error)
    finally:
        _conclude(result, gatherer, noise)
    if not result.errors and result.stage is None:
        progress.show("Seeing that agreement means something")
        result.errors += filter(None, [vacuity(result, gatherer.observations, sides, spool)])
    for engine in dict.fromkeys([sides.candidate, sides.reference]):
        result.errors += engine.incidents
    result.verdict = "error" if result.errors else "different" if result.stage else "equivalent"
    if result.verdict == "different":
        _investigate(Retrier(result, gatherer.observations, sides, spool, progress))
    elif sides.options.explain and result.verdict == "equivalent":
        result.notes.append("Nothing differs, so there is no location to name.")


def _start(result: Result, sides: Sides, spool: Path, progress: Progress) -> None:
    progress.show("Starting the engines")
    # The reference loads while the candidate does. What measures noise for another reference waits.
    for engine in (
        sides.candidate,
        sides.reference,
        sides.rounded if sides.truth is sides.reference else None,
    ):
        if engine:
            engine.prepare(sides.jobs)
    result.candidate = sides.candidate.setup()


def _noise(gatherer: Gatherer) -> Noise | None:
    sides = gatherer.sides
    for side in (sides.reference, sides.candidate) if sides.truth is not sides.reference else ():
        if isinstance(side, Recording) and side.noise and side.noise.dtype == sides.noisy_dtype:
            return side.noise
    try:
        gatherer.measure_noise()
    except EngineError as error:
        if sides.truth is sides.reference:
            raise
        sides.unmeasured = f"the installed Transformers cannot run the model ({str(error).splitlines()[0]})"
    return Noise(sides.noisy_dtype, gatherer.noise)


def _conclude(result: Result, gatherer: Gatherer, noise: Noise | None) -> None:
    sides, observations = gatherer.sides, gatherer.observations
    if noise is None:
        sides.unmeasured = "the run ended before the noise was measured"
    if observations and not sides.options.inputs_only:
        result.allowance = choose_allowance(sides, noise, observations)
    judge(result, observations, sides)
    result.notes += run_notes(result, sides)
    if result.reference and result.candidate and (result.reference.recorded or result.candidate.recorded):
        result.changes = changes(result.reference, result.candidate)
    views = {seen.job.index: seen.inputs.views for seen in observations}
    illustrate(result, sides.jobs, views, sides.family.checkpoint)


def _investigate(retrier: Retrier) -> None:
    """The verdict stands whatever happens here."""
    try:
        retrier.name_conditions()
        if retrier.sides.options.explain:
            from harness.explain.explain import explain

            explain(retrier)
    except (EngineError, OSError) as error:
        retrier.result.notes.append(f"The difference could not be looked into further: {error}")


def _fail(result: Result, error: Exception) -> None:
    result.verdict = "error"
    remedy = (
        " Free some disk space, or set TMPDIR to a folder that has some."
        if isinstance(error, OSError)
        else ""
    )
    result.errors.append(f"{error}{'.' if remedy else ''}{remedy}")
