"""What a check is asked to do.

Each option is declared once, as a field of `Options`. The command's flag, pytest's `--parity-` option and the
keyword of `harness.check` all come from that field. Every pytest run imports this module, so keep it light.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.options.values import (
    check_number,
    parse_arguments,
    parse_counts,
    parse_dtype,
    parse_factors,
    quoted,
)
from harness.core.secrets import hide

TASKS = ("auto", "generate", "embed", "classify", "score", "token-embed", "token-classify")


@dataclass(frozen=True)
class Flag:
    """How an option is given on a command line."""

    help: str
    metavar: str | None = None
    """None for a switch."""
    name: str = ""
    """Without dashes in front. By default it is the field's name."""
    kind: type = str
    repeatable: bool = False
    parse: Callable[[Any], Any] = lambda value: value
    bounds: tuple[float, float] | None = None
    """The least and the most that a number may be. By default it may be anything above 0."""
    recordable: bool = True
    """Whether `vllm-parity record` takes it too."""


def _option(default: Any, *flag: Any, **details: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"flag": Flag(*flag, **details)})


_LIST: dict[str, Any] = {"repeatable": True}
_PAIRS: dict[str, Any] = {"metavar": "KEY=VALUE", "repeatable": True, "parse": parse_arguments}
_CHECK_ONLY: dict[str, Any] = {"recordable": False}
_GATE: dict[str, Any] = {"kind": float, **_CHECK_ONLY}
GATES = ("max_kl", "min_top1", "max_perplexity_ratio")
BLANK_PROMPT = (
    "--prompt is empty, as an unset shell variable leaves it. Give a text, or an --image to go with it, or "
    "leave it out to run the built-in suite."
)


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


