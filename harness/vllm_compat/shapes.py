"""The shapes of prompts and outputs in tests written for vLLM's harness, with no need of vLLM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from PIL import Image

# For each prompt, one item or a list of them.
PromptImageInput = list[Image.Image] | list[list[Image.Image]]
PromptAudioInput = list[tuple[np.ndarray, int]] | list[list[tuple[np.ndarray, int]]]
PromptVideoInput = list[np.ndarray] | list[list[np.ndarray]]


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: Any
    decoder_prompt: Any
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None

    def __float__(self) -> float:
        return self.logprob


SampleLogprobs = list[dict[int, Logprob]]


class Output(NamedTuple):
    token_ids: list[int]
    text: str
    logprobs: Any


class OutputWithPrompt(NamedTuple):
    token_ids: list[int]
    text: str
    logprobs: Any
    prompt_logprobs: Any
