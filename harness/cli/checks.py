"""The commands that run engines: `check`, `record` and `survey`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.flags import FILE, GroupedCommand, declared_flags, outputs_in
from harness.cli.output import INTERRUPTED, show
from harness.core.errors import InputError
from harness.core.options import Options, given_options
from harness.core.system.signals import undisturbed

if TYPE_CHECKING:
    from harness.core.result import Result


@click.command(
    cls=GroupedCommand,
    examples={
        "A first check": "org/my-model",
        "Your own cases, and the layer at fault": "./converted --cases requests.jsonl --explain",
        "A server against a recording": "--reference before.parity --candidate http://127.0.0.1:8000/v1",
        "An embedder, again after each change": "./my-embedder --task embed --watch",
        "The logprobs that an RL run stored": "./policy --rollouts step-100.jsonl --temperature 0.7",
    },
)
@click.argument("model", default="")
@declared_flags("check")
@click.option("--json", "json_path", type=FILE, metavar="FILE", help="Save the result as JSON.")
@click.option("--html", "html_path", type=FILE, metavar="FILE", help="Save a report as one HTML file.")
def check(model: str, **values: Any) -> int:
    """Compare two engines on MODEL, a Hub name or a folder.

    ENGINE is hf, vllm, hf@VERSION, vllm@VERSION, vllm@path/to/python, the URL of a vLLM server, or a
    recording. With a recording, MODEL may be left out.

    A check is of one kind: `generate` for a model that writes text, `pooling` for one that embeds,
    classifies or scores, and `rollouts` with --rollouts. An option that is for only some kinds names them,
    and any other kind refuses it.

    Exits with 0 if they are equivalent, 1 if they differ, 2 on bad input, and 3 if there is no verdict.
    """
    from harness.report.saving import check_outputs
    from harness.running.check import Interrupted, run_check

    options, outputs = Options(model, **given_options(values)), outputs_in(values)
    check_outputs(outputs, spared=options.files)
    if options.watch:
        from harness.running.watch import watch

        watch(options, lambda result: _publish(result, outputs), show, list(outputs.values()))
    try:
        result = run_check(options)
    except Interrupted as interrupted:
        _publish(interrupted.result, outputs)
        return INTERRUPTED
    _publish(result, outputs)
    return result.exit_code


@click.command(
    cls=GroupedCommand,
    examples={
        "The installed vLLM, before you upgrade it": "org/my-model --out before.parity",
        "Another release, on more cases": "org/my-model --engine vllm@0.28.0 --suite full --out old.parity",
    },
)
@click.argument("model")
@click.option("--out", type=FILE, metavar="FILE", required=True, help="Where to write the recording.")
@click.option("--engine", metavar="ENGINE", help="What to record. Default: vllm.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@declared_flags("record")
def record(model: str, out: Path, engine: str | None, force: bool, **values: Any) -> None:
    """Save what one engine does with MODEL, to check against after an upgrade."""
    from harness.report.saving import check_writable
    from harness.running.record import record as make_recording

    options = Options(model, candidate=engine, **given_options(values))
    check_writable(out, "--out", spared=options.files)
    if out.exists() and not force:
        raise InputError(f"{out} exists. Name another file, or pass --force to replace it.")
    show("\n".join(make_recording(options, out)))


@click.command(
    cls=GroupedCommand,
    examples={
        "Two architectures, with their configs' variants": "llama qwen3_moe",
        "Every vision model, failing only on what is new": "--kind vision --known default --html survey.html",
    },
)
@click.argument("model_types", metavar="[MODEL_TYPE]...", nargs=-1)
@declared_flags("survey")
@click.option("--kind", type=click.Choice(["text", "vision", "pooling"]), help="Only this kind of model.")
@click.option(
    "--variants/--no-variants",
    default=None,
    help="Also turn on what each config has off. Default: only if model types are named.",
)
@click.option(
    "--jobs", type=click.IntRange(1), metavar="N", help="Checks at a time. Default: one a core or GPU."
)
@click.option("--json", "json_path", type=FILE, metavar="FILE", help="Save the rows as JSON.")
@click.option("--html", "html_path", type=FILE, metavar="FILE", help="Save them as one HTML file.")
def survey(
    model_types: tuple[str, ...], kind: str | None, variants: bool | None, jobs: int | None, **values: Any
) -> int:
    """Check every architecture that both engines have, or those named, on tiny checkpoints.

    Nothing is downloaded. Exits with 1 if anything differs that --known does not list, and otherwise with 3
    if a row that it does not list has no verdict.
    """
    from harness.report.saving import check_outputs
    from harness.survey.command import run_survey

    options, outputs, known = given_options(values), outputs_in(values), values["known"]
    check_outputs(outputs, spared=[known])
    return run_survey(
        model_types, options, outputs, show, known=known, kind=kind, variants=variants, jobs=jobs
    )


def _publish(result: Result, outputs: dict[str, Path]) -> None:
    from harness.report.saving import save

    try:
        with undisturbed():
            for kind, path in outputs.items():
                save(result, path, kind)
    except OSError as error:
        result.verdict = "error"
        result.errors.append(
            f"The result could not be saved: {error}. Free some space, or name another place."
        )
    show(str(result))
