"""What a result says of the model's blocks."""

from __future__ import annotations

from collections.abc import Iterator

from harness.core.result import Blocks, Location
from harness.report.wording import place

NAMED = 4
WORST_SHOWN = 8


def block_lines(blocks: Blocks) -> Iterator[str]:
    basis = f"{blocks.tokens} tokens of {blocks.cases} case{'s' * (blocks.cases != 1)}"
    basis += f", {blocks.decode_steps} of them decoded" if blocks.decode_steps else ""
    if not blocks.judged:
        yield f"blocks were measured and not judged, on {basis}"
    elif blocks.differing:
        yield f"{blocks.differing} of {blocks.judged} blocks differ, on {basis}"
    else:
        yield f"{blocks.judged} of {blocks.judged} blocks within their own rounding, on {basis}"
    if blocks.routes_matched:
        yield "tokens went to other experts only on near ties, and match for those that they got"
    if blocks.unseen:
        more = f"; and {len(blocks.unseen) - NAMED} more" * (len(blocks.unseen) > NAMED)
        yield f"not seen by themselves: {'; '.join(map(place, blocks.unseen[:NAMED]))}{more}"
    if blocks.on_eager_twin:
        yield "the logprobs are the compiled engine's, and the blocks those of the same vLLM run eagerly"


def block_rows(blocks: Blocks, count: int | None = None) -> list[tuple[str, str, str, bool]]:
    """Each block's place, error, noise and whether it differs. With a `count`, only the worst so many."""
    table = sorted(blocks.table, key=lambda row: -row.error)[:count] if count else blocks.table
    rows = ((place(row.location or Location()), row.error, row.noise, row.differs) for row in table)
    return [(name, f"{error:.2%}", f"{noise:.2%}" if noise else "", bad) for name, error, noise, bad in rows]


def block_table(blocks: Blocks) -> Iterator[str]:
    """For a candidate that is meant to differ: the blocks that do so most."""
    rows = block_rows(blocks, WORST_SHOWN)
    yield f"The largest errors by block, as shares of what each adds (--html has all {len(blocks.table)}):"
    width = max(len(name) for name, *_ in rows)
    for name, error, noise, _ in rows:
        yield f"  {name:<{width}} {error:>8}" + f"  (rounding {noise})" * bool(noise)
