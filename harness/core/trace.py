"""What is asked of an engine and what it did, as plain data that crosses processes as JSON."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from harness.core.files import digest, store

MEDIA_FIELDS = ("images", "audio", "videos")
"""The fields of a request that list files. `harness.media` has a medium for each."""
GRAMMARS = ("response_format", "structured_outputs", "tool_choice")
CONSTRAINTS = (*GRAMMARS, "bad_words", "thinking_token_budget", "vllm_xargs")
"""Keys of a request's `sampling` that only vLLM can apply."""
ABOUT_TEXT = ("ignore_eos", "include_stop_str_in_output", "spaces_between_special_tokens")
"""Those that have no say in which token is chosen."""
_TOO_LONG = re.compile(
    r"maximum (context|model) length|max_model_len|max_total_tokens|max_tokens must be at least 1, got 0"
)
"""How vLLM says that a request does not fit its context. The last is for a prompt that fills it exactly."""
MOST_LOGITS = 1 << 25
"""In one step of a request for prompt logprobs. vLLM holds about 17 bytes for each, so this is 0.6 GB."""


@dataclass(frozen=True)
class Request:
    """A case in one model's prompt form. Exactly one of `messages`, `prompt` and `prompt_ids` is set."""

    messages: list[dict[str, Any]] | None = None
    """For the engine's own chat template. Content is a list of `text` and `image` parts."""
    prompt: str | None = None
    """Given to the engine as it is. For an encoder-decoder model, this is the encoder's prompt."""
    prompt_ids: list[int] | None = None
    decoder_prompt: str | list[int] | None = None
    images: list[str] = field(default_factory=list)
    """Files named after their content."""
    audio: list[str] = field(default_factory=list)
    """WAV files of one channel, named after their content."""
    max_tokens: int = 32
    num_logprobs: int = 5
    num_prompt_logprobs: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    allowed_ids: list[int] = field(default_factory=list)
    answer: str | None = None
    """The case's own answer, which is scored in place of generating one."""
    length: int | None = None
    """Repeat the prompt's own tokens in its middle until it has this many. See `pad_prompt`."""
    skip_special_tokens: bool = True
    prompt_positions: list[int] = field(default_factory=list)
    """The prompt's own tokens at these places are scored, and stand as the output in the trace."""
    chat: dict[str, Any] = field(default_factory=dict)
    """What goes to the chat template beside the messages, under the names of vLLM's chat request."""
    add_special_tokens: bool | None = None
    """None leaves it to each engine."""
    processor_args: dict[str, Any] = field(default_factory=dict)
    """For this request alone, on top of the side's."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """What departs from plain greedy decoding, under the names of vLLM's requests."""
    draw: int = 0
    """Tells apart sampled requests that have no seed, since each has an output of its own."""
    logprobs_mode: str = "raw_logprobs"
    """With `processed_logprobs`, the candidate reports logprobs after `sampling` has been applied."""
    is_rollout: bool = False
    """Its `prompt_ids` already hold its images' placeholders, and only stored logprobs are compared."""
    videos: list[str] = field(default_factory=list)
    """Named after their content: files that each engine decodes and samples, or frames that both get."""
    video_sampling: dict[str, Any] = field(default_factory=dict)
    """What vLLM's video loader was told, for a side that has no rule of its own for picking frames."""
    pooling: dict[str, Any] = field(default_factory=dict)
    """For a pooling model: its `task`, and its settings under the names of vLLM's requests. `prefix` is a
    prompt to put first. `checking.pooling` adds what the reference and the judge must know of the model."""
    document: str | None = None
    """For the task `score`, where `prompt` is the query."""
    adapter: int | None = 0
    """Which of a side's adapters it runs with, if the side has any. None is the base model alone."""
    adapter_files: dict[str, str] | None = None
    """That adapter's `folder` and `identity` on one side. It is filled in on the way to a worker."""

    @property
    def samples(self) -> bool:
        return self.sampling.get("temperature", 0) > 0

    @property
    def has_rule(self) -> bool:
        """Whether the token that is chosen may be another than the best."""
        return any(key not in ABOUT_TEXT for key in self.sampling)

    @property
    def constraints(self) -> list[str]:
        return [key for key in CONSTRAINTS if key in self.sampling]

    @property
    def reports_processed(self) -> bool:
        return self.has_rule and self.logprobs_mode == "processed_logprobs"

    @property
    def has_grammar(self) -> bool:
        """vLLM applies one before it takes even the raw logprobs."""
        return any(key in self.sampling for key in GRAMMARS)

    @property
    def reports_masked(self) -> bool:
        """Whether vLLM's logprobs are minus infinity for tokens that it may not choose."""
        return self.reports_processed or self.has_grammar

    def for_one_token(self) -> Request:
        """The same prompt, to be run for its own sake."""
        return replace(self, max_tokens=1, answer=None, prompt_positions=[], sampling={})

    @property
    def generates(self) -> bool:
        return self.answer is None and not (self.prompt_positions or self.pooling)

    @property
    def scores_prompt(self) -> bool:
        """Whether vLLM is asked for prompt logprobs, which is also how it scores an answer."""
        return not self.generates or self.num_prompt_logprobs is not None

    @property
    def files(self) -> list[str]:
        """Its images and clips."""
        return [path for name in MEDIA_FIELDS for path in getattr(self, name)]

    @property
    def has_image_or_audio(self) -> bool:
        return bool(self.images or self.audio)

    def with_files(self, change: Callable[[str], str]) -> Request:
        """The same request, with each file's path put through `change`."""
        changed: dict[str, Any] = {name: list(map(change, getattr(self, name))) for name in MEDIA_FIELDS}
        return replace(self, **changed)

    def key(self) -> str:
        """Equal for requests that ask the same, wherever their files lie. A template prints keys in order."""
        named = self.with_files(lambda path: Path(path).name)
        return digest(json.dumps({item.name: getattr(named, item.name) for item in fields(named)}).encode())


