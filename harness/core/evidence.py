"""What the engines did in a check. It is all that the judge sees, and it can be stored and judged again."""

from __future__ import annotations

import gzip
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from harness.core.blocks import BlockEvidence
from harness.core.job import Job
from harness.core.responses import ServingEvidence
from harness.core.result import Coverage, Finding, Remark, Setup
from harness.core.serial import Rows, StoredTrace, plain
from harness.core.system.files import write_atomic
from harness.core.trace import Logprobs

COARSEST_FIRST = ("bfloat16", "float16", "float32")


def coarser(*dtypes: str) -> str:
    return min(dtypes, key=COARSEST_FIRST.index)


@dataclass(frozen=True)
class Terms:
    """What the judge must know of the plan and the model."""

    model: str
    method: str = "greedy"
    family: str = ""
    dtype: str = "float32"
    """The candidate's."""
    reference_dtype: str = "float32"
    tolerance: float | None = None
    quantised: bool = False
    """The candidate is."""
    requantised: bool = False
    """It is quantised in a way that the reference is not."""
    has_experts: bool = False
    overrides_tokenizer: bool = False
    """The checkpoint asks for another pipeline than its tokenizer.json has."""
    layers: int = 32
    vocabulary: int | None = None
    placeholder_id: int | None = None
    shows_pixels: bool = True
    """Whether both engines can."""
    probes_media: bool = True
    """Whether the reference must show that it responds to images and audio. A recording did so when made."""
    command: str = ""
    labels: tuple[str, ...] = ()
    """A classifier's."""
    adapters: tuple[str, ...] = ()
    """The names of those that must show their effect."""
    gates: dict[str, float] = field(default_factory=dict)
    other_checkpoint: bool = False
    """The candidate has one of its own."""
    adapts_head: bool = False
    """An adapter has weights for the head."""
    context: int | None = None
    """The candidate's limit, or else its model's."""
    is_under_load: bool = False
    """The cases were made to run every feature of the engine."""

    @property
    def noisy_dtype(self) -> str:
        """The dtype whose rounding limits what can be seen."""
        return coarser(self.dtype, self.reference_dtype)

    @property
    def judges_blocks(self) -> bool:
        """In float32 the logprobs show all that blocks could. Under a gate, they only get a table."""
        return self.dtype != "float32" and not self.gates and self.tolerance is None


@dataclass(frozen=True)
class Pair:
    """Both sides' traces of one case, with logprobs lined up so that each position has the same context."""

    reference: StoredTrace
    candidate: StoredTrace
    tokens: list[int] = field(default_factory=list)
    """The output along which the rows were computed."""
    reference_rows: Rows = field(default_factory=Logprobs)
    candidate_rows: Rows = field(default_factory=Logprobs)
    shared: int = 0
    """At this many positions, both sides' own outputs had the context that the rows have."""
    both_chose: bool = False
    """The reference generated too, where otherwise it only scored."""
    unscored: str | None = None
    """Why a side failed to score the other's tokens."""

    @property
    def ran(self) -> bool:
        return self.reference.ran and self.candidate.ran

    @property
    def refused(self) -> bool:
        """By both sides."""
        return self.reference.refused and self.candidate.refused


@dataclass(frozen=True)
class Observation:
    """One case. What needs its tensors or its family was worked out while those were at hand."""

    job: Job
    pair: Pair
    pixels_compared: bool = False
    pixel_difference: Finding | None = None
    pixel_views: dict[str, str] = field(default_factory=dict)
    """Pictures of that difference, as keys into the evidence's `pictures`."""
    thumbnails: list[str] = field(default_factory=list)
    texts: tuple[str, str] | None = None
    """The reference's and the candidate's after the sanitizers, if both have the same ids."""
    recipe_placeholders: int | None = None
    """How many the model's authors would use, if the prompts differ and that is known."""
    prompts: tuple[str, str] | None = None
    """The reference's and the candidate's as text, if their ids differ."""
    prompt_cause: Remark | None = None

    @property
    def length(self) -> int:
        """The tokens that the reference read. A prompt that is scored is its own output."""
        scored = 0 if self.job.request.scoring.prompt_positions else len(self.pair.tokens)
        return len(self.pair.reference.prompt_ids) + scored


@dataclass(frozen=True)
class CaseNoise:
    mean: float
    worst: float
    positions: int
    drift: float = 1.0
    """How many times more than was measured it may be, between engines that round their ropes apart."""


@dataclass(frozen=True)
class Noise:
    """The error of Transformers in `dtype` against itself in float32, on the tokens that are compared."""

    dtype: str
    cases: dict[int, CaseNoise]
    """By case index. Of cases that are repeats, one stands for all."""
    repeats: bool | None = None
    """Whether it was found again with nothing cached. That is tried only where it is unusually large."""

    @property
    def usable(self) -> bool:
        return bool(self.cases) and all(math.isfinite(c.worst) for c in self.cases.values()) and self.mean > 0

    @property
    def mean(self) -> float:
        positions = sum(case.positions for case in self.cases.values())
        return sum(case.mean * case.positions for case in self.cases.values()) / max(1, positions)

    @property
    def worst(self) -> float:
        return max(case.worst for case in self.cases.values())


@dataclass
class Evidence:
    terms: Terms
    jobs: list[Job]
    """All that were planned, whether or not they ran."""
    reference: Setup | None = None
    candidate: Setup | None = None
    observations: list[Observation] = field(default_factory=list)
    noise: Noise | None = None
    unmeasured: str = "the run ended before the noise was measured"
    """Why there is no noise, if there is none."""
    media_probe: tuple[StoredTrace, StoredTrace] | None = None
    """The reference on one prompt, with two different images or clips. Or a pooling model on two texts."""
    video_probe: list[StoredTrace] | None = None
    """The reference on one prompt with a video, and then with each part of that video changed."""
    adapter_probes: dict[int, tuple[Rows, Rows]] = field(default_factory=dict)
    """By case index, one engine's logprobs along the case's tokens with its adapter, and without."""
    prompts: Evidence | None = None
    """Of a further small plan, which scores the prompts of some cases. Its jobs have their indices."""
    blocks: BlockEvidence | None = None
    serving: ServingEvidence | None = None
    coverage: Coverage | None = None
    """What the candidate counted while it ran the jobs."""
    failure: str | None = None
    """What ended the run early."""
    incidents: list[str] = field(default_factory=list)
    """Crashes that an engine was started again after."""
    notes: list[str] = field(default_factory=list)
    tokens: dict[int, str] = field(default_factory=dict)
    """The text of each token id that a result may show."""
    pictures: dict[str, str] = field(default_factory=dict)
    unlisted_end_tokens: list[int] = field(default_factory=list)
    """Those of the candidate's tokenizer that its generation config does not list."""
    other_weights: bool = False
    """The two sides' checkpoints are known to hold other weights."""

    def save(self, path: Path) -> None:
        """For benchmarks and tests. Unlike a result's, this format may change with any commit."""
        write_atomic(path, gzip.compress(json.dumps(plain(self, exact=True)).encode()))

    @classmethod
    def load(cls, path: Path) -> Evidence:
        return TypeAdapter(cls).validate_python(json.loads(gzip.decompress(path.read_bytes())))


class CutShort(KeyboardInterrupt):
    """Ctrl-C, with what had been gathered."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__()
        self.evidence = evidence
