"""Which of the files in a model's folder belong to the model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from harness.core.errors import InputError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
MODULE_FOLDER = re.compile(r"(\w+_)?\d+_\w+")
"""How sentence-transformers names the folder of a module, such as 1_Pooling."""
_SMALL = (".json", ".model", ".jinja", ".py", ".tiktoken", ".spm", ".bpe", ".vocab", ".codes")
SMALL_SUFFIXES = (*_SMALL, ".txt")
_LOADED = (*WEIGHT_SUFFIXES, *_SMALL, "vocab.txt", "merges.txt")


def gguf_refusal(name: str) -> InputError:
    return InputError(
        f"{name} has its weights only as GGUF, the format of llama.cpp, which cannot be checked. Give the "
        "checkpoint that it was converted from, with config.json and safetensors. A model card names it as "
        "base_model."
    )


def is_only_gguf(files: Iterable[str]) -> bool:
    """A repository of GGUF files may keep the matrix that they were quantised with, as imatrix.bin."""
    suffixes = {Path(file).suffix.lower() for file in files if "imatrix" not in file}
    return ".gguf" in suffixes and suffixes.isdisjoint(WEIGHT_SUFFIXES)


def model_files(folder: Path) -> list[Path]:
    """Those at the top, code and templates one level down, and the folders of modules and tokenizers."""
    files = {*folder.glob("*"), *folder.glob("*/*.py"), *folder.glob("*/*.jinja")}
    modules = folder / "modules.json"
    named = modules.read_text(errors="replace") if modules.is_file() else None
    for inner in folder.glob("*/"):
        is_module = named is not None and (MODULE_FOLDER.fullmatch(inner.name) or f'"{inner.name}' in named)
        if is_module or _holds_only_a_processor(inner):
            files.update(inner.rglob("*"))
    return sorted(f for f in files if f.is_file() and not f.name.startswith(".") and f.suffix != ".md")


def loadable_files(folder: Path) -> list[Path]:
    """Those that an engine looks for. A log or a report beside them may change freely."""
    return [file for file in model_files(folder) if file.name.endswith(_LOADED)]


def _holds_only_a_processor(folder: Path) -> bool:
    """A training run's checkpoint-500 has a tokenizer too, but is a model of its own."""
    names = {path.name for path in folder.glob("*config.json")}
    return bool(names) and names.isdisjoint({"config.json", "adapter_config.json"})
