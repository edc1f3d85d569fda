"""Passes over prompts of token ids. What prompts share is changed in all of them, so that it stays shared."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, product
from typing import NamedTuple

from harness.core.job import Job
from harness.core.trace import common_length
from harness.repro.search import Search
from harness.repro.shrinking import fewest, least

READABLE = 24
"""So many ids fit a line of a script."""
DRAWS = 8
"""How many other prompts are tried at each of the shortest lengths."""


class Stretch(NamedTuple):
    """Tokens that these jobs have at the same places, after the same beginning."""

    indices: frozenset[int]
    start: int
    end: int


def stretches(prompts: Mapping[int, Sequence[int]], start: int = 0) -> Iterator[Stretch]:
    """Each comes before those that follow it in a prompt."""
    groups: dict[int, dict[int, Sequence[int]]] = {}
    for index, ids in prompts.items():
        if len(ids) > start:
            groups.setdefault(ids[start], {})[index] = ids
    for group in groups.values():
        one = next(iter(group.values()))
        end = min(common_length(one, ids) for ids in group.values())
        yield Stretch(frozenset(group), start, end)
        yield from stretches(group, end)


def prompts_of(jobs: Sequence[Job]) -> dict[int, list[int]]:
    return {job.index: job.request.prompt_ids for job in jobs if job.request.prompt_ids}


def _edited(jobs: Sequence[Job], edit: Callable[[int, list[int]], list[int]]) -> list[Job]:
    return [
        replace(job, request=replace(job.request, prompt_ids=edit(job.index, ids)))
        if (ids := job.request.prompt_ids)
        else job
        for job in jobs
    ]


def _lowest(search: Search, shortest: int) -> int:
    """A prompt's first token is not scored."""
    return max(shortest, 1 + any(not job.request.generates for job in search.jobs))


def shorter_prompts(search: Search, shortest: int = 1) -> None:
    """First all to one length. Then each stretch from its end, the last first so that places stay."""
    jobs, lowest = search.jobs, _lowest(search, shortest)
    longest = max(map(len, prompts_of(jobs).values()), default=0)
    least(longest, lambda most: search.takes_jobs(_edited(jobs, lambda _, ids: ids[:most])), lowest)
    prompts = prompts_of(search.jobs)
    for stretch in reversed([*stretches(prompts)]) if len(prompts) > 1 else ():
        jobs = search.jobs

        def works(kept: int, jobs: list[Job] = jobs, cut: Stretch = stretch) -> bool:
            def edit(index: int, ids: list[int]) -> list[int]:
                return ids[: cut.start + kept] + ids[cut.end :] if index in cut.indices else ids

            return search.takes_jobs(_edited(jobs, edit))

        least(stretch.end - stretch.start, works, max(0, lowest - stretch.start))


def fewer_tokens(search: Search, shortest: int = 1) -> None:
    """For a lone request whose fault needs certain tokens, and not a certain length."""
    if len(search.jobs) > 1 or not (ids := search.jobs[0].request.prompt_ids):
        return
    lowest, drawn = _lowest(search, shortest), filler_range(search.plan.terms.vocabulary)

    def works(ids: list[int], **asked: int) -> bool:
        [job] = _edited(search.jobs, lambda *_: ids)
        request = job.request.generating(**asked) if job.request.generates else job.request
        return len(ids) >= lowest and search.takes_jobs([replace(job, request=request)])

    request, seen = search.jobs[0].request, search.seen.observation
    asked = {"max_tokens": max(1, request.sampling.get("min_tokens", 0))}
    whole = ids + (seen.pair.candidate.output_ids[:-1] if seen and request.generates else [])
    for length, seed in product(range(lowest, min(len(whole), lowest + 2)), range(DRAWS)):
        if works(filler(seed, length, drawn), **asked):
            return
    if works(whole[-READABLE:], **asked) or works(ids[-READABLE:]):
        fewest(search.jobs[0].request.prompt_ids or [], works)


def filler_range(vocabulary: int | None) -> range:
    """Special tokens lie at the ends of a vocabulary."""
    return range((vocabulary or 256) // 8, (vocabulary or 256) // 3)


def filler(seed: int, length: int, tokens: range) -> list[int]:
    """A shorter one is the beginning of a longer one. The script has the same function."""
    return random.Random(seed).choices(tokens, k=length)


def with_filler(search: Search) -> None:
    """Seeded tokens in place of a user's. They say nothing private, and take one line at any length."""
    prompts, tokens = prompts_of(search.jobs), filler_range(search.plan.terms.vocabulary)
    filled: dict[int, list[int]] = {index: [] for index in prompts}
    for seed, stretch in enumerate(stretches(prompts)):
        for index in stretch.indices:
            filled[index] += filler(seed, stretch.end - stretch.start, tokens)
    search.takes_jobs(_edited(search.jobs, lambda index, _: filled[index]))


def spelled(ids: Sequence[int], tokens: range, seeds: int) -> str:
    """A Python expression for the ids, with calls of the script's `text` for what is filler."""
    fillers = [filler(seed, len(ids), tokens) for seed in range(seeds)] if len(ids) > READABLE else [[]]
    parts: list[str | list[int]] = []
    at = 0
    while at < len(ids):
        length, seed = max(zip((common_length(one, ids[at:]) for one in fillers), count(), strict=False))
        if length >= 4:
            parts.append(f"text({seed}, {length})")
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(ids[at])
        else:
            parts.append([ids[at]])
        at += length if length >= 4 else 1
    return " + ".join(map(str, parts))
