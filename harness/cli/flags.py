"""Gives a command the declared options that it takes, and a `--help` that groups them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import click

from harness.core.options import FLAGS, KINDS, USES
from harness.core.options.uses import Group

FILE = click.Path(path_type=Path)


def outputs_in(values: Mapping[str, Any]) -> dict[str, Path]:
    """The files that a command is to write, by their kind."""
    return {kind: path for kind in ("json", "html") if (path := values.get(f"{kind}_path"))}


def declared_flags(name: str, hidden: Collection[str] = ()) -> Callable[[Any], Any]:
    """A decorator for the command that is called `name`. It parses the `hidden` only to refuse them."""

    def decorate(command: Any) -> Any:
        for field, flag in reversed(FLAGS.items()):
            if name in flag.commands:
                value = {"type": flag.kind, "metavar": flag.metavar, "multiple": flag.repeatable}
                kind: dict[str, Any] = value if flag.metavar else {"is_flag": True}
                option = click.option(f"--{flag.name}", field, help=flag.help, hidden=field in hidden, **kind)
                command = option(command)
        return command

    return decorate


class GroupedCommand(click.Command):
    def __init__(self, *arguments: Any, examples: Mapping[str, str], **keywords: Any) -> None:
        """`examples` has the words that follow the command's name, by what they are for."""
        super().__init__(*arguments, **keywords)
        self.examples = {purpose: f"vllm-parity {self.name} {words}" for purpose, words in examples.items()}

    @property
    def shown(self) -> list[str | None]:
        """The names of the options that it takes."""
        return [one.name for one in self.params if isinstance(one, click.Option) and not one.hidden]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for purpose, line in self.examples.items():
                formatter.write(f"  # {purpose}\n  {line}\n")  # Not wrapped, so that it can be pasted.
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], **{group.value: [] for group in Group}}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                use = USES.get(parameter.name or "")
                title = use.group.value if use else "Options"
                sections[title].append((record[0], record[1] + self._limit(use.kinds if use else KINDS)))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def _limit(self, kinds: tuple[str, ...]) -> str:
        """Names the kinds that take an option, unless they are all that this command can run."""
        runs = [kind for kind in KINDS if kind != "rollouts" or "rollouts" in self.shown]
        taking = [kind for kind in runs if kind in kinds]
        return "" if taking == runs else f"  [{', '.join(taking)}]"
