"""The sentences that name why two prompts differ, or why two outputs end differently."""

from __future__ import annotations

SENTENCES: dict[str, str] = {}
