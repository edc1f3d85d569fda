"""Shrinking a checkpoint that brings its own code."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.model_files import model_files
from harness.core.errors import InputError, needs_trust
from harness.tiny.shrinking.classes import BROUGHT, Brought, blaming
from harness.tiny.shrinking.defaults import text_model_types

CONFIG, MODEL = "AutoConfig", "AutoModelForCausalLM"


def uses_own_code(source: Checkpoint, is_trusted: bool) -> bool:
    """Many checkpoints keep an `auto_map` after Transformers has their model. Those need no trust."""
    named = source.config.get("auto_map") or {}
    if not isinstance(named, dict):
        raise InputError(f"The auto_map in the config.json of {source.name} is no JSON object. Repair it.")
    has_code = any(name == CONFIG or name.startswith("AutoModel") for name in named)
    if has_code and not is_trusted and not _is_in_transformers(source):
        raise needs_trust(source.name)
    return has_code and is_trusted


@contextmanager
def own_classes(source: Checkpoint) -> Iterator[None]:
    """Run its code. Within the block, its model type stands for the classes that it brings."""
    named = source.config["auto_map"]
    if source.takes_images or "audio_config" in source.config:
        advice = " Leave --trust-remote-code out, to use Transformers' code." * _is_in_transformers(source)
        raise InputError(
            f"{source.name} takes other input than text, and no rule shrinks its own code for that."
            f"{advice or ' Check it at its full size.'}"
        )
    if MODEL not in named and not _is_in_transformers(source):
        raise InputError(
            f"The auto_map of {source.name} names no {MODEL}, and only such a model can be shrunk. Add that "
            "entry to its config.json if it has the class."
        )
    with blaming(f"import the code of {source.name}"):
        try:
            config, model = (
                get_class_from_dynamic_module(named[name], source.folder) if name in named else None
                for name in (CONFIG, MODEL)
            )
        except OSError as error:  # It would pass for a folder that cannot be written.
            raise ImportError(str(error)) from None
    before = BROUGHT.set(Brought(config, model))
    try:
        yield
    finally:
        BROUGHT.reset(before)


def copy_code(source: Checkpoint, folder: Path) -> None:
    for path in model_files(source.folder):
        if path.suffix == ".py":
            (copy := folder / path.relative_to(source.folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _is_in_transformers(source: Checkpoint) -> bool:
    model_type, names = str(source.config.get("model_type")), source.config.get("architectures") or []
    usual = text_model_types().get(model_type)
    return model_type in transformers.CONFIG_MAPPING and all(
        usual is None or name.lower() == usual.lower() or name in dir(transformers)
        for name in map(str, names)
    )