def pad_prompt(ids: list[int], length: int | None) -> list[int]:
    """Lengthen a prompt by repeating its middle third, which leaves the template's ends whole."""
    if length is None or len(ids) >= length:
        return ids
    start, end = len(ids) // 3, max(2 * len(ids) // 3, len(ids) // 3 + 1)
    missing = length - len(ids)
    return ids[:end] + (ids[start:end] * missing)[:missing] + ids[end:]


@dataclass(frozen=True, eq=False)
class Logprobs:
    """For each position, some token ids and their logprobs, best first. Short rows are padded with id -1."""

    ids: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int32))
    values: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[int, float]]) -> Logprobs:
        shape = (len(rows), max(map(len, rows), default=0))
        ids, values = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        for position, row in enumerate(rows):
            ranked = sorted(row.items(), key=lambda item: -item[1])
            ids[position, : len(row)] = [token for token, _ in ranked]
            values[position, : len(row)] = [value for _, value in ranked]
        return cls(ids, values)

    def rows(self) -> list[dict[int, float]]:
        return [
            {token: value for token, value in zip(ids, values, strict=True) if token >= 0}
            for ids, values in zip(self.ids.tolist(), self.values.tolist(), strict=True)
        ]

    def without_masked(self) -> Logprobs:
        """Less the tokens that sampling has ruled out, with which vLLM fills a short top k."""
        return self.from_rows([{t: v for t, v in row.items() if v != -np.inf} for row in self.rows()])

    def best(self, count: int, tokens: Sequence[int]) -> Logprobs:
        """Each row's best few, with its entry of `tokens`."""
        rows = (enumerate(row.items()) for row in self.rows())
        both = zip(rows, tokens, strict=False)
        return self.from_rows([{t: v for at, (t, v) in row if at < count or t == own} for row, own in both])

    def __len__(self) -> int:
        return len(self.ids)


class Picked(TypedDict, total=False):
    """What an engine took of one video, as far as that can be seen."""

    indices: list[int]
    """The numbers of a file's frames, from 0."""
    total: int
    fps: float
    """What it takes the file to have. A frame's time is its number over this rate."""
    step: float
    """The seconds between temporal patches, for a model that is told them."""
    told: bool
    """It has no rule of its own, and was given the one that vLLM states."""
    asked: bool
    """A processor argument told it how many to take."""
    overlaps_text: bool
    """Its model gives later text positions that the prompt's videos have had already."""
    may_resample: bool
    """These are all of the frames, and its processor was free to pick among them."""


@dataclass(frozen=True, eq=False)
class Pooled:
    """A pooling model's output in float32: one row, or one for each token."""

    values: np.ndarray
    tokens: int = 0
    """How many the input had, if its ids are not known."""

    @classmethod
    def of(cls, values: Any, tokens: int = 0) -> Pooled:
        return cls(np.atleast_2d(np.asarray(values, np.float32)), tokens)

    def to_json(self) -> dict[str, Any]:
        data = base64.b64encode(self.values.astype("<f4").tobytes()).decode()
        return {"values": data, "shape": self.values.shape, "tokens": self.tokens}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Pooled:
        """Its values may also be lists, as stored evidence has them."""
        values = data["values"]
        if isinstance(values, str):
            values = np.frombuffer(base64.b64decode(values), "<f4").reshape(data["shape"])
        return cls.of(values, data["tokens"])


