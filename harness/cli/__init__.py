"""The `vllm-parity` command."""

from __future__ import annotations

import gc
import io
import os
import sys
import traceback
from itertools import pairwise
from pathlib import Path

import click

from harness.cli.bisect import bisect
from harness.cli.checks import check, record, survey
from harness.cli.flags import outputs_in
from harness.cli.output import BAD_INPUT, COULD_NOT_RUN, INTERRUPTED, show
from harness.cli.tools import doctor, envs, report, tiny, warm
from harness.core.errors import EngineError, InputError
from harness.core.secrets import hide, secrets_in
from harness.core.system.signals import end_as_ctrl_c, undisturbed


@click.group(
    commands=[check, record, survey, bisect, report, tiny, doctor, envs, warm],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="vllm-parity")
def cli() -> None:
    """Tells whether vLLM computes the same thing as Transformers, and if not, where they part."""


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
        show(_without_secrets(shown.getvalue().rstrip()), err=True)
    except (click.Abort, KeyboardInterrupt):
        code = INTERRUPTED
    except (InputError, EngineError, OSError) as error:
        code = BAD_INPUT if isinstance(error, InputError) else COULD_NOT_RUN
        show(f"Error: {_without_secrets(str(error))}", err=True)
    except (Exception, SystemExit):
        show(_without_secrets(traceback.format_exc()), err=True)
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
    outputs = outputs_in(given)
    for path in outputs.values():
        retire(path, given.get("known"))
    return outputs
