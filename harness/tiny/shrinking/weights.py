"""Random weights for any architecture, with none left at a value that hides it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from harness.core.errors import InputError
from harness.tiny.shared.weights import SHARPNESS, normal, quieten
from harness.tiny.shrinking.classes import BROUGHT, blaming, resolve

MOST_PARAMETERS = 300_000_000
"""Room for the embeddings of the largest vocabularies. Beyond it, some size has escaped the rules."""
PROBE_LENGTH = 160

_CENTRES = {"A_log": -1.0, "dt_bias": -1.5, "dt_proj.bias": -1.5, "sinks": 2.0}
"""A state must fade slowly enough to be remembered, and a sink must be large enough to draw attention."""
_GAINS = {r"\.[qk]_proj\.weight$": 1.5, r"\.(q|kv)_a_proj\w*\.weight$": 0.25}
"""Attention must be far from flat, and a latent must be small enough for its norm's epsilon to count."""


def randomise(model: Any, seed: int) -> None:
    """Fill every parameter of a newly built torch module, and every buffer that is saved with them."""
    saved = model.state_dict().keys()
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        parameter.data.copy_(_values(name, parameter.data, owner, seed))
    for name, buffer in model.named_buffers():
        if name not in saved or not buffer.numel():
            continue
        if name.endswith("tid2eid"):
            # A table of each token's experts, in place of a router.
            scores = normal(name, (len(buffer), model.config.get_text_config().n_routed_experts), seed)
            buffer.copy_(scores.topk(buffer.shape[1]).indices)
        elif buffer.is_floating_point() and (start := _constant(buffer)) is not None:
            noise = 0.1 * normal(name, buffer.shape, seed)
            buffer.copy_(start * (1 + noise) if start else noise)


def _values(name: str, initial: torch.Tensor, owner: Any, seed: int) -> torch.Tensor:
    noise, kind = normal(name, initial.shape, seed), type(owner).__name__
    for ending, centre in _CENTRES.items():
        if name.endswith(ending):
            return centre + 0.5 * noise
    if name.endswith("bias"):
        return 0.1 * noise
    if "norm" in kind.lower() or (initial.squeeze().ndim < 2 and not isinstance(owner, torch.nn.Linear)):
        # Some norms store their scale less one, and so start at 0.
        return (_constant(initial) or 0.0) + 0.2 * noise
    if kind == "Conv1D":
        inputs = initial.shape[0]
    else:
        inputs = initial[0].numel() if kind.startswith("Conv") else initial.shape[-1]
    gain = next((gain for pattern, gain in _GAINS.items() if re.search(pattern, name)), 1.0)
    return noise * gain / math.sqrt(inputs)


def _constant(values: torch.Tensor) -> float | None:
    """The one value that a tensor starts with, if it is not random."""
    first = float(values.flatten()[0])
    return first if math.isfinite(first) and bool((values == first).all()) else None


def build(
    config: Mapping[str, Any], special_ids: Sequence[int], seed: int, auto_class: str = "AutoModelForCausalLM"
) -> Any:
    """The model of a shrunk config, with random weights and logits that are not flat."""
    with blaming(f"run a shrunk {config['model_type']}"), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            _refuse_large(_new_model(config, auto_class))
        torch.manual_seed(0)
        model = _new_model(config, auto_class).float().eval()
        randomise(model, seed)
        _sharpen(model, seed)
        head = model.get_output_embeddings().weight
        quieten(head, [token for token in special_ids if token < len(head)])
    return model


def probe(model: Any) -> torch.Tensor:
    """The logits for a fixed text that passes every window and threshold."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = normal("probe", (1, PROBE_LENGTH), 0).mul(1e5).long() % vocabulary
    with blaming(f"run a shrunk {model.config.model_type}"), torch.no_grad():
        return model(input_ids=ids, use_cache=False).logits[0]


def _new_model(config: Mapping[str, Any], auto_class: str) -> Any:
    # The default kernel leaves a soft cap out.
    kernel = {"attn_implementation": "eager"} if config.get("attn_logit_softcapping") else {}
    if (brought := BROUGHT.get()) and brought.model:
        return brought.model._from_config(resolve(config), **kernel)
    return getattr(transformers, auto_class).from_config(resolve(config), **kernel)


def _refuse_large(model: Any) -> None:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    if sum(sizes.values()) > MOST_PARAMETERS:
        raise InputError(
            f"A shrunk {model.config.model_type} would still have {sum(sizes.values()):,} parameters, as no "
            f"rule knows the field that sizes {max(sizes, key=sizes.__getitem__)}. Lower that field in a "
            "copy of the config, and shrink the copy."
        )


def _sharpen(model: Any, seed: int) -> None:
    """Give the logits a spread of about `SHARPNESS`, whatever multipliers and caps the config has."""
    head = model.get_output_embeddings().weight.data
    is_tied = head.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    norm = _last_norm(model, head.shape[1]) if is_tied else None
    scaled, offset = head, 0.0
    if norm is not None:
        # A tied head repeats its input for ever unless the last norm flips some signs. The gain goes there
        # too, as large embeddings would drown the context.
        scaled, offset = norm, 1 - round(float(norm.mean()))
        norm.add_(offset).mul_(normal("signs", norm.shape, seed).sign()).sub_(offset)
    spread = float(probe(model).std(dim=-1).mean())
    if not 0 < spread < math.inf:
        raise InputError(
            f"A shrunk {model.config.model_type} gives flat or non-finite logits in Transformers."
        )
    # A coarse step, so that another machine's rounding leads to the same weights.
    gain = 2 ** (round(2 * math.log2(SHARPNESS / spread)) / 2)
    scaled.add_(offset).mul_(gain).sub_(offset)


def _last_norm(model: Any, width: int) -> torch.Tensor | None:
    """The scale of the norm that runs last."""
    ran: list[torch.Tensor] = []
    with ExitStack() as undo:
        for module in model.modules():
            weight = getattr(module, "weight", None)
            if "norm" in type(module).__name__.lower() and weight is not None and weight.shape == (width,):
                undo.callback(
                    module.register_forward_hook(lambda own, *_: ran.append(own.weight.data)).remove
                )
        probe(model)
    return ran[-1] if ran else None
