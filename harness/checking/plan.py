"""Everything that is decided before an engine starts. All bad input fails here."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.cases.edge import LONGEST_THRESHOLD, length_thresholds
from harness.checking.sides import default_candidate, default_dtype, find_families, make_side, require_live
from harness.checkpoints.hub import hub_notes
from harness.checkpoints.tasks import PoolingModel
from harness.core.errors import EngineError, InputError
from harness.core.evidence import Terms, coarser
from harness.core.job import Job
from harness.core.options import Options
from harness.engines.base import Capability, Preset, Side
from harness.engines.hf.engine import HfEngine
from harness.engines.local.capacity import Capacity
from harness.engines.registry import find_engine
from harness.families import Family
from harness.families.base import HF_FORMAT
from harness.kinds import Method, method_for
from harness.kinds.generate.adapters import adapter_notes, fitting_adapters
from harness.kinds.generate.aim import Aim
from harness.kinds.generate.gates import refuse_sampled, with_gate_logprobs
from harness.kinds.generate.jobs import as_recorded, make_jobs, needs_blank_image, read_own_cases, select
from harness.kinds.generate.requests import template_notes
from harness.kinds.generate.videos import as_served
from harness.kinds.pooling.jobs import as_told, may_pool, pooling_jobs, settle_task
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.pool import shared_pool


@dataclass(frozen=True)
class CheckPlan:
    options: Options
    method: Method
    family: Family
    jobs: tuple[Job, ...]
    reference: Side
    candidate: Side
    float32_reference: Side | None
    """What rounding noise is measured against. Where the reference is Transformers, it is that side."""
    unmeasured: str
    """Why there is no `float32_reference`."""
    notes: tuple[str, ...]
    is_retry: bool = False
    """A retry is judged by the first run's allowance, and has no pass to earn."""
    follows: bool = False
    """It was made from another plan's evidence, and no further plan is made from its own."""

    @property
    def quantised(self) -> bool:
        return bool(self.candidate.checkpoint.quantised or self.candidate.engine_args.get("quantization"))

    @property
    def requantised(self) -> bool:
        ours, theirs = (
            side.checkpoint.quantisation or side.engine_args.get("quantization")
            for side in (self.reference, self.candidate)
        )
        return bool(theirs) and ours != theirs

    @property
    def measures_noise(self) -> bool:
        is_stated = self.options.tolerance is not None or bool(self.options.gates)
        return self.method.runs_model and not self.is_retry and not is_stated

    @property
    def noisy_dtype(self) -> str:
        return coarser(self.candidate.dtype, self.reference.dtype)

    @property
    def low_precision_reference(self) -> Side | None:
        """The `float32_reference` in 16 bits, if a side computes in those."""
        if self.float32_reference is None or self.noisy_dtype == "float32":
            return None
        return replace(self.float32_reference, dtype=self.noisy_dtype)

    @property
    def terms(self) -> Terms:
        checkpoint, is_live = self.family.checkpoint, self.reference.can(Capability.GENERATE)
        return Terms(
            self.options.model,
            self.method.name,
            self.family.name,
            self.candidate.dtype,
            self.reference.dtype,
            self.options.tolerance,
            self.quantised,
            self.requantised,
            checkpoint.has_experts,
            checkpoint.overrides_tokenizer,
            checkpoint.layers,
            checkpoint.text_config.get("vocab_size"),
            self.family.placeholder_id(),
            shows_pixels=self.reference.can(Capability.PIXELS) and self.candidate.can(Capability.PIXELS),
            probes_media=self.method.runs_model and is_live and not self.follows,
            command=self.options.command(),
            labels=() if self.method.has_logprobs else tuple(PoolingModel(checkpoint).labels),
            adapters=() if self.follows else tuple(adapter.name for adapter in checkpoint.adapters),
            gates=self.options.gates,
            other_checkpoint=bool(self.options.candidate_model),
        )

    def retry(self, jobs: Sequence[Job], **engine_args: Any) -> CheckPlan:
        """A plan for some of the cases again, with more arguments for the candidate."""
        candidate = replace(self.candidate, engine_args=self.candidate.engine_args | engine_args)
        return replace(self, jobs=tuple(jobs), candidate=candidate, is_retry=True, follows=True)


