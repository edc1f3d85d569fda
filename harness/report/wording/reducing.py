"""The sentences of `--repro`."""

from __future__ import annotations

import json
from typing import Any

from harness.core.result import Reduced

MARK = "Written by vllm-parity --repro."
ISSUE_MARK = f"<!-- {MARK} Read it before you post it. -->"
"""A file that begins with one of these may be replaced."""
CLAIMS = {
    "logprobs": "vLLM's logprobs are not those of Transformers",
    "prompt_logprobs": "vLLM's prompt logprobs are not those of Transformers",
    "choice": "vLLM chooses a token that the request rules out",
    "end": "vLLM ends an output in the wrong place",
    "text": "vLLM's text is not that of its tokens",
    "samples": "vLLM gives one request the same sample twice",
    "prompt": "vLLM's prompt is not that of Transformers",
}
"""By what a script compares."""
WHY_NOT = {
    "not_again": "--repro wrote nothing, since no single case showed the same difference again, clear of the "
    "rounding. Try {options}.",
    "failed": "--repro wrote nothing, since shrinking failed with {words}",
    "served": "--repro wrote nothing, since it could not get this difference from a local vLLM.",
    "patched": "The candidate was changed with apply_model, which a script cannot repeat.",
    "medium": "A script takes text and images, and this needs audio, video or an encoder's prompt.",
    "kind": "A script has no test for this kind of difference.",
    "secret": "What is left of the requests holds a secret. Check them with another value in its place.",
    "slow": "The script did not end within --timeout.",
    "not_shown": "The script did not show the same difference. It exited with {code}: {words}",
}


def extent(reduced: Reduced) -> str:
    counts = (reduced.requests, "request"), (reduced.prompt_tokens, "prompt token")
    requests, tokens = (f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts)
    words = f"{requests} with {tokens} and {reduced.output_tokens:,} generated, on {reduced.model}"
    words += f" in {reduced.dtype}."
    if reduced.settings:
        words += (
            f" It needs {', or else '.join(map(_together, [reduced.settings, *reduced.other_settings]))}."
        )
    return words + ("" if reduced.complete else " The budget of trials ran out, so less may do.")


def _together(settings: dict[str, Any]) -> str:
    return " together with ".join(f"{name}={json.dumps(value)}" for name, value in settings.items())


def offered(reduced: Reduced) -> str:
    if reduced.script is None:
        return f"None was written. {reduced.reason}"
    return f"{reduced.script} was run, and shows it. {reduced.issue} has the text of an issue."
