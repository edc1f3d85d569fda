"""LLaVA's recipe for text: prompts with images in them, and when to stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from harness.core.case import IMAGE_MARK

IMAGE_ID = -200


def prompt_ids(prompt: str, tokenise: Callable[[str], list[int]], bos_id: int | None) -> list[int]:
    """Each piece of text is tokenised alone, and `IMAGE_ID` stands between them."""
    ids, *rest = (list(tokenise(piece)) for piece in prompt.split(IMAGE_MARK))
    for piece in rest:
        ids += [IMAGE_ID, *_without_bos(piece, bos_id)]
    return ids


def should_stop(
    output: Sequence[int],
    keywords: Sequence[str],
    tokenise: Callable[[str], list[int]],
    decode: Callable[[Sequence[int]], str],
    bos_id: int | None,
) -> bool:
    """Whether a keyword's ids end `output`, or its text shows in as many last tokens as the longest has."""
    spellings = {word: _without_bos(list(tokenise(word)), bos_id) for word in keywords if word}
    if any(ids and list(output[-len(ids) :]) == ids for ids in spellings.values()):
        return True
    window = max(map(len, spellings.values()), default=0)
    return window > 0 and any(word in decode(output[-window:]) for word in spellings)


def _without_bos(ids: list[int], bos_id: int | None) -> list[int]:
    return ids[1:] if ids[:1] == [bos_id] else ids
