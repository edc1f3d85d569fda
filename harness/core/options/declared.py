"""Each option, declared once as a field.

The command's flag, pytest's `--parity-` option, the keyword of `harness.check`, the refusals and the
reference page all come from that field.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.core.options import uses
from harness.core.options.values import parse_arguments, parse_counts, parse_factors

TASKS = ("auto", "generate", "embed", "classify", "score", "token-embed", "token-classify")


@dataclass(frozen=True)
class Flag:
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
    repeated: bool = True
    """Whether it goes into the command that repeats a check."""
    record: bool = True
    """Whether `vllm-parity record` takes it too."""
    survey: bool = False
    """Whether `vllm-parity survey` takes it too."""

    @property
    def commands(self) -> list[str]:
        return ["check", *["record"] * self.record, *["survey"] * self.survey]


def option(default: Any, use: uses.Use, *flag: Any, **details: Any) -> Any:
    """A field of `Declared`. What follows `use` is given to its `Flag`."""
    return field(default_factory=lambda: default, metadata={"use": use, "flag": Flag(*flag, **details)})


switch = partial(option, False)
text = partial(option, None)
whole = partial(option, None, kind=int)
number = partial(option, None, kind=float)
several = partial(option, (), repeatable=True)
pairs = partial(option, None, metavar="KEY=VALUE", repeatable=True, parse=parse_arguments)
gate = partial(number, uses.GATE, metavar="X", record=False)


@dataclass(frozen=True)
class Declared:
    model: str
    reference: Any = option(
        "hf", uses.SIDES, "The side that is taken as given. Default: hf.", "ENGINE", record=False, survey=True
    )
    candidate: Any = text(
        uses.CANDIDATE, "The side under test. Default: vllm.", "ENGINE", record=False, survey=True
    )
    """None is the installed vLLM, or the last one that runs the model if that has dropped it."""
    serve: str | Path | None = text(
        uses.CANDIDATE,
        "Start this server as the candidate: the YAML of `vllm serve --config`, or a quoted `vllm serve ...` "
        "line. It names the model.",
        "CONFIG",
        record=False,
    )
    candidate_model: str | None = text(
        uses.CANDIDATE, "Another checkpoint for the candidate.", "MODEL", record=False
    )
    revision: str | None = text(
        uses.SIDES,
        "MODEL's branch, tag or commit on the Hub. The candidate has it too, unless it has its own.",
        "REV",
    )
    adapters: Sequence[str | Path] = several(
        uses.ADAPTERS, "A PEFT adapter's folder or Hub name. MODEL may be one too.", "PATH", "adapter"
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
    suite: str | None = text(uses.CASES, "quick (default), edge, full or load.", "NAME")
    prompts: Sequence[str] = several(
        uses.CASES, "A prompt of your own, in place of the suite.", "TEXT", "prompt"
    )
    images: Sequence[Any] = several(uses.MEDIA, "An image of your own.", "FILE", "image")
    audio: Sequence[Any] = several(uses.MEDIA, "A recording of speech, for a model that takes audio.", "FILE")
    videos: Sequence[Any] = several(uses.MEDIA, "A video of your own.", "FILE", "video")
    cases: str | Path | None = text(uses.CASES, "Cases as JSON Lines, JSON, CSV or plain text.", "FILE")
    rollouts: str | Path | None = text(
        uses.ROLLOUTS,
        "Check this file's token ids and logprobs, in place of a running vLLM.",
        "FILE",
        record=False,
    )
    skip_bad_rows: bool = switch(uses.ROWS, "Leave out the file's rows that cannot run, and count them.")
    sample: int | None = whole(uses.ROWS, "Take this many of the file's rows, drawn at random.", "N")
    in_order: bool = switch(uses.ORDER, "Send the file's rows one after another, with the caches kept.")
    only: Sequence[str] = several(uses.SELECTION, "Run only the case of this name.", "NAME")
    size_factors: Sequence[float] | None = text(
        uses.MEDIA,
        "Scale each image and video by each of these, as in 0.25,0.5,1.",
        "LIST",
        parse=parse_factors,
    )
    frame_counts: Sequence[int] | None = text(
        uses.MEDIA,
        "Give both sides the same frames of each video, as many as in 1,4,16.",
        "LIST",
        parse=parse_counts,
    )
    max_tokens: int | None = whole(uses.OUTPUT, "The most tokens to generate for a case.", "N")
    num_logprobs: int | None = whole(
        uses.OUTPUT, "How many of the best tokens to compare at a position. Default: 5.", "K"
    )
    raw_prompts: bool = switch(uses.CASES, "Give each prompt as it is, with no chat template.")
    chat_template: str | Path | None = text(uses.CHAT, "A Jinja chat template for both sides.", "FILE")
    template_args: Mapping[str, Any] = pairs(
        uses.CHAT, "An argument to both sides' chat templates.", name="template-arg"
    )
    temperature: float | None = number(
        uses.SAMPLING, "The temperature at which the candidate samples.", "T", bounds=(0, 100)
    )
    top_p: float | None = number(
        uses.SAMPLING, "It samples from the best tokens that hold this share.", "P", bounds=(1e-9, 1)
    )
    top_k: int | None = whole(
        uses.SAMPLING, "It samples from this many best tokens.", "K", bounds=(-1, 2**31 - 1)
    )
    seed: int | None = whole(
        uses.OUTPUT, "Sample with this seed, plus each case's number from 0.", "N", bounds=(0, 2**62)
    )
    raw_images: bool = switch(uses.PROCESSING, "Hand each side the image as opened, with its alpha and EXIF.")
    inputs_only: bool = switch(
        uses.INPUTS_ONLY, "Compare only prompts and pixels, with no weights loaded.", record=False
    )
    engine_args: Mapping[str, Any] = pairs(
        uses.SIDES,
        "An argument to vLLM. VALUE is JSON or plain text. Rollouts take only logprobs_mode.",
        name="engine-arg",
        survey=True,
    )
    candidate_args: Mapping[str, Any] = pairs(
        uses.CANDIDATE, "An argument to the candidate's vLLM alone.", name="candidate-arg", record=False
    )
    reference_args: Mapping[str, Any] = pairs(
        uses.REFERENCE, "An argument to the reference's vLLM alone.", name="reference-arg", record=False
    )
    processor_args: Mapping[str, Any] = pairs(
        uses.PROCESSING, "An argument to both sides' processors.", name="processor-arg"
    )
    tolerance: float | None = number(
        uses.VERDICT,
        "The most that a logprob, or a pooled output, may differ, in place of the measured allowance.",
        "NATS",
        record=False,
    )
    max_kl: float | None = gate("A gate for a candidate that is meant to differ: the most KL, in nats.")
    min_top1: float | None = gate(
        "A gate: the least share of positions with the same best token.", bounds=(1e-9, 1)
    )
    max_perplexity_ratio: float | None = gate(
        "A gate: the most perplexity, as a multiple of the reference's.", bounds=(1, 1e6)
    )
    trust_remote_code: bool = switch(uses.SIDES, "Run the Python code that the checkpoint brings.")
    explain: bool = switch(
        uses.VERDICT, "On a difference, find the first module that differs.", record=False, repeated=False
    )
    repro: str | Path | None = text(
        uses.REPRO,
        "On a difference, shrink it and write a script that needs only vLLM and Transformers.",
        "FILE.py",
        record=False,
        repeated=False,
    )
    no_cache: bool = switch(uses.RUNNING, "Neither read nor keep the reference's results.")
    reference_memory: str | int | None = text(
        uses.MEMORY,
        "The most for the reference's weights, as in 200MB or 40GB. Beyond that it is read a layer at a "
        "time. Default: what is free.",
        "SIZE",
    )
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
    keep_warm: bool = switch(
        uses.RUNNING, "Leave the imported engines waiting for the next command.", survey=True, repeated=False
    )
    watch: bool = switch(
        uses.RUNNING,
        "Check again whenever the checkpoint, the cases or the model's source change.",
        record=False,
        repeated=False,
    )
    known: str | Path | None = text(
        uses.KNOWN,
        "An earlier --json, or `default`. The differences that it lists are shown, and do not fail.",
        "FILE",
        repeated=False,
        record=False,
        survey=True,
    )


FLAGS: dict[str, Flag] = {
    item.name: replace(
        flag, name=flag.name or item.name.replace("_", "-"), help=flag.help + " Repeatable." * flag.repeatable
    )
    for item in fields(Declared)
    if (flag := item.metadata.get("flag"))
}
"""By the name of the field."""
USES: dict[str, uses.Use] = {item.name: item.metadata["use"] for item in fields(Declared) if item.metadata}
"""By the name of the field. It has those too that only Python can pass."""
GATES = tuple(name for name, use in USES.items() if use is uses.GATE)
