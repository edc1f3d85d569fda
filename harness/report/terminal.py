"""A result as plain text."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Collection, Iterator, Sequence

from harness.core.result import (
    STAGES,
    Coverage,
    Explanation,
    Finding,
    Result,
    RolloutFigures,
    Setup,
    Stage,
)
from harness.report.blocks import block_lines, block_table
from harness.report.closeness import closeness_rows, gate_words, quantised_run_words
from harness.report.lead import outputs, shown_findings
from harness.report.subject import at_stage, outcome, sides
from harness.report.wording import ONLY_DECODING, UNCONFIRMED, aligned, same_ids_only, side_names
from harness.report.wording.load import covered, not_run
from harness.report.wording.pooling import model_lines
from harness.report.wording.reducing import extent, offered

FINDINGS_SHOWN = 3
ERRORS_SHOWN = 6
WIDTH = 110
UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
INDENT = " " * 12
BARS = "▁▂▃▄▅▆▇█"
IMPLEMENTATIONS = {
    "vllm": "vLLM's own code",
    "transformers": "Transformers' code",
    "plugin": "a plugin's code",
}


class ReadableResult(Result):
    """A result that prints as the command prints it."""

    def __str__(self) -> str:
        return render(self)


def render(result: Result) -> str:
    lines = [headline(result)]
    if any(summary.checked for summary in result.stages.values()):
        for stage in ("model",) if result.rollouts else STAGES:
            summary = result.stages[stage]
            is_idle = summary.status == "not checked" and (
                stage == "response" or summary.detail == "no images"
            )
            lines += () if is_idle else _stage(result, stage)
    if result.coverage:
        lines += _coverage(result, result.coverage)
    if result.rollouts and result.rollouts.tokens:
        lines += _rollouts(result.rollouts)
    if result.blocks and (
        not result.blocks.judged or (result.candidate and result.candidate.facts.quantisation)
    ):
        lines += block_table(result.blocks)
    if result.quantised_run:
        lines += _labelled("The quantised checkpoint", quantised_run_words(result))
    if result.allowance and result.figures and not result.gates:
        lines += _labelled(
            "Allowance",
            f"{result.allowance.reason}. A mean error above {result.figures.detectable:.2g}"
            f"{'' if result.pooling else ' nats'} would be reported.",
        )
    for side, setup in (("Candidate", result.candidate), ("Reference", result.reference)):
        if setup and "implementation" in setup.settings:
            lines += _labelled(side, how_it_ran(setup))
    if result.changes:
        lines.append("Changed, from the reference to the candidate:")
        lines += [f"  {change}" for change in result.changes]
    for note in result.notes:
        lines += _labelled("Note", note)
    lines += [f"Error: {error}" for error in result.errors[:ERRORS_SHOWN]]
    if len(result.errors) > ERRORS_SHOWN:
        lines.append(f"... and {len(result.errors) - ERRORS_SHOWN} more errors, which --json keeps.")
    # Only our own lines start at the margin, so that no name or message can pose as a verdict.
    lines = [line.replace("\n", "\n    ") for line in lines]
    if result.explanation:
        lines += _explanation(result.explanation)
        if result.reduced:
            lines += _labelled("Reduced", extent(result.reduced))
            lines += _labelled("Script", offered(result.reduced))
    elif result.exit_code == 1 and result.command and not (result.rollouts or result.gates):
        lines.append(f"Next: {result.command} --explain")
    return printable("\n".join(lines))


def headline(result: Result) -> str:
    title = _verdict(result)
    if result.verdict == "equivalent" and not result.stages["model"].checked:
        title += f" in {' and '.join(stage for stage in STAGES if result.stages[stage].checked)} only"
    title += gate_words(result)
    if refused := sum(case.outcome == "refused" for case in result.cases):
        title += f" ({refused} of {len(result.cases)} cases refused by both sides)"
    return one_line(f"{title}: {', '.join(filter(None, [result.model, sides(result), result.dtype]))}")


def movement(earlier: Sequence[Result], result: Result) -> str:
    """For `--watch`. The error is set against the last one measured, which may precede a failed check."""
    was, now = _verdict(earlier[-1]), _verdict(result)
    words = f"Since the last check: still {now}" if was == now else f"Since the last check: {was} -> {now}"
    if not result.figures:
        return words
    before = next((f"{one.figures.mean:.2g} -> " for one in reversed(earlier) if one.figures), "")
    return f"{words}; mean error {before}{result.figures.mean:.2g}{'' if result.pooling else ' nats'}"


def _verdict(result: Result) -> str:
    return outcome(result).upper() + (f" {at_stage(result)}" if result.verdict == "different" else "")


def how_it_ran(setup: Setup) -> str:
    settings, code = setup.settings, IMPLEMENTATIONS.get(setup.settings["implementation"])
    parts = [
        f"{code} ({settings.get('model class')}) on {setup.device}",
        f"attention by {settings['attention back end']}" if settings.get("attention back end") else "",
        "compiled" if settings.get("compiled") else "not compiled",
        "CUDA graphs" if settings.get("CUDA graphs") else "",
        f"TF32 {settings['TF32']}" if "TF32" in settings else "",
    ]
    return ", ".join(filter(None, parts)) + "."


def printable(text: str) -> str:
    """Models and users write text too. None of it may steer a terminal."""
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in UNPRINTABLE else char
        for char in text
    )


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _stage(result: Result, stage: Stage) -> Iterator[str]:
    summary, figures, allowance = result.stages[stage], result.figures, result.allowance
    start = f"  {stage:<9} {summary.status:<8} "
    if stage == "model" and figures and allowance and result.pooling:
        first, *rest = model_lines(result.pooling, figures, allowance)
        yield from (start + first, *(INDENT + line for line in rest))
    elif stage == "model" and figures and result.gates:
        status = "within the gate;" if summary.status == "same" else f"{summary.status:<8}"
        yield f"  {stage:<9} {status} mean error {figures.mean:.2g} nats, worst {figures.worst:.2g}"
    elif stage == "model" and figures and allowance:
        count = f"{figures.over} of {figures.positions}" if figures.over else figures.positions
        yield f"{start}{count} positions; mean {figures.mean:.2g} nats ({allowance.mean:.2g} allowed)"
        yield (
            f"{INDENT}p99 {figures.p99:.2g}, worst {figures.worst:.2g} ({allowance.worst:.2g} allowed)"
            + f"; top-1 agreement {figures.top1_agreement:.1%}; KL {figures.kl:.1g}"
            * (not (result.rollouts or result.closeness))
        )
        if (figures := result.prompt_figures) and (allowance := result.prompt_allowance):
            yield (
                f"{INDENT}in prompts: {figures.positions} positions; mean {figures.mean:.2g} "
                f"({allowance.mean:.2g} allowed), worst {figures.worst:.2g} ({allowance.worst:.2g} allowed)"
            )
    elif stage == "text" and same_ids_only(result):
        yield f"{start}{summary.detail} ({ONLY_DECODING})"
    else:
        detail = f"({summary.detail})" if summary.detail and not summary.checked else summary.detail
        yield (start + detail).rstrip()
    if stage == "model":
        yield from (f"{INDENT}{name} {value} ({basis})" for name, value, basis in closeness_rows(result))
        yield from (INDENT + line for line in (block_lines(result.blocks) if result.blocks else ()))
    shown = shown_findings(result, stage, 1 if stage == "model" and not result.gates else FINDINGS_SHOWN)
    for rank, finding in enumerate(shown):
        said = {cause for earlier in shown[:rank] for cause in earlier.causes}
        is_worst = rank == 0 and finding.size and finding.code not in ("gate", "block")
        yield from _finding(
            result, finding, "known: " if finding.known else "worst: " if is_worst else "", said
        )
        if rank == 0 and stage == result.stage and finding.case is not None:
            written = outputs(result.cases[finding.case], side_names(result))
            yield from (INDENT + line for line in aligned({k: repr("".join(v)) for k, v in written.items()}))


def _coverage(result: Result, coverage: Coverage) -> Iterator[str]:
    yield from textwrap.wrap(f"  covered   {covered(coverage)}", WIDTH, subsequent_indent=INDENT)
    if idle := not_run(coverage):
        yield f"  not run   {idle[0]}"
        yield from (INDENT + line for line in [*idle[1:], *["Try --suite load."] * result.passes])


def _rollouts(figures: RolloutFigures) -> Iterator[str]:
    yield f"Over {figures.count:,} rollout{'s' * (figures.count != 1)}, with {figures.compared_as} logprobs:"
    yield f"  {'ratio':<12}" + "".join(f"{name:>10}" for name in figures.token_ratio)
    for name, ratios in (("by token", figures.token_ratio), ("by sequence", figures.sequence_ratio)):
        yield f"  {name:<12}" + "".join(f"{value:>10.4g}" for value in ratios.values())
    low, high = figures.clip_range
    shares = f"{figures.tokens_clipped:.2%} of tokens, {figures.sequences_clipped:.2%} of sequences"
    yield f"  outside {low:g} to {high:g}: {shares}"
    yield f"  KL by k3 {figures.k3:.2g}; mean of exp(|error|) {figures.mult_prob_error:.4f}"
    errors = figures.error_by_position
    bars = "".join(BARS[int((len(BARS) - 1) * error / (max(errors) or 1))] for error in errors)
    last = len(errors) * figures.position_step - 1
    yield f"  mean error at positions 0 to {last}: {bars} (tallest {max(errors):.2g})"


def _finding(result: Result, finding: Finding, prefix: str, said: Collection[str]) -> Iterator[str]:
    name = "" if finding.case is None else f"{one_line(result.cases[finding.case].name)}, "
    first, *rest = finding.message.splitlines()
    yield f"{INDENT}{prefix}{name}{first}"
    for line in [*rest, *(cause for cause in finding.causes if cause not in said)]:
        yield f"{INDENT}  {line}"


def _explanation(explanation: Explanation) -> list[str]:
    lines = _labelled("Explanation", explanation.summary)
    lines += [f"  - {one_line(line)}" for line in explanation.evidence]
    lines.append(f"Reproduce: {explanation.reproduce}")
    if explanation.reproduced is False:
        lines.append(f"  {UNCONFIRMED}")
    return [*lines, "For a bug report, --html and --json have this as Markdown, with all versions."]


def _labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        f"{label}: {text}", WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
