"""From a model's name to a folder on this machine, before any engine starts."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path, PurePosixPath

from harness.core.checkpoint import MODULE_FOLDER, WEIGHT_SUFFIXES, Checkpoint, one_layout
from harness.core.errors import EngineError, InputError

SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm", ".bpe", ".vocab", ".codes")
LOOKUP_SECONDS = 10


def find_files(name: str, revision: str | None, weights: bool) -> Checkpoint:
    """Both engines read the one folder that this gives, so they cannot get different revisions."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision:
            raise InputError(f"{name} is a folder, so it has no revision {revision}. Leave the revision out.")
        return Checkpoint(name, path.resolve())
    if path.is_file():
        raise InputError(f"{name} is a file. Give the checkpoint's folder, or its name on the Hub.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(
            f"There is no folder {name!r}. Give a checkpoint's folder, or a Hub name: org/model."
        )
    folder = _download(name, revision, weights)
    return Checkpoint(name, folder, folder.name)


def find_checkpoint(
    name: str, revision: str | None = None, *, weights: bool = True, config: bool = True
) -> Checkpoint:
    checkpoint = find_files(name, revision, weights)
    if config and not checkpoint.config and checkpoint.read("params.json"):
        raise InputError(
            f"{name} is only in Mistral's own format, which Transformers cannot read. Give a copy that has "
            "config.json and model*.safetensors too, as most of Mistral's on the Hub do."
        )
    if config and not checkpoint.config:
        raise InputError(f"{name} has no config.json. Give a checkpoint in the format of Transformers.")
    if weights and not checkpoint.weight_bytes:
        raise InputError(
            f"{name} has no weights in {checkpoint.folder}. Fetch them, or compare only the prompts and "
            "pixels with --inputs-only."
        )
    return checkpoint


@cache
def _download(name: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.model_info(name, revision=revision, timeout=LOOKUP_SECONDS)
    except Exception as error:
        return _from_cache(name, revision, error)
    files = _wanted([file.rfilename for file in info.siblings or []], weights)
    kept = Path(
        hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots", str(info.sha)
    )
    if files and all((kept / file).is_file() for file in files):
        return kept
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        raise _gated(name) from None
    except Exception as error:
        raise EngineError(
            f"{name} could not be downloaded: {error}. Check the network and the disk."
        ) from None


def _from_cache(name: str, revision: str | None, error: Exception) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    for file in ("config.json", "tokenizer_config.json", "adapter_config.json"):
        if isinstance(found := hub.try_to_load_from_cache(name, file, revision=revision), str):
            return Path(found).parent
    if isinstance(error, errors.GatedRepoError):
        raise _gated(name) from None
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        raise InputError(
            f"{name}{f' at {revision}' if revision else ''} is neither a folder nor a model that the Hub "
            "will give. Check its spelling. If it is private or gated, get access and set HF_TOKEN."
        ) from None
    raise InputError(
        f"{name} is neither a folder nor in the Hub's cache, and the Hub cannot be reached "
        f"({type(error).__name__}). Check its spelling, or connect once to download it."
    ) from None


def _gated(name: str) -> InputError:
    return InputError(f"{name} is gated. Ask for access on its Hub page, then set HF_TOKEN.")


def _wanted(files: list[str], weights: bool) -> list[str]:
    """The files that the engines read: at the top, and in the folders of sentence-transformers' modules."""
    folders: dict[str, list[str]] = {}
    for file in files:
        if "/" not in file or ("modules.json" in files and MODULE_FOLDER.fullmatch(file.partition("/")[0])):
            folders.setdefault(file.rpartition("/")[0], []).append(file)
    return [file for together in folders.values() for file in _in_one_format(together, weights)]


def _in_one_format(files: list[str], weights: bool) -> list[str]:
    wanted = [file for file in files if file.endswith(SMALL_SUFFIXES)]
    for suffix in WEIGHT_SUFFIXES if weights else ():
        found = [file for file in files if PurePosixPath(file).suffix == suffix]
        if found:
            return wanted + one_layout(found)
    return wanted
