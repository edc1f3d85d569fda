"""What an engine did with a request, as plain data that crosses processes as JSON."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from harness.core.responses import Response
from harness.core.system.files import store

_TOO_LONG = re.compile(
    r"maximum (context|model) length|max_model_len|max_total_tokens|max_tokens must be at least 1, got 0"
)
"""How vLLM says that a request does not fit its context. The last is for a prompt that fills it exactly."""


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
    outcome: Literal["ran", "refused", "failed", "skipped"] = "ran"
    """It turned the input down, it broke on it, or we did not give it the input. Only `why` is set then."""
    why: str = ""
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
    token_texts: list[str] | None = None
    """For a scored prompt, the text that the engine gives beside each token's logprob."""
    response: Response | None = None
    """From a server. If a parser may have taken it apart, there is no `text`."""

    refusal: InitVar[str | None] = None

    def __post_init__(self, refusal: str | None) -> None:
        if refusal is not None:
            vars(self).update(outcome="refused", why=refusal)

    @classmethod
    def failed(cls, why: str) -> Trace:
        return cls(outcome="failed", why=why)

    @property
    def ran(self) -> bool:
        return self.outcome == "ran"

    @property
    def refused(self) -> bool:
        return self.outcome == "refused"

    @property
    def is_too_long(self) -> bool:
        """Whether it was refused for its length."""
        return self.refused and bool(_TOO_LONG.search(self.why))

    def to_json(self) -> dict[str, Any]:
        data = {item.name: getattr(self, item.name) for item in fields(self)}
        for name in ("logprobs", "prompt_logprobs", "processed_logprobs"):
            if data[name] is not None:
                data[name] = [list(row.items()) for row in data[name].rows()]
        data["response"] = self.response and asdict(self.response)
        return {**data, "pooled": self.pooled and self.pooled.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Trace:
        data = dict(data)
        for name in ("logprobs", "prompt_logprobs", "processed_logprobs"):
            if data.get(name) is not None:
                data[name] = Logprobs.from_rows([dict(row) for row in data[name]])
        data["pooled"] = Pooled.from_json(data["pooled"]) if data.get("pooled") else None
        data["response"] = Response.from_json(data["response"]) if data.get("response") else None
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


def around_difference(*sides: Any) -> list[tuple[Any, Any, Any]]:
    """Each of two texts or lists, cut into what comes before they differ, that part, and what follows."""
    start = common_length(*sides)
    end = common_length(*(side[start:][::-1] for side in sides))
    return [(side[:start], side[start : len(side) - end], side[len(side) - end :]) for side in sides]


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    both = zip(one, other, strict=False)
    return next((index for index, (a, b) in enumerate(both) if a != b), min(len(one), len(other)))
