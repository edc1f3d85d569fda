"""`Options`: the declared values, each brought to one form, and what follows from them."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.options.declared import FLAGS, GATES, TASKS, USES, Declared
from harness.core.options.values import (
    check_number,
    parse_arguments,
    parse_counts,
    parse_dtype,
    parse_factors,
    parse_size,
    quoted,
)
from harness.core.secrets import hide
from harness.core.secrets.patterns import HIDDEN

BLANK_PROMPT = (
    "--prompt is empty, as an unset shell variable leaves it. Give a text, or an --image to go with it, or "
    "leave it out to run the built-in suite."
)


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


@dataclass(frozen=True)
class Options(Declared):
    def __post_init__(self) -> None:
        """Bring each value to one form, and refuse what is wrong whatever the model."""
        settle = vars(self).update
        settle(model=str(self.model), dtype=parse_dtype(self.dtype))
        settle(candidate_model=self.candidate_model and str(self.candidate_model))
        if self.size_factors is not None:
            settle(size_factors=tuple(self.size_factors))
        for factor in self.size_factors or ():
            check_number(factor, float, "a size factor")
        counts = self.frame_counts
        settle(frame_counts=(counts,) if isinstance(counts, Real) else tuple(counts or ()) or None)
        for count in self.frame_counts or ():
            check_number(count, int, "a frame count")
        for name, flag in FLAGS.items():
            value = getattr(self, name)
            values = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
            if name != "prompts" and any(map(_is_blank, values)):
                raise InputError(
                    f"--{flag.name} is empty, as an unset shell variable leaves it. Give a value."
                )
            if flag.parse is parse_arguments:
                settle({name: dict(value or {})})
            elif flag.repeatable:
                settle({name: values})
            elif flag.kind is not str and value is not None:
                check_number(value, flag.kind, f"--{flag.name}", flag.bounds)
        if not all(isinstance(prompt, str) for prompt in self.prompts):
            raise InputError("A prompt is not text. Give conversations in a file, as `cases`.")
        settle(task=str(self.task).replace("_", "-"))
        self._refuse_blank_prompts()
        if self.reference_memory is not None:
            parse_size(self.reference_memory)
        if self.task not in TASKS:
            raise InputError(f"There is no task {self.task!r}. Choose one of {', '.join(TASKS)}.")
        if self.suite not in (None, "quick", "edge", "full", "load"):
            raise InputError(f"There is no suite {self.suite!r}. Choose quick, edge, full or load.")
        if (self.keep_warm or self.watch) and sys.platform != "linux":
            raise InputError("--keep-warm and --watch work only on Linux. Leave them out.")
        if self.gates and (self.tolerance is not None or self.inputs_only):
            other = "--inputs-only runs no model" if self.inputs_only else "so does --tolerance"
            raise InputError(f"A gate decides the model stage, and {other}. Leave one of them out.")
        for name, remedy in (("dtype", "--dtype"), ("model", "--candidate-model")):
            if name in (*self.engine_args, *self.candidate_args, *self.reference_args):
                raise InputError(
                    f"{name} cannot be an engine argument, as the check must know it. Use {remedy}."
                )

    def _refuse_blank_prompts(self) -> None:
        """Beside a medium an empty prompt stands for the family's own. A score's document may be empty."""
        if self.images or self.audio or self.videos or self.frame_counts or self.size_factors is not None:
            return
        if any(map(_is_blank, self.prompts[:1] if self.task == "score" else self.prompts)):
            raise InputError(BLANK_PROMPT)

    @property
    def reference_bytes(self) -> int | None:
        return None if self.reference_memory is None else parse_size(self.reference_memory)

    @property
    def gates(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in GATES if getattr(self, name) is not None}

    @property
    def has_own_cases(self) -> bool:
        return bool(
            self.prompts or self.images or self.audio or self.cases or self.videos or self.frame_counts
        )

    @property
    def names_cases(self) -> bool:
        """Whether anything was said about what to run."""
        sizes = (self.suite, self.size_factors, self.max_tokens, self.num_logprobs)
        forms = self.raw_images or self.raw_prompts or self.chat_template or self.template_args
        return bool(self.has_own_cases or forms or self.sampling or any(size is not None for size in sizes))

    @property
    def sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def files(self) -> list[Any]:
        """What may be the path of an input, which no output may replace."""
        named = [self.cases, self.rollouts, self.chat_template, self.reference, self.candidate, self.serve]
        named += [] if self.known == "default" else [self.known]
        return [*named, *self.images, *self.audio, *self.videos]

    def command(self) -> str:
        """The shell command that asks for the same, less what only Python can pass."""
        arguments = {
            name: hide(getattr(self, name)) for name, flag in FLAGS.items() if flag.parse is parse_arguments
        }
        arguments["serve"] = self.serve and _without_keys(str(self.serve))
        return " ".join(map(quoted, ["vllm-parity", "check", *replace(self, **arguments)._words()]))

    def _words(self) -> list[str]:
        words, defaults = [self.model], Options("")
        for name, flag in FLAGS.items():
            value = getattr(self, name)
            if value == getattr(defaults, name) or not flag.repeated:
                continue
            if flag.metavar is None:
                words += [f"--{flag.name}"] if value else []
                continue
            values = value if flag.repeatable else [value]
            if flag.parse in (parse_factors, parse_counts):
                values = [",".join(f"{factor:g}" for factor in value)]
            elif flag.parse is parse_arguments:
                values = [f"{key}={json.dumps(entry, default=repr)}" for key, entry in value.items()]
            for entry in values:
                words += [f"--{flag.name}", str(entry)] if isinstance(entry, str | Path | Real) else []
        return words


def _without_keys(line: str) -> str:
    """`--api-key` takes any number of them."""
    return str(hide(re.sub(r"(--api[-_]key)(\s+(?!-)[^\s\\]+)+", rf"\1 {HIDDEN}", line)))


def refuse_inapplicable(options: Options, kind: str, why: str) -> None:
    """`kind` is one of `KINDS`. `why` is a clause that says what this check is, and follows "but"."""
    defaults = Options("")
    for name, use in USES.items():
        if kind not in use.kinds and getattr(options, name) != getattr(defaults, name):
            shown = f"--{FLAGS[name].name}" if name in FLAGS else name
            raise InputError(f"{shown} does not apply. It {use.purpose}, but {why}. Leave it out.")


def given_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of a command line's values, by field, those that the user gave, as `Options` takes them."""
    given = ((name, values.get(name)) for name in FLAGS)
    return {name: FLAGS[name].parse(v) for name, v in given if v is not None and v is not False and v != ()}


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
