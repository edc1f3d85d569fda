"""A survey's rows. `--json` stores them, and a file of known differences is made of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from harness.core.result import Location, Result, Stage, Verdict

FORMAT = 1

Status = Literal["agrees", "new", "known", "fixed", "left out"]


LOGPROB_CODES = ("logprobs", "not_finite", "vector", "score", "label_score", "pooled_not_finite")
"""The findings of the `model` stage that a mean error measures."""


@dataclass(frozen=True)
class Symptom:
    """All of a row's findings of one kind."""

    stage: Stage | None
    code: str
    size: float | None = None
    """That of the largest."""
    digest: str | None = None
    """Of what the findings that have no size show, such as two texts."""
    cause: str | None = None
    """The name of their known cause, if the evidence shows which it is."""


@dataclass
class Row:
    """The outcome for one model type, or for one variant of its config."""

    model_type: str
    variant: str | None = None
    verdict: Verdict = field(kw_only=True)
    stage: Stage | None = None
    location: Location | None = None
    reason: str | None = None
    """What differs, or why there is no verdict."""
    mean_error: float | None = None
    implementation: str | None = None
    """Whose modelling code vLLM ran: `vllm`, `transformers` or `plugin`."""
    device: Literal["cpu", "gpu"] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    """The `candidate` and the `reference`, each an engine and its version, or in a known file a range."""
    kind: str = ""
    """`text`, `vision`, `pooling` or `other`. A pooling row's variant is its task."""
    architecture: str = ""
    status: Status | None = None
    """How it stands against what is known. `left out` is for a type that cannot be surveyed."""
    cause: str | None = None
    """The name of a known cause."""
    remark: str | None = None
    """What the known file has to say about it."""
    seconds: float = 0.0
    findings: list[Symptom] | None = None
    """Every kind of difference, at every stage. None is for files that were saved without them."""
    dtype: str = ""
    """The candidate's. It is bfloat16 for a type that vLLM cannot run in float32."""
    control: Row | None = None
    """Where vLLM is known to read a tensor that nothing loads: the same check with that tensor supplied."""

    def implies(self, symptom: Symptom) -> bool:
        """For a row with no `findings`: whether its `stage` stands for this one."""
        return symptom.stage == self.stage and (self.stage != "model" or symptom.code in LOGPROB_CODES)

    @property
    def name(self) -> str:
        return f"{self.model_type} ({self.variant})" if self.variant else self.model_type


@dataclass
class Surveyed:
    row: Row
    result: Result | None = None
    """None if no check was run."""
