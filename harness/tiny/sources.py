"""Tells a model type from a checkpoint, and chooses what writes its tiny checkpoint."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import transformers

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.hub import find_checkpoint
from harness.core.errors import InputError
from harness.tiny import vision
from harness.tiny.shrinking.defaults import require_text_model, text_model_types
from harness.tiny.shrinking.pooling import FORMS, write_pooling
from harness.tiny.shrinking.remote import uses_own_code
from harness.tiny.shrinking.write import write_from_checkpoint, write_from_type, write_with_code

TYPE_PREFIX = "type:"

Writer = Callable[[Path, int], None]
"""It is given an empty folder and a seed."""


def writer_for(
    source: str | Path, variant: str | None, families: Sequence[str], trust_remote_code: bool
) -> Writer:
    """`families` are the names that have a checkpoint of their own, to offer in place of a wrong one."""
    if isinstance(source, str):
        name = source.removeprefix(TYPE_PREFIX)
        if variant in FORMS and name in transformers.CONFIG_MAPPING:
            return lambda folder, seed: write_pooling(name, str(variant), folder, seed)
        if name in vision.MODEL_TYPES:
            return _for_vision(name, variant)
        if name in transformers.CONFIG_MAPPING:
            return _for_type(name, variant, families)
        if source in families:
            raise InputError(f"The family {source} has no variants. Leave the variant out.")
        if name != source or not ("/" in source or Path(source).expanduser().exists()):
            close = difflib.get_close_matches(name, [*text_model_types(), *vision.MODEL_TYPES], n=1)
            raise _none_for(name, f"Did you mean {close[0]}?" if close else "", families)
    checkpoint = find_checkpoint(str(source), weights=False)
    if checkpoint.quantised:
        logging.getLogger(__name__).warning(
            "%s is quantised. Its tiny checkpoint is not, and has float32 weights.", checkpoint.name
        )
    if uses_own_code(checkpoint, trust_remote_code):
        return lambda folder, seed: write_with_code(checkpoint, folder, seed, variant)
    if str(checkpoint.config.get("model_type")) in vision.MODEL_TYPES:
        return _for_vision(checkpoint, variant)
    return lambda folder, seed: write_from_checkpoint(checkpoint, folder, seed, variant)


def _for_vision(source: str | Checkpoint, variant: str | None) -> Writer:
    if variant is not None:
        raise InputError("A vision model has no variants. Leave the variant out.")
    return lambda folder, seed: vision.write_vision(source, folder, seed)


def _for_type(model_type: str, variant: str | None, families: Sequence[str]) -> Writer:
    try:
        require_text_model(model_type)
    except InputError as error:
        raise _none_for(model_type, str(error), families) from None
    return lambda folder, seed: write_from_type(model_type, folder, seed, variant)


def _none_for(name: str, reason: str, families: Sequence[str]) -> InputError:
    choices = f"Give a model type, a folder, a Hub name (org/model) or one of: {', '.join(families)}."
    return InputError(" ".join(filter(None, [f"There is no tiny checkpoint for {name!r}.", reason, choices])))
