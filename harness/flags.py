"""The options of a check, declared once for the command and for the pytest plugin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Flag(NamedTuple):
    name: str
    field: str
    """Its name in `Options`."""
    metavar: str | None
    """None for a switch."""
    help: str
    kind: type = str
    repeatable: bool = False
    recordable: bool = True
    """`record` takes it too."""


FLAGS = (
    Flag(
        "reference", "reference", "ENGINE", "The side that is taken as given. Default: hf.", recordable=False
    ),
    Flag("candidate", "candidate", "ENGINE", "The side under test. Default: vllm.", recordable=False),
    Flag(
        "candidate-model",
        "candidate_model",
        "MODEL",
        "Another checkpoint for the candidate.",
        recordable=False,
    ),
    Flag(
        "dtype",
        "dtype",
        "DTYPE",
        "auto, float32, float16 or bfloat16. auto is float32 on a CPU and the checkpoint's own on a GPU.",
    ),
    Flag("suite", "suite", "NAME", "quick (default), edge or full."),
    Flag(
        "prompt",
        "prompts",
        "TEXT",
        "A prompt of your own, in place of the suite. Repeatable.",
        repeatable=True,
    ),
    Flag("image", "images", "FILE", "An image of your own. Repeatable.", repeatable=True),
    Flag(
        "audio",
        "audio",
        "FILE",
        "A recording of speech, for a model that takes audio. Repeatable.",
        repeatable=True,
    ),
    Flag("cases", "cases", "FILE", "Cases as JSON Lines, JSON, CSV or plain text."),
    Flag("only", "only", "NAME", "Run only the case of this name. Repeatable.", repeatable=True),
    Flag("size-factors", "size_factors", "LIST", "Scale each image by each of these, as in 0.25,0.5,1."),
    Flag("max-tokens", "max_tokens", "N", "The most tokens to generate for a case.", int),
    Flag(
        "num-logprobs",
        "num_logprobs",
        "K",
        "How many of the best tokens to compare at a position. Default: 5.",
        int,
    ),
    Flag("raw-images", "raw_images", None, "Hand each side the image as opened, with its alpha and EXIF."),
    Flag(
        "inputs-only",
        "inputs_only",
        None,
        "Compare only prompts and pixels, with no weights loaded.",
        recordable=False,
    ),
    Flag(
        "engine-arg",
        "engine_args",
        "KEY=VALUE",
        "An argument to vLLM. VALUE is JSON or plain text. Repeatable.",
        repeatable=True,
    ),
    Flag(
        "processor-arg",
        "processor_args",
        "KEY=VALUE",
        "An argument to both sides' processors. Repeatable.",
        repeatable=True,
    ),
    Flag(
        "tolerance",
        "tolerance",
        "NATS",
        "The most that a logprob may differ, in place of the measured allowance.",
        float,
        recordable=False,
    ),
    Flag("trust-remote-code", "trust_remote_code", None, "Run the Python code that the checkpoint brings."),
    Flag(
        "explain", "explain", None, "On a difference, find the first module that differs.", recordable=False
    ),
    Flag("no-cache", "no_cache", None, "Neither read nor keep the reference's results."),
    Flag("timeout", "timeout", "SECONDS", "How long an engine may go without progress. Default: 900.", float),
)


def given_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of the parsed values, by field, those that the user gave, as `Options` takes them."""
    from harness.run.options import parse_arguments, parse_factors

    parsers: dict[str, Any] = {
        "size_factors": parse_factors,
        "engine_args": parse_arguments,
        "processor_args": parse_arguments,
    }
    given = {flag.field: values.get(flag.field) for flag in FLAGS}
    return {
        field: parsers[field](value) if field in parsers else value
        for field, value in given.items()
        if value is not None and value is not False and value != ()
    }
