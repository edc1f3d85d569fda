"""What a survey and `--repro` ask of Transformers. In a worker, a model that crashes costs little."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.models.auto import modeling_auto

from harness.core.errors import InputError
from harness.tiny import write_tiny
from harness.tiny.shrinking.defaults import require_text_model, text_model_types
from harness.tiny.shrinking.pooling import FORMS, architecture_for
from harness.tiny.shrinking.variants import variants_of
from harness.tiny.vision import MODEL_TYPES

_WITH_MEDIA = {"vision": "IMAGE_TEXT_TO_TEXT", "other": "MULTIMODAL_LM SPEECH_SEQ_2_SEQ"}
_TAGGERS = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES


def model_types() -> dict[str, dict[str, str]]:
    """Each type that generates: its `architecture`, its `kind`, and `unwritten`, why it has no checkpoint."""
    found = {}
    for kind, tables in reversed(_WITH_MEDIA.items()):
        for table in tables.split():
            for name, classes in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES", {}).items():
                why = "It takes more than text, and its tiny checkpoint has not been written yet."
                architecture = classes if isinstance(classes, str) else classes[0]
                found[name] = {"architecture": architecture, "kind": kind, "unwritten": why}
    for name, architecture in text_model_types().items():
        try:
            require_text_model(name)
            found[name] = {"architecture": architecture, "kind": "text", "unwritten": ""}
        except InputError as error:
            found.setdefault(name, {"architecture": architecture, "kind": "other", "unwritten": str(error)})
    for name, architecture in MODEL_TYPES.items():
        if name in transformers.CONFIG_MAPPING:
            found[name] = {"architecture": architecture, "kind": "vision", "unwritten": ""}
    return found


def pooling_types() -> dict[str, dict[str, str]]:
    """For each type that takes only text, its architecture for each pooling task that it has a class for."""
    found = {}
    for name in {*text_model_types(), *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *_TAGGERS}:
        if not transformers.CONFIG_MAPPING[name].sub_configs:
            found[name] = {form: named for form in FORMS if (named := architecture_for(name, form))}
    return found


def variants(model_type: str) -> list[str]:
    return variants_of(model_type)


def write(model_type: str, variant: str | None, folder: str) -> None:
    write_tiny(f"type:{model_type}", folder, variant=variant)


def supply(name: str, source: str, folder: str) -> None:
    """Copy a tiny checkpoint, adding what its config implies: a tied `head`, or zeros as `mixer bias`."""
    path = Path(shutil.copytree(source, folder)) / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    for key, tensor in [*weights.items()]:
        if name == "head" and key.endswith(("embed_tokens.weight", "embedding.weight")):
            weights.setdefault("lm_head.weight", tensor.clone())
        if name == "mixer bias" and key.endswith("mamba.out_proj.weight"):
            weights.setdefault(key.removesuffix("weight") + "bias", tensor.new_zeros(len(tensor)))
    safetensors.torch.save_file(weights, path, {"format": "pt"})


def shrink(source: str, folder: str, trusts: bool) -> None:
    write_tiny(Path(source), folder, trust_remote_code=trusts)


def build_as_script(code: str, config: str, source: str, folder: str) -> None:
    """`code` is our own function `build`, as a script of `--repro` has it."""
    names: dict[str, Any] = {"json": json, "re": re, "safetensors": safetensors, "torch": torch}
    names |= {"transformers": transformers, "Path": Path, "CONFIG": json.loads(config), "SOURCE": source}
    exec(code, names)
    with torch.no_grad():
        names["build"](folder)
