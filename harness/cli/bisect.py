"""The command `bisect`."""

from __future__ import annotations

from typing import Any

import click

from harness.cli.flags import GroupedCommand, declared_flags
from harness.cli.output import COULD_NOT_RUN, show
from harness.core.errors import InputError
from harness.core.options import FLAGS, Options, given_options

_ONE_CHECK = "It is for one check. Give it to the check that bisect prints when it ends."
REFUSED = {
    "watch": "A release never changes. Leave it out.",
    "keep_warm": "The environments that it builds are removed again. Leave it out.",
    "known": "To look past a standing difference, make the good release the other side, as in --reference "
    "vllm@VERSION.",
    **dict.fromkeys(("repro", "json", "html"), _ONE_CHECK),
}
"""The options of `check` that a bisection has no use for, each with what to do in its place."""
TAKEN = {"hf": ["reference"], "vllm": ["candidate", "rollouts"]}
"""By the engine that is bisected, the options that would name its side."""


@click.command(
    cls=GroupedCommand,
    examples={
        "The vLLM that broke it": "org/my-model --good vllm@0.28.0 --bad vllm --only code",
        "The Transformers that mended it": "./model --bad hf@5.19.0 --good hf@5.23.0",
        "What changed since a recording": "--reference before.parity --good vllm@0.28.0 --bad vllm@0.32.0",
    },
)
@click.argument("model", default="")
@click.option("--good", metavar="ENGINE", required=True, help="A release that does not have the fault.")
@click.option("--bad", metavar="ENGINE", required=True, help="An older or a newer release that has it.")
@declared_flags("check", hidden=REFUSED)
@click.option("--json", hidden=True)
@click.option("--html", hidden=True)
def bisect(model: str, good: str, bad: str, **values: Any) -> int:
    """Find the release of vLLM or Transformers in which a fault came or went.

    Both ends are vllm@VERSION, which takes the candidate's place, or both are hf@VERSION, which takes the
    reference's. Plain vllm or hf is the installed one. The fault is the one that a check of --bad leads with,
    and is taken to have changed once between the ends. The releases come from uv's package index, less yanked
    ones and pre-releases. Nothing that is built for them is kept.

    Exits with 0 if it names one release, 2 on bad input, and 3 if an end is not as stated or a range is left.
    """
    from harness.bisecting.command import run_bisect
    from harness.bisecting.ends import ROLES, read_ends

    for name, remedy in REFUSED.items():
        if values.get(name):
            raise InputError(f"bisect does not take --{name.replace('_', '-')}. {remedy}")
    ends = read_ends(good, bad)
    for name in TAKEN[kind := ends[0].kind]:
        if values[name] is not None:
            raise InputError(
                f"--{FLAGS[name].name} names the {ROLES[kind]}, and each release of {ends[0].package} takes "
                "that place in turn. Leave it out."
            )
    return 0 if run_bisect(Options(model, **given_options(values)), *ends, show) else COULD_NOT_RUN
