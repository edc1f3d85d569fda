"""The part of a plan that is for pooling models: the task, what cannot apply to it, and the jobs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from harness.cases.files.selection import Selection
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.tasks import PoolingModel, engine_task
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options, refuse_inapplicable
from harness.core.request import Pool, Request
from harness.engines.base import Engine
from harness.engines.context_limit import Room
from harness.kinds.base import Brief, Kind, Method, select
from harness.kinds.pooling.files import read_pooling_cases
from harness.kinds.pooling.method import Pooling
from harness.kinds.pooling.suites import LONGEST, PoolingCase, pooling_suite

SERVED_BY = {
    "generate": ("generate", "embed", "token-embed"),
    "embed": ("embed", "token-embed"),
    "classify": ("classify",),
    "token-classify": ("token-classify",),
}
"""The tasks that a checkpoint has the weights for, by its own."""


class PoolingKind(Kind):
    def __init__(self, options: Options, task: str) -> None:
        self._options, self.task = options, task

    def jobs(self, brief: Brief) -> list[Job]:
        jobs = pooling_jobs(self._options, brief.family.checkpoint, self.task, brief.notes, brief.engines)
        return select(jobs, self._options.only)

    def method(self, options: Options, jobs: Sequence[Job]) -> Method:
        return Pooling()

    def carried(self, jobs: Sequence[Job]) -> list[str]:
        return ["max_model_len"]


def settle_task(options: Options, checkpoint: Checkpoint) -> str:
    """What both engines are started for. Raises InputError if the checkpoint or an option does not fit it."""
    model, name = PoolingModel(checkpoint), checkpoint.name
    task = engine_task(checkpoint, options.task, options.engine_args)
    # A name may mislead, so the user is believed unless the model surely cannot generate.
    only_pools = model.task != "generate" and (
        model.is_encoder or model.architecture.endswith("Classification")
    )
    if task == "generate" and not only_pools:
        return task
    if task not in SERVED_BY[model.task]:
        raise InputError(
            f"{name} is a {model.architecture}, which has no weights for the task {task}. Use --task "
            f"{model.task}, or a checkpoint that was saved with that task's head."
        )
    why = f"{name} is checked as a pooling model ({task}): it takes text and generates nothing"
    refuse_inapplicable(options, "pooling", why)
    if checkpoint.adapters:
        raise InputError("Adapters are for models that generate. Leave them out.")
    if checkpoint.takes_images:
        raise InputError(
            f"{name} is a pooling model that takes images, and those cannot be checked. If it generates, "
            "give --task generate."
        )
    if model.library_class not in (None, "SentenceTransformer", "CrossEncoder"):
        raise InputError(
            f"{name} is a {model.library_class}, for which there is no reference here. Of "
            "sentence-transformers' models, give a SentenceTransformer or a CrossEncoder."
        )
    return task


def pooling_jobs(
    options: Options, checkpoint: Checkpoint, task: str, notes: list[str], engines: Sequence[Engine] = ()
) -> list[Job]:
    """`task` is the engines'. A case with a document is scored, whatever that is."""
    model = PoolingModel(checkpoint)
    is_reranker = task == "classify" and len(model.labels) == 1 and options.task == "auto"
    scores = options.task == "score" or is_reranker
    own = [PoolingCase(f"prompt {number}", text) for number, text in enumerate(options.prompts, 1)]
    if options.task == "score" and own:
        if len(own) < 2:
            raise InputError(
                "A score needs a pair. Give the query as the first --prompt, and then documents."
            )
        own = [PoolingCase(f"document {at}", own[0].text, case.text) for at, case in enumerate(own[1:], 1)]
    # With -1, each side finds the limit for itself, which for sentence-transformers is part of the check.
    given, limit = options.engine_args.get("max_model_len"), model.length_limit
    is_lowered = isinstance(given, int) and 0 < given < (limit or given + 1)
    cut = int(given or 0) if is_lowered else -1 if model.library_class or not limit else limit
    shared = _shared_settings(model, task, options.engine_args, notes)
    request_of = partial(_request, model=model, task=task, shared=shared, must_score=options.task == "score")
    selection = Selection.of(options)
    room = Room(checkpoint, engines, options, pools=True) if selection.skips else None

    def check(case: PoolingCase) -> None:
        request = request_of(_cut_like_library(case, model, cut, []))
        if room:
            room.check(request)

    own += read_pooling_cases(options.cases, notes.append, selection, check) if options.cases else []
    notes += selection.notes()
    cases = [_cut_like_library(case, model, cut, notes) for case in own]
    if options.suite or not own:
        suite = options.suite or "quick"
        cases += pooling_suite(suite, "score" if scores else task, model, cut)
        if limit and limit > LONGEST[suite] and not is_lowered:
            notes.append(
                f"The limit of {limit} tokens was not reached: this suite stops at {LONGEST[suite]}."
            )
    jobs: list[Job] = []
    for name, case in zip(_unique(case.name for case in cases), cases, strict=True):
        try:
            request = request_of(case)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        shown = case.text if case.document is None else f"query: {case.text}\ndocument: {case.document}"
        shown = f"token ids {case.ids}" if case.ids else shown
        jobs.append(Job(len(jobs), name, request, case.schedule, shown, is_added=case.is_added))
    return jobs


