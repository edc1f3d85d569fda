"""What a server's `/metrics` says of its features and of its work. Other clients' work counts there too."""

from __future__ import annotations

import re

from harness.core.reported import Facts

COUNTERS = {
    "cached_tokens": "prefix_cache_hits",
    "preemptions": "num_preemptions",
    "drafts": "spec_decode_num_draft_tokens",
    "accepted_drafts": "spec_decode_num_accepted_tokens",
}


def counts_in(metrics: str) -> dict[str, int]:
    """By the names of `Coverage`, over all of its engines."""
    found = {
        name: re.findall(rf"(?m)^vllm:{counter}_total(?:{{.*}})? (\S+)", metrics)
        for name, counter in COUNTERS.items()
    }
    return {name: round(sum(map(float, values))) for name, values in found.items() if values}


def facts_in(metrics: str) -> Facts:
    caching = re.search(r'(?m)^vllm:cache_config_info.*enable_prefix_caching="(True|False)"', metrics)
    speculates = "drafts" in counts_in(metrics) or None
    return Facts(prefix_caching=caching and caching[1] == "True", speculates=speculates)
