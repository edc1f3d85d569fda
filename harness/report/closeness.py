"""The figures of a candidate that is meant to differ a little, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator

from harness.core.result import Estimate, Result


def gate_words(result: Result) -> str:
    """For a headline, which must not let a gate pass for exact agreement."""
    gates = " ".join(f"--{name.replace('_', '-')} {limit:g}" for name, limit in result.gates.items())
    return f", by the gate {gates}" if gates else ""


def closeness_rows(result: Result) -> Iterator[tuple[str, str, str]]:
    """Each figure's name, its value, and what it rests on."""
    if not (found := result.closeness):
        return
    if found.kl:
        basis = f"nats, over the best {found.top_k} tokens"
        yield "KL", f"{found.kl.value:.3g}", f"{_range(found.kl, '.3g')}; {basis}"
    if share := found.top1_agreement:
        yield "top-1 agreement", f"{share.value:.1%}", f"{_range(share, '.1%')}; {found.positions} positions"
    if ratio := found.perplexity_ratio:
        basis = f"{found.perplexity_tokens} tokens of the given {found.perplexity_text}"
        yield "perplexity ratio", f"{ratio.value:.4g}", f"{_range(ratio, '.4g')}; {basis}"


def quantised_run_words(result: Result) -> str:
    if not (run := result.quantised_run):
        return ""
    figures = f"a mean error of {run.mean_error:.2g} nats, {run.allowed:.2g} allowed"
    if run.verdict == "equivalent":
        return f"Both engines run it alike ({figures}). So the figures above are what the quantisation lost."
    if run.verdict == "different":
        detail = f" ({figures})" if run.stage == "model" else ""
        return (
            f"The engines differ on it at stage {run.stage}{detail}. So the figures above include an "
            f"engine's own error. To see it: {run.command}"
        )
    return f"Whether both engines run it alike is not known. {run.reason} To try again: {run.command}"


def _range(estimate: Estimate, form: str) -> str:
    if not (math.isfinite(estimate.low) and math.isfinite(estimate.high)):
        return "no range can be given"
    return f"95% range {estimate.low:{form}} to {estimate.high:{form}}"
