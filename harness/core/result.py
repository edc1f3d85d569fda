"""The outcome of a check.

These classes are also the stored format: `Result.to_json` writes their fields, and `report.stored` reads them
back. Give a new field a default, so that files without it still open. `make docs` lists each field in
docs/reference.md with its docstring.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from harness.core.reported import Facts
from harness.core.serial import TRANSIENT, Count, Number, Numbers, Rows, plain
from harness.core.trace import Logprobs

FORMAT = 1

Stage = Literal["prompt", "pixels", "model", "sampling", "text", "response"]
STAGES: tuple[Stage, ...] = ("prompt", "pixels", "model", "sampling", "text", "response")
Verdict = Literal["equivalent", "different", "error"]
IN_PROMPT = "prompt_logprobs"
"""The code of a finding among a prompt's own tokens. Its position counts from the prompt's start."""


@dataclass(frozen=True)
class Remark:
    """Something to tell the user, as data. `report.wording` has a sentence for each code."""

    code: str
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Finding:
    """One difference. Programs should read its `code` and figures, since its sentences may be reworded."""

    stage: Stage | None = None
    message: str = ""
    case: int | None = None
    """An index into the result's cases, or None for a finding about the whole run."""
    position: int | None = None
    """Of the token, from 0: in the output, or in the prompt for a finding about that."""
    size: float | None = None
    allowance: float | None = None
    """The most that `size` could have been without a finding."""
    causes: list[str] = field(default_factory=list)
    """What is known about why or when it shows, each a sentence."""
    code: str = ""
    """The kind of difference, such as `logprobs` or `pixel_values`."""
    excerpts: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    """For prompts or texts, by each side's name: what comes before the difference, that, and what follows."""
    prompts: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    """Prompts that differ, as text, in the form of `excerpts`. Two that read alike stand under `both`."""
    known_cause: str | None = None
    """Its name in docs/known-differences.md, if the evidence shows which of those it is."""
    known: bool = False
    """Whether `--known` lists it."""
    facts: dict[str, Any] = field(default_factory=dict, metadata=TRANSIENT, repr=False)
    """What `message` is made from."""
    remarks: list[Remark] = field(default_factory=list, metadata=TRANSIENT, repr=False)
    """What `causes` are made from."""


@dataclass
class StageSummary:
    status: Literal["same", "differs", "not checked"] = "not checked"
    checked: Count = 0
    """How many cases were compared at this stage."""
    differing: Count = 0
    detail: str = ""


@dataclass
class Allowance:
    """How far logprobs may lie apart, in nats."""

    mean: Number = math.nan
    worst: Number = math.nan
    source: str = ""
    """`measured`, `default`, `tolerance` or `gate`."""
    reason: str = ""
    noise: float | None = None
    """The mean error that rounding alone causes, where it was measured."""


@dataclass
class Figures:
    """Absolute differences of logprobs, in nats, over all cases."""

    positions: Count = 0
    over: Count = 0
    """Positions whose error is beyond the worst allowed."""
    mean: Number = math.nan
    p99: Number = math.nan
    worst: Number = math.nan
    top1_agreement: Number = math.nan
    """The share of positions at which both sides have the same best token."""
    kl: Number = math.nan
    """Over the top k tokens."""
    detectable: Number = math.nan
    """The smallest mean error that this run would have reported."""


@dataclass
class Estimate:
    """A figure, and the 95% range of what it would be on more text of the same kind."""

    value: Number = math.nan
    low: Number = math.nan
    high: Number = math.nan


@dataclass
class Closeness:
    """For a candidate that is meant to differ a little, such as a quantised one."""

    positions: Count = 0
    top_k: Count = 0
    kl: Estimate | None = None
    """From the reference to the candidate, over the candidate's `top_k` tokens, with all others as one."""
    top1_agreement: Estimate | None = None
    perplexity_ratio: Estimate | None = None
    """The candidate's over the reference's, on text that neither chose."""
    perplexity_tokens: Count = 0
    perplexity_text: str = ""
    """`answers` or `prompts`."""


@dataclass
class QuantisedRun:
    """The outcome of a second check, in which both sides ran the candidate's quantised checkpoint."""

    verdict: Verdict = "error"
    stage: Stage | None = None
    mean_error: Number = math.nan
    allowed: Number = math.nan
    reason: str = ""
    """Why it has no verdict."""
    command: str = ""


@dataclass
class RolloutFigures:
    """Over all rollouts. A ratio is the reference's probability over the stored one, as in PPO."""

    count: Count = 0
    tokens: Count = 0
    compared_as: str = ""
    """The reference's logprobs: `raw`, `tempered`, or `processed` by top-p and top-k as well."""
    token_ratio: dict[str, Number] = field(default_factory=dict)
    """`min`, `p1`, `p5`, `p50`, `p95`, `p99` and `max`."""
    sequence_ratio: dict[str, Number] = field(default_factory=dict)
    """The same for the product of a rollout's ratios."""
    clip_range: list[Number] = field(default_factory=list)
    tokens_clipped: Number = math.nan
    """The share whose ratio is outside the clip range."""
    sequences_clipped: Number = math.nan
    """The same share of whole rollouts."""
    k3: Number = math.nan
    mult_prob_error: Number = math.nan
    """The mean of exp(|error|)."""
    position_step: Count = 1
    error_by_position: list[Number] = field(default_factory=list)
    """The mean error in each span of `position_step` positions."""


