"""Each option, declared once as a field of `Options`.

The command's flag, pytest's `--parity-` option, the keyword of `harness.check`, the refusals and the
reference page all come from that field.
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
from harness.core.options import uses
from harness.core.options.flags import Flag, option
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
_LIST: dict[str, Any] = {"repeatable": True}
_PAIRS: dict[str, Any] = {"metavar": "KEY=VALUE", "repeatable": True, "parse": parse_arguments}
_SURVEY_NOT_RECORD: dict[str, Any] = {"survey": True, "record": False}
_GATE: dict[str, Any] = {"kind": float, "record": False}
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
    reference: Any = option(
        "hf", uses.SIDES, "The side that is taken as given. Default: hf.", "ENGINE", **_SURVEY_NOT_RECORD
    )
    candidate: Any = option(
        None, uses.CANDIDATE, "The side under test. Default: vllm.", "ENGINE", **_SURVEY_NOT_RECORD
    )
    """None is the installed vLLM, or the last one that runs the model if that has dropped it."""
    candidate_model: str | None = option(
        None, uses.CANDIDATE, "Another checkpoint for the candidate.", "MODEL", record=False
    )
    revision: str | None = option(
        None,
        uses.SIDES,
        "MODEL's branch, tag or commit on the Hub. The candidate has it too, unless it has its own.",
        "REV",
    )
    adapters: Sequence[str | Path] = option(
        (),
        uses.ADAPTERS,
        "A PEFT adapter's folder or Hub name. MODEL may be one too.",
        "PATH",
        "adapter",
        **_LIST,
    )
    dtype: str = option(
        "auto",
        uses.SIDES,
        "auto, float32, float16 or bfloat16. auto is float32 on a CPU and the checkpoint's own on a GPU.",
        "DTYPE",
        survey=True,
    )
    task: str = option(
        "auto", uses.TASK, f"One of {', '.join(TASKS)}. auto is told from the checkpoint.", "TASK"
    )
    suite: str | None = option(None, uses.CASES, "quick (default), edge or full.", "NAME")
    prompts: Sequence[str] = option(
        (), uses.CASES, "A prompt of your own, in place of the suite.", "TEXT", "prompt", **_LIST
    )
    images: Sequence[Any] = option((), uses.MEDIA, "An image of your own.", "FILE", "image", **_LIST)
    audio: Sequence[Any] = option(
        (), uses.MEDIA, "A recording of speech, for a model that takes audio.", "FILE", **_LIST
    )
    videos: Sequence[Any] = option((), uses.MEDIA, "A video of your own.", "FILE", "video", **_LIST)
    cases: str | Path | None = option(
        None, uses.CASES, "Cases as JSON Lines, JSON, CSV or plain text.", "FILE"
    )
    rollouts: str | Path | None = option(
        None,
        uses.ROLLOUTS,
        "Check this file's token ids and logprobs, in place of a running vLLM.",
        "FILE",
        record=False,
    )
    only: Sequence[str] = option((), uses.SELECTION, "Run only the case of this name.", "NAME", **_LIST)
    size_factors: Sequence[float] | None = option(
        None,
        uses.MEDIA,
        "Scale each image and video by each of these, as in 0.25,0.5,1.",
        "LIST",
        parse=parse_factors,
    )
    frame_counts: Sequence[int] | None = option(
        None,
        uses.MEDIA,
        "Give both sides the same frames of each video, as many as in 1,4,16.",
        "LIST",
        parse=parse_counts,
    )
    max_tokens: int | None = option(
        None, uses.OUTPUT, "The most tokens to generate for a case.", "N", kind=int
    )
    num_logprobs: int | None = option(
        None, uses.OUTPUT, "How many of the best tokens to compare at a position. Default: 5.", "K", kind=int
    )
    raw_prompts: bool = option(False, uses.CASES, "Give each prompt as it is, with no chat template.")
    chat_template: str | Path | None = option(
        None, uses.CHAT, "A Jinja chat template for both sides.", "FILE"
    )
    template_args: Mapping[str, Any] = option(
        None, uses.CHAT, "An argument to both sides' chat templates.", name="template-arg", **_PAIRS
    )
    temperature: float | None = option(
        None,
        uses.SAMPLING,
        "Have the candidate sample at this temperature.",
        "T",
        kind=float,
        bounds=(0, 100),
    )
    top_p: float | None = option(
        None,
        uses.SAMPLING,
        "Sample from the best tokens that hold this share.",
        "P",
        kind=float,
        bounds=(1e-9, 1),
    )
    top_k: int | None = option(
        None, uses.SAMPLING, "Sample from this many best tokens.", "K", kind=int, bounds=(-1, 2**31 - 1)
    )
    seed: int | None = option(
        None,
        uses.OUTPUT,
        "Sample with this seed, plus each case's number from 0.",
        "N",
        kind=int,
        bounds=(0, 2**62),
    )
    raw_images: bool = option(
        False, uses.PROCESSING, "Hand each side the image as opened, with its alpha and EXIF."
    )
    inputs_only: bool = option(
        False, uses.INPUTS_ONLY, "Compare only prompts and pixels, with no weights loaded.", record=False
    )
    engine_args: Mapping[str, Any] = option(
        None,
        uses.SIDES,
        "An argument to vLLM. VALUE is JSON or plain text. Rollouts take only logprobs_mode.",
        name="engine-arg",
        survey=True,
        **_PAIRS,
    )
    processor_args: Mapping[str, Any] = option(
        None, uses.PROCESSING, "An argument to both sides' processors.", name="processor-arg", **_PAIRS
    )
    tolerance: float | None = option(
        None,
        uses.VERDICT,
        "The most that a logprob may differ, in place of the measured allowance.",
        "NATS",
        kind=float,
        record=False,
    )
    max_kl: float | None = option(
        None, uses.GATE, "A gate for a candidate that is meant to differ: the most KL, in nats.", "X", **_GATE
    )
    min_top1: float | None = option(
        None,
        uses.GATE,
        "A gate: the least share of positions with the same best token.",
        "X",
        bounds=(1e-9, 1),
        **_GATE,
    )
    max_perplexity_ratio: float | None = option(
        None,
        uses.GATE,
        "A gate: the most perplexity, as a multiple of the reference's.",
        "X",
        bounds=(1, 1e6),
        **_GATE,
    )
    trust_remote_code: bool = option(False, uses.SIDES, "Run the Python code that the checkpoint brings.")
    explain: bool = option(
        False, uses.VERDICT, "On a difference, find the first module that differs.", record=False
    )
    no_cache: bool = option(False, uses.RUNNING, "Neither read nor keep the reference's results.")
    timeout: float = option(
        900.0,
        uses.RUNNING,
        "How long an engine may go without progress. Default: 900.",
        "SECONDS",
        kind=float,
        survey=True,
    )
    sanitizer: Callable[[str], str] | None = field(default=None, metadata={"use": uses.SANITIZER})
    """Only Python can pass it. It is applied to both sides' text before that is compared."""
    keep_warm: bool = option(
        False, uses.RUNNING, "Leave the imported engines waiting for the next command.", survey=True
    )
    watch: bool = option(
        False,
        uses.RUNNING,
        "Check again whenever the checkpoint, the cases or the model's source change.",
        record=False,
    )
    known: str | Path | None = option(
        None,
        uses.KNOWN,
        "An earlier --json, or `default`. The differences that it lists are shown, and do not fail.",
        "FILE",
        record=False,
        survey=True,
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
USES: dict[str, uses.Use] = {item.name: item.metadata["use"] for item in fields(Options) if item.metadata}
"""By the name of the field. It has those too that only Python can pass."""
