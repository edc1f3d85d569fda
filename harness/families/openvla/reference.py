"""The reference for Prismatic and OpenVLA: the checkpoint's own code if it is trusted, or else ours.

The authors splice the patches in as embeddings, so their prompt does not show them. Here it holds
placeholders, as vLLM's does, so that the two can be compared.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from harness.families.openvla import family as openvla
from harness.families.shared import loading
from harness.families.shared.loading import read_json, read_weights

FIRST_TOO_NEW = (4, 50)
"""From this Transformers on, the authors' class no longer inherits `generate`."""


class Processor:
    """Takes one prompt, with one image or none."""

    def __init__(self, tokenizer: Any, pixels: Callable[[Image.Image], Any], placeholders: list[int]) -> None:
        self.tokenizer, self.pixels, self.placeholders = tokenizer, pixels, placeholders

    def __call__(self, text: Any, images: Any = None, return_tensors: str = "pt") -> Any:
        texts, images = _listed(text), _listed(images)
        if len(texts) != 1 or len(images) > 1:
            raise ValueError("Prismatic takes one prompt at a time, with at most one image")
        ids, media = self.tokenizer(texts[0])["input_ids"], {}
        if images:
            ids = [*ids[:1], *self.placeholders, *ids[1:]]
            media["pixel_values"] = torch.as_tensor(self.pixels(images[0])).numpy()[None]
        inputs = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], **media}
        return transformers.BatchFeature(inputs, tensor_type=return_tensors)


def load(folder: str, dtype: torch.dtype, asked: loading.Asked) -> tuple[Any, Any, Any]:
    """As `loading.load`."""
    stored = read_json(folder, "config.json")
    placeholders = [openvla.placeholder_id(stored)] * openvla.patches(stored)
    if asked.trust_remote_code and stored.get("auto_map"):
        _check_version()
        config, authors, model = loading.load(folder, dtype, asked)
        if model is not None:
            model.register_forward_pre_hook(partial(_drop_placeholders, len(placeholders)), with_kwargs=True)
        prepare = authors.image_processor
        processor = Processor(authors.tokenizer, lambda i: prepare(i)["pixel_values"][0], placeholders)
        return config, processor, model

    config = own_config(stored)
    # Given the text model's config, it has no reason to ask for the checkpoint's code.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, config=config.text_config, trust_remote_code=False
    )
    settings = read_json(folder, "preprocessor_config.json")
    processor = Processor(tokenizer, partial(openvla.pixels, settings=settings), placeholders)
    if not asked.weights:
        return config, processor, None
    from harness.families.openvla.model import Prismatic

    model = Prismatic.from_weights(config, read_weights(folder), dtype, asked.model_kwargs)
    if generation := read_json(folder, "generation_config.json"):
        model.generation_config = transformers.GenerationConfig(**generation)
    return config, processor, model.to(loading.device()).eval()


def own_config(stored: dict[str, Any]) -> Any:
    config = transformers.PretrainedConfig()
    config.text_config = transformers.AutoConfig.for_model(**{"model_type": "llama", **stored["text_config"]})
    for key in ("model_type", "timm_model_ids", "timm_override_act_layers", "image_sizes"):
        setattr(config, key, stored[key])
    return config


def _check_version() -> None:
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= FIRST_TOO_NEW:
        raise ValueError(
            f"the checkpoint's own code does not run under Transformers {transformers.__version__}. Name the "
            "engine hf@4.40.1, or leave out --trust-remote-code to use the built-in reference"
        )


def _drop_placeholders(count: int, _model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """The authors' model puts the patches back in this place. A decoding step has one token, and none."""
    if inputs.get("pixel_values") is None or inputs["input_ids"].shape[1] <= count:
        return None
    per_token = {key: inputs[key] for key in ("input_ids", "attention_mask") if inputs.get(key) is not None}
    shorter = {key: torch.cat([row[:, :1], row[:, 1 + count :]], dim=1) for key, row in per_token.items()}
    return args, {**inputs, **shorter}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]
