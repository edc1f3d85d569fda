"""What every engine offers. Callers ask an engine what it can do, and never what kind it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.capture import Capture
from harness.core.errors import EngineError
from harness.core.evidence import Noise
from harness.core.job import Job
from harness.core.request import Request
from harness.core.responses import Response
from harness.core.result import Coverage, Setup
from harness.core.trace import Target, Trace
from harness.families import Family
from harness.runtime.pool import Footprint

Traces = Iterator[tuple[Job, Trace]]
"""Each job with its trace, in the order in which they finish."""


class Capability(Enum):
    GENERATE = auto()
    """It runs any request. An engine without this can only replay the jobs of its preset."""
    LOAD = auto()
    """It loads the checkpoint on this machine, in the dtype that it is told."""
    SCORE = auto()
    """It gives its top k along tokens that it did not choose."""
    EXACT_SCORES = auto()
    """It also gives the logprob of any token that is asked for, so as a reference it need not generate."""
    PROMPT_LOGPROBS = auto()
    """It runs a request that has `prompt_positions`."""
    CONSTRAINTS = auto()
    """It applies what only vLLM has, such as structured outputs and bad words."""
    SERVES = auto()
    """It has its models already, and a request picks one by name."""
    REPEATABLE = auto()
    """What it computes for a request depends on no batch and no cache."""
    NOISE = auto()
    """It can measure rounding noise: it runs in any dtype, and can perturb its float32 arithmetic."""
    PIXELS = auto()
    """It shows the image and audio tensors that reach the model."""
    ACTIVATIONS = auto()
    """It shows what each layer computes."""
    BLOCKS = auto()
    """It writes the stream between its blocks, for an engine with `NOISE` to follow."""
    ENGINE_ARGS = auto()
    """It takes vLLM's engine arguments."""
    APPLY_MODEL = auto()
    """It lets a test call a function on its model."""
    POOL = auto()
    """It runs a request that has `pooling`."""
    ADAPTERS = auto()
    """It runs each request with the adapter that the request selects."""
    TRAFFIC = auto()
    """It takes requests as they arrive, and draws the `n` samples of one by itself."""
    RESPONDS = auto()
    """It shows what a client of its OpenAI routes receives."""


@dataclass(frozen=True)
class Preset:
    """What is already settled about an engine that has run, or is running. A plan adopts it."""

    model: str = ""
    revision: str | None = None
    dtype: str = ""
    processor_args: dict[str, Any] | None = None
    jobs: Sequence[Job] = ()
    noise: Noise | None = None
    patched: bool = False
    """A test has changed its model, so a fresh start would be another engine."""
    logprobs_mode: str = ""
    engine_args: dict[str, Any] = field(default_factory=dict)
    adapters: Sequence[str] = ()


@dataclass(frozen=True)
class Side:
    """An engine with all that it is told when it starts."""

    engine: Engine
    family: Family
    dtype: str
    """`auto` only until an engine that chooses for itself has been asked."""
    engine_args: dict[str, Any] = field(default_factory=dict)
    processor_args: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    weights: bool = True
    cached: bool = False
    """Its results may come from the reference cache."""
    timeout: float = 900.0
    served_name: str = ""
    """Which of a server's models it is, if the user said."""
    task: str = "auto"
    """What it is started for: see `core.tasks.engine_task`. A runner leaves it at `auto`."""
    streamed: bool = False
    """It reads each layer from the checkpoint's files when that runs, and holds no other."""
    without_plugin: str = ""
    """One of vLLM's plugins, which is turned off to see whether it causes a difference."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.family.checkpoint

    def adapter_for(self, request: Request) -> Checkpoint | None:
        adapters = self.checkpoint.adapters
        return adapters[request.adapter] if adapters and request.adapter is not None else None

    def can(self, capability: Capability) -> bool:
        return capability in self.engine.capabilities


class Engine(ABC):
    """An engine that has not been started."""

    capabilities: Set[Capability] = frozenset()

    def __init__(self, where: str | None = None) -> None:
        self.where = where
        """What follows the @ in its name."""

    @property
    def preset(self) -> Preset:
        return Preset()

    @property
    def context(self) -> int | None:
        """The most tokens that a request may have, if that was settled when someone else started it."""
        return None

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        """The side as this engine will run it. Raises InputError for what it cannot run."""
        return side

    def refuse_unsupported(self, side: Side) -> None:  # noqa: B027
        """Raises InputError if it cannot run such a model at all. It may import, but loads no model."""

    @abstractmethod
    def start(self, side: Side) -> AbstractContextManager[Session]: ...


class Session(ABC):
    """An engine in use. A failure of the whole engine is an EngineError, and one on an input is a trace."""

    patched = False
    """It holds a user's change, so it can be neither started again nor shared."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.incidents: list[str] = []
        """Crashes that it was started again after. A run that had one never passes."""
        self.notes: list[str] = []

    def prepare(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Learn what is to come, and begin to load if that need not be waited for."""

    def look_ahead(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Do the work of scoring these that needs no output. It must change no figure, and never fails."""

    @abstractmethod
    def setup(self) -> Setup: ...

    @abstractmethod
    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        """Run one of `core.job.rounds`. Pixels are kept in `spool`, or not at all."""

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, perturbed: bool = False
    ) -> Traces:
        """Logprobs along given tokens. A trace has none where this engine cannot score them."""
        return ((job, Trace()) for job in jobs)

    def capture(
        self, jobs: Sequence[Job], target: Target | None, spool: Path, perturbed: bool = False
    ) -> Capture:
        """The first job's activations while all of them run, on the target's tokens or else on its own."""
        raise EngineError("This engine shows no activations.")

    def inspect(self, jobs: Sequence[Job], target: Target | None, spool: Path, **how: Any) -> Capture:
        """A capture with a `focus` on one point, or with a `trial` of another side's focus."""
        raise EngineError("This engine cannot look inside a layer.")

    def blocks(self, jobs: Sequence[Job], **how: Any) -> list[dict[str, Any]]:
        """Its part in judging block by block. See `checking.blocks`."""
        raise EngineError("This engine shows no blocks.")

    @contextmanager
    def counting(self) -> Iterator[Coverage]:
        """Gives a record, which has the engine's own counts of the work in this block once that ends."""
        yield Coverage()

    def respond(self, body: dict[str, Any], chunk: int = 0) -> Response:
        """Send an OpenAI request as it is. With `chunk`, stream it, so many tokens at a time."""
        raise EngineError("This engine has no clients.")

    def render(self, body: dict[str, Any]) -> list[int]:
        """The ids that its chat template makes of a request's messages. Empty if it gives none."""
        return []

    def apply_model(self, function: Callable[[Any], Any]) -> list[Any]:
        raise EngineError("This engine does not hand out its model.")

    def changed_input(self) -> str | None:
        """A file that it has read and that has changed since, so that its results cannot be trusted."""
        return None

    def grown_arguments(self) -> dict[str, Any]:
        """The engine arguments that we raised to fit its cases, and would not raise for smaller ones."""
        return {}

    @property
    def footprint(self) -> Footprint:
        return {}
