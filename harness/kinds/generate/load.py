"""How much of the `load` suite a check gets."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from harness.cases.edge import SHARED_PREFIX, sized_picture
from harness.cases.load import SIZES, Traffic
from harness.cases.suites import plain_cases
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import IMAGE_MARK, Case, Turn
from harness.core.errors import InputError
from harness.kinds.generate.aim import Aim

MOST_SCORES = 1 << 29
"""2 GiB in float32, of which Transformers makes a few copies."""


def load_cases(aim: Aim, spool: Path) -> list[Case]:
    """`full` has a short round of it, and `quick` the cheapest part unless it sweeps images."""
    options, family, checkpoint = aim.options, aim.family, aim.family.checkpoint
    suite, has_images = options.suite or "quick", checkpoint.takes_images and options.size_factors != ()
    if options.inputs_only and suite == "load":
        raise InputError("--suite load needs a running engine. Leave out it, or --inputs-only.")
    is_spared = suite == "quick" and (has_images or family.needs_media or options.gates)
    if options.inputs_only or suite == "edge" or is_spared:
        return []
    limits = [aim.limit or checkpoint.long_rope_context, checkpoint.context, aim.candidate.context]
    limits += [_longest_with_eager_attention(checkpoint)]
    traffic = Traffic(checkpoint, min(filter(None, limits), default=None), options.seed or 0)
    if suite == "quick":
        cases = traffic.cheapest()
    elif family.needs_media:
        cases = list(traffic.staggered(plain_cases(family, options.size_factors, spool) * 2))
    else:
        cases = traffic.waves(SIZES[suite], _with_images(family.takes_conversations) if has_images else [])
    if options.gates:  # A gate is on greedy decoding.
        cases = [case for case in cases if set(case.settings["sampling"]) <= {"temperature", "ignore_eos"}]
    return [replace(case, is_added=suite != "load") for case in cases]


def _longest_with_eager_attention(checkpoint: Checkpoint) -> int | None:
    """With a soft cap or with sinks, Transformers holds a score for each head and each pair of tokens."""
    config = checkpoint.text_config
    if not (config.get("attn_logit_softcapping") or config.get("model_type") == "gpt_oss"):
        return None
    return math.isqrt(MOST_SCORES // config.get("num_attention_heads", 32))


def _with_images(takes_text: bool) -> list[Case]:
    """The last two differ only in their images' pixels, which a prefix cache has to tell apart."""
    wide, tall = sized_picture(120, 80), sized_picture(80, 120)
    turned = replace(wide, name="120x80, turned", source=lambda: wide.source().rotate(180))  # type: ignore[operator]
    short, long = (Turn("user", IMAGE_MARK),), (Turn("user", IMAGE_MARK + SHARED_PREFIX * takes_text),)
    return [
        Case("image", short, (tall,)),
        Case("the same image", short, (tall,)),
        Case("image before a long text", long, (wide,)),
        Case("another image before that text", long, (turned,)),
    ]
