"""From a result to the files that `--repro` names. A script is offered only once it has shown the fault."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.checking.plan import CheckPlan
from harness.core.errors import InputError
from harness.core.evidence import Evidence
from harness.core.options import Options
from harness.core.result import Reduced, Result
from harness.core.secrets import hide, places_of, spellings
from harness.core.system.files import write_atomic
from harness.core.system.progress import Progress
from harness.diagnose.retry import Retrier
from harness.diagnose.trial import LIKE_SIZE, Sighting, size_of
from harness.engines.base import Capability
from harness.engines.local.engine import LocalSession
from harness.report.markdown import issue_text
from harness.report.saving import check_writable
from harness.report.secrets import hide_in_result, secrets_of
from harness.report.wording.reducing import ISSUE_MARK, MARK, WHY_NOT
from harness.repro.reduce import Checked, Reducer, Reduction
from harness.repro.script import PACKAGES, Unwritable, write_script
from harness.runtime.environments import Environment
from harness.runtime.pool import shared_pool
from harness.runtime.scratch import spool

_LAST_LINES = re.compile(
    r"(?m)^(Position \d|At position|The largest error|Transformers: |vLLM: |vLLM's samples|\[\d).*"
)


def files_of(options: Options) -> tuple[Path, Path]:
    script = Path(options.repro or "").expanduser()
    return script, script.with_suffix(".md")


def refuse_unwritable(options: Options, plan: CheckPlan) -> None:
    script = Path(options.repro or "").expanduser()
    if script.suffix != ".py":
        raise InputError(f"--repro writes a Python script, and {script} is none. End its name with .py.")
    if script.stem in {*sys.stdlib_module_names, *(name.partition(".")[0] for name in PACKAGES)}:
        raise InputError(
            f"{script.name} would be imported in place of {script.stem}. Give --repro another name."
        )
    for path, mark in zip(files_of(options), (f'"""{MARK}', ISSUE_MARK), strict=True):
        check_writable(path, "--repro", options.files)
        if path.exists() and not path.read_bytes().startswith(mark.encode()):
            raise InputError(f"--repro would replace {path}, which it did not write. Name another file.")
    if not (plan.candidate.can(Capability.BLOCKS) or plan.options.serve) or not plan.method.runs_model:
        raise InputError(
            "--repro shrinks a difference on a vLLM that runs the model here. Give vllm or --serve as the "
            "candidate, with no --inputs-only, or leave it out."
        )


@dataclass
class Draft:
    """A script that has yet to be run."""

    text: str
    environment: Environment
    seen: Sighting


def draft(retrier: Retrier, evidence: Evidence, options: Options, folder: Path) -> Draft | None:
    """Sets the result's `reduced`. A server's difference is shrunk by the check of its local twin."""
    plan, result = retrier.plan, retrier.result
    if not options.repro or options.serve:
        return None
    try:
        found = Reducer(retrier.executor, Checked(plan, evidence, result), folder).reduce()
    except Exception as error:  # Whatever a smaller request or model sets off, the verdict stands.
        result.notes.append(WHY_NOT["failed"].format(words=f"{type(error).__name__}: {error}"))
        return None
    if not found:
        finer = "" if result.dtype == "float32" else "--dtype float32, or "
        result.notes.append(WHY_NOT["not_again"].format(options=f"{finer}--suite full"))
        return None
    result.reduced = reduced = _figures(found)
    session = retrier.executor.session(found.search.plan.candidate)
    assert isinstance(session, LocalSession)
    try:
        if session.patched:
            raise Unwritable("patched")
        text = write_script(found.search, found.checked.result, found.recipe)
        _refuse_secrets(text, found, options)
    except (Unwritable, TypeError) as error:
        reduced.reason = WHY_NOT.get(str(error), str(error))
        return None
    return Draft(text, session.engine.environment, found.search.seen)


def _figures(found: Reduction) -> Reduced:
    plan, traces = found.search.plan, [seen.pair.candidate for seen in found.checked.evidence.observations]
    return Reduced(
        requests=len(plan.jobs),
        prompt_tokens=sum(len(trace.prompt_ids) for trace in traces),
        output_tokens=sum(len(trace.output_ids) for trace in traces),
        settings=hide(plan.candidate.engine_args),
        other_settings=hide(found.other_settings),
        model=found.recipe.name if found.recipe else "the whole model",
        dtype=plan.candidate.dtype,
        location=found.checked.result.location,
        trials=found.trials,
        complete=found.is_complete,
    )


def _refuse_secrets(text: str, found: Reduction, options: Options) -> None:
    """Token ids can be read back as text."""
    tokenizer, requests = (
        found.search.plan.family.checkpoint.tokenizer,
        [j.request for j in found.search.jobs],
    )
    said = [
        tokenizer.decode(r.prompt_ids) if tokenizer and r.prompt_ids else [r.prompt, r.messages, r.chat]
        for r in requests
    ]
    secrets = secrets_of(options)
    known = spellings(secrets, in_part=True)
    if (
        hide(said) != said
        or any(any(places_of(known, str(one))) for one in said)
        or any(places_of(spellings(secrets), text))
    ):
        raise Unwritable("secret")


def offer(draft: Draft, result: Result, options: Options) -> None:
    """Run it, once the check's own engines have made room."""
    assert result.reduced
    shared_pool().stop_idle()
    with spool() as folder, Progress() as progress:
        progress.show("Running the script")
        (folder / "shown.py").write_text(draft.text, encoding="utf-8")
        try:
            done = subprocess.run(
                [draft.environment.python, folder / "shown.py"],
                env={**os.environ, **draft.environment.variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=options.timeout,
            )
        except subprocess.TimeoutExpired:
            result.reduced.reason = WHY_NOT["slow"]
            return
    printed = "\n".join(line[0] for line in _LAST_LINES.finditer(done.stdout))
    if done.returncode != 1 or not shows(printed, draft.seen):
        errors = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", done.stderr)
        words = printed or "".join(errors[-1:])
        result.reduced.reason = WHY_NOT["not_shown"].format(
            code=done.returncode, words=words.replace("\n", " ")
        )
        return
    script, issue = files_of(options)
    result.reduced.script, result.reduced.issue = str(script), str(issue)
    hide_in_result(result, options)
    write_atomic(script, draft.text.encode())
    write_atomic(issue, issue_text(result, script.name, draft.text, printed).encode(errors="replace"))


def shows(printed: str, seen: Sighting) -> bool:
    """Whether a script has printed what the last trial saw, and not some other difference."""
    finding = seen.finding
    if size := re.search(r"The largest error is (\S+) nats", printed):
        found, expected = (size_of(one) for one in (float(size[1]), seen.worst or finding))
        return expected / LIKE_SIZE <= found <= expected * LIKE_SIZE
    if seen.observation is None:
        return bool(printed)
    reference = seen.observation.pair.reference
    value = reference.prompt_ids if finding.stage == "prompt" else (reference.text or "").rstrip("\ufffd")
    return finding.code == "stop" or f"Transformers: {value!a}\n" in printed
