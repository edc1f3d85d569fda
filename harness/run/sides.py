"""The engines of one check: its two sides, and those that measure the noise between them."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.cases.job import Job
from harness.engines.base import Engine, EngineName
from harness.engines.local import LocalEngine
from harness.engines.recording import Recording
from harness.errors import EngineError, InputError
from harness.families import Family
from harness.run.jobs import make_jobs, read_own_cases, select
from harness.run.opener import Opener, begin_importing_vllm, local_part, name_of
from harness.run.options import Options

COARSEST_FIRST = ("bfloat16", "float16", "float32")


@dataclass
class Sides:
    opener: Opener
    jobs: list[Job]
    reference: Engine
    candidate: Engine
    reference_dtype: str
    dtype: str
    truth: Engine | None = None
    """Transformers in float32. It is the reference itself where that is Transformers."""
    rounded: Engine | None = None
    """Transformers in `noisy_dtype`, if that is not float32."""
    unmeasured: str = ""
    """Why there is no `truth`."""

    @property
    def options(self) -> Options:
        return self.opener.options

    @property
    def family(self) -> Family:
        return self.opener.family

    @property
    def noisy_dtype(self) -> str:
        return min(self.dtype, self.reference_dtype, key=COARSEST_FIRST.index)

    @property
    def quantised(self) -> bool:
        engine = local_part(self.candidate)
        asked = engine is not None and engine.plan.engine_args.get("quantization")
        return bool(asked or self.opener.candidate_family.checkpoint.quantised)

    @property
    def local_engines(self) -> list[LocalEngine]:
        engines = map(local_part, (self.candidate, self.reference, self.truth, self.rounded))
        return list(dict.fromkeys(engine for engine in engines if engine))


def open_sides(options: Options, stack: ExitStack, spool: Path) -> Sides:
    """Everything that can be wrong with the input is found here, before an engine starts."""
    names = [name_of(options.reference), options.candidate and name_of(options.candidate)]
    own = read_own_cases(options)
    recordings = [_recording(name, spool) for name in names]
    recorded = next((recording for recording in recordings if recording), None)
    if not options.model:
        if recorded is None:
            raise InputError("No model was given. Name one on the Hub or a folder: vllm-parity check MODEL.")
        options.model = recorded.setup().model
    kinds = [name.kind if name else "vllm" for name in names]
    loading = [kind in ("hf", "vllm") for kind in kinds]
    begin_importing_vllm(options)
    opener = Opener(options, stack, needs_weights=loading[0] or (loading[1] and not options.candidate_model))
    if options.inputs_only and "server" in kinds:
        raise InputError("--inputs-only needs local engines, since a server shows no pixels. Leave it out.")
    running = [name for name in names if isinstance(name, LocalEngine)]
    if not options.processor_args:
        if recorded:
            opener.processor_args = recorded.setup().arguments.get("processor", {})
        elif running:
            opener.processor_args = running[0].plan.processor_args
        elif "server" not in kinds:
            opener.keep_quick()
    if recorded and not options.names_cases:
        jobs = select(recorded.jobs, options.only)
    else:
        jobs = make_jobs(options, own, opener.family, opener.processor_args, spool)
    for path, recording in zip((options.reference, options.candidate), recordings, strict=True):
        if recording and not recording.holds(jobs):
            raise InputError(
                f"{path} holds other cases than those asked for. Leave out the options that choose "
                "cases, to replay its own, or record it again (under pytest: --parity-record)."
            )

    dtype = recorded.setup().dtype if recorded and options.dtype == "auto" else opener.dtype
    candidate, dtype = open_side(
        opener, recordings[1] or opener.candidate_name, opener.candidate_family, dtype, jobs
    )
    fits = opener.float32_fits()
    if isinstance(names[0], EngineName) and names[0].kind == "hf":
        reference_dtype = "float32" if fits else dtype
        reference = opener.open(names[0], opener.family, reference_dtype, cached=True)
    else:
        reference, reference_dtype = open_side(opener, recordings[0] or names[0], opener.family, dtype, jobs)
    sides = Sides(opener, jobs, reference, candidate, reference_dtype, dtype)
    if options.tolerance is None and not options.inputs_only and not sides.quantised:
        add_noise_engines(sides, names[0])
    return sides


def add_noise_engines(sides: Sides, reference: EngineName | LocalEngine) -> None:
    """Nothing is loaded until it is used, which it is not if a recording brings the noise."""
    opener, family = sides.opener, sides.family
    transformers = (
        reference if isinstance(reference, EngineName) and reference.kind == "hf" else EngineName("hf")
    )
    if not family.checkpoint.weight_bytes:
        sides.unmeasured = "the checkpoint's weights are not on this machine"
    elif not opener.float32_fits():
        sides.unmeasured = "a float32 reference does not fit in memory"
    else:
        is_truth = sides.reference.kind == "hf" and sides.reference_dtype == "float32"
        try:
            sides.truth = (
                sides.reference if is_truth else opener.open(transformers, family, "float32", cached=True)
            )
            if sides.noisy_dtype != "float32":
                sides.rounded = opener.open(transformers, family, sides.noisy_dtype, cached=True)
        except EngineError:
            sides.truth, sides.unmeasured = None, "Transformers is not installed"


def _recording(name: EngineName | LocalEngine | None, spool: Path) -> Recording | None:
    if isinstance(name, EngineName) and name.kind == "recording":
        return Recording.read(Path(str(name.where)), spool)
    return None


def open_side(
    opener: Opener, name: EngineName | Engine, family: Family, dtype: str, jobs: list[Job]
) -> tuple[Engine, str]:
    """The engine, and the dtype that it really computes in."""
    if isinstance(name, LocalEngine):
        return name, name.plan.dtype
    if isinstance(name, Engine):
        return name, name.setup().dtype
    engine = opener.open(name, family, dtype)
    if name.kind == "server":
        engine.prepare(jobs)
        return engine, opener.server_dtype(engine)
    return engine, dtype
