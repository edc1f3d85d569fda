"""The `vllm-parity` command."""

from __future__ import annotations

import gc
import io
import os
import sys
import traceback
from collections.abc import Callable, Collection
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.core.errors import EngineError, InputError
from harness.core.options import FLAGS, Options, given_options
from harness.core.secrets import hide, secrets_in
from harness.core.signals import end_as_ctrl_c, undisturbed

if TYPE_CHECKING:
    from harness.core.result import Result

BAD_INPUT, COULD_NOT_RUN, INTERRUPTED = 2, 3, 130
FILE = click.Path(path_type=Path)
SURVEY_OPTIONS = ("candidate", "reference", "dtype", "engine_args", "timeout", "keep_warm")


def check_flags(*, recording: bool = False, only: Collection[str] = FLAGS) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for field, flag in reversed(FLAGS.items()):
            if field not in only or (recording and not flag.record):
                continue
            value: dict[str, Any] = {"type": flag.kind, "metavar": flag.metavar, "multiple": flag.repeatable}
            kind = value if flag.metavar else {"is_flag": True}
            command = click.option(f"--{flag.name}", field, help=flag.help, **kind)(command)
        return command

    return decorate


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vllm-parity")
def cli() -> None:
    """Tells whether vLLM computes the same thing as Transformers, and if not, where they part."""


@cli.command()
@click.argument("model", default="")
@check_flags()
@click.option("--json", "json_path", type=FILE, metavar="FILE", help="Save the result as JSON.")
@click.option("--html", "html_path", type=FILE, metavar="FILE", help="Save a report as one HTML file.")
def check(model: str, json_path: Path | None, html_path: Path | None, **values: Any) -> int:
    """Compare two engines on MODEL, a Hub name or a folder.

    ENGINE is hf, vllm, hf@VERSION, vllm@VERSION, vllm@path/to/python, the URL of a vLLM server, or a
    recording. With a recording, MODEL may be left out.

    Exits with 0 if they are equivalent, 1 if they differ, 2 on bad input, and 3 if there is no verdict.
    """
    from harness.report.saving import check_writable
    from harness.running.check import Interrupted, run_check

    options = Options(model, **given_options(values))
    inputs = options.files
    for path, option in ((json_path, "--json"), (html_path, "--html")):
        if path:
            check_writable(path, option, spared=inputs)
            inputs.append(path)
    if options.watch:
        from harness.running.watch import watch

        outputs = [path for path in (json_path, html_path) if path]
        watch(options, lambda result: _publish(result, json_path, html_path), _print, outputs)
    try:
        result = run_check(options)
    except Interrupted as interrupted:
        _publish(interrupted.result, json_path, html_path)
        return INTERRUPTED
    _publish(result, json_path, html_path)
    return result.exit_code


