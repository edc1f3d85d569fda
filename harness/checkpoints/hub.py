"""From a model's name to a folder on this machine, before any engine starts."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.hub_snapshots import cache_notes, find_snapshot
from harness.checkpoints.model_files import gguf_refusal, is_only_gguf
from harness.core.errors import InputError


def find_files(name: str, revision: str | None, weights: bool) -> Checkpoint:
    """Both engines read the one folder that this gives, so they cannot get different revisions."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision:
            raise InputError(f"{name} is a folder, so it has no revision {revision}. Leave the revision out.")
        return Checkpoint(name, path.resolve())
    if _names_gguf(name, path):
        raise gguf_refusal(name)
    if path.is_file():
        raise InputError(f"{name} is a file. Give the checkpoint's folder, or its name on the Hub.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(
            f"There is no folder {name!r}. Give a checkpoint's folder, or a Hub name: org/model."
        )
    folder = find_snapshot(name, revision, weights)
    return Checkpoint(name, folder, folder.name)


def _names_gguf(name: str, path: Path) -> bool:
    """A file under any name, a file in a repository, or a repository with a quantisation, as in a/b:Q4_0."""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    return bool(re.fullmatch(r"(?i)(.*/.*/.*|[^/]*)\.gguf|[\w./-]+:(UD-)?(I?Q\d\w*|B?F16)", name))


def find_checkpoint(name: str, revision: str | None = None, *, weights: bool = True) -> Checkpoint:
    return usable(find_files(name, revision, weights), weights=weights)


def usable(checkpoint: Checkpoint, *, weights: bool) -> Checkpoint:
    """Raises InputError unless it has a config, and weights if those are asked for."""
    name, folder = checkpoint.name, checkpoint.folder
    is_lacking = not checkpoint.config or (weights and not checkpoint.weight_bytes)
    if is_lacking and is_only_gguf(path.name for pattern in ("*", "*/*") for path in folder.glob(pattern)):
        raise gguf_refusal(name)
    if not checkpoint.config and checkpoint.read("params.json"):
        raise InputError(
            f"{name} is only in Mistral's own format, which Transformers cannot read. Give a copy that has "
            "config.json and model*.safetensors too, as most of Mistral's on the Hub do."
        )
    if not checkpoint.config:
        raise InputError(f"{name} has no config.json. Give a checkpoint in the format of Transformers.")
    if weights and not checkpoint.weight_bytes:
        raise InputError(
            f"{name} has no weights in {checkpoint.folder}. Fetch them, or compare only the prompts and "
            "pixels with --inputs-only."
        )
    return checkpoint


def hub_notes(*checkpoints: Checkpoint) -> list[str]:
    """One for each of these, or of their adapters, that came from the cache since the Hub did not answer."""
    folders = dict.fromkeys(one.folder for each in checkpoints for one in (each, *each.adapters))
    return [cache_notes[folder] for folder in folders if folder in cache_notes]
