"""From a name on the Hub to a folder in the Hub's cache that has every file which an engine reads."""

from __future__ import annotations

import glob
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.checkpoints.hub_calls import RATE_LIMITED, HubFailure, patiently
from harness.checkpoints.hub_files import indexed_weights, wanted_files
from harness.checkpoints.model_files import gguf_refusal, is_only_gguf
from harness.core.errors import EngineError, InputError
from harness.core.system.files import cache_folder, write_atomic, write_json
from harness.core.system.progress import say

LOOKUP_SECONDS = 10
SECONDS_LEFT_ALONE = 60
"""After a lookup has failed, so that a run of many checks does not wait for the Hub in each."""

cache_notes: dict[Path, str] = {}
"""For each snapshot that was last given without the Hub's word for it, what a user must know."""
_failures: dict[tuple[Path, str | None], tuple[float, HubFailure]] = {}
_confirmed: set[Path] = set()
"""The snapshots that the Hub has named to this process."""


def find_snapshot(name: str, revision: str | None, weights: bool) -> Path:
    """A branch is looked up each time, since it may have moved. A commit's files never change."""
    repository = _Repository(name, revision)
    if repository.is_pinned and (files := repository.listing(str(revision))):
        commit = str(revision)
    else:
        try:
            commit, files = repository.look_up()
        except HubFailure as failure:
            return _from_cache(repository, weights, failure)
    if is_only_gguf(files) and (weights or "config.json" not in files):
        raise gguf_refusal(name)
    snapshot = repository.snapshot(commit)
    while lacking := _lacking(snapshot, wanted_files(files, weights, snapshot)):
        repository.download(commit, lacking)
    repository.remember(commit, files)
    _confirmed.add(snapshot)
    cache_notes.pop(snapshot, None)
    return snapshot


def _from_cache(repository: _Repository, weights: bool, failure: HubFailure) -> Path:
    name, commit = repository.name, repository.cached_commit()
    if commit is None:
        raise failure.for_user(name, repository.revision) from None
    snapshot, files = repository.snapshot(commit), repository.listing(commit)
    needed = wanted_files(files, weights, snapshot) if files else indexed_weights(snapshot) if weights else []
    if lacking := _lacking(snapshot, needed):
        kind = EngineError if failure.is_busy or failure.is_timeout else InputError
        raise kind(
            f"The cached copy of {name} lacks {_some(lacking)}, and {failure}. Run this again when the Hub "
            "will give the model."
        ) from None
    if failure.status == RATE_LIMITED and not (repository.is_pinned or snapshot in _confirmed):
        raise EngineError(
            f"It is not known whether the cached copy of {name} is current: {failure}. {failure.remedy} To "
            f"check the cached copy, give --revision {commit}, or set HF_HUB_OFFLINE=1."
        ) from None
    doubts = [] if repository.is_pinned else ["The Hub may have a newer one."]
    doubts += [] if files else ["No list of its files is kept, so it may lack some."]
    note = " ".join([f"The cached copy of {name}, of commit {commit[:12]}, was used: {failure}.", *doubts])
    if cache_notes.get(snapshot) != note:
        say(note)
    cache_notes[snapshot] = note
    return snapshot


@dataclass(frozen=True)
class _Repository:
    """One model at one revision, in the layout that huggingface_hub documents for its cache."""

    name: str
    revision: str | None

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def look_up(self) -> tuple[str, list[str]]:
        """Its commit, and all of that commit's files."""
        import huggingface_hub as hub

        key = (self._folder, self.revision)
        if key in _failures and time.monotonic() < _failures[key][0]:
            raise _failures[key][1]
        try:
            info = patiently(
                lambda: hub.model_info(self.name, revision=self.revision, timeout=LOOKUP_SECONDS)
            )
        except HubFailure as failure:
            if self.cached_commit() in {snapshot.name for snapshot in _confirmed} or failure.is_timeout:
                _failures[key] = (time.monotonic() + SECONDS_LEFT_ALONE, failure)
            raise
        return str(info.sha), [file.rfilename for file in info.siblings or []]

    def download(self, commit: str, files: Sequence[str]) -> None:
        """By its commit, so that the branch is not looked up again with another outcome."""
        import huggingface_hub as hub

        patterns = [*map(glob.escape, files)]
        try:
            patiently(partial(hub.snapshot_download, self.name, revision=commit, allow_patterns=patterns))
        except HubFailure as failure:
            if failure.is_busy or failure.is_timeout or failure.is_gated:
                raise failure.for_user(self.name, self.revision) from None
            raise EngineError(
                f"{self.name} could not be downloaded: {failure.words}. Check the network and the disk."
            ) from None
        # When the Hub fails, some versions of huggingface_hub give whatever the cache has.
        if lacking := _lacking(self.snapshot(commit), files):
            raise EngineError(f"The Hub did not give {_some(lacking)} of {self.name}. Try again later.")

    def cached_commit(self) -> str | None:
        with suppress(OSError, ValueError):
            commit = str(self.revision) if self.is_pinned else self._ref.read_text().strip()
            return commit if commit and self.snapshot(commit).is_dir() else None
        return None

    def listing(self, commit: str) -> list[str]:
        """The commit's files, as an earlier lookup or download noted them. Empty if none did."""
        import huggingface_hub as hub

        with suppress(OSError, ValueError):
            return list(json.loads(self._listing_file(commit).read_bytes()))
        with suppress(Exception):  # Only its later versions keep such a list.
            return [file.path for file in hub.get_cached_repo_tree(self.name, revision=commit)]
        return []

    def remember(self, commit: str, files: list[str]) -> None:
        """For a later run that cannot reach the Hub. Either cache may be read-only."""
        with suppress(OSError):
            if not self._listing_file(commit).exists():
                write_json(self._listing_file(commit), files)
        with suppress(OSError):
            if self.cached_commit() != commit and not self.is_pinned:
                write_atomic(self._ref, commit.encode())

    @property
    def _folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))

    @property
    def _ref(self) -> Path:
        return self._folder / "refs" / (self.revision or "main")

    def _listing_file(self, commit: str) -> Path:
        return cache_folder() / "listings" / self._folder.name / f"{commit}.json"


def _lacking(snapshot: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not (snapshot / file).is_file()]


def _some(files: Sequence[str]) -> str:
    return ", ".join(files[:3]) + (f" and {len(files) - 3} more files" if len(files) > 3 else "")
