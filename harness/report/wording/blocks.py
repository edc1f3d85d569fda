"""The sentences about a model's blocks."""

_AT = "{place:place} is {error:.2%} from float32 on the input that vLLM gave it (rounding: {noise:.2%})"

SENTENCES = {
    "block": _AT,
    "from_block": f"First by itself, {_AT}.",
    "block_level": "Its typical error is {value:.3g} times its noise, and {allowed:.2g} is allowed.",
    "block_worst": "At position {token} of {name}, its error is {value:.3g} times its noise.",
    "block_bias": "Its error is small, but it has the same direction in most tokens, which rounding has not.",
    "block_scale": "Its output is {factor:.4g} times the reference's.",
    "block_sharpness": "It computes as if its queries, keys or scale were {factor:.4g} times as large.",
    "block_gelu": "It computes as if it had the other GELU: the exact one for that by tanh, or the reverse.",
    "block_quick_gelu": "It computes as if it had QuickGELU in place of GELU, or the reverse.",
    "block_epsilon": "As loaded, its norms' epsilon is {reference:.3g} in {reference_name} and "
    "{candidate:.3g} in {candidate_name}.",
    "block_tie": "At position {token} of {name}, its router chose an expert that was no near tie: the gap is "
    "{value:.3g} times what rounding explains.",
    "block_in_decode": "That is in decode steps.",
    "block_in_prefill": "That is in prefill.",
    "block_in_case": "That is in {name}.",
    "block_in_expert": "That is in the tokens that go to expert {expert}.",
    "more_blocks": "Later blocks differ too, {count} in all. The next is {next:place}.",
    "routes_retraced": "In {count} of the cases the logprobs differ by up to {worst:.2g} nats, because "
    "rounding sent a token to another expert. Each was followed block by block, and matches for the experts "
    "that it got.",
    "routes_assumed": "In {count} of the cases a few logprobs differ by up to {worst:.2g} nats, as they do "
    "when rounding sends a token to another expert. The routes of that very run could not be seen. Three in "
    "four of their positions had to agree, so a fault in fewer could hide.",
    "no_blocks": "No block was judged by itself, so a fault with a mean error of under {detectable:.2g} "
    "could hide, such as a matrix that is off by some percent. {why:said}",
    "blocks_not_shown": "Only a local vLLM shows its blocks. To check those, run this check with --candidate "
    "vllm, the same --dtype, and its settings as --engine-arg.",
    "blocks_need_reference": "That takes Transformers in float32 as the reference. Use --reference hf, on a "
    "machine that has the weights.",
    "blocks_compiled": "The runner is compiled and has been changed. Open it with enforce_eager=True.",
    "blocks_unmatched": "The two sides' layers could not be matched, or hold their values in other forms. "
    "Check it in float32 too, if need be as a checkpoint from `vllm-parity tiny`.",
    "blocks_failed": "Transformers' layers could not be run on vLLM's values ({words}). Check it in float32 "
    "too.",
}
