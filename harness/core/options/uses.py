"""What an option can be for. That settles its heading in `--help`, and the kinds of check that take it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

KINDS = ("generate", "pooling", "rollouts")


class Group(Enum):
    """The headings of `--help` and of the reference page, in their order."""

    SIDES = "The model and the engines"
    CASES = "Cases"
    MEDIA = "Images, audio and video"
    GENERATING = "Generating"
    VERDICT = "The verdict"
    RUNNING = "Running"


@dataclass(frozen=True)
class Use:
    group: Group
    kinds: tuple[str, ...] = KINDS
    purpose: str = ""
    """Follows "It" in a refusal. It says enough to show why the other kinds have no use for the option."""


SIDES = Use(Group.SIDES)
CANDIDATE = Use(Group.SIDES, ("generate", "pooling"), "chooses the candidate")
REFERENCE = Use(Group.SIDES, ("generate", "pooling"), "starts the reference as another vLLM")
TASK = Use(Group.SIDES, ("generate", "pooling"), "says what a running candidate is started for")
ADAPTERS = Use(Group.SIDES, ("generate", "rollouts"), "adds an adapter to a model that generates")
ROLLOUTS = Use(Group.SIDES, ("rollouts",), "gives tokens that a model generated")

SELECTION = Use(Group.CASES)
CASES = Use(Group.CASES, ("generate", "pooling"), "chooses the text that a running candidate is given")
ROWS = Use(Group.CASES)
ORDER = Use(Group.CASES, ("generate",), "keeps the caches of a candidate that generates")
CHAT = Use(Group.CASES, ("generate",), "turns a conversation into a prompt for the candidate to answer")

MEDIA = Use(
    Group.MEDIA, ("generate",), "chooses the images, audio or video that a running candidate is given"
)
PROCESSING = Use(Group.MEDIA, ("generate", "rollouts"), "says how images or other media are prepared")

OUTPUT = Use(Group.GENERATING, ("generate",), "tells a running candidate how to generate")
SAMPLING = Use(Group.GENERATING, ("generate", "rollouts"), "says how tokens are drawn")

VERDICT = Use(Group.VERDICT)
INPUTS_ONLY = Use(Group.VERDICT, ("generate",), "compares the prompts that two engines would generate from")
GATE = Use(Group.VERDICT, ("generate",), "is a gate on the logprobs that a running candidate generates")
KNOWN = Use(Group.VERDICT, ("generate", "pooling"), "accepts what an earlier check of two engines found")
REPRO = Use(Group.VERDICT, ("generate",), "shrinks the requests that a running candidate generates for")
SANITIZER = Use(Group.VERDICT, ("generate",), "edits the text that a running candidate generates")

RUNNING = Use(Group.RUNNING)
MEMORY = Use(Group.RUNNING, ("generate",), "has the reference of a running candidate read a layer at a time")
