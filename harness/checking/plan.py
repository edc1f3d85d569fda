"""Everything that is decided before an engine starts. All bad input fails here."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.checkpoints.adapters import tensor_names
from harness.checkpoints.hub import hub_notes
from harness.core.errors import EngineError, InputError
from harness.core.evidence import Terms, coarser
from harness.core.job import Job
from harness.core.options import Options
from harness.engines.base import Capability, Engine, Preset, Side
from harness.engines.context_limit import own_limit
from harness.engines.hf.engine import HfEngine
from harness.engines.hf.fitting import float32_fits, must_stream
from harness.engines.registry import find_engine
from harness.engines.server.serve_option import as_deployed
from harness.engines.sides import (
    default_candidate,
    default_dtype,
    find_families,
    make_side,
    require_live,
)
from harness.engines.vllm.engine import VllmEngine
from harness.families import Family
from harness.families.base import HF_FORMAT
from harness.kinds.base import Brief, Method, select
from harness.kinds.registry import expected_kind, settled_kind
from harness.runtime.devices import has_nvidia_gpu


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
    compared: frozenset[int] | None = None
    """The indices of the only jobs that the reference answers. The candidate runs all."""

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
            labels=self.method.labels(checkpoint),
            adapters=() if self.follows else tuple(adapter.name for adapter in checkpoint.adapters),
            gates=self.options.gates,
            adapts_head=any(
                "lm_head.lora" in name for one in checkpoint.adapters for name in tensor_names(one)
            ),
            other_checkpoint=bool(self.options.candidate_model),
            context=own_limit(self.candidate) or self.candidate.checkpoint.context,
            is_under_load=self.options.suite in ("full", "load")
            and not (self.options.only or self.follows or self.family.needs_media),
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
    typed = options
    if options.serve:
        options, candidate = as_deployed(options, candidate or VllmEngine(), folder, notes)
    _refuse_stray_arguments(typed, reference, candidate)
    for_reference = {**options.engine_args, **options.reference_args}
    # From here on they are the candidate's, which is the side that cases are made for.
    options = replace(options, engine_args={**options.engine_args, **options.candidate_args})
    presets = [engine.preset for engine in (reference, candidate) if engine]
    kind = expected_kind(options, presets, notes)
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
    kind = settled_kind(kind, options, presets, family.checkpoint, notes)
    is_merged = bool(served or not candidate_family.checkpoint.adapters)
    candidate = candidate or default_candidate(candidate_family, notes)
    processor_args = _processor_args(options, family, [recorded, *presets], all(loads), notes)
    engines = (reference or candidate, candidate)
    under_test = candidate_family.checkpoint
    brief = Brief(options, family, under_test, engines, recorded, processor_args, is_merged, folder, notes)
    is_replay = recorded.jobs and not options.names_cases
    jobs = kind.fitted(brief, select(recorded.jobs, options.only) if is_replay else kind.jobs(brief))
    method, told = kind.method(options, jobs), replace(options, processor_args=processor_args)

    def side(engine: Engine, family: Family, dtype: str, told: Options, cached: bool = False) -> Side:
        method.accept(Side(engine, family, dtype))
        return make_side(engine, family, dtype, told, jobs, cached, kind.task)

    dtype = default_dtype(options, candidate_family, recorded.dtype)
    tested = given = replace(side(candidate, candidate_family, dtype, told), served_name=served or "")
    streams = method.runs_model and must_stream(family, kind.task, options.reference_bytes, tested.dtype)
    has_room = streams or float32_fits(family)
    if reference and not one_sided:
        is_exact = Capability.NOISE in reference.capabilities
        dtype = "float32" if is_exact and has_room else tested.dtype
        given = side(reference, family, dtype, replace(told, engine_args=for_reference), is_exact)
        given = replace(given, streamed=is_exact and streams)
    notes += _set_aside(options, [given, tested], kind.carried(jobs))
    notes += hub_notes(family.checkpoint, under_test)
    notes += [] if one_sided else _candidate_notes(options, tested)
    notes += kind.review(brief, jobs, given, tested)
    exact = _float32_reference(given, family, told, kind.task, has_room, streams)
    if streams:
        notes.append("Transformers was read from the checkpoint's files a layer at a time, to save memory.")
    typed = replace(typed, model=options.model, revision=options.revision)
    return CheckPlan(typed, method, family, tuple(jobs), given, tested, *exact, tuple(notes))


def _refuse_stray_arguments(options: Options, reference: Engine | None, candidate: Engine | None) -> None:
    for role, engine in (("reference", reference), ("candidate", None if options.serve else candidate)):
        starts = engine is None or (Capability.ENGINE_ARGS in engine.capabilities and not engine.preset.model)
        if getattr(options, f"{role}_args") and not starts:
            raise InputError(
                f"--{role}-arg is for a vLLM that the check starts, and the {role} is none. Give --{role} "
                "vllm, or leave it out."
            )


def _float32_reference(
    reference: Side, family: Family, options: Options, task: str, has_room: bool, streams: bool
) -> tuple[Side | None, str]:
    """The side, or why there can be none. It is started only if it is used."""
    if reference.can(Capability.NOISE) and reference.dtype == "float32":
        return reference, ""
    if not family.checkpoint.weight_bytes:
        return None, "the checkpoint's weights are not on this machine"
    if not has_room:
        return None, "a float32 reference does not fit in memory"
    engine = reference.engine if reference.can(Capability.NOISE) else HfEngine()
    try:
        side = make_side(engine, family, "float32", options, cached=True, task=task)
        return replace(side, streamed=streams), ""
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
    is_free = not options.inputs_only and "mm_processor_kwargs" not in options.engine_args
    lighter = family.quick_processor_args()
    if not (lighter and is_quick and is_free and is_local) or has_nvidia_gpu():
        return {}
    notes.append(
        f"To stay quick on a CPU, both sides used the processor arguments {json.dumps(lighter)}. "
        "Other suites, your own images, or any --processor-arg use the checkpoint's settings."
    )
    return lighter


def _set_aside(options: Options, sides: Sequence[Side], carried: Sequence[str]) -> Iterator[str]:
    """The arguments that reach neither side. Those that the jobs have `carried` reach both."""
    for kind, flag in (("engine_args", "--engine-arg"), ("processor_args", "--processor-arg")):
        applied = [getattr(side, kind) for side in sides if side.can(Capability.GENERATE)]
        spared = ("revision", "logprobs_mode", *carried)
        given = {key: value for key, value in getattr(options, kind).items() if key not in spared}
        if lost := [item[0] for item in given.items() if not any(item in own.items() for own in applied)]:
            yield f"{flag} {', '.join(lost)} was set aside: no side is an engine that starts with it."


def _candidate_notes(options: Options, candidate: Side) -> Iterator[str]:
    if options.candidate_model:
        kind = "model" if candidate.served_name else "checkpoint"
        yield f"The candidate ran another {kind}: {options.candidate_model}."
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
