"""The sentences of an explanation's evidence."""

from __future__ import annotations

from typing import Any

SENTENCES = {
    "local_twin": "A local vLLM with the server's arguments differs at this stage too, and was traced.",
    "local_twin_failed": "A local vLLM with the server's arguments gave no verdict: {words}",
    "only_served": "A local vLLM with the server's arguments does not differ at this stage, so look at the "
    "server's front end, its defaults and its environment variables.",
    "untested": "It could not be put to the test.",
    "did_not_help": "But with the other side's values there, Transformers comes no closer to that side.",
    "not_the_head": "But given the other side's input, Transformers' head comes closer to that side, so the "
    "cause is earlier, and smaller than the noise in the layers.",
    "ruled_out": "All agrees up to this point: {label}.",
    "in_the_head": "Confirmed: with the same input to both heads, the mean error stays ({before:.2g} nats "
    "before, {after:.2g} after).",
    "helped": "Confirmed: when Transformers is given the other side's values at '{point}', the error at "
    "'{label}' falls from {before:.2g} to {after:.2g}.",
    "beside_blocks": "{label}, less what the blocks on the way add",
    "scaled": "At '{point}', the other side's values are those of Transformers times {factor:.4g}.",
    "step": "The input of the step {name} agrees. With its output from the other side, the error falls from "
    "{before:.2g} to {after:.2g}.",
    "router": "The experts' input agrees, and the difference is a sum of what the same experts make of it. "
    "So the experts are chosen or weighted differently.",
    "experts": "The experts' input agrees, and other routing does not account for the difference.",
    "step_modules": "That step is {ours} in Transformers, and in {theirs} on the other side.",
    "idle_steps": "For that, Transformers was given the values of earlier steps, which differ in a way that "
    "changes nothing: {names}.",
    "other_steps": "These steps differ too: {names}.",
    "no_step": "No one step could be confirmed. These agree: {names}.",
    "steps_failed": "The steps inside could not be traced: {words}",
    "weight_same": "{name} was read from both loaded models, and is the same.",
    "weight_constant": "As loaded on the other side, {name} is lost: it is absent or {value:.3g} throughout.",
    "weight_scaled": "As loaded on the other side, {name} is scaled by {factor:.4g}.",
    "weight_transposed": "As loaded on the other side, {name} is transposed.",
    "weight_differs": "As loaded on the other side, {name} differs, by {gap:.2g} of its size.",
    "expert_weights": "As loaded on the other side, {name} has another size in {count} of {total} experts.",
    "as_if_lost": "The other side computes as if {name} were lost: with it at zero, Transformers agrees.",
    "as_if_scaled": "The other side computes as if {name} were scaled by {factor:.4g}: with that, "
    "Transformers agrees.",
    "as_if_swapped": "The other side computes as if the weights of {name} and {other} were swapped: with "
    "that, Transformers agrees.",
    "as_if_parts_swapped": "The other side computes as if the {part} and the {other} of {name} were swapped: "
    "with that, Transformers agrees.",
    "swap": "With two projections in each other's place, the error falls from {before:.2g} to {after:.2g}.",
    "rope_pairs": "The rope is {own} in Transformers and {other} on the other side. In vLLM, "
    "is_neox_style=True is half-split.",
    "alone": "Alone and on cold caches, it {outcome}.",
    "eager": "It shows in eager mode, so compilation and CUDA graphs are not the cause.",
    "patched": "The candidate was changed with apply_model, which the command below does not repeat.",
    "caches_off": "With vLLM's caches off, it {outcome}.",
    "in_eager": "In eager mode, it still shows.",
    "compiled": "In eager mode, it goes away: compilation or CUDA graphs cause it.",
    "argument": "It goes away without --engine-arg {name}, so that setting causes it.",
    "scheduling": "It goes away without --engine-arg {name}. That setting only decides what runs together "
    "and what stays cached, so it may just bring the fault out.",
    "arguments_cleared": "It still shows without each of these engine arguments: {names}.",
    "argument_needed": "Without --engine-arg {name}, vLLM did not run the case.",
    "plugin": "It goes away with vLLM's plugin {name} turned off, so that plugin causes it.",
    "plugins_cleared": "It still shows with each of these plugins turned off: {names}.",
    "setting": "The {name} is {ours} in the reference and {theirs} in the candidate.",
    "same_settings": "Read from that layer's modules on both sides, these are the same: {names}.",
    "dtypes": "The candidate ran in {theirs}, and the reference in {ours}.",
}


def said(code: str, **facts: Any) -> str:
    return SENTENCES[code].format(**facts)
