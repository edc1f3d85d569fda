"""The sentences of `vllm-parity bisect`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

from harness.core.result import Finding, Result
from harness.report.wording import place

REASON_WIDTH = 200
_BROUGHT = "{good} ran with transformers {transformers[good]}, and {bad} with {transformers[bad]}. "

SENTENCES = {
    "range": "From {first} to {last} there are {count} releases. That takes up to {checks} checks, and more "
    "if some are skipped.",
    "disk": "It needs about {needed} GB of disk in {folder}, where {free:.0f} GB are free. Nothing that it "
    "builds or downloads there is kept.",
    "no_disk": "Nothing has to be built for those releases.",
    "no_room": "This needs about {needed} GB of disk in {folder}, and {free:.1f} GB are free. Free some, as "
    "with `vllm-parity envs remove`, or set VLLM_PARITY_CACHE to a folder that has room.",
    "no_verdict": "{flag} could not be confirmed, since the check of {end} has no verdict. Mend that, or "
    "give another release.\n{words}",
    "bad_is_good": "--bad shows no fault: with {end}, the sides are equivalent. Give the options of a check "
    "that differs, or swap --good and --bad.",
    "good_is_bad": "--good has the fault too: with {end}, the sides also differ {fault}. Give a release that "
    "is further from --bad. To find any change between the two, add {remedy}.",
    "good_is_unclear": "--good could not be confirmed. {end} is {words}. The fault at --bad is {fault}. Give "
    "another release or other cases. To find any change between the two, add {remedy}.",
    "found": "FOUND: the fault {change} in {newer}, the release after {older.version}{by}.",
    "not_found": "NO SINGLE RELEASE: the fault {change} after {older}, in one of {suspects}{by}.",
    "by_vllm": "",
    "by_transformers": ", but through a change of Transformers",
    "by_unknown": ", but a change of Transformers may be the cause",
    "fault": "The fault: the sides differ {words}.",
    "crossed_vllm": _BROUGHT + "With {transformers[good]} it has the fault too, so that is not the cause.",
    "crossed_transformers": _BROUGHT + "With {transformers[good]} it is good, so look at Transformers.",
    "crossed_unknown": _BROUGHT + "With {transformers[good]} it was {why}.",
    "packages": "From {older} to {newer.version}, these changed too: {changed}.",
    "installed": "{end} may have plugins, edits or packages that the release lacks. To rule those out, give "
    "it as {end.kind}@{end.version}.",
    "sizes": "The fault's size is {here:.2g} in {bad} and {there:.2g} at --bad, so it may be more than "
    "one change.",
    "no_place": "The fault could not be placed in the model both at --bad and in {bad}. Another fault "
    "of the same kind, in the same case, would look like it.",
}


def said(code: str, **facts: Any) -> str:
    return SENTENCES[code].format(**facts)


def difference(result: Result, finding: Finding) -> str:
    """Such as `at stage model (logprobs), in the case 'code', at decoder layer 0, MLP`."""
    case = "over all cases" if finding.case is None else f"in the case {result.cases[finding.case].name!r}"
    where = f", at {place(result.location)}" if result.location and result.stage == finding.stage else ""
    return f"at stage {finding.stage} ({finding.code}), {case}{where}"


def standing(result: Result, is_bad: bool | None, same: Finding | None) -> str:
    """What one release's check showed. `same` is its finding of the fault that is sought."""
    if result.verdict == "error":
        return f"skipped: {textwrap.shorten(failure(result).partition(chr(10))[0], REASON_WIDTH)}".rstrip(
            ".:"
        )
    if is_bad and same:
        return "bad" + (f", of size {same.size:.2g}" if same.size else "")
    first = next((finding for finding in result.findings if finding.stage == result.stage), None)
    if is_bad is False:
        return "good" + (f", though it has another difference {difference(result, first)}" if first else "")
    if first:
        return f"neither good nor bad: it has another difference {difference(result, first)}"
    return "neither good nor bad: what would show the fault was not compared"


def failure(result: Result) -> str:
    return next(iter(result.errors), "It gave no reason.")


def changed_packages(older: Mapping[str, str], newer: Mapping[str, str]) -> str:
    pairs = ((name, older.get(name, "none"), newer.get(name, "none")) for name in sorted({*older, *newer}))
    return ", ".join(f"{name} {old} -> {new}" for name, old, new in pairs if old != new)
