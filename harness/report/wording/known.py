"""The sentences about differences that have been seen before."""

KNOWN_SENTENCES = {
    "only_base": "The adapters agree, and only requests with no adapter differ. On a CPU, vLLM 0.32.0 gives "
    "those the adapter in its last slot. If that is the cause, a max_loras above the number of adapters "
    "avoids it.",
    "last_slot": "This request has no adapter, and runs while adapters fill all of vLLM's LoRA slots.",
    "known": "This model has a known difference, which may be all or part of what was found: {title}. See "
    "{name} in docs/known-differences.md.",
    "recognised": "A known difference: {title}. See {name} in docs/known-differences.md. --known default "
    "accepts it, and fails on any other.",
    "uneven_videos": "A known fault may be the cause: vLLM 0.32.0 crashes on a batch of {family} whose "
    "videos have different numbers of frames. Serving with max_num_seqs=1 avoids it, and so does giving "
    "every video as many frames.",
    "not_listed": "--known does not list {count} of the {total} findings, or lists them with another size or "
    "place. Once you understand them, save this check with --json and give that file as --known.",
    "gate_not_listed": "--known accepts no failed gate. To accept more, change the gate's limit.",
    "known_but_unearned": "Every difference is known, but the rest of the check earns no pass: {why}",
    "model_unjudged": "The model stage has no verdict. Use --dtype float32, or state a --tolerance.",
    "new_baseline": "This run recorded a baseline of {recorded} and checked it against itself. It was not "
    "compared with {other}, so the baseline keeps any fault that it has now. To compare, run the tests "
    "without --parity-record.",
}
