"""Each option, declared once as a field.

The command's flag, pytest's `--parity-` option, the keyword of `harness.check`, the refusals and the
reference page all come from that field.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from harness.core.options import uses
from harness.core.options.flags import Flag, option
from harness.core.options.values import (
    parse_arguments,
    parse_counts,
    parse_factors,
)

TASKS = ("auto", "generate", "embed", "classify", "score", "token-embed", "token-classify")
_LIST: dict[str, Any] = {"repeatable": True}
_PAIRS: dict[str, Any] = {"metavar": "KEY=VALUE", "repeatable": True, "parse": parse_arguments}
_SURVEY_NOT_RECORD: dict[str, Any] = {"survey": True, "record": False}
_GATE: dict[str, Any] = {"kind": float, "record": False}


@dataclass(frozen=True)
class Declared:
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
        "The temperature at which the candidate samples.",
        "T",
        kind=float,
        bounds=(0, 100),
    )
    top_p: float | None = option(
        None,
        uses.SAMPLING,
        "It samples from the best tokens that hold this share.",
        "P",
        kind=float,
        bounds=(1e-9, 1),
    )
    top_k: int | None = option(
        None, uses.SAMPLING, "It samples from this many best tokens.", "K", kind=int, bounds=(-1, 2**31 - 1)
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
        "The most that a logprob, or a pooled output, may differ, in place of the measured allowance.",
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
        False,
        uses.VERDICT,
        "On a difference, find the first module that differs.",
        record=False,
        repeated=False,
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
        False,
        uses.RUNNING,
        "Leave the imported engines waiting for the next command.",
        survey=True,
        repeated=False,
    )
    watch: bool = option(
        False,
        uses.RUNNING,
        "Check again whenever the checkpoint, the cases or the model's source change.",
        record=False,
        repeated=False,
    )
    known: str | Path | None = option(
        None,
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
