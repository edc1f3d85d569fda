"""From what a user gave, on a command line or as keywords, to what `Options` takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.core.options.declared import FLAGS
from harness.core.options.settled import Options
from harness.core.options.values import parse_arguments


def given_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of a command line's values, by field, those that the user gave, as `Options` takes them."""
    given = {name: values.get(name) for name in FLAGS}
    return {
        name: FLAGS[name].parse(value)
        for name, value in given.items()
        if value is not None and value is not False and value != ()
    }


def retyped(options: Options) -> Options:
    """What the command would make of `options.command()`, once its secrets were filled in again."""
    words = (word.partition("\0")[0] for word in options._words())  # No argument of a process holds a NUL.
    model, names = next(words), {f"--{flag.name}": name for name, flag in FLAGS.items()}
    values: dict[str, Any] = {}
    for word in words:
        flag = FLAGS[name := names[word]]
        value = True if flag.metavar is None else flag.kind(next(words))
        values[name] = (*values.get(name, ()), value) if flag.repeatable else value
    return Options(model, **given_options(values))


def overridden(options: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments given as KEY=VALUE are merged key by key."""
    merged = {**options, **by}
    for name in (name for name, flag in FLAGS.items() if flag.parse is parse_arguments):
        merged[name] = {**(options.get(name) or {}), **by.get(name, {})}
    return merged