@dataclass(frozen=True)
class Options:
    model: str
    reference: Any = _option("hf", "The side that is taken as given. Default: hf.", "ENGINE", **_CHECK_ONLY)
    candidate: Any = _option(None, "The side under test. Default: vllm.", "ENGINE", **_CHECK_ONLY)
    """None is the installed vLLM, or the last one that runs the model if that has dropped it."""
    candidate_model: str | None = _option(
        None, "Another checkpoint for the candidate.", "MODEL", **_CHECK_ONLY
    )
    revision: str | None = _option(
        None,
        "MODEL's branch, tag or commit on the Hub. The candidate has it too, unless it has its own.",
        "REV",
    )
    adapters: Sequence[str | Path] = _option(
        (), "A PEFT adapter's folder or Hub name. MODEL may be one too.", "PATH", "adapter", **_LIST
    )
    dtype: str = _option(
        "auto",
        "auto, float32, float16 or bfloat16. auto is float32 on a CPU and the checkpoint's own on a GPU.",
        "DTYPE",
    )
    task: str = _option("auto", f"One of {', '.join(TASKS)}. auto is told from the checkpoint.", "TASK")
    suite: str | None = _option(None, "quick (default), edge or full.", "NAME")
    prompts: Sequence[str] = _option(
        (), "A prompt of your own, in place of the suite.", "TEXT", "prompt", **_LIST
    )
    images: Sequence[Any] = _option((), "An image of your own.", "FILE", "image", **_LIST)
    audio: Sequence[Any] = _option(
        (), "A recording of speech, for a model that takes audio.", "FILE", **_LIST
    )
    videos: Sequence[Any] = _option((), "A video of your own.", "FILE", "video", **_LIST)
    cases: str | Path | None = _option(None, "Cases as JSON Lines, JSON, CSV or plain text.", "FILE")
    rollouts: str | Path | None = _option(
        None, "Check this file's token ids and logprobs, in place of a running vLLM.", "FILE", **_CHECK_ONLY
    )
    only: Sequence[str] = _option((), "Run only the case of this name.", "NAME", **_LIST)
    size_factors: Sequence[float] | None = _option(
        None, "Scale each image and video by each of these, as in 0.25,0.5,1.", "LIST", parse=parse_factors
    )
    frame_counts: Sequence[int] | None = _option(
        None,
        "Give both sides the same frames of each video, as many as in 1,4,16.",
        "LIST",
        parse=parse_counts,
    )
    max_tokens: int | None = _option(None, "The most tokens to generate for a case.", "N", kind=int)
    num_logprobs: int | None = _option(
        None, "How many of the best tokens to compare at a position. Default: 5.", "K", kind=int
    )
    raw_prompts: bool = _option(False, "Give each prompt as it is, with no chat template.")
    chat_template: str | Path | None = _option(None, "A Jinja chat template for both sides.", "FILE")
    template_args: Mapping[str, Any] = _option(
        None, "An argument to both sides' chat templates.", name="template-arg", **_PAIRS
    )
    temperature: float | None = _option(
        None, "Have the candidate sample at this temperature.", "T", kind=float, bounds=(0, 100)
    )
    top_p: float | None = _option(
        None, "Sample from the best tokens that hold this share.", "P", kind=float, bounds=(1e-9, 1)
    )
    top_k: int | None = _option(
        None, "Sample from this many best tokens.", "K", kind=int, bounds=(-1, 2**31 - 1)
    )
    seed: int | None = _option(
        None, "Sample with this seed, plus each case's number from 0.", "N", kind=int, bounds=(0, 2**62)
    )
    raw_images: bool = _option(False, "Hand each side the image as opened, with its alpha and EXIF.")
    inputs_only: bool = _option(
        False, "Compare only prompts and pixels, with no weights loaded.", **_CHECK_ONLY
    )
    engine_args: Mapping[str, Any] = _option(
        None, "An argument to vLLM. VALUE is JSON or plain text.", name="engine-arg", **_PAIRS
    )
    processor_args: Mapping[str, Any] = _option(
        None, "An argument to both sides' processors.", name="processor-arg", **_PAIRS
    )
    tolerance: float | None = _option(
        None,
        "The most that a logprob may differ, in place of the measured allowance.",
        "NATS",
        kind=float,
        **_CHECK_ONLY,
    )
    max_kl: float | None = _option(
        None, "A gate for a candidate that is meant to differ: the most KL, in nats.", "X", **_GATE
    )
    min_top1: float | None = _option(
        None, "A gate: the least share of positions with the same best token.", "X", bounds=(1e-9, 1), **_GATE
    )
    max_perplexity_ratio: float | None = _option(
        None, "A gate: the most perplexity, as a multiple of the reference's.", "X", bounds=(1, 1e6), **_GATE
    )
    trust_remote_code: bool = _option(False, "Run the Python code that the checkpoint brings.")
    explain: bool = _option(False, "On a difference, find the first module that differs.", **_CHECK_ONLY)
    no_cache: bool = _option(False, "Neither read nor keep the reference's results.")
    timeout: float = _option(
        900.0, "How long an engine may go without progress. Default: 900.", "SECONDS", kind=float
    )
    sanitizer: Callable[[str], str] | None = None
    keep_warm: bool = _option(False, "Leave the imported engines waiting for the next command.")
    watch: bool = _option(
        False, "Check again whenever the checkpoint, the cases or the model's source change.", **_CHECK_ONLY
    )
    known: str | Path | None = _option(
        None,
        "An earlier --json, or `default`. The differences that it lists are shown, and do not fail.",
        "FILE",
        **_CHECK_ONLY,
    )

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
            if name != "prompts" and any(
                map(_is_blank, value if isinstance(value, list | tuple) else [value])
            ):
                raise InputError(
                    f"--{flag.name} is empty, as an unset shell variable leaves it. Give a value."
                )
            if flag.parse is parse_arguments:
                settle({name: dict(value or {})})
            elif flag.repeatable:
                several = isinstance(value, list | tuple)
                settle({name: tuple(value) if several else () if value is None else (value,)})
            elif flag.kind is not str and value is not None:
                check_number(value, flag.kind, f"--{flag.name}", flag.bounds)
        if not all(isinstance(prompt, str) for prompt in self.prompts):
            raise InputError("A prompt is not text. Give conversations in a file, as `cases`.")
        settle(task=str(self.task).replace("_", "-"))
        self._refuse_blank_prompts()
        if self.task not in TASKS:
            raise InputError(f"There is no task {self.task!r}. Choose one of {', '.join(TASKS)}.")
        if self.suite not in (None, "quick", "edge", "full"):
            raise InputError(f"There is no suite {self.suite!r}. Choose quick, edge or full.")
        if (self.keep_warm or self.watch) and sys.platform != "linux":
            raise InputError("--keep-warm and --watch work only on Linux. Leave them out.")
        if self.gates and (self.tolerance is not None or self.inputs_only):
            other = "--inputs-only runs no model" if self.inputs_only else "so does --tolerance"
            raise InputError(f"A gate decides the model stage, and {other}. Leave one of them out.")
        for name, remedy in (("dtype", "--dtype"), ("model", "--candidate-model")):
            if name in self.engine_args:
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
        named = [self.cases, self.rollouts, self.chat_template, self.reference, self.candidate]
        named += [] if self.known == "default" else [self.known]
        return [*named, *self.images, *self.audio, *self.videos]

    def command(self) -> str:
        """The shell command that asks for the same, less what only Python can pass."""
        arguments = {
            name: hide(getattr(self, name)) for name, flag in FLAGS.items() if flag.parse is parse_arguments
        }
        return " ".join(map(quoted, ["vllm-parity", "check", *replace(self, **arguments)._words()]))

    def _words(self) -> list[str]:
        words, defaults = [self.model], Options("")
        for name, flag in FLAGS.items():
            value = getattr(self, name)
            if value == getattr(defaults, name) or name in ("explain", "keep_warm", "watch", "known"):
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


FLAGS: dict[str, Flag] = {
    item.name: replace(
        flag, name=flag.name or item.name.replace("_", "-"), help=flag.help + " Repeatable." * flag.repeatable
    )
    for item in fields(Options)
    if (flag := item.metadata.get("flag"))
}
"""By the name of the field."""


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
    for name in ("engine_args", "processor_args", "template_args"):
        merged[name] = {**(options.get(name) or {}), **by.get(name, {})}
    return merged
