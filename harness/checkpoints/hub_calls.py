"""Calls to the Hub: trying again while it is busy, and telling the user what a failure means."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from harness.core.errors import EngineError, InputError
from harness.core.system.progress import say

WAITS = (1, 2, 4)
"""Seconds between tries, unless the Hub says how long to wait."""
LONGEST_WAIT = 60
RATE_LIMITED = 429
T = TypeVar("T")


class HubFailure(Exception):
    """huggingface_hub wraps a failure in others, which differ between its versions, so all are looked at."""

    def __init__(self, error: BaseException) -> None:
        chain = list(_chain(error))
        responses = (getattr(link, "response", None) for link in chain)
        response: Any = next((found for found in responses if found is not None), None)
        self.status: int | None = getattr(response, "status_code", None)
        self.headers = getattr(response, "headers", {})
        self.kinds = " ".join(kind.__name__ for link in chain for kind in type(link).__mro__)
        self.words = str(error)
        super().__init__(self._cause(type(error).__name__))

    @property
    def is_busy(self) -> bool:
        return self.status is not None and (self.status in (408, RATE_LIMITED) or self.status >= 500)

    @property
    def is_timeout(self) -> bool:
        return self.status is None and "Timeout" in self.kinds

    @property
    def is_gated(self) -> bool:
        return "GatedRepoError" in self.kinds

    @property
    def asked_wait(self) -> int | None:
        stated = re.fullmatch(r"(\d+)", self.headers.get("Retry-After", "")) or re.search(
            r"\br=0;\s*t=(\d+)", self.headers.get("RateLimit", "")
        )
        return int(stated[1]) if stated else None

    def for_user(self, name: str, revision: str | None) -> InputError | EngineError:
        """For a model that is not in the cache."""
        if self.is_gated:
            return InputError(f"{name} is gated. Ask for access on its Hub page, then set HF_TOKEN.")
        if self.status in (401, 403, 404):
            return InputError(
                f"{name}{f' at {revision}' if revision else ''} is neither a folder nor a model that the Hub "
                "will give. Check its spelling. If it is private or gated, get access and set HF_TOKEN."
            )
        if self.status or self.is_timeout:
            return EngineError(f"{name} could not be fetched: {self}. {self.remedy}")
        return InputError(
            f"{name} is neither a folder nor in the Hub's cache, and {self}. Check its spelling, or connect "
            "once to download it."
        )

    @property
    def remedy(self) -> str:
        if self.status != RATE_LIMITED:
            return "Try again later." if self.status else "Check the network, and try again."
        when = f"in {self.asked_wait} s" if self.asked_wait else "in a few minutes"
        return f"Try again {when}. An account has a higher limit: set HF_TOKEN."

    def _cause(self, kind: str) -> str:
        if self.status == RATE_LIMITED:
            return "the Hub is limiting this machine's requests (HTTP 429)"
        if self.status:
            return f"the Hub {'is failing' if self.is_busy else 'refuses it'} (HTTP {self.status})"
        if "OfflineModeIsEnabled" in self.kinds:
            return "HF_HUB_OFFLINE is set"
        return "the Hub does not answer in time" if self.is_timeout else f"the Hub cannot be reached ({kind})"


def patiently(call: Callable[[], T]) -> T:
    """Raises HubFailure. A timeout has cost its own wait, so it gets only one more try."""
    tries = 0
    while True:
        try:
            return call()
        except Exception as error:
            failure = HubFailure(error)
        if tries >= (len(WAITS) if failure.is_busy else int(failure.is_timeout)):
            raise failure
        wait = WAITS[tries] if failure.asked_wait is None else failure.asked_wait
        if wait > LONGEST_WAIT:
            raise failure
        say(f"Trying again in {wait} s, since {failure}.")
        time.sleep(wait)
        tries += 1


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
