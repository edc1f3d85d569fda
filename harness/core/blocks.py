"""Evidence about a model's blocks, each of which Transformers ran on the very input that vLLM gave it.

A *joint* is a point at which both engines hold the same tensor, such as the residual stream between two
blocks. A *span* is what lies between two joints. As a rule that is one block, with its norms.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from harness.core.serial import Numbers


@dataclass(frozen=True, eq=False)
class Span:
    start: str
    end: str
    """Joints, named as the points of `engines.worker.activations` are."""
    blocks: list[str]
    """Each is `PART/LAYER/BLOCK`, such as `decoder/3/mlp` or `head//`."""
    columns: dict[str, Numbers]
    """Figures for each token. `engines.hf.worker.blocks.figures` says what they are."""
    routes: Literal["", "seen", "unseen"] = ""
    """For a span with experts: whether its tokens could be sent to those that vLLM chose."""
    epsilons: list[list[float]] = field(default_factory=list)
    """Those of its layer's norms as loaded, in Transformers and in vLLM."""

    @property
    def is_fine(self) -> bool:
        """Whether it lies within one layer. Over more, rounding piles up as it does end to end."""
        return len({block.rpartition("/")[0] for block in self.blocks}) == 1


@dataclass(frozen=True)
class BlockEvidence:
    spans: list[Span] = field(default_factory=list)
    """In the order in which data passes them."""
    left_over: list[str] = field(default_factory=list)
    """The blocks that ran after a case's last joint, as those of a later pipeline stage do."""
    unseen: str = ""
    """The code of the remark that says why there are none."""
    words: str = ""
    on_eager_twin: bool = False
    """The candidate is compiled, so they are of a second vLLM, which is eager and otherwise the same."""
    retraced: list[int] = field(default_factory=list)
    """The indices of the cases whose logprobs, as first compared, follow from the last of these blocks."""
