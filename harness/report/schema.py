"""A stored result as a reader accepts it: `harness.result` with all but the first release's core optional.

Unknown keys are ignored, and names that a later release may add to (parts, sources) are plain strings.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from harness.result import Stage, Verdict


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


Number = Annotated[float | None, AfterValidator(_finite)]
"""None stands for NaN and the infinities, as it does in the file."""
Count = Annotated[int, Field(ge=0, lt=2**53)]
TopRows = list[list[tuple[int, Number]]]


class Finding(BaseModel):
    stage: Stage | None = None
    message: str = ""
    case: int | None = None
    position: int | None = None
    size: Number = None
    allowance: Number = None
    causes: list[str] = []


class StageSummary(BaseModel):
    status: Literal["same", "differs", "not checked"] = "not checked"
    checked: Count = 0
    differing: Count = 0
    detail: str = ""


class Allowance(BaseModel):
    mean: Number = None
    worst: Number = None
    source: str = ""
    reason: str = ""
    noise: Number = None


class Figures(BaseModel):
    positions: Count = 0
    over: Count = 0
    mean: Number = None
    p99: Number = None
    worst: Number = None
    top1_agreement: Number = None
    kl: Number = None
    detectable: Number = None


class Setup(BaseModel):
    engine: str = ""
    version: str = ""
    dtype: str = ""
    device: str = ""
    model: str = ""
    checkpoint: str = ""
    packages: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    recorded: bool = False


class Location(BaseModel):
    part: str = ""
    layer: int | None = None
    block: str | None = None


class Point(BaseModel):
    label: str = ""
    location: Location | None = None
    error: Number = None
    threshold: Number = None
    reference_module: str = ""
    candidate_module: str = ""


class Explanation(BaseModel):
    summary: str = ""
    case: int | None = None
    points: list[Point] = []
    first: int | None = None
    evidence: list[str] = []
    reproduce: str = ""
    bug_report: str = ""


class Case(BaseModel):
    verdict: Verdict
    name: str = ""
    stage: Stage | None = None
    prompt: str = ""
    images: list[str] = []
    size_factor: Number = None
    thumbnails: list[str] = []
    pixel_views: dict[str, str] = {}
    reference_text: str | None = None
    candidate_text: str | None = None
    mean_error: Number = None
    worst_error: Number = None
    error: str | None = None
    note: str | None = None
    token_ids: list[int] = []
    errors: list[Number] = []
    reference_top: TopRows = []
    candidate_top: TopRows = []


class StoredResult(BaseModel):
    format: int
    verdict: Verdict
    stage: Stage | None
    cases: list[Case]
    test: str | None = None
    """The pytest id, in a whole run's file."""
    model: str = ""
    location: Location | None = None
    dtype: str = ""
    family: str = ""
    reference: Setup | None = None
    candidate: Setup | None = None
    stages: dict[str, StageSummary] = {}
    allowance: Allowance | None = None
    figures: Figures | None = None
    findings: list[Finding] = []
    errors: list[str] = []
    notes: list[str] = []
    changes: list[str] = []
    explanation: Explanation | None = None
    command: str = ""
    seconds: Number = None
    tokens: dict[str, str] = {}
    pictures: dict[str, str] = {}
