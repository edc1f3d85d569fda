"""Which of a Hub repository's files an engine reads. The rest, such as other formats, stay on the Hub."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from harness.checkpoints.checkpoint import one_layout
from harness.checkpoints.model_files import MODULE_FOLDER, SMALL_SUFFIXES, WEIGHT_SUFFIXES

_RARE_SMALL = re.compile(r"\.(model\.v\w+|tokenizer|ttf)$")
"""Mistral's and ProphetNet's tokenizers, and the font in which ERNIE's processor draws a frame's time."""
_READ_FOLDERS = re.compile(r"additional_chat_templates|\w*tokenizer\w*|adapters|whisper-large-v3")
"""Transformers reads named templates and a processor's further tokenizers from folders. vLLM reads those of
Jina's task adapters, and of Kimi-Audio's encoder."""
_UNREAD_FOLDERS = re.compile(r"\..*|onnx|openvino|coreml|original|runs|logs|checkpoint-\d+|global_step\d+")
"""Exports, and what a trainer leaves behind. A checkpoint's own code may read any other folder."""
_SIDE_WEIGHTS = {"sparse_linear.pt", "colbert_linear.pt", "mask_embedding.pt", "spk_dict.pt"}
"""These are loaded beside the main weights, whatever format those have."""


def wanted_files(files: Sequence[str], weights: bool, snapshot: Path) -> list[str]:
    """Some files name others, so the answer may grow once they are in `snapshot`."""
    configs = filter(Path.is_file, snapshot.glob("*config.json"))
    has_code = any(b'"auto_map"' in path.read_bytes() for path in configs)
    modules = tuple(f"{path}/" for path in _module_folders(snapshot))
    folders: dict[str, list[str]] = {}
    for file in files:
        folders.setdefault(file.rpartition("/")[0], []).append(file)
    wanted = []
    for folder, together in folders.items():
        top = folder.partition("/")[0]
        is_module = "modules.json" in files and MODULE_FOLDER.fullmatch(top)
        if not folder or is_module or f"{folder}/".startswith(modules) or _READ_FOLDERS.fullmatch(top):
            wanted += _in_one_format(together, weights)
        elif has_code and not _UNREAD_FOLDERS.fullmatch(top):
            wanted += _in_one_format(together, weights=False)
    shards = [file for file in indexed_weights(snapshot) if file in files] if weights else []
    return list(dict.fromkeys([*wanted, *shards]))


def indexed_weights(snapshot: Path) -> list[str]:
    """The shards that the weights' index names, which may lie in folders."""
    for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        if (snapshot / index.removesuffix(".index.json")).is_file():
            break  # Transformers prefers a single file to an index.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            return sorted(set(json.loads((snapshot / index).read_bytes())["weight_map"].values()))
    return []


def _module_folders(snapshot: Path) -> Iterator[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):  # `tasks` says what is wrong with it.
        yield from (module["path"] for module in json.loads((snapshot / "modules.json").read_bytes()))


def _in_one_format(files: list[str], weights: bool) -> list[str]:
    wanted = [file for file in files if file.endswith(SMALL_SUFFIXES) or _RARE_SMALL.search(file)]
    wanted += [file for file in files if weights and file in _SIDE_WEIGHTS]
    for suffix in WEIGHT_SUFFIXES if weights else ():
        if found := [file for file in files if PurePosixPath(file).suffix == suffix]:
            return wanted + one_layout(found)
    return wanted