def make_plan(options: Options, folder: Path, *, one_sided: bool = False) -> CheckPlan:
    """The cases' files are written to `folder`. A `one_sided` plan has its candidate as both sides."""
    candidate = None if options.candidate is None else find_engine(options.candidate, folder)
    reference = candidate and require_live(candidate) if one_sided else find_engine(options.reference, folder)
    notes: list[str] = []
    presets = [engine.preset for engine in (reference, candidate) if engine]
    pools = options.cases and may_pool(as_told(options, presets))
    own_cases = read_own_cases(replace(options, cases=None) if pools else options, notes)
    recorded = next((preset for preset in presets if preset.jobs), Preset())
    options = replace(options, model=options.model or recorded.model)
    if not options.model:
        raise InputError("No model was given. Name one on the Hub or a folder: vllm-parity check MODEL.")

    if options.candidate_model and candidate and candidate.preset.model not in ("", options.candidate_model):
        raise InputError(
            f"The candidate has already run or loaded {candidate.preset.model}, so --candidate-model cannot "
            "change that. Leave it out, or name an engine as the candidate."
        )
    # A runner that was opened at a revision brings it to the other side.
    pinned = next((p.revision for p in presets if p.revision and p.model == options.model), None)
    options = replace(options, revision=options.revision or pinned)

    loads = [engine is None or Capability.LOAD in engine.capabilities for engine in (reference, candidate)]
    needs_weights = (loads[0] and not one_sided) or (loads[1] and not options.candidate_model)
    served = options.candidate_model if candidate and Capability.SERVES in candidate.capabilities else None
    asked = replace(options, candidate_model=None) if served else options
    family, candidate_family = find_families(asked, needs_weights, takes_adapters=True)
    if recorded.adapters and not family.checkpoint.adapters:
        asked = replace(asked, adapters=recorded.adapters)
        family, candidate_family = find_families(asked, needs_weights, takes_adapters=True)
    task = settle_task(as_told(options, presets), family.checkpoint)
    if task != "generate" and (options.gates or family.checkpoint.adapters):
        raise InputError("Adapters and gates are for models that generate. Leave them out.")
    is_merged = bool(served or not candidate_family.checkpoint.adapters)
    candidate = candidate or default_candidate(candidate_family, notes)
    processor_args = _processor_args(options, family, [recorded, *presets], all(loads), notes)
    if recorded.jobs and not options.names_cases:
        jobs = select(recorded.jobs, options.only)
    elif task != "generate":
        jobs = select(pooling_jobs(as_told(options, presets), family.checkpoint, task, notes), options.only)
    else:
        sized = with_gate_logprobs(options, family, [reference or candidate, candidate])
        aim = Aim(sized, family, candidate_family.checkpoint, (reference or candidate, candidate))
        jobs = make_jobs(aim, own_cases, processor_args, folder, notes, is_merged)
        if any(engine and Capability.SERVES in engine.capabilities for engine in (reference, candidate)):
            jobs = as_served(jobs, folder, notes)
        mode = options.engine_args.get("logprobs_mode") or candidate.preset.logprobs_mode
        jobs = as_recorded(_in_mode(jobs, mode or recorded.logprobs_mode), recorded.jobs, notes)
    jobs = fitting_adapters(options, family.checkpoint, jobs, is_merged)
    refuse_sampled(options, jobs)

    told = replace(options, processor_args=processor_args)
    dtype = default_dtype(options, candidate_family, recorded.dtype)
    theirs = ours = replace(
        make_side(candidate, candidate_family, dtype, told, jobs, task=task), served_name=served or ""
    )
    if reference and not one_sided:
        is_exact = Capability.NOISE in reference.capabilities
        dtype = "float32" if is_exact and float32_fits(family) else theirs.dtype
        ours = make_side(reference, family, dtype, told, jobs, cached=is_exact, task=task)
    method = method_for(options, jobs)
    _check_constraints(jobs, [theirs] if ours.can(Capability.EXACT_SCORES) else [theirs, ours])
    notes += [*_set_aside(options, ours, theirs, jobs), *template_notes(jobs, family)]
    notes += hub_notes(family.checkpoint, candidate_family.checkpoint)
    notes += adapter_notes(options, family.checkpoint, is_merged)
    notes += [] if one_sided else _notes(options, family, jobs, theirs)
    exact = _float32_reference(ours, family, told, task)
    return CheckPlan(options, method, family, tuple(jobs), ours, theirs, *exact, tuple(notes))


def _in_mode(jobs: list[Job], mode: str | None) -> list[Job]:
    """The jobs, each knowing which logprobs the candidate reports."""
    if mode in (None, "", "raw_logprobs"):
        return jobs
    if mode != "processed_logprobs":
        raise InputError(
            f"With logprobs_mode {mode!r} there are no logprobs to compare. Use raw_logprobs or "
            "processed_logprobs."
        )
    if job := next((job for job in jobs if job.request.constraints), None):
        raise InputError(
            f"{job.name} constrains its output, so only vLLM knows its processed logprobs. Use raw_logprobs."
        )
    return [
        replace(j, request=replace(j.request, logprobs_mode=mode)) if j.request.has_rule else j for j in jobs
    ]


def _check_constraints(jobs: Sequence[Job], generating: Sequence[Side]) -> None:
    job = next((job for job in jobs if job.request.constraints), None)
    if job and any(s.can(Capability.GENERATE) and not s.can(Capability.CONSTRAINTS) for s in generating):
        raise InputError(
            f"{job.name} constrains its output ({job.request.constraints[0]}), which only vLLM can do. "
            "Have vLLM generate, or leave the case out."
        )


def float32_fits(family: Family) -> bool:
    engine = HfEngine()
    total = sum(device.total for device in shared_pool().memory())
    return engine.memory(Side(engine, family, "float32"), Capacity()) < 0.9 * total


