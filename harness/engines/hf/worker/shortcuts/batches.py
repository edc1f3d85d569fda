"""Scores short texts in batches, where one at a time would leave a GPU idle.

They are padded at the end, which no earlier token can see, so there is no mask and no position moves. A batch
is used only if its shortest text also gives the same logits alone. Otherwise each text runs alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from harness.engines.hf.worker.shortcuts import prefixes
from harness.families.shared import loading

MOST_TOKENS = 1024
"""With the padding. Each may have a row of logits, and those must fit in the room that is planned."""
FEWEST_TEXTS = 3
"""Fewer would save nothing, since one of them runs twice."""


def are_wanted(model: Any) -> bool:
    """In 16 bits a batch rounds otherwise, and rounding is what such a pass is there to measure."""
    return loading.device() == "cuda" and model.dtype == torch.float32 and prefixes.can_share(model)


def grouped(sequences: Mapping[int, list[int]]) -> Iterator[tuple[int, Batch]]:
    """The places of those that fit in a batch, each with its batch, the longest first."""
    left = sorted(sequences, key=lambda at: -len(sequences[at]))
    while left:
        group = left[: MOST_TOKENS // len(sequences[left[0]])]
        if len(group) >= FEWEST_TEXTS:
            batch = Batch([sequences[at] for at in group])
            yield from ((at, batch) for at in group)
        left = left[len(group) if len(group) >= FEWEST_TEXTS else 1 :]


class Batch:
    def __init__(self, sequences: list[list[int]]) -> None:
        self._sequences = sequences
        self._logits: Any = None
        self._is_tried = False

    def logits(self, run: Callable[..., Any], inputs: dict[str, Any], rows: int) -> Any:
        """As `prefixes.SharedPrefix.logits`."""
        ids = inputs["input_ids"][0].tolist()
        if inputs.keys() <= prefixes.PLAIN_INPUTS and ids in self._sequences:
            if not self._is_tried:
                self._is_tried = True
                with suppress(Exception):  # The plain pass still gives the answer, or the model's own error.
                    self._logits = self._confirmed(run, inputs["input_ids"])
            if self._logits is not None:
                return self._logits[self._sequences.index(ids), : len(ids)][-rows:]
        return run(**inputs, use_cache=False)[0]

    def _confirmed(self, run: Callable[..., Any], like: Any) -> Any:
        longest, shortest = self._sequences[0], self._sequences[-1]
        filler = [int(shortest[-1] == 0)]  # A text might not show that it sees copies of its own token.
        padded = like.new_tensor([ids + filler * (len(longest) - len(ids)) for ids in self._sequences])
        whole, alone = (
            run(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
            for ids in (padded, like.new_tensor([shortest]))
        )
        return whole if prefixes.confirms(alone[0], whole[-1, : len(shortest)]) else None