@dataclass(frozen=True)
class Trace:
    """What one engine did with one request."""

    prompt_ids: list[int] = field(default_factory=list)
    encoder_ids: list[int] | None = None
    pixels: list[str] | None = None
    """`.npy` files of the image or audio tensors that reached the model. None if they cannot be seen."""
    codes: list[list[int]] | None = None
    """For a model that quantises images, each image's codebook indices by rows."""
    output_ids: list[int] = field(default_factory=list)
    logprobs: Logprobs = field(default_factory=Logprobs)
    prompt_logprobs: Logprobs | None = None
    stop: str | None = None
    """Why the output ends: `end token`, `stop string`, `length` or `answer`. A scorer says where it would
    have stopped on these tokens, and `unfinished` if it would have gone on."""
    stop_at: int = 0
    """How many output tokens that leaves."""
    text: str | None = None
    refusal: str | None = None
    """The engine's words, if it turned the input down. Nothing else is set then."""
    failure: str | None = None
    """Why the engine broke on this input. Nothing else is set then."""
    skipped: str | None = None
    """Why we did not give it the input. Nothing else is set then."""
    from_front_end: bool = False
    """Its pixels are those that the processor made, as the ones that reached the model could not be seen."""
    disputed_ids: list[list[int]] | None = None
    """The prompt's text by the engine's tokenizer and by tokenizer.json, if they disagree."""
    disputed_text: list[str] | None = None
    """Likewise the output's ids, decoded."""
    processed_logprobs: Logprobs | None = None
    """A scorer's, for a candidate that reports those. Its `logprobs` are raw, as the noise is."""
    margins: list[float] | None = None
    """A scorer's: by how many nats each token lies outside what the request's sampling allows."""
    ratios: dict[str, list[float]] | None = None
    """A scorer's: for some rival rules of sampling, the log of how much likelier they make each token."""
    views: dict[str, list[float]] | None = None
    """A scorer's: each token's logprob `raw` and `processed`. For a rollout, also `tempered` and `fitted`."""
    fitted_temperature: float | None = None
    """That of the view `fitted`: the one that brings it closest to the rollout's stored logprobs."""
    frames: list[Picked] | None = None
    """An entry for each video."""
    pooled: Pooled | None = None
    about_adapter: bool = False
    """What the engine refused, or broke on, is the request's adapter."""

    @property
    def ran(self) -> bool:
        return self.refusal is None and self.failure is None and self.skipped is None

    @property
    def is_too_long(self) -> bool:
        """Whether it was refused for its length."""
        return bool(_TOO_LONG.search(self.refusal or ""))

    def to_json(self) -> dict[str, Any]:
        data = {item.name: getattr(self, item.name) for item in fields(self)}
        for name in ("logprobs", "prompt_logprobs", "processed_logprobs"):
            if data[name] is not None:
                data[name] = [list(row.items()) for row in data[name].rows()]
        return {**data, "pooled": self.pooled and self.pooled.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Trace:
        data = dict(data)
        for name in ("logprobs", "prompt_logprobs", "processed_logprobs"):
            if data.get(name) is not None:
                data[name] = Logprobs.from_rows([dict(row) for row in data[name]])
        data["pooled"] = Pooled.from_json(data["pooled"]) if data.get("pooled") else None
        return cls(**data)


@dataclass(frozen=True)
class Target:
    """Tokens for an engine to score."""

    output_ids: list[int]
    wanted: list[list[int]]
    """At each position, tokens whose logprobs are wanted beside the scorer's own top k."""
    reported: list[list[tuple[int, float]]] = field(default_factory=list)
    """At each position, the logprobs that the other side gave. They are there only for a sampled output."""

    @classmethod
    def of(cls, trace: Trace) -> Target:
        return cls(trace.output_ids, [sorted(row) for row in trace.logprobs.rows()])


def save_array(folder: str | Path, array: np.ndarray) -> str:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return str(store(Path(folder), buffer.getvalue(), ".npy"))


def load_array(path: str | Path) -> np.ndarray:
    return np.load(path, allow_pickle=False)
