"""PEFT adapters: finding them and their base model, and what their files say. This does not import PEFT."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

from safetensors import SafetensorError, safe_open

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.hub import find_checkpoint, find_files, usable
from harness.core.errors import InputError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ACTIVATED = "an activated LoRA (aLoRA), which acts only from its invocation on"
_CONDITIONAL = {
    "alora_invocation_tokens": _ACTIVATED,
    "invocation_string": _ACTIVATED,
    "arrow_config": "an Arrow router, which chooses among other adapters",
    "XLORA": "an X-LoRA, which weighs other adapters in a pass of its own",
    "POLY": "a Poly adapter, which must be told each request's task",
}
"""By a key of the config or by the `peft_type`. IBM's own aLoRA package wrote `invocation_string`."""


def find_model(name: str, revision: str | None, weights: bool, adapters: Sequence[str] = ()) -> Checkpoint:
    """A checkpoint with its adapters. If `name` is itself an adapter, it is the first, on its own base."""
    found = tuple(_validated(find_files(adapter, None, weights), weights) for adapter in adapters)
    files = find_files(name, revision, weights)
    if not _is_adapter(files):
        return replace(usable(files, weights=weights), adapters=found)
    config = _validated(files, weights).read(CONFIG)
    remedy = f"Give the base as MODEL, and this as --adapter {name}."
    if not (base := config.get("base_model_name_or_path")):
        raise InputError(f"{name} is an adapter whose {CONFIG} names no base model. {remedy}")
    try:
        checkpoint = find_checkpoint(str(base), config.get("revision"), weights=weights)
    except InputError as error:
        raise InputError(f"{name} is an adapter whose base cannot be used. {error} Or: {remedy}") from None
    return replace(checkpoint, adapters=(files, *found))


def largest_rank(adapter: Checkpoint) -> int:
    config = adapter.read(CONFIG)
    ranks = [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    return max((rank for rank in ranks if isinstance(rank, int)), default=1)


def refuse_conditional(adapter: Checkpoint) -> None:
    """The reference calls the model with PEFT's layers in it. These kinds also need PEFT's own `forward`."""
    config = adapter.read(CONFIG)
    marks = {str(config["peft_type"]), *(key for key, value in config.items() if value)}
    for mark, kind in _CONDITIONAL.items():
        if mark in marks:
            raise InputError(
                f"{adapter.name} is {kind}, so the reference cannot apply it. Give a LoRA that acts on every "
                "token, or check the base model alone."
            )


def tensor_names(adapter: Checkpoint) -> list[str]:
    """Empty for weights in the older format, which only torch can read."""
    if not (path := adapter.folder / WEIGHTS[0]).is_file():
        return []
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy or save it again.") from None


def _is_adapter(files: Checkpoint) -> bool:
    """A folder that holds a whole model as well counts as that model."""
    is_whole = any(files.folder.glob("model*.safetensors")) or any(files.folder.glob("pytorch_model*.bin"))
    return (files.folder / CONFIG).is_file() and not is_whole


def _validated(adapter: Checkpoint, weights: bool) -> Checkpoint:
    config = adapter.read(CONFIG)
    if not config.get("peft_type"):
        raise InputError(
            f"{adapter.name} has no {CONFIG} with a peft_type. Give a folder that PEFT's save_pretrained "
            "wrote, or its name on the Hub."
        )
    if "num_virtual_tokens" in config:
        raise InputError(
            f"{adapter.name} is a learned prompt ({config['peft_type']}), which can be neither loaded by "
            "vLLM nor merged. Give a LoRA adapter."
        )
    try:
        json.loads((adapter.folder / CONFIG).read_text("utf-8"))  # As PEFT and vLLM read it.
    except ValueError:
        raise InputError(f"Save {adapter.folder / CONFIG} as UTF-8 with no byte order mark.") from None
    if weights and not (tensor_names(adapter) or (adapter.folder / WEIGHTS[1]).is_file()):
        raise InputError(f"{adapter.name} has no weights. Put its {WEIGHTS[0]} in {adapter.folder}.")
    return adapter
