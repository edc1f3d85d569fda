"""A bisection from start to end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from harness.bisecting.bench import Bench
from harness.bisecting.ends import Release, releases_from
from harness.bisecting.search import Search
from harness.bisecting.sought import Sought
from harness.core.errors import EngineError, InputError
from harness.core.options import Options
from harness.core.result import Result
from harness.core.secrets import hide
from harness.core.system.progress import say
from harness.diagnose.trial import Answer
from harness.report.secrets import hide_in_result
from harness.report.terminal import printable
from harness.report.wording import aligned
from harness.report.wording.bisecting import changed_packages, difference, failure, said, standing
from harness.runtime.environments.temporary import temporary_store
from harness.runtime.pool import shared_pool

IS_BAD = {Answer.SAME: True, Answer.GONE: False, Answer.UNKNOWN: None}
SIZES_APART = 2
"""One fault's size hardly changes between releases. By this factor, it is worth a note."""


def run_bisect(options: Options, good: Release, bad: Release, show: Callable[[str], None]) -> bool:
    """Whether it could name one release. After Ctrl-C, it shows how far it had come."""
    with temporary_store("bisect") as store:
        releases, bench = releases_from(good, bad), Bench(options, good.kind, store)
        checks = 2 + math.ceil(math.log2(len(releases) - 1))
        say(said("range", first=releases[0], last=releases[-1].version, count=len(releases), checks=checks))
        bench.announce_disk(releases)
        try:
            bisection = _with_ends_confirmed(bench, releases, good, bad)
            try:
                bisection.narrow()
                bisection.try_other_transformers()
            finally:
                show("\n".join(bisection.lines()))
        finally:
            shared_pool().close()
    return not bisection.search.between


@dataclass
class Bisection:
    bench: Bench
    releases: list[Release]
    search: Search
    sought: Sought
    results: dict[int, Result] = field(default_factory=dict)
    """By the release's place."""
    crossed: Result | None = None
    """The nearest bad vLLM, with the Transformers of the nearest good one."""

    @property
    def explains(self) -> bool:
        """A place tells two faults apart only if the bad end has one."""
        return self.bench.options.explain or self.sought.result.location is not None

    def keep(self, place: int, result: Result) -> None:
        self.results[place] = result
        say(printable(f"{self.releases[place]}: {self._standing(result)}"))
        for error in result.errors[:1]:
            say(printable(f"  {error}".replace("\n", "\n  ")))

    def narrow(self) -> None:
        while (place := self.search.next()) is not None:
            self.keep(place, self._attempt(partial(self.bench.check, self.releases[place], self.explains)))
            self.search.learn(place, IS_BAD[self.sought.answer(self.results[place])])

    def try_other_transformers(self) -> None:
        if versions := self._transformers():
            bad = self.releases[self.search.bad]
            self.crossed = self._attempt(partial(self.bench.check_with, bad, versions["good"], self.explains))

    def lines(self) -> Iterator[str]:
        search, options, result = self.search, self.bench.options, self.results[self.search.bad]
        newer = max(search.good, search.bad)
        suspects = ", ".join(str(self.releases[at].version) for at in (*search.between, newer))
        yield self._said(
            "not_found" if search.between else "found",
            change="appears" if search.bad == newer else "is gone",
            suspects=suspects,
            by=said(f"by_{self._blame()}") if self._transformers() else "",
        )
        yield said("fault", words=difference(self.sought.result, self.sought.finding))
        rows = {str(self.releases[at]): self._standing(one) for at, one in sorted(self.results.items())}
        yield from (f"  {line}" for line in aligned(rows))
        yield from (f"Note: {note}" for note in self._notes())
        again = replace(self.releases[search.bad].taking_part(options), model=result.model)
        yield f"\n{result}" if options.explain else hide(f"Next: {again.command()} --explain")

    def _notes(self) -> Iterator[str]:
        """All that speaks against the release alone being the cause."""
        sought, result = self.sought, self.results[self.search.bad]
        nearest = sorted((self.search.good, self.search.bad))
        if versions := self._transformers():
            why = self._standing(self.crossed) if self.crossed is not None else "not tried"
            yield self._said(f"crossed_{self._blame()}", transformers=versions, why=why)
        older, newer = ({**self._packages(at), "transformers": ""} for at in nearest)
        if changed := changed_packages(older, newer):
            yield self._said("packages", changed=changed)
        yield from (
            said("installed", end=self.releases[at]) for at in nearest if self.releases[at].is_installed
        )
        sizes = [one.size for one in (sought.finding, sought.match(result)) if one and one.size]
        if sizes and max(sizes) > SIZES_APART * min(sizes):
            yield self._said("sizes", here=sizes[-1], there=sizes[0])
        if sought.fault.stage == "model" and not (sought.result.location and sought.place_in(result)):
            yield self._said("no_place")

    def _blame(self) -> str:
        """What was built to try the other Transformers also lacks the installed vLLM's plugins and edits."""
        is_bad = None if self.crossed is None else IS_BAD[self.sought.answer(self.crossed)]
        if is_bad is None or (not is_bad and self.releases[self.search.bad].is_installed):
            return "unknown"
        return "vllm" if is_bad else "transformers"

    def _said(self, code: str, **facts: object) -> str:
        good, bad = self.releases[self.search.good], self.releases[self.search.bad]
        older, newer = (good, bad) if good.version < bad.version else (bad, good)
        return said(code, good=good, bad=bad, older=older, newer=newer, **facts)

    def _attempt(self, check: Callable[[], Result]) -> Result:
        """Both ends took the options, so whatever objects now is the release."""
        try:
            return check()
        except (InputError, EngineError) as error:
            hide_in_result(result := Result(errors=[str(error)]), self.bench.options)
            return result

    def _standing(self, result: Result) -> str:
        return standing(result, IS_BAD[self.sought.answer(result)], self.sought.match(result))

    def _packages(self, place: int) -> dict[str, str]:
        """Those beside the release, on its own side."""
        result, is_hf = self.results[place], self.bench.kind == "hf"
        setup, own = (result.reference, "transformers") if is_hf else (result.candidate, "vllm")
        return {name: v for name, v in (setup.packages if setup else {}).items() if not name.startswith(own)}

    def _transformers(self) -> dict[str, str]:
        """What the nearest good and bad vLLM each ran with, if that differs."""
        good, bad = (self._packages(at).get("transformers") for at in (self.search.good, self.search.bad))
        return {"good": good, "bad": bad} if good and bad and good != bad else {}


def _with_ends_confirmed(bench: Bench, releases: list[Release], good: Release, bad: Release) -> Bisection:
    result = bench.check(bad, explain=True)
    if result.verdict == "equivalent":
        raise EngineError(said("bad_is_good", end=bad))
    if result.verdict == "error":
        raise EngineError(said("no_verdict", flag="--bad", end=bad, words=failure(result)))
    search = Search(releases.index(good), releases.index(bad))
    bisection = Bisection(bench, releases, search, sought := Sought.in_result(result))
    bisection.keep(search.bad, result)
    result = bench.check(good, bisection.explains)
    if result.verdict == "error":
        raise EngineError(said("no_verdict", flag="--good", end=good, words=failure(result)))
    if (answer := sought.answer(result)) is not Answer.GONE:
        facts = {"fault": difference(sought.result, sought.finding), "words": standing(result, None, None)}
        other = "--candidate" if good.kind == "hf" else "--reference"
        code = "good_is_bad" if answer is Answer.SAME else "good_is_unclear"
        raise EngineError(said(code, end=good, remedy=f"{other} {good.engine}", **facts))
    bisection.keep(search.good, result)
    return bisection