@cli.command()
@click.argument("model")
@click.option("--out", type=FILE, metavar="FILE", required=True, help="Where to write the recording.")
@click.option("--engine", metavar="ENGINE", help="What to record. Default: vllm.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@check_flags(recording=True)
def record(model: str, out: Path, engine: str | None, force: bool, **values: Any) -> None:
    """Save what one engine does with MODEL, to check against after an upgrade."""
    from harness.report.saving import check_writable
    from harness.running.record import record as make_recording

    options = Options(model, candidate=engine, **given_options(values))
    check_writable(out, "--out", spared=options.files)
    if out.exists() and not force:
        raise InputError(f"{out} exists. Name another file, or pass --force to replace it.")
    _print("\n".join(make_recording(options, out)))


@cli.command()
@click.argument("result", type=FILE)
@click.option(
    "--html", "html_path", type=FILE, metavar="FILE", required=True, help="Where to write the report."
)
def report(result: Path, html_path: Path) -> None:
    """Make an HTML report from a RESULT that was saved as JSON."""
    from harness.report.saving import check_writable, save_html
    from harness.report.stored import load_results

    check_writable(html_path, "--html", spared=[result])
    save_html(load_results(result), html_path)
    _print(f"Wrote {html_path}")


@cli.command()
@click.argument("source")
@click.argument("folder", metavar="DIR", type=FILE)
@click.option("--variant", metavar="NAME", help="Turn on one thing that is off, such as attention_bias.")
@click.option("--seed", type=int, default=0, show_default=True, help="The seed of the weights.")
def tiny(source: str, folder: Path, variant: str | None, seed: int) -> None:
    """Write a small, seeded, random checkpoint of a real architecture.

    SOURCE is a model_type, such as qwen3_moe. Or it is a checkpoint's folder or Hub name, whose config is
    shrunk and whose weights are not read. Or it is a family: llama, qwen2-vl, llava, llava-next,
    llava-onevision, openvla, chameleon or florence2. Write type:llama for the model type and not the family.
    """
    from harness.tiny import write_tiny

    _print(f"Wrote {write_tiny(source, folder, seed, variant)}")


@cli.command()
@click.argument("model_types", metavar="[MODEL_TYPE]...", nargs=-1)
@check_flags(only=SURVEY_OPTIONS)
@click.option("--known", metavar="FILE", help="Fail only on what this file does not list. `default` is ours.")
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
def survey(model_types: tuple[str, ...], **values: Any) -> int:
    """Check every architecture that both engines have, or those named, on tiny checkpoints.

    Nothing is downloaded. Exits with 1 if anything differs that --known does not list, and otherwise with 3
    if a row that it does not list has no verdict.
    """
    from harness.report.saving import check_writable
    from harness.survey.command import run_survey

    options, spared = given_options(values), [values["known"]]
    for option in ("json", "html"):
        if path := values[f"{option}_path"]:
            check_writable(path, f"--{option}", spared=spared)
            spared.append(path)
    own = {name: value for name, value in values.items() if name not in SURVEY_OPTIONS}
    shown: list[str] = []
    try:
        return run_survey(model_types, options, shown.append, **own)
    finally:  # Only once the files are written, since the terminal may be gone.
        for text in shown:
            _print(text)


@cli.command()
def doctor() -> None:
    """Show the engines, devices and caches that were found, and what is missing."""
    from harness.doctor import report as examine

    _print(examine())


@cli.group()
def envs() -> None:
    """The environments that vllm@VERSION and hf@VERSION have built."""


@envs.command("list")
def list_envs() -> None:
    """List them."""
    from harness.runtime.environments.store import list_environments

    rows = [f"{e.name:<20} {e.state:<12} {e.size / 1e9:5.1f} GB  {e.folder}" for e in list_environments()]
    _print("\n".join(rows) or "There are none. An engine such as vllm@0.28.0 builds one on first use.")


@envs.command("remove")
@click.argument("name")
def remove_env(name: str) -> None:
    """Remove the one called NAME."""
    from harness.runtime.environments.store import remove_environment

    remove_environment(name)
    _print(f"Removed {name}")


@cli.group()
def warm() -> None:
    """The imported engines that --keep-warm has left waiting."""


@warm.command("status")
def warm_status() -> None:
    """List them."""
    from harness.runtime.warm_store import running

    _print("\n".join(one.describe() for one in running()) or "No engine is being kept warm.")


@warm.command("stop")
def warm_stop() -> None:
    """End them all. Engines that are already running a check go on."""
    from harness.runtime.warm_store import running

    stopped = [one.stop() for one in running()]
    _print("\n".join(f"Stopped {name}" for name in stopped) or "No engine was being kept warm.")


def main() -> None:
    """Exit code 1 means `different`, so nothing else may end with it, as an uncaught exception would."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    gc.set_threshold(50_000)  # By default, collecting takes a tenth of the time of our imports.
    end_as_ctrl_c()
    code = COULD_NOT_RUN
    try:
        code = _run(sys.argv[1:])
    except click.ClickException as error:
        code = BAD_INPUT
        error.show(shown := io.StringIO())
        _print(_without_secrets(shown.getvalue().rstrip()), err=True)
    except (click.Abort, KeyboardInterrupt):
        code = INTERRUPTED
    except (InputError, EngineError, OSError) as error:
        code = BAD_INPUT if isinstance(error, InputError) else COULD_NOT_RUN
        _print(f"Error: {_without_secrets(str(error))}", err=True)
    except (Exception, SystemExit):
        _print(_without_secrets(traceback.format_exc()), err=True)
    finally:
        gc.freeze()  # Or Python spends a quarter of a second collecting as it ends.
        sys.exit(code)  # Even if printing the error failed, as it does into a closed pipe.


def _without_secrets(text: str) -> str:
    words = sys.argv[1:]
    # A space may stand where the `=` of KEY=VALUE should.
    after_names = [{a: b} for a, b in pairwise(words) if a.isidentifier() and not b.startswith("-")]
    return str(hide(text, secrets_in([words, after_names, [word.partition("=")[2] for word in words]])))


def _run(words: list[str]) -> int:
    outputs: dict[str, Path] = {}
    try:
        with undisturbed():
            outputs = _retire_results(words)
        return cli(standalone_mode=False) or 0
    except (click.Abort, KeyboardInterrupt):
        from harness.report.saving import save_unfinished

        with undisturbed():
            for kind, path in outputs.items():
                save_unfinished(path, kind)
        raise


def _retire_results(words: list[str]) -> dict[str, Path]:
    """First of all, since even a misspelt flag must not leave the last run's pass for CI to read.

    Gives the files that the command is to write, by their kind.
    """
    command = {"check": check, "survey": survey}.get(words[0] if words else "")
    if command is None or {"-h", "--help"} & set(words):
        return {}
    from harness.report.saving import retire

    given = command.make_context("", words[1:], resilient_parsing=True, ignore_unknown_options=True).params
    paths = {kind: path for kind in ("json", "html") if (path := given.get(f"{kind}_path"))}
    for path in paths.values():
        if path.resolve() != Path(given.get("known") or "").resolve():
            retire(path)
    return paths


def _publish(result: Result, json_path: Path | None, html_path: Path | None) -> None:
    from harness.report.saving import save_html, save_json

    try:
        with undisturbed():
            if json_path:
                save_json(result, json_path)
            if html_path:
                save_html([result], html_path)
    except OSError as error:
        result.verdict = "error"
        result.errors.append(
            f"The result could not be saved: {error}. Free some space, or name another place."
        )
    _print(str(result))


def _print(text: str, err: bool = False) -> None:
    from harness.report.terminal import printable

    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=err)