def _unique(names: Iterator[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"


def _cut_like_library(case: PoolingCase, model: PoolingModel, cut: int, notes: list[str]) -> PoolingCase:
    """sentence-transformers cuts long text, so vLLM is asked to as well. A request is left as it is."""
    if case.is_request or not model.library_class or "truncate_prompt_tokens" in case.settings:
        return case
    limit, text = cut if cut > 0 else model.length_limit, case.text + (case.document or "")
    note = (
        f"sentence-transformers cuts text to {limit} tokens, where vLLM by default refuses it. So vLLM was "
        f"given truncate_prompt_tokens={cut}, and your own requests need that too."
    )
    if limit and len(text.encode(errors="replace")) > limit and note not in notes:
        notes.append(note)
    return replace(case, settings={**case.settings, "truncate_prompt_tokens": cut})


def _shared_settings(
    model: PoolingModel, task: str, engine_args: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    """How the reference pools where the checkpoint does not say: as vLLM was told to, or by its default."""
    told = engine_args.get("pooler_config") or {}
    if not isinstance(told, Mapping):
        raise InputError('pooler_config must be a JSON object, such as {"pooling_type": "MEAN"}.')
    normalises = told.get("use_activation") is not False
    if task.endswith("classify"):
        return {} if normalises else {"use_activation": False}
    if model.library_class:
        return {}
    if task == "token-embed":
        return {"normalises": normalises}
    kind = told.get("seq_pooling_type") or told.get("pooling_type") or ("CLS" if model.is_encoder else "LAST")
    if kind not in ("CLS", "MEAN", "LAST"):
        raise InputError(f"{kind!r} is no way to pool a whole text. Choose CLS, MEAN or LAST.")
    notes.append(
        f"The checkpoint does not say how it is pooled, so the reference used {kind} pooling, "
        f"{'normalised' if normalises else 'not normalised'}. To choose for both sides, give --engine-arg "
        """'pooler_config={"pooling_type": "MEAN"}'."""
    )
    return {"pooling_type": kind, "normalises": normalises}


def _request(
    case: PoolingCase, model: PoolingModel, task: str, shared: Mapping[str, Any], must_score: bool
) -> Request:
    settings, own = {**shared, **case.settings}, task if case.document is None else "score"
    asked = "score" if must_score else settings.get("task", own).replace("_", "-")
    if asked != own:
        remedy = (
            "Give it a query and documents" if asked == "score" else f"Check it apart, with --task {asked}"
        )
        raise InputError(f"It is to be run as {asked}, and this check would run it as {own}. {remedy}.")
    if own == "score" and not (task == "embed" or (task == "classify" and len(model.labels) == 1)):
        raise InputError(
            "vLLM scores a pair only with an embedder or with a classifier that has one label. Give single "
            "texts, and leave out --task score."
        )
    if own == "score" and "add_special_tokens" in settings:
        raise InputError("vLLM's score requests have no add_special_tokens. Leave it out.")
    if "dimensions" in settings and not own.endswith("embed"):
        raise InputError("Only an embedding has dimensions. Leave them out.")
    size = model.checkpoint.text_config.get("vocab_size")
    if size and max(case.ids, default=0) >= size:
        raise InputError(f"It has the token id {max(case.ids)}, and the model has {size}. Use its own ids.")
    try:
        (case.text + (case.document or "")).encode()
    except UnicodeEncodeError:
        raise InputError(
            "Its text holds half of a surrogate pair, which no tokenizer takes. Remove it."
        ) from None
    if (prompt := settings.pop("prompt_name", None)) is not None:
        if prompt not in model.prompts or case.ids:
            known = ", ".join(model.prompts) or "none"
            raise InputError(
                f"The prompt {prompt!r} cannot be put before it. The checkpoint's prompts: {known}."
            )
        settings["prefix"] = model.prompts[prompt]
    elif model.default_prompt:
        settings["default_prompt"] = model.default_prompt
    if (own, task) == ("score", "embed"):
        settings["by_cosine"] = True
    if task.endswith("classify") and settings.get("use_activation", True):
        settings |= {"probabilities": model.activation} if model.activation in ("softmax", "sigmoid") else {}
    return Request(
        prompt=None if case.ids else case.text,
        prompt_ids=list(case.ids) or None,
        add_special_tokens=settings.pop("add_special_tokens", None),
        ask=Pool(**{**settings, "task": own, "document": case.document}),
    )
