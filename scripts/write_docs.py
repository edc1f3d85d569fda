"""Writes the pages of docs/ that are made from the code, each from its template in scripts/pages/."""

from __future__ import annotations

import ast
import html
import inspect
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import click
import jinja2

from harness.cli import cli
from harness.cli.output import EXIT_CODES
from harness.core import result
from harness.core.options import FLAGS, KINDS, USES
from harness.core.options.uses import Group
from harness.core.serial import TRANSIENT
from harness.core.system.files import write_atomic
from harness.known.entries import Entry
from harness.known.files import read_known
from harness.known.history import History, Outcome, Run, against
from harness.pytest_plugin.hooks import OWN_OPTIONS

TEMPLATES = Path(__file__).with_name("pages")
DOCS = Path(__file__).parents[1] / "docs"
TABLES = tomllib.loads((TEMPLATES / "tables.toml").read_text())
SECTIONS = (
    "Faults in vLLM",
    "Faults in Transformers",
    "Read differently",
    "Chosen on purpose",
    "Does not run",
)
DEVICES = {"cpu": "on a CPU", "gpu": "on a GPU", "stand-in": "on the stand-in"}
JSON_TYPES = {
    "str": "text",
    "int": "integer",
    "Count": "integer",
    "float": "number",
    "Number": "number",
    "Numbers": "list of number",
    "Rows": "list",
    "bool": "true or false",
    "dict": "object",
    "list": "list",
    "tuple": "list",
    "None": "null",
}


def commands(group: click.Group, parent: click.Context) -> Iterator[dict[str, Any]]:
    for name, command in group.commands.items():
        context = click.Context(command, parent, name)
        if isinstance(command, click.Group):
            yield from commands(command, context)
            continue
        own = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
        is_declared = hasattr(command, "examples")
        # `list` alone says only "List them", so a command of a group has the group's help too.
        texts = [group.help if parent.parent else None, command.help]
        yield {
            "name": context.command_path,
            "usage": " ".join([context.command_path, *command.collect_usage_pieces(context)]),
            "help": " ".join(inspect.cleandoc(text) for text in texts if text),
            "examples": getattr(command, "examples", {}),
            "options": [p.get_help_record(context) for p in own if not (is_declared and p.name in FLAGS)],
            "is_declared": is_declared,
        }


def records() -> list[dict[str, Any]]:
    """`Result`, and then each record that it holds, with the fields that are stored."""
    tree = ast.parse(inspect.getsource(result))
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    names, found = ["Result"], []
    for name in names:
        stored = [item for item in fields(getattr(result, name)) if item.metadata != TRANSIENT]
        docstrings = {
            ast.unparse(node.target): after.value.value
            for node, after in pairwise(classes[name].body)
            if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr)
        }
        for word in re.findall(r"\w+", " ".join(item.type for item in stored)):
            names += [word] * (word in classes and word not in names)
        rows = [
            (item.name, json_type(ast.parse(item.type, mode="eval").body), docstrings.get(item.name, ""))
            for item in stored
        ]
        found.append({"name": name, "about": ast.get_docstring(classes[name]), "fields": rows})
    return found


def json_type(node: ast.expr) -> str:
    """An annotation in JSON's words. A record is a link to its table."""
    if isinstance(node, ast.BinOp):
        return f"{json_type(node.left)}, or {json_type(node.right)}"
    if isinstance(node, ast.Subscript):
        outer, inner = ast.unparse(node.value), getattr(node.slice, "elts", [node.slice])
        if outer == "Literal":
            return ", ".join(f"`{ast.literal_eval(value)}`" for value in inner)
        is_any = ast.unparse(inner[-1]) == "Any"
        return JSON_TYPES[outer] + ("" if is_any else f" of {json_type(inner[-1])}")
    if (name := ast.unparse(node)) in JSON_TYPES:
        return JSON_TYPES[name]
    return (
        ", ".join(f"`{value}`" for value in get_args(getattr(result, name))) or f"[{name}](#{name.lower()})"
    )


def shown_by(rows: list[Entry]) -> str:
    """The model types of a cause's rows, and the command that shows the plainest of them."""
    types = ", ".join(f"`{name}`" for name in sorted({row.model_type for row in rows}))
    row = min(rows, key=lambda row: bool(row.variant))
    variant = f", in the variant `{row.variant}`" if row.variant else ""
    return f"{types}. `vllm-parity survey {row.model_type}` shows it{variant}."


def setting(run: Run) -> str:
    return f"{against(run.versions)}, {DEVICES[run.device]}"


def histories(named: list[tuple[str, History]]) -> dict[str, list[str]]:
    """Under each heading, a line for all the rows of which the same is to be said."""
    found = defaultdict(lambda: defaultdict(list))
    for name, history in named:
        for heading, release in (("Came in", history.since), ("Fixed in", history.fixed)):
            if release:
                found["Releases"][f"{heading} {release}", ""].append(name)
        for run in history.runs:
            found[f"With {setting(run)}"][run.outcome.capitalize(), run.note].append(name)
    return {
        heading: [
            f"{what}{': ' * any(names)}{', '.join(names)}. {html.escape(note, False)}".strip()
            for (what, note), names in lines.items()
        ]
        for heading, lines in found.items()
    }


def known_runs() -> dict[str, Counter[str]]:
    counts = defaultdict(Counter)
    for entry in read_known("default").architectures:
        for run in entry.history.runs:
            counts[setting(run)][run.outcome] += 1
    return counts


def known_sections() -> dict[str, list[dict[str, Any]]]:
    known, sections = read_known("default"), {title: [] for title in SECTIONS}
    for name, cause in sorted({**known.causes, **known.unlisted}.items()):
        if not cause.account or cause.account.section not in SECTIONS:
            raise SystemExit(f"In known.json, {name} needs an `account` with a `section` from {SECTIONS}.")
        rows = [row for row in known.architectures if row.cause == name]
        types = cause.account.types or shown_by(rows)
        entry = {"name": name, "title": cause.title, "is_listed": name in known.causes}
        entry["histories"] = histories(
            [(f"`{row.name}`", row.history) for row in rows] or [("", cause.history)]
        )
        sections[cause.account.section].append({**vars(cause.account), **entry, "types": types})
    return sections


def pages() -> dict[Path, str]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cell"] = lambda text: " ".join(text.split()).replace("|", r"\|")
    values = {
        "commands": [*commands(cli, click.Context(cli, info_name="vllm-parity"))],
        "groups": {g.value: {name: use for name, use in USES.items() if use.group is g} for g in Group},
        "flags": FLAGS,
        "takers": {
            field: [name for name, command in cli.commands.items() if field in getattr(command, "shown", ())]
            for field in FLAGS
        },
        "kinds": KINDS,
        "pytest_options": OWN_OPTIONS,
        "exit_codes": EXIT_CODES,
        "format": result.FORMAT,
        "records": records(),
        "sections": known_sections(),
        "known_runs": known_runs(),
        "outcomes": get_args(Outcome),
        **TABLES,
    }
    return {
        DOCS / path.stem: environment.get_template(path.name).render(values)
        for path in sorted(TEMPLATES.glob("*.jinja"))
    }


if __name__ == "__main__":
    for page, text in pages().items():
        write_atomic(page, text.encode())
