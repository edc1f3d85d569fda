"""Checks one release at a time, and removes what was built for it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from harness.bisecting.ends import Release
from harness.core.errors import EngineError
from harness.core.options import Options
from harness.core.result import Result
from harness.core.system.progress import say
from harness.engines.sides import default_candidate, find_families
from harness.report.wording.bisecting import said
from harness.running.check import run_check
from harness.runtime.environments import built_folder, built_python, contents_of, recipe_for
from harness.runtime.environments.recipes import Recipe, parse_version
from harness.runtime.environments.temporary import TemporaryStore
from harness.runtime.pool import shared_pool

SPARE_GB = 2
"""How far the downloads that are kept for the next release may outgrow one environment."""


@dataclass
class Bench:
    options: Options
    kind: str
    store: TemporaryStore

    def announce_disk(self, releases: list[Release]) -> None:
        """An environment is links to its downloads. Only vLLM's releases each bring their own torch."""
        largest = max((one.recipe.gigabytes for one in releases if one.needs_building), default=0)
        needed = largest and largest * (1 if self.kind == "hf" else 2) + SPARE_GB
        needed += self._fixed.gigabytes if self._fixed and not built_folder(self._fixed) else 0
        free = shutil.disk_usage(self.store.folder).free / 1e9
        facts = {"needed": needed, "folder": self.store.folder.parent, "free": free}
        if needed > free:
            raise EngineError(said("no_room", **facts))
        say(said("disk" if needed else "no_disk", **facts))

    def check(self, release: Release, explain: bool) -> Result:
        # No later check could use what the reference's cache kept of an environment that is gone.
        no_cache = self.options.no_cache or (self.kind == "hf" and release.needs_building)
        options = replace(release.taking_part(self.options), explain=explain, no_cache=no_cache)
        with nullcontext() if release.is_installed else self._removing(release.recipe):
            result = run_check(options)
            if self.kind == "vllm" and result.candidate and not result.candidate.packages:
                # A server does not say which Transformers it has.
                contents = contents_of("vllm", release.engine.partition("@")[2] or None)
                result.candidate.packages = contents.versions if contents else {}
            return result

    def check_with(self, release: Release, transformers: str, explain: bool) -> Result:
        """A release of vLLM, with another Transformers than it would bring."""
        own = release.recipe
        name, summary = f"{own.name}+{transformers}", f"{own.name} again, with transformers {transformers}"
        recipe = replace(own, name=name, summary=summary, forced=(f"transformers=={transformers}",))
        with self._removing(recipe):
            python = built_python(recipe, say)
            return run_check(replace(self.options, candidate=f"vllm@{python}", explain=explain))

    @contextmanager
    def _removing(self, recipe: Recipe) -> Iterator[None]:
        try:
            yield
        finally:
            if not (self._fixed and self._fixed.name == recipe.name):
                if folder := built_folder(recipe):
                    shared_pool().leave(folder / "bin" / "python")
                self.store.remove(recipe.name)
        self.store.limit_downloads((recipe.gigabytes + SPARE_GB) * 1e9)

    @cached_property
    def _fixed(self) -> Recipe | None:
        """The other side's, if that is a version too. It is built once."""
        options = self.options
        other = options.candidate if self.kind == "hf" else options.reference
        if other is None and options.model and not (options.rollouts or options.serve):
            other = f"vllm@{default_candidate(find_families(options, takes_adapters=True)[1], []).where}"
        kind, _, where = str(other).partition("@")
        version = parse_version(where)
        return recipe_for(kind, version) if version and kind in ("hf", "vllm") else None
