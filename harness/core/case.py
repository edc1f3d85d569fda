"""A case: one request, as a user thinks of it, before any model's prompt form is applied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from PIL import Image

IMAGE_MARK = "<image>"
VIDEO_TAG = "<video>"
VIDEO_MARK = "\ue000video\ue000"
"""Stands for a user's `VIDEO_TAG` in a case that has videos. In other cases the tag is text, such as HTML."""
OWN_ANSWER = "\ue000the candidate's answer\ue000"
"""The text of an assistant's turn that the candidate has yet to write. No user's text has these marks."""
OWN_TOKENS = -1
"""The same in a prompt of token ids: what the candidate writes after the ids before it."""
MORE_THAN_TEXT = {"tool_calls", "reasoning", "reasoning_content"}
"""The fields of a message that a model writes too."""

Schedule = Literal["batch", "alone", "warm", "split", "traffic"]
"""How the candidate runs a case: in a batch; alone on cold caches; alone on the caches that the case
before it left; with a prefill budget too small for its prompt; or as its `Arrival` says."""
ON_A_CACHE = ("warm", "traffic")
"""The schedules in which a case may read what others have cached, so that a trace of it would have gaps."""


@dataclass(frozen=True)
class Arrival:
    """When a case reaches a busy engine. A wave begins on cold caches, and its cases share their limits."""

    wave: str
    step: int = 0
    """In engine steps, from the wave's start or from the last case that `waits`."""
    waits: bool = False
    """Until all cases before it have finished."""
    withdrawn: int = 0
    """A copy comes first, and is aborted after this many steps. Only then does the case itself come."""
    budget: int | None = None
    """The most tokens that a local engine may take in a step."""
    room: int | None = None
    """The tokens of KV cache that a local engine is left with, so that it has to evict and to preempt."""


@dataclass(frozen=True)
class Picture:
    """An image that is decoded only when needed, so that a thousand cases take little memory."""

    name: str
    source: Path | bytes | Callable[[], Image.Image]
    """A file, a file's bytes, or a function that gives the image."""


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    source: Any
    """A file's `Path`, its bytes, or frames in a form that `media.frames` takes."""


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    text: str
    """Holds one `IMAGE_MARK` at the place of each image. Marks take the case's images in order."""
    pieces: tuple[str, ...] = ()
    """If its content has text parts in a row, the text cut between them. In `text` they are a line each."""
    fields: dict[str, Any] = field(default_factory=dict, hash=False)
    """The rest of its message, such as `tool_calls`."""

    @property
    def is_answer(self) -> bool:
        """Whether it is an assistant's plain text, which can be scored."""
        is_more = self.pieces or MORE_THAN_TEXT & self.fields.keys()
        return self.role == "assistant" and self.text != OWN_ANSWER and not is_more


@dataclass(frozen=True)
class Case:
    name: str
    turns: tuple[Turn, ...]
    """A user's turn with no text beside its marks gets the family's default prompt."""
    images: tuple[Picture, ...] = ()
    audio: Path | None = None
    size_factor: float = 1.0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    schedule: Schedule = "batch"
    allowed_ids: tuple[int, ...] = ()
    """Steers the output to these tokens, to reach end tokens and text that a model seldom gives."""
    length: int | None = None
    """Pad the prompt to exactly this many tokens, to land on a window's or a block's edge."""
    raw: bool = False
    """Its one turn is the whole prompt, with no template."""
    prompt_ids: tuple[int, ...] = ()
    """A raw prompt as token ids."""
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    """Further fields of its `Request`, such as `chat` and `sampling`."""
    is_added: bool = False
    """See `Job.is_added`."""
    videos: tuple[Clip, ...] = ()
    """One for each `VIDEO_MARK` in its turns."""
    frame_count: int | None = None
    """Both sides get this many frames of each video. None has each sample a file by itself."""
    arrival: Arrival | None = None
    sample: tuple[int, int] = (0, 1)
    """See `Job.sample`."""
    scores_prompt: bool = False
    """It asks for the logprobs of its prompt's own tokens, and generates nothing."""
