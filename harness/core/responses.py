"""What a server's client receives, and what a check asked for in order to see that."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

REASONING_MARK = re.compile(r"(?i)<[^<>\s]{0,12}(think|thought|reason)[^<>\s]{0,12}>|\[/?THINK\]")
"""How models' templates spell the start and the end of reasoning."""
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str


@dataclass(frozen=True)
class Spelling:
    """How a logprob's entry writes its token."""

    token: int
    text: str
    data: list[int] | None = None
    """Its `bytes`, where the route gives those."""
    in_prompt: bool = False
    is_first: bool = False


@dataclass(frozen=True)
class Response:
    """One choice of an answer. A stream's chunks are added up as a client adds them."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    token_ids: list[int] = field(default_factory=list)
    usage: list[int] | None = None
    """The tokens of the prompt, of the output, and of both, as the server counts them."""
    sizes: list[int] = field(default_factory=list)
    """The same, as its token ids show them."""
    written: str = ""
    """What the model wrote: the ids as tokenizer.json reads them, with special tokens, up to an end token."""
    prompt_end: str = ""
    """The prompt's last few tokens, read in the same way."""
    chunk: int = 0
    """For a stream, the tokens that were asked for in each chunk."""
    spellings: list[Spelling] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)
    error: str = ""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Response:
        calls, spellings = [Call(**c) for c in data["calls"]], [Spelling(**s) for s in data["spellings"]]
        return cls(**{**data, "calls": calls, "spellings": spellings})


@dataclass(frozen=True)
class Script:
    """An assistant's turn as the chat template writes it, and the parts that a client should get of it."""

    text: str
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    is_parsed: bool = False
    """The server is known to have a reasoning parser, so the reasoning may not stay in the content."""
    is_cut: bool = False
    """The request's budget ends inside its call."""


@dataclass(frozen=True)
class Exchange:
    """One request, whole and then as streams. With a `script`, the model was made to write that."""

    name: str
    responses: list[Response]
    script: Script | None = None


@dataclass(frozen=True)
class Defaults:
    """How the server samples for a request that does not say."""

    expected: dict[str, float]
    """By the checkpoint's generation config."""
    agreeing: int = 0
    """The tokens that it drew just as with those values."""
    differing: list[str] | None = None
    """If it drew others, the fields that are seen to cause that."""


@dataclass
class ServingEvidence:
    exchanges: list[Exchange] = field(default_factory=list)
    defaults: Defaults | None = None
    template: str = ""
    answers_plainly: bool = False
    """By the chat template, an output with no mark of reasoning is an answer."""
    pieces: dict[int, str] = field(default_factory=dict)
    """The text of each token in a `Spelling`, unless it is only a part of a character."""
    unforced: list[str] = field(default_factory=list)
    """The names of the scripts that the model could not be made to write."""
