"""The pass over the candidate's engine arguments. Each trial of it starts an engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.checking.plan import CheckPlan
from harness.diagnose.trial import Sighting
from harness.engines.local.engine import LocalSession
from harness.repro.search import Search
from harness.repro.shrinking import fewest


def fewer_settings(search: Search) -> list[dict[str, Any]]:
    """Goes on with arguments that are needed together. Gives other sets, each of which is enough too."""
    start, seen = search.plan, search.seen
    given = start.candidate.engine_args
    found: list[tuple[list[str], CheckPlan, Sighting]] = []

    def works(names: list[str]) -> bool:
        side = replace(start.candidate, engine_args={name: given[name] for name in given if name in names})
        shows = search.takes(replace(start, candidate=side))
        if side != start.candidate and isinstance(
            session := search.trial.executor.session(side), LocalSession
        ):
            session.stop()
        return shows

    left = list(given)
    while left and (not found or works(left)):
        needed = fewest(left, works)
        found.append((needed, search.plan, search.seen))
        left = [name for name in left if name not in needed] if needed else []
    found.sort(key=lambda one: len(one[0]))
    _, search.plan, search.seen = found[0] if found else ([], start, seen)
    return [{name: given[name] for name in names} for names, *_ in found[1:]]