def _float32_reference(
    reference: Side, family: Family, options: Options, task: str
) -> tuple[Side | None, str]:
    """The side, or why there can be none. It is started only if it is used."""
    if reference.can(Capability.NOISE) and reference.dtype == "float32":
        return reference, ""
    if not family.checkpoint.weight_bytes:
        return None, "the checkpoint's weights are not on this machine"
    if not float32_fits(family):
        return None, "a float32 reference does not fit in memory"
    engine = reference.engine if reference.can(Capability.NOISE) else HfEngine()
    try:
        return make_side(engine, family, "float32", options, cached=True, task=task), ""
    except InputError as error:
        return None, str(error).partition(". ")[0]
    except EngineError:
        return None, "Transformers is not installed"


def _processor_args(
    options: Options, family: Family, presets: list[Preset], is_local: bool, notes: list[str]
) -> dict[str, Any]:
    """The user's, or those that a side already has, or else lighter ones for the quick suite on a CPU."""
    for given in (options.processor_args or None, *(preset.processor_args for preset in presets)):
        if given is not None:
            return dict(given)
    is_quick = options.suite in (None, "quick") and not (options.images or options.videos or options.cases)
    is_free = method_for(options).runs_model and "mm_processor_kwargs" not in options.engine_args
    lighter = family.quick_processor_args()
    if not (lighter and is_quick and is_free and is_local) or has_nvidia_gpu():
        return {}
    notes.append(
        f"To stay quick on a CPU, both sides used the processor arguments {json.dumps(lighter)}. "
        "Other suites, your own images, or any --processor-arg use the checkpoint's settings."
    )
    return lighter


def _set_aside(options: Options, reference: Side, candidate: Side, jobs: Sequence[Job]) -> Iterator[str]:
    """The options that reach neither side."""
    for kind, flag in (("engine_args", "--engine-arg"), ("processor_args", "--processor-arg")):
        applied = [getattr(side, kind) for side in (reference, candidate) if side.can(Capability.GENERATE)]
        given = {
            key: value
            for key, value in getattr(options, kind).items()
            if key not in ("revision", "logprobs_mode")
            and not (key == "max_model_len" and any(job.request.pooling for job in jobs))
            and not (key == "media_io_kwargs" and any(job.request.video_sampling for job in jobs))
        }
        if lost := [
            key for key, value in given.items() if not any((key, value) in a.items() for a in applied)
        ]:
            yield f"{flag} {', '.join(lost)} was set aside: no side is an engine that starts with it."
    if options.processor_args and not any(job.request.files for job in jobs):
        yield "--processor-arg was set aside: no case has an image or audio."
    if any(job.request.processor_args and not job.request.files for job in jobs):
        yield "mm_processor_kwargs was set aside in the cases that have no image or audio."
    for name, value in options.sampling.items():
        if (
            name != "seed"
            and value >= 0.01
            and not any(job.request.sampling.get(name, 1) == value for job in jobs)
        ):
            yield f"--{name.replace('_', '-')} was set aside: each case has its own value, or is greedy."
    if options.frame_counts and not any(job.request.videos for job in jobs):
        yield "--frame-counts was set aside: no case has a video."
    if options.images and options.size_factors == ():
        yield "The images were set aside, since an empty list of size factors asks for prompts with no image."
    elif options.size_factors and not any(job.request.images or job.request.videos for job in jobs):
        yield "--size-factors was set aside: no case has an image."


def _notes(options: Options, family: Family, jobs: Sequence[Job], candidate: Side) -> Iterator[str]:
    """What a user should know about the plan that is no difference in itself."""
    if options.candidate_model:
        kind = "model" if candidate.served_name else "checkpoint"
        yield f"The candidate ran another {kind}: {options.candidate_model}."
    yield from method_for(options, jobs).notes(family.checkpoint, candidate)
    # From the Hub, Mistral's weights are not downloaded, but its other files are.
    files = [path.name for path in candidate.checkpoint.folder.iterdir()]
    has_two_formats = "params.json" in files and any(name.startswith("model") for name in files)
    asked = [candidate.engine_args.get(name) for name in HF_FORMAT]
    if has_two_formats and candidate.can(Capability.ENGINE_ARGS) and "mistral" not in asked:
        yield (
            "The checkpoint also comes in Mistral's own format, which vLLM prefers, but both sides read that "
            "of Transformers. To check Mistral's, give a folder with both and --engine-arg "
            "load_format=mistral."
        )
    if needs_blank_image(options, family):
        yield "This model cannot run without an image, so with no size factors its prompts got a blank one."
    if family.text_only_note and not all(job.request.images for job in jobs):
        yield family.text_only_note
    if quirks := sorted({quirk for job in jobs if not job.raw for quirk in job.quirks}):
        yield (
            f"Some images have {' and '.join(quirks)}, which the engines would treat differently. Both were "
            "given the same upright RGB pixels, on white. --raw-images shows the difference."
        )
    for name, length in length_thresholds(family.checkpoint).items():
        if options.suite in ("edge", "full") and length > LONGEST_THRESHOLD:
            yield f"The {name} of {length} tokens was not reached: the suite stops at {LONGEST_THRESHOLD}."