@dataclass
class PooledFigures:
    """For a pooling model. Its other figures are then errors of vectors or scores, and not in nats."""

    task: str = ""
    least_cosine: Number = math.nan
    """Between the two sides' vectors for one input."""
    mean_cosine: Number = math.nan
    labels: Count = 0
    labels_changed: Count = 0
    rankings: Count = 0
    rankings_changed: Count = 0
    """A ranking is of a query's documents, or of a text's three nearest neighbours among the cases."""


@dataclass
class Setup:
    """One side of a comparison."""

    engine: str = ""
    """`transformers`, `vllm` or `vllm server`."""
    version: str = ""
    dtype: str = ""
    device: str = ""
    model: str = ""
    checkpoint: str = ""
    """A digest of the checkpoint's files."""
    packages: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    """What the user passed to the engine and its processor."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the engine resolved: rope, norm epsilon, window, activation, end tokens. A local vLLM also has its
    `implementation` (`vllm`, `transformers` or `plugin`), `attention back end`, `compiled` and `CUDA graphs`.
    """
    recorded: bool = False

    @property
    def facts(self) -> Facts:
        return Facts.read(self.settings)

    @property
    def label(self) -> str:
        return f"{'recorded ' if self.recorded else ''}{self.engine} {self.version}".strip()


@dataclass
class Location:
    """A place in the model. A block's input norm counts with the block, and the final norm as `head`."""

    part: str = ""
    """`vision`, `projector`, `embedding`, `decoder`, `encoder`, `pooler` or `head`."""
    layer: int | None = None
    """From 0."""
    block: str | None = None
    """`attention`, `mlp`, or `mixer` for a state-space, convolution or linear attention block."""
    step: str | None = None
    """Inside the block, such as `q_proj`, `rope`, `core` or `router`. None if that is not known."""


@dataclass
class Block:
    """One block's error on the input that the candidate gave it, as a share of what the block adds."""

    location: Location | None = None
    error: Number = math.nan
    """From Transformers in float32, for the middle token."""
    noise: float | None = None
    """The same for Transformers in the candidate's 16 bits."""
    differs: bool = False


@dataclass
class Blocks:
    """What was seen of a local vLLM block by block."""

    judged: Count = 0
    """0 where they are only measured: under a gate, and for a quantised model in float32."""
    differing: Count = 0
    differing_cases: list[Count] = field(default_factory=list)
    """Indices into the result's cases."""
    cases: Count = 0
    tokens: Count = 0
    decode_steps: Count = 0
    unseen: list[Location] = field(default_factory=list)
    """The blocks that only the logprobs cover."""
    on_eager_twin: bool = False
    """The candidate is compiled. The logprobs are its own, and the blocks those of an eager twin."""
    routes_matched: bool = False
    """Each token went to the reference's experts or, on a near tie, to others, and matched for those."""
    table: list[Block] = field(default_factory=list)


@dataclass
class Coverage:
    """How far the run drove the candidate. Each is a count that it showed, or None if it shows none."""

    longest_prompt: Count | None = None
    """In tokens."""
    longest_sequence: Count | None = None
    """A prompt with its output."""
    context: Count | None = None
    """The most tokens that the candidate is set to take, or else the model."""
    largest_batch: Count | None = None
    """The most requests that ran in one step."""
    cached_tokens: Count | None = None
    """Prompt tokens that were read from the prefix cache."""
    split_prefills: Count | None = None
    """Prompts that were read over several steps."""
    mixed_steps: Count | None = None
    """Steps in which a prompt was read while other requests decoded."""
    preemptions: Count | None = None
    aborted: Count | None = None
    """Requests that were withdrawn while they ran."""
    drafts: Count | None = None
    """Tokens that speculative decoding proposed."""
    accepted_drafts: Count | None = None
    features: list[str] = field(default_factory=list)
    """Those of `prefix caching`, `chunked prefill` and `speculative decoding` that are known to be on."""
    not_run: list[str] = field(default_factory=list)
    """Those of the `features` that the counts show never to have run."""


@dataclass
class Point:
    """The relative error of the activations at one place in the model."""

    label: str = ""
    location: Location | None = None
    error: Number = math.nan
    threshold: Number = math.nan
    """The most that rounding explains here."""
    reference_module: str = ""
    candidate_module: str = ""


@dataclass
class Explanation:
    """What `--explain` found."""

    summary: str = ""
    case: int | None = None
    points: list[Point] = field(default_factory=list)
    """In the order in which data passes them."""
    first: int | None = None
    """The index of the point where the error jumps."""
    evidence: list[str] = field(default_factory=list)
    reproduce: str = ""
    """A shell command."""
    reproduced: bool | None = None
    """Whether that command was run and showed the difference. None is for older files."""
    bug_report: str = ""
    """Markdown."""


