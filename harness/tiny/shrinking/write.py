"""Writes a shrunk checkpoint's files."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.model_files import SMALL_SUFFIXES
from harness.core.errors import InputError
from harness.core.system.files import write_json
from harness.tiny.shared.tokenizer import chat_template, write_tokenizer
from harness.tiny.shared.weights import as_saved, save_weights
from harness.tiny.shrinking.classes import BROUGHT, Config, resolve
from harness.tiny.shrinking.config import shrink_config
from harness.tiny.shrinking.defaults import default_config, require_text_model, text_model_types
from harness.tiny.shrinking.remote import copy_code, own_classes
from harness.tiny.shrinking.table import Exceptions, exceptions_for
from harness.tiny.shrinking.variants import with_variant
from harness.tiny.shrinking.weights import build

_TOKENIZER_FILES = re.compile(
    r"token|vocab|merges|spiece|sentencepiece|tekken|chat_template|processor_config"
)
_VOCABULARY_FILES = re.compile(r"tokenizer\.json|vocab|tekken|\.(model|tiktoken|spm)$")


def write_from_type(model_type: str, folder: Path, seed: int = 0, variant: str | None = None) -> None:
    """Shrink the config class's defaults into the empty `folder`, with a byte-level tokenizer."""
    require_text_model(model_type)
    config = shrink_config(with_variant(default_config(model_type), variant))
    vocabulary = write_tokenizer(folder, template=chat_template(), as_qwen=model_type == "qwen2")
    config.update({name: vocabulary.pad_id for name in config if name.endswith("_token_id")})
    config.update({name: len(vocabulary.ids) for name in config if name.startswith("vocab_size")})
    config.update(vocabulary.token_config, architectures=[text_model_types()[model_type]])
    write_json(folder / "generation_config.json", vocabulary.token_config)
    _write_model(folder, _spelled_out(config), vocabulary.special_ids, seed)


def write_from_checkpoint(
    source: Checkpoint, folder: Path, seed: int = 0, variant: str | None = None
) -> None:
    """Shrink a checkpoint's config into the empty `folder`, and keep its tokenizer and chat template."""
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str):
        raise InputError(f"The config.json of {source.name} has no model_type. Add the one that it is of.")
    require_text_model(model_type)
    copy_tokenizer(source, folder)
    config = shrink_config(with_variant(source.config, variant))
    if brought := BROUGHT.get():
        config["auto_map"] = source.config["auto_map"]
    usual = brought.model.__name__ if brought and brought.model else text_model_types()[model_type]
    config["architectures"] = config.get("architectures") or [usual]
    _write_model(folder, config, never_generated(source, resolve(config).vocab_size), seed)


def write_with_code(source: Checkpoint, folder: Path, seed: int = 0, variant: str | None = None) -> None:
    """The same with the classes that the checkpoint brings. It keeps their code and its `auto_map`."""
    with own_classes(source):
        write_from_checkpoint(source, folder, seed, variant)
    copy_code(source, folder)


def copy_tokenizer(source: Checkpoint, folder: Path) -> None:
    """With its chat templates, its generation config and any processor."""
    files = [path for path in source.folder.iterdir() if path.is_file() and path.suffix in SMALL_SUFFIXES]
    if not any(_VOCABULARY_FILES.search(path.name) for path in files):
        raise InputError(f"{source.name} has no tokenizer. Put its tokenizer's files beside config.json.")
    for path in files:
        if _TOKENIZER_FILES.search(path.name) or path.name == "generation_config.json":
            shutil.copyfile(path, folder / path.name)
    if (templates := source.folder / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name, copy_function=shutil.copyfile)


def never_generated(source: Checkpoint, rows: int) -> list[int]:
    """The special tokens, and the rows of the head that only pad it."""
    if source.tokenizer is None:
        return source.end_tokens
    special = [index for index, token in source.tokenizer.get_added_tokens_decoder().items() if token.special]
    return sorted({*source.end_tokens, *special, *range(source.tokenizer.get_vocab_size(), rows)})


def _spelled_out(config: Config) -> Config:
    """With the values that the class derives, and the rope under the names that most of the Hub has."""
    resolved = resolve(config).to_dict()
    config = {name: resolved.get(name) if value is None else value for name, value in config.items()}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return config
    older = {name: value for name, value in config.items() if name != "rope_parameters"}
    older.update({name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope})
    older.update({} if rope.get("rope_type") == "default" else {"rope_scaling": rope})
    return older if resolve(older).rope_parameters == resolved["rope_parameters"] else config


def _write_model(folder: Path, config: Config, special_ids: Sequence[int], seed: int) -> None:
    weights = as_saved(build(config, special_ids, seed))
    # A checkpoint's own model saves its weights under the names that it loads them by.
    is_own = (brought := BROUGHT.get()) and brought.model
    exceptions = Exceptions() if is_own else exceptions_for(config["model_type"])
    for pattern, published in exceptions.rename.items():
        weights = {re.sub(pattern, published, name): value for name, value in weights.items()}
    for unused, like in exceptions.unused_weights.items():
        copies = {
            name.replace(like, unused): value.clone() for name, value in weights.items() if like in name
        }
        weights = copies | weights
    save_weights(folder, weights)
    write_json(folder / "config.json", {**config, "torch_dtype": "float32"})
