"""Writes the checkpoint that a description gives."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.core.system.files import write_json
from harness.tiny.shared.tokenizer import BOS, PLAIN_ADDED, Vocabulary, chat_template, write_tokenizer
from harness.tiny.shared.weights import start_model
from harness.tiny.vision.description import Description
from harness.tiny.vision.weights import save_as_published, write_model

_TURN_START, _TURN_END = "<|im_start|>", "<|im_end|>"


def write_described(model_type: str, description: Description, folder: Path, seed: int) -> None:
    vocabulary = _write_tokenizer(description, folder)
    _write_processor(description, folder)
    config = {
        "model_type": model_type,
        "architectures": [description.architecture],
        **description.config,
        **{key: vocabulary.ids[token] for key, token in _tokens_in(description.config).items()},
    }
    if "text_config" in config:
        config["text_config"] = _with_vocabulary(config["text_config"], vocabulary)
    else:
        config = _with_vocabulary(config, vocabulary)
    if description.family_weights:
        save_as_published(folder, start_model(folder, config, vocabulary, seed))
    else:
        write_json(folder / "generation_config.json", vocabulary.token_config)
        write_model(folder, config, vocabulary.special_ids, seed)


def _with_vocabulary(text: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    sizes = ["vocab_size", *(key for key in text if key.startswith("vocab_size"))]
    return {**vocabulary.token_config, **text, **dict.fromkeys(sizes, len(vocabulary.ids))}


def _tokens_in(config: Mapping[str, Any]) -> dict[str, str]:
    return {key: value for key, value in config.items() if key.endswith(("_token_id", "_token_index"))}


def _write_tokenizer(description: Description, folder: Path) -> Vocabulary:
    named = description.named_tokens
    special = [*_tokens_in(description.config).values(), *named.values(), *description.special_tokens]
    settings: dict[str, Any] = {**named, "extra_special_tokens": dict(named)} if named else {}
    if description.chatml:
        special = [_TURN_START, _TURN_END, *special]
        template = chat_template(
            image=description.image, video=description.video, start="", opening=_TURN_START, close=_TURN_END
        )
        settings.update(as_qwen=True, eos_token=_TURN_END, tokenizer_class="Qwen2Tokenizer")
    else:
        template = chat_template(image=description.image, video=description.video)
    return write_tokenizer(
        folder,
        special=list(dict.fromkeys(special)),
        added=[*PLAIN_ADDED, *description.plain_tokens],
        form=f"{BOS} $A" if description.adds_bos and not description.chatml else "$A",
        template=template if description.image else None,
        **settings,
    )


def _write_processor(description: Description, folder: Path) -> None:
    owner = {key: value for key, value in description.processor.items() if key == "processor_class"}
    files = {
        "processor_config.json": description.processor,
        "preprocessor_config.json": description.image_processor,
        "video_preprocessor_config.json": description.video_processor,
    }
    for name, settings in files.items():
        if settings:
            write_json(folder / name, {**owner, **settings})
