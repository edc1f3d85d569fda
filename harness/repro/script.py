"""Writes the script for what a search has left."""

from __future__ import annotations

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.job import Fan, Job, fans, phases, timetable
from harness.core.request import ABOUT_TEXT, Request
from harness.core.result import Result
from harness.core.secrets import hide
from harness.diagnose.trial import size_of
from harness.engines.local.engine import LocalSession
from harness.engines.worker.text import plain_messages, with_arguments
from harness.media.image import open_image
from harness.report.wording.reducing import CLAIMS, MARK
from harness.repro.content import noise_image
from harness.repro.engine import engine_arguments, variables
from harness.repro.models import Recipe, small_files
from harness.repro.search import Search
from harness.repro.templates import Code, literal, render
from harness.repro.tokens import filler_range, spelled

CHECKS = {
    **dict.fromkeys(("logprobs", "not_finite", "pixel_values", "pixel_shapes", "codes"), "logprobs"),
    **dict.fromkeys(("not_own_best", "not_others_best", "stray", "forbidden", "not_allowed"), "choice"),
    **{"stop": "end", "text": "text", "samples_alike": "samples"},
}
"""What a script compares, by the code of the finding."""
RULES = {"temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", *ABOUT_TEXT}
RULES |= {f"{kind}_penalty" for kind in ("repetition", "frequency", "presence")}
MODULES = ("base64", "copy", "io", "json", "os", "random", "re", "shutil", "sys", "tempfile", "traceback")
PACKAGES = ("huggingface_hub", "numpy", "PIL.Image", "safetensors.torch", "torch", "transformers", "vllm")
MOST_EMBEDDED = 40_000
"""Bytes of a tokenizer's or a processor's file. A larger one is read from the checkpoint."""


class Unwritable(Exception):
    """Its words are a key of `report.wording.reducing.WHY_NOT`."""


def write_script(search: Search, result: Result, recipe: Recipe | None) -> str:
    """`result` is that of a whole check of the search's plan."""
    plan, finding = search.plan, search.seen.finding
    checkpoint, sent = plan.family.checkpoint, fans(plan.jobs)
    at, sample = next(
        (at, n) for at, f in enumerate(sent) for n, j in f.samples.items() if search.is_compared(j)
    )
    request, requests = sent[at].sent.request, [fan.sent.request for fan in sent]
    check = _check(finding.stage, finding.code, request, requests)
    has_images = any(one.images for one in requests)
    has_text = has_images or check == "text" or (check == "prompt" and not request.prompt_ids)
    needs_tokenizer = has_text or any(one.stop or one.constraints for one in requests)
    session = search.trial.executor.session(plan.candidate)
    assert isinstance(session, LocalSession)
    assert result.allowance
    constants, copies = _model(search, recipe, needs_tokenizer)
    constants["ENGINE_ARGS"] = engine_arguments(session, search.jobs, result, needs_tokenizer)
    constants |= _order([fan.sent for fan in sent]) | ({"COMPARED": at} if len(sent) > 1 else {})
    if check in ("logprobs", "prompt_logprobs", "choice"):
        # A hundredth of the error leaves room for another machine's rounding.
        allowed = max(result.allowance.worst * (2 if check == "choice" else 1), size_of(finding) / 100)
        constants["ALLOWED"] = float(
            f"{result.allowance.worst if finding.stage == 'pixels' else allowed:.2g}"
        )
    if check == "end":
        ends = (
            ()
            if request.sampling.get("ignore_eos")
            else result.reference and result.reference.facts.end_tokens
        )
        constants["END_TOKENS"] = [*(ends or ()), *request.generation.stop_token_ids]
    if request.images and (told := {**plan.reference.processor_args, **request.processor_args}):
        constants["PROCESSOR_ARGS"] = told
    if check == "prompt" and request.messages:
        constants["CHAT"] = {key: value for key, value in request.chat.items() if key != "tool_choice"}
    if checkpoint.adapters:
        constants["ADAPTERS"] = [_folder_of(one) for one in checkpoint.adapters]
        constants["USES"] = [one.adapter for one in requests]
    tokens = filler_range(plan.terms.vocabulary)
    rows = [
        [_prompt(fan.sent.request, tokens, 2 * len(sent)), _parameters(fan, needs_tokenizer)] for fan in sent
    ]
    text = render(
        "script",
        **{"mark": MARK, "claim": CLAIMS[check], "versions": _versions(result), "check": check},
        **{"constants": hide(constants), "requests": rows, "variables": variables(result, os.environ)},
        **{"recipe": recipe, "copies": copies, "trusts": plan.options.trust_remote_code, "tokens": tokens},
        **{"has_text": has_text, "has_images": has_images, "is_of_image": bool(request.images)},
        **{"takes_images": checkpoint.takes_images, "has_processor": bool(checkpoint.image_processor_config)},
        fills=any("text(" in prompt.get("prompt_token_ids", "") for prompt, _ in rows),
        draws=any(_image(path).startswith("noise(") for one in requests for path in one.images),
        has_messages=any(one.messages for one in requests),
        is_capped=bool(checkpoint.text_config.get("attn_logit_softcapping")),
        adapter=request.adapter if checkpoint.adapters else None,
        samples=any(one.samples for one in requests),
        sample=sample,
        rule=rows[at][1],
        skips_special=request.generation.skip_special_tokens,
        adds_special=_adds_special(request),
    )
    return _with_imports(text)


