"""The sentences about differences that have been seen before."""

KNOWN_SENTENCES = {
    "only_base": "The adapters agree, and only requests with no adapter differ. On a CPU, vLLM 0.32.0 gives "
    "those the adapter in its last slot. If that is the cause, a max_loras above the number of adapters "
    "avoids it.",
    "known": "This model has a known difference, which may be all or part of what was found: {title}. See "
    "{name} in docs/known-differences.md.",
}
