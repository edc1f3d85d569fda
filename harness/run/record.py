"""Makes a recording of one engine."""

from __future__ import annotations

import math
from contextlib import ExitStack
from pathlib import Path

from harness.cases.job import Job, rounds
from harness.compare.noise import Noise
from harness.engines.recording import Recording
from harness.engines.scratch import spool as open_spool
from harness.errors import EngineError
from harness.progress import Progress
from harness.run.gather import measure_noise
from harness.run.guards import blindness
from harness.run.jobs import make_jobs, read_own_cases
from harness.run.opener import Opener, name_of
from harness.run.options import Options
from harness.run.sides import Sides, add_noise_engines, open_side
from harness.trace import Target, Trace

FLOAT32_NOISE_CASES = 6


def record(options: Options, path: Path) -> list[str]:
    """Record the options' candidate, and give what the user should be told. A failure writes nothing."""
    with ExitStack() as stack:
        spool = stack.enter_context(open_spool())
        is_server = options.candidate is not None and name_of(options.candidate).kind == "server"
        own = read_own_cases(options)
        opener = Opener(options, stack, needs_weights=not is_server and not options.candidate_model)
        if not options.processor_args and not is_server:
            opener.keep_quick()
        jobs = make_jobs(options, own, opener.family, opener.processor_args, spool)
        engine, dtype = open_side(opener, opener.candidate_name, opener.candidate_family, opener.dtype, jobs)
        progress = stack.enter_context(Progress())
        progress.show("Starting the engine")
        engine.prepare(jobs)
        setup, traces = engine.setup(), {}
        for some in rounds(jobs):
            for job, trace in engine.generate(some, spool):
                traces[job.index] = trace
                progress.show("Recording", len(traces), len(jobs))
        traced = [(job, traces[job.index]) for job in jobs]
        with_media = [(j, t) for j, t in traced if t.ran and (j.request.images or j.request.audio)]
        if problem := _unfit(traced) or "\n".join(engine.incidents) or blindness(engine, with_media, spool):
            raise EngineError(f"Nothing was recorded. {problem}")
        noise = _noise(Sides(opener, jobs, engine, engine, dtype, dtype), traced, progress)
        Recording(setup, jobs, [trace for _, trace in traced], noise).write(path)
    return [
        f"Recorded {len(jobs)} cases of {setup.model} on {setup.label}, {dtype}, in {path}",
        *opener.notes,
    ]


def _unfit(traced: list[tuple[Job, Trace]]) -> str | None:
    for job, trace in traced:
        if trace.failure:
            return f"The engine broke on {job.name}: {trace.failure}"
        if not job.request.allowed_ids and not math.isfinite(trace.logprobs.values.sum()):
            return f"The engine gave NaN or infinity on {job.name}. Try another --dtype."
    if not any(trace.output_ids for _, trace in traced):
        return f"The engine refuses every case: {traced[0][1].refusal}"
    return None


def _noise(sides: Sides, traced: list[tuple[Job, Trace]], progress: Progress) -> Noise | None:
    add_noise_engines(sides, sides.opener.candidate_name)
    distinct = {j.request.key(): (j, t) for j, t in traced if t.output_ids and not j.request.allowed_ids}
    chosen = sorted(distinct.values(), key=lambda item: -len(item[1].prompt_ids))
    if sides.dtype == "float32":
        chosen = chosen[:FLOAT32_NOISE_CASES]
    try:
        if sides.truth:
            cases = {job.index: (job, Target.of(trace)) for job, trace in chosen}
            return Noise(sides.dtype, measure_noise(sides, cases, progress))
    except EngineError as error:
        sides.unmeasured = f"Transformers cannot run the model ({str(error).splitlines()[0]})"
    sides.opener.notes.append(f"It holds no measured noise, since {sides.unmeasured}.")
    return None
