"""What is asked of an engine: a prompt, and one of `Generate`, `Score` and `Pool`."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from harness.core.system.files import digest

MEDIA_FIELDS = ("images", "audio", "videos")
"""The fields of a request that list files. `harness.media` has a medium for each."""
GRAMMARS = ("response_format", "structured_outputs", "tool_choice")
CONSTRAINTS = (*GRAMMARS, "bad_words", "thinking_token_budget", "vllm_xargs")
"""Keys of a request's `sampling` that only vLLM can apply."""
ABOUT_TEXT = ("ignore_eos", "include_stop_str_in_output", "spaces_between_special_tokens")
"""Those that have no say in which token is chosen."""
WHOLE_PROMPT = -1
"""Stands for all positions of a prompt, whose length only the engine knows."""
MOST_LOGITS = 1 << 25
"""In one step of a request for prompt logprobs. vLLM holds about 17 bytes for each, so this is 0.6 GB."""


@dataclass(frozen=True)
class Generate:
    max_tokens: int = 32
    num_prompt_logprobs: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    allowed_ids: list[int] = field(default_factory=list)
    skip_special_tokens: bool = True
    sampling: dict[str, Any] = field(default_factory=dict)
    """What departs from plain greedy decoding, under the names of vLLM's requests."""
    draw: int = 0
    """Tells apart sampled requests that have no seed, since each has an output of its own."""
    logprobs_mode: str = "raw_logprobs"
    """With `processed_logprobs`, the candidate reports logprobs after `sampling` has been applied."""
    kind: Literal["generate"] = "generate"


@dataclass(frozen=True)
class Score:
    """Logprobs along tokens that are given. One of its fields says which."""

    answer: str | None = None
    prompt_positions: list[int] = field(default_factory=list)
    """The prompt's own tokens at these places, which stand as the output in the trace."""
    drawn_by: dict[str, Any] | None = None
    """The sampling of a rollout, whose `prompt_ids` already hold its images' placeholders."""
    kind: Literal["score"] = "score"

    def places(self, length: int) -> list[int]:
        """In a prompt of this many tokens."""
        return [*range(1, length)] if self.prompt_positions == [WHOLE_PROMPT] else self.prompt_positions


@dataclass(frozen=True)
class Pool:
    task: str
    document: str | None = None
    """For the task `score`, where the prompt is the query."""
    prefix: str | None = None
    """One of the checkpoint's named prompts, to put first."""
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    pooling_type: str | None = None
    normalises: bool | None = None
    """With `pooling_type`, how the reference pools where the checkpoint does not say."""
    default_prompt: str | None = None
    by_cosine: bool | None = None
    probabilities: str | None = None
    """The activation that makes its output probabilities, if one does."""
    kind: Literal["pool"] = "pool"

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


_ONE_TOKEN = Generate(max_tokens=1)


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
    videos: list[str] = field(default_factory=list)
    """Named after their content: files that each engine decodes and samples, or frames that both get."""
    video_sampling: dict[str, Any] = field(default_factory=dict)
    """What vLLM's video loader was told, for a side that has no rule of its own for picking frames."""
    length: int | None = None
    """Repeat the prompt's own tokens in its middle until it has this many. See `pad_prompt`."""
    chat: dict[str, Any] = field(default_factory=dict)
    """What goes to the chat template beside the messages, under the names of vLLM's chat request."""
    add_special_tokens: bool | None = None
    """None leaves it to each engine."""
    processor_args: dict[str, Any] = field(default_factory=dict)
    """For this request alone, on top of the side's."""
    adapter: int | None = 0
    """Which of a side's adapters it runs with, if the side has any. None is the base model alone."""
    adapter_files: dict[str, str] | None = None
    """That adapter's `folder` and `identity` on one side. It is filled in on the way to a worker."""
    num_logprobs: int = 5
    ask: Generate | Score | Pool = field(default_factory=Generate)

    @classmethod
    def of(cls, **given: Any) -> Request:
        """From its own fields beside those of `Generate` or `Score`, as rows and vLLM's calls have them."""
        scoring, generating = (
            {item.name: given.pop(item.name) for item in fields(kind) if item.name in given}
            for kind in (Score, Generate)
        )
        return cls(**given, ask=Generate(**generating) if Score(**scoring) == Score() else Score(**scoring))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Request:
        kind = {"generate": Generate, "score": Score, "pool": Pool}[data["ask"]["kind"]]
        return cls(**{**data, "ask": kind(**data["ask"])})

    @property
    def generates(self) -> bool:
        return isinstance(self.ask, Generate)

    @property
    def generation(self) -> Generate:
        """An engine that only scores or pools still runs for one greedy token."""
        return self.ask if isinstance(self.ask, Generate) else _ONE_TOKEN

    @property
    def scoring(self) -> Score:
        return self.ask if isinstance(self.ask, Score) else Score()

    @property
    def pools(self) -> bool:
        return isinstance(self.ask, Pool)

    @property
    def pooling(self) -> Pool:
        assert isinstance(self.ask, Pool)
        return self.ask

    @property
    def max_tokens(self) -> int:
        return self.generation.max_tokens

    @property
    def stop(self) -> list[str]:
        return self.generation.stop

    @property
    def sampling(self) -> dict[str, Any]:
        return self.scoring.drawn_by or self.generation.sampling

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
        return self.has_rule and self.generation.logprobs_mode == "processed_logprobs"

    @property
    def has_grammar(self) -> bool:
        """vLLM applies one before it takes even the raw logprobs."""
        return any(key in self.sampling for key in GRAMMARS)

    @property
    def reports_masked(self) -> bool:
        """Whether vLLM's logprobs are minus infinity for tokens that it may not choose."""
        return self.reports_processed or self.has_grammar

    @property
    def scores_prompt(self) -> bool:
        """Whether vLLM is asked for prompt logprobs, which is also how it scores an answer."""
        return not self.generates or self.generation.num_prompt_logprobs is not None

    @property
    def files(self) -> list[str]:
        """Its images and clips."""
        return [path for name in MEDIA_FIELDS for path in getattr(self, name)]

    def generating(self, **changes: Any) -> Request:
        """The same request with these fields of its `Generate` changed, if it has one."""
        return replace(self, ask=replace(self.generation, **changes)) if self.generates else self

    def for_one_token(self) -> Request:
        """The same prompt, to be run for its own sake."""
        return replace(self, ask=_ONE_TOKEN)

    def with_files(self, change: Callable[[str], str]) -> Request:
        """The same request, with each file's path put through `change`."""
        changed: dict[str, Any] = {name: list(map(change, getattr(self, name))) for name in MEDIA_FIELDS}
        return replace(self, **changed)

    def key(self) -> str:
        """Equal for requests that ask the same, wherever their files lie. A template prints keys in order."""
        return digest(json.dumps(self.with_files(lambda path: Path(path).name), default=vars).encode())


def pad_prompt(ids: list[int], length: int | None) -> list[int]:
    """Lengthen a prompt by repeating its middle third, which leaves the template's ends whole."""
    if length is None or len(ids) >= length:
        return ids
    start, end = len(ids) // 3, max(2 * len(ids) // 3, len(ids) // 3 + 1)
    missing = length - len(ids)
    return ids[:end] + (ids[start:end] * missing)[:missing] + ids[end:]