@dataclass
class Reduced:
    """What `--repro` left of a difference."""

    requests: Count = 0
    prompt_tokens: Count = 0
    """Over all of those requests."""
    output_tokens: Count = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """The engine arguments that are needed, all together."""
    other_settings: list[dict[str, Any]] = field(default_factory=list)
    """Each of these is enough too, in the place of `settings`."""
    model: str = ""
    """`a tiny twin`, `its first N layers` or `the whole model`."""
    dtype: str = ""
    location: Location | None = None
    """As found again in what is left."""
    trials: Count = 0
    complete: bool = True
    """False if the budget of trials ran out."""
    script: str | None = None
    """Its path. None if no script was seen to show the difference."""
    issue: str | None = None
    """The path of the text for an issue."""
    reason: str = ""
    """Why there is no script."""


@dataclass
class CaseResult:
    name: str = ""
    verdict: Verdict = field(kw_only=True)
    stage: Stage | None = None
    outcome: Literal["compared", "refused", "not compared"] | None = None
    """`refused` means by both sides. None is only for files that were saved without it."""
    prompt: str = ""
    images: list[str] = field(default_factory=list)
    """The names of its images."""
    size_factor: float | None = None
    thumbnails: list[str] = field(default_factory=list)
    """Keys into the result's `pictures`."""
    pixel_views: dict[str, str] = field(default_factory=dict)
    """Where pixels differ: `reference`, `candidate` and `difference`, as keys into `pictures`."""
    reference_text: str | None = None
    """What the reference makes of the tokens that were compared, which are as a rule the candidate's."""
    candidate_text: str | None = None
    """What the candidate makes of them."""
    reference_own_text: str | None = None
    """What the reference writes when it chooses the tokens. It is asked only for the worst differing case."""
    mean_error: float | None = None
    worst_error: float | None = None
    noise: float | None = None
    """The mean error that rounding alone causes in this case, where it was measured."""
    cosine: float | None = None
    """Between the two sides' embeddings. If there is one for each token, it is the least."""
    error: str | None = None
    """Why the case has no verdict."""
    note: str | None = None
    token_ids: list[int] = field(default_factory=list)
    errors: Numbers = field(default_factory=lambda: np.zeros(0), repr=False)
    """The worst error at each position."""
    reference_top: Rows = field(default_factory=Logprobs, repr=False)
    """In JSON, a list of `[token id, logprob]` pairs for each position, best first."""
    candidate_top: Rows = field(default_factory=Logprobs, repr=False)


@dataclass(repr=False)
class Result:
    """All that a check found. In Python, `verdict`, `stage`, `location`, `cases`, `findings` and `notes` are
    public attributes.
    """

    model: str = ""
    verdict: Verdict = "error"
    stage: Stage | None = None
    """The earliest stage that differs."""
    location: Location | None = None
    dtype: str = ""
    family: str = ""
    reference: Setup | None = None
    candidate: Setup | None = None
    stages: dict[str, StageSummary] = field(default_factory=lambda: {s: StageSummary() for s in STAGES})
    """By the stage's name."""
    allowance: Allowance | None = None
    figures: Figures | None = None
    prompt_allowance: Allowance | None = None
    """As `allowance`, for the prompts' own tokens, where those were compared."""
    prompt_figures: Figures | None = None
    """As `figures`, for the same tokens."""
    blocks: Blocks | None = None
    coverage: Coverage | None = None
    rollouts: RolloutFigures | None = None
    pooling: PooledFigures | None = None
    gates: dict[str, float] = field(default_factory=dict)
    """The limits that decided the `model` stage, by their options' names."""
    closeness: Closeness | None = None
    quantised_run: QuantisedRun | None = None
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Why there is no verdict, as sentences."""
    notes: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """What differs between a recording's set-up and the live one."""
    explanation: Explanation | None = None
    reduced: Reduced | None = None
    command: str = ""
    """The shell command that repeats this check."""
    seconds: Number = 0.0
    cases: list[CaseResult] = field(default_factory=list)
    tokens: dict[int, str] = field(default_factory=dict)
    """The text of each token id that the cases mention."""
    pictures: dict[str, str] = field(default_factory=dict)
    """Small images, as base64 data URLs of PNG or JPEG."""
    test: str | None = None
    """The id of the pytest test that made it, in the file of a whole run."""
    nothing_new: bool = False
    """The sides differ only as `--known` lists, so the check passes although its verdict is `different`."""

    @property
    def passes(self) -> bool:
        return self.verdict == "equivalent" or (self.verdict == "different" and self.nothing_new)

    @property
    def exit_code(self) -> int:
        return 0 if self.passes else 1 if self.verdict == "different" else 3

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: a number that is not finite becomes null."""
        return {"format": FORMAT, **plain(self)}

    def __bool__(self) -> bool:
        """So that `assert harness.check(...)` cannot pass on a difference that is not known."""
        return self.passes

    def __repr__(self) -> str:
        return f"<Result {self.verdict}{f' at stage {self.stage}' if self.stage else ''}: {self.model}>"
