"""The commands that compare nothing."""

from __future__ import annotations

from pathlib import Path

import click

from harness.cli.flags import FILE
from harness.cli.output import show


@click.command()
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
    show(f"Wrote {html_path}")


@click.command()
@click.argument("source")
@click.argument("folder", metavar="DIR", type=FILE)
@click.option("--variant", metavar="NAME", help="Turn on one thing that is off, such as attention_bias.")
@click.option("--seed", type=int, default=0, show_default=True, help="The seed of the weights.")
@click.option(
    "--trust-remote-code", is_flag=True, help="Run the code that the checkpoint brings, and keep it."
)
def tiny(source: str, folder: Path, variant: str | None, seed: int, trust_remote_code: bool) -> None:
    """Write a small, seeded, random checkpoint of a real architecture.

    SOURCE is a model_type, such as qwen3_moe. Or it is a checkpoint's folder or Hub name, whose config is
    shrunk and whose weights are not read. Or it is a family: llama, qwen2-vl, llava, llava-next,
    llava-onevision, openvla, chameleon or florence2. Write type:llama for the model type and not the family.
    """
    from harness.tiny import write_tiny

    show(f"Wrote {write_tiny(source, folder, seed, variant, trust_remote_code=trust_remote_code)}")


@click.command()
def doctor() -> None:
    """Show the engines, devices and caches that were found, and what is missing."""
    from harness.doctor import report as examine

    show(examine())


@click.group()
def envs() -> None:
    """The environments that vllm@VERSION and hf@VERSION have built."""


@envs.command("list")
def list_envs() -> None:
    """List them."""
    from harness.runtime.environments.store import list_environments

    rows = [f"{e.name:<20} {e.state:<12} {e.size / 1e9:5.1f} GB  {e.folder}" for e in list_environments()]
    show("\n".join(rows) or "There are none. An engine such as vllm@0.28.0 builds one on first use.")


@envs.command("remove")
@click.argument("name")
def remove_env(name: str) -> None:
    """Remove the one called NAME."""
    from harness.runtime.environments.store import remove_environment

    remove_environment(name)
    show(f"Removed {name}")


@click.group()
def warm() -> None:
    """The imported engines that --keep-warm has left waiting."""


@warm.command("status")
def warm_status() -> None:
    """List them."""
    from harness.runtime.warm_store import running

    show("\n".join(one.describe() for one in running()) or "No engine is being kept warm.")


@warm.command("stop")
def warm_stop() -> None:
    """End them all. Engines that are already running a check go on."""
    from harness.runtime.warm_store import running

    stopped = [one.stop() for one in running()]
    show("\n".join(f"Stopped {name}" for name in stopped) or "No engine was being kept warm.")
