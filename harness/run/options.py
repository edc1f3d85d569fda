"""What a check is asked to do. The command, the plugin and `harness.check` all fill in this one class."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

from harness.errors import InputError

DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
DEFAULT_TIMEOUT = 900.0
_FLAGS = {
    "prompts": "prompt",
    "images": "image",
    "engine_args": "engine-arg",
    "processor_args": "processor-arg",
}


@dataclass
class Options:
    model: str
    reference: Any = "hf"
    candidate: Any = None
    """None is the installed vLLM, or the last one that runs the model if that has dropped it."""
    candidate_model: str | None = None
    dtype: str = "auto"
    suite: str | None = None
    prompts: Sequence[str] = ()
    images: Sequence[Any] = ()
    audio: Sequence[Any] = ()
    cases: str | Path | None = None
    only: Sequence[str] = ()
    size_factors: Sequence[float] | None = None
    max_tokens: int | None = None
    num_logprobs: int | None = None
    raw_images: bool = False
    inputs_only: bool = False
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    processor_args: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float | None = None
    trust_remote_code: bool = False
    explain: bool = False
    no_cache: bool = False
    timeout: float = DEFAULT_TIMEOUT
    sanitizer: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        self.model = str(self.model)
        self.candidate_model = self.candidate_model and str(self.candidate_model)
        self.dtype = parse_dtype(self.dtype)
        for name in ("prompts", "images", "audio", "only"):
            given = () if getattr(self, name) is None else getattr(self, name)
            setattr(self, name, tuple(given) if isinstance(given, list | tuple) else (given,))
        if not all(isinstance(prompt, str) for prompt in self.prompts):
            raise InputError("A prompt is not text. Give conversations in a file, as `cases`.")
        if self.suite not in (None, "quick", "edge", "full"):
            raise InputError(f"There is no suite {self.suite!r}. Choose quick, edge or full.")
        if self.size_factors is not None:
            self.size_factors = tuple(self.size_factors)
        numbers: list[tuple[str, Any, Any]] = [
            ("a size factor", factor, Real) for factor in self.size_factors or ()
        ]
        numbers += [("--max-tokens", self.max_tokens, int), ("--num-logprobs", self.num_logprobs, int)]
        numbers += [("--tolerance", self.tolerance, Real), ("--timeout", self.timeout, Real)]
        for name, value, kind in numbers:
            if value is not None and not (isinstance(value, kind) and 0 < value < math.inf):
                wanted = "a whole number" if kind is int else "a number"
                raise InputError(f"{value!r} cannot be {name}. Give {wanted} above 0.")
        for name, remedy in (("dtype", "--dtype"), ("model", "--candidate-model")):
            if name in self.engine_args:
                raise InputError(
                    f"{name} cannot be an engine argument, as the check must know it. Use {remedy}."
                )

    @property
    def has_own_cases(self) -> bool:
        return bool(self.prompts or self.images or self.audio or self.cases)

    @property
    def names_cases(self) -> bool:
        """Whether anything was said about what to run."""
        sizes = (self.suite, self.size_factors, self.max_tokens, self.num_logprobs)
        return self.has_own_cases or self.raw_images or any(value is not None for value in sizes)

    def command(self) -> str:
        """The shell command that asks for the same, less what only Python can pass."""
        words, defaults = ["vllm-parity", "check", self.model], Options("")
        for item in fields(self)[1:]:
            value, flag = getattr(self, item.name), "--" + _FLAGS.get(item.name, item.name.replace("_", "-"))
            if value == getattr(defaults, item.name) or item.name == "explain":
                continue
            if value is True:
                words.append(flag)
                continue
            values = value if isinstance(value, tuple) else [value]
            if item.name == "size_factors":
                values = [",".join(f"{factor:g}" for factor in value)]
            elif isinstance(value, Mapping):
                values = [f"{key}={json.dumps(entry, default=repr)}" for key, entry in value.items()]
            words += [
                w
                for entry in values
                if isinstance(entry, str | Path | float | int)
                for w in (flag, str(entry))
            ]
        return shlex.join(words)


def parse_dtype(dtype: Any) -> str:
    if found := DTYPES.get(str(dtype).removeprefix("torch.")):
        return found
    raise InputError(f"{dtype!r} is not a dtype. Choose auto, float32, float16 or bfloat16.")


def parse_factors(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(",") if part.strip())
    except ValueError:
        raise InputError(f"{text!r} is not a list of size factors. Write it as 0.25,0.5,1.") from None


def parse_arguments(pairs: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE pairs, where a value is JSON or else plain text."""
    found: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        if not equals or not key:
            raise InputError(f"{pair!r} is not an argument. Write it as KEY=VALUE.")
        try:
            found[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            found[key] = text
    return found


def overridden(options: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Engine and processor arguments are merged key by key."""
    merged = {**options, **by}
    for name in ("engine_args", "processor_args"):
        merged[name] = {**(options.get(name) or {}), **by.get(name, {})}
    return merged