def _check(stage: str | None, code: str, request: Request, requests: list[Request]) -> str:
    check = "prompt" if stage == "prompt" and code not in ("refusal", "tokenizer_ids") else CHECKS.get(code)
    if any(one.audio or one.videos or one.decoder_prompt is not None for one in requests):
        raise Unwritable("medium")
    is_plain = len(requests) == 1 if check == "prompt" else all(r.prompt_ids or r.images for r in requests)
    is_known = not request.reports_masked and (check != "choice" or request.sampling.keys() <= RULES)
    if not (check and is_plain and is_known) or (request.stop and check in ("end", "text")):
        raise Unwritable("kind")
    return "prompt_logprobs" if check == "logprobs" and not request.generates else check


def _model(search: Search, recipe: Recipe | None, needs_tokenizer: bool) -> tuple[dict[str, Any], str]:
    """The constants that say what the model is, and from where files are copied: `hub`, `folder` or none."""
    plan = search.plan
    if recipe is None:
        own, other = (_folder_of(side.checkpoint) for side in (plan.reference, plan.candidate))
        return {"SOURCE": own} | ({} if own == other else {"CANDIDATE": other}), ""
    source, constants = recipe.source, dict[str, Any](CONFIG=recipe.config)
    wanted = [
        f
        for f in small_files(plan.family.checkpoint)
        if f.parent == recipe.folder and f.name != "config.json"
    ]
    wanted = [
        f for f in wanted if (f.suffix == ".py" or needs_tokenizer) and f.name != "generation_config.json"
    ]
    same = [
        f for f in wanted if (one := source.folder / f.name).is_file() and one.read_bytes() == f.read_bytes()
    ]
    copied = [
        f
        for f in same
        if source.revision or f.suffix not in (".json", ".jinja") or len(_compact(f)) > MOST_EMBEDDED
    ]
    if recipe.keeps_weights or (copied and not source.revision):
        constants["SOURCE"] = _folder_of(source)
    if copied:
        constants |= {"HUB": {"repo_id": source.name, "revision": source.revision}} if source.revision else {}
        constants["COPIED"] = [file.name for file in copied]
    if embedded := {file.name: _compact(file) for file in wanted if file not in copied}:
        constants["FILES"] = embedded
    return constants, "" if not copied else "hub" if source.revision else "folder"


def _compact(file: Path) -> str:
    text = file.read_text(encoding="utf-8", errors="replace")
    return json.dumps(json.loads(text), separators=(",", ":")) if file.suffix == ".json" else text


def _folder_of(checkpoint: Checkpoint) -> str:
    if not checkpoint.revision:
        return str(checkpoint.folder)
    files = sorted(str(file.relative_to(checkpoint.folder)) for file in checkpoint.folder.rglob("*.*"))
    arguments = f"revision={literal(checkpoint.revision)}, allow_patterns={literal(files)}"
    return Code(f"huggingface_hub.snapshot_download({literal(checkpoint.name)}, {arguments})")


def _order(jobs: list[Job]) -> dict[str, Any]:
    arrivals = [job.arrival for job in jobs if job.arrival]
    if any(arrival.step or arrival.withdrawn for arrival in arrivals):
        return {"TIMETABLE": [timetable(arrivals, phase) for phase in phases(arrivals)]}
    groups = [[at] for at in range(len(jobs))] if jobs[0].schedule == "warm" else phases(arrivals)
    return {"BATCHES": [[group[0], group[-1] + 1] for group in groups]} if len(groups) > 1 else {}


def _prompt(request: Request, tokens: range, seeds: int) -> dict[str, Any]:
    if request.prompt_ids:
        return {"prompt_token_ids": Code(spelled(request.prompt_ids, tokens, seeds))}
    messages = with_arguments(request.messages or [], as_text=False)
    given: dict[str, Any] = {"prompt": request.prompt}
    if messages:
        given = {"messages": messages if request.images else plain_messages(messages)}
    return given | ({"multi_modal_data": {"image": [*map(_image, request.images)]}} if request.images else {})


def _image(path: str) -> Code:
    image = open_image(path)
    if image.mode == "RGB" and image.tobytes() == noise_image(image.size).tobytes():
        return Code(f"noise{image.size}")
    data = base64.b64encode(Path(path).read_bytes()).decode()
    return Code(f"PIL.Image.open(io.BytesIO(base64.b64decode({literal(data)})))")


def _parameters(fan: Fan, has_tokenizer: bool) -> dict[str, Any]:
    request = fan.sent.request
    ask = request.generation
    given = {
        "logprobs" if request.generates else "prompt_logprobs": request.num_logprobs,
        "n": fan.n if fan.n > 1 else None,
        "stop": ask.stop or None,
        "stop_token_ids": ask.stop_token_ids or None,
        "allowed_token_ids": ask.allowed_ids or None,
        "skip_special_tokens": None if ask.skip_special_tokens or not has_tokenizer else False,
        **request.sampling,
    }
    if bias := given.get("logit_bias"):
        given["logit_bias"] = {int(token): value for token, value in bias.items()}
    return {"temperature": 0, "max_tokens": ask.max_tokens} | {
        k: v for k, v in given.items() if v is not None
    }


def _adds_special(request: Request) -> bool:
    """Whether the processor adds special tokens to the text, which a chat template has written already."""
    if request.add_special_tokens is not None:
        return request.add_special_tokens
    return not request.messages or bool(request.images)


def _versions(result: Result) -> str:
    assert result.candidate
    assert result.reference
    words = f"{result.candidate.label} on {result.candidate.device}, and {result.reference.label}"
    return re.sub(r"[^\w .,+()-]", "?", words, flags=re.ASCII)


def _with_imports(text: str) -> str:
    for mark, names in (("@MODULES@", MODULES), ("@PACKAGES@", PACKAGES)):
        used = [name for name in names if re.search(rf"(?<![\w.]){re.escape(name)}\.", text)]
        text = text.replace(f"\nimport {mark}\n", f"\nimport {', '.join(used)}\n", 1)
    return text
