"""What every engine offers, and how users name one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from harness.cases.job import Job
from harness.engines.environments import validate_where
from harness.errors import InputError
from harness.result import Setup
from harness.trace import Target, Trace

Traces = Iterator[tuple[Job, Trace]]
"""Each job with its trace, in the order in which they finish."""


class Engine(ABC):
    kind: Literal["hf", "vllm", "server", "recording"]

    def __init__(self) -> None:
        self.incidents: list[str] = []
        """Crashes that it was started again after. A run that had one never passes."""

    def prepare(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Learn what is to come, and begin to load if that need not be waited for."""

    @abstractmethod
    def setup(self) -> Setup: ...

    @abstractmethod
    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        """Run one of `rounds`. Pixels are kept in `spool`, or not at all."""

    @abstractmethod
    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, shaken: bool = False
    ) -> Traces:
        """Logprobs along given tokens. A trace has none where this engine cannot score them.

        `shaken` asks Transformers to round otherwise, to show its float32 noise.
        """


@dataclass(frozen=True)
class EngineName:
    kind: Literal["hf", "vllm", "server", "recording"]
    where: str | None = None
    """A version or a Python, a URL, or a file."""


def parse_engine(name: str | Path) -> EngineName:
    text = str(name)
    kind, at, where = text.partition("@")
    if isinstance(name, str) and kind in ("hf", "vllm"):
        validate_where(where if at else None)
        return EngineName("hf" if kind == "hf" else "vllm", where or None)
    if text.lower().startswith(("http://", "https://")):
        return EngineName("server", _server_url(text))
    if Path(text).expanduser().is_file():
        return EngineName("recording", str(Path(text).expanduser()))
    raise InputError(
        f"{text!r} is neither an engine nor a file. Give hf, vllm, hf@VERSION, vllm@VERSION, "
        "vllm@path/to/python, a server's URL, or the path of a recording."
    )


def _server_url(text: str) -> str:
    try:
        url = urlsplit(text)
        valid = url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or url.username or url.password or url.query:
        # The URL is not repeated, since it may hold a secret.
        raise InputError("A server's URL must look like http://host:port/v1. Put its key in VLLM_API_KEY.")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/') or '/v1'}"
