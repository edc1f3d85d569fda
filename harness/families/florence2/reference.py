"""Loads Microsoft's layout of Florence-2 into Transformers' own class, so that no remote code runs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import transformers

from harness.families.florence2.family import has_microsoft_layout, token_ids
from harness.families.shared import loading
from harness.families.shared.loading import IS_VERSION_5, from_weights, read_json, read_weights

FEATURE_SOURCES = ["spatial_avg_pool", "temporal_avg_pool"]
PROJECTION = "model.multi_modal_projector.image_projection.weight"
"""Microsoft stores it transposed."""
SHARED = "model.language_model.shared.weight"
TIED = (
    *(f"model.language_model.{half}.embed_tokens.weight" for half in ("encoder", "decoder")),
    "lm_head.weight",
)

_RENAMES = (
    (r"^image_projection$", PROJECTION),
    (r"^image_pos_embed\.", "model.multi_modal_projector.image_position_embed."),
    (r"^(image_proj_norm|visual_temporal_embed)\.", r"model.multi_modal_projector.\1."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.", ""),
    (r"^vision_tower\.", "model.vision_tower."),
    (r"(\.convs\.\d+)\.proj\.", r"\1.conv."),
    (r"\.(window|channel)_attn\.norm\.", ".norm1."),
    (r"\.ffn\.norm\.", ".norm2."),
    (r"\.fn\.(dw\.|net\.)?", "."),
)
_VISION_KEYS = re.compile(r"depths|patch_.*|num_heads|num_groups|window_size|projection_dim")
_TEXT_KEYS = re.compile(
    r"vocab_size|d_model|max_position_embeddings|activation_function|(en|de)coder_(?!start).*"
)
# Microsoft's processor appends these to BART's tokenizer as it loads. The order gives the ids.
_LATER_MARKS = "cap /cap ncap /ncap dcap /dcap grounding /grounding seg /seg sep region_cap /region_cap"
_LAST_MARKS = "region_to_desciption /region_to_desciption proposal /proposal poly /poly and"
_MARKS = ["od", "/od", "ocr", "/ocr", *(f"loc_{place}" for place in range(1000))]
_MARKS += [*_LATER_MARKS.split(), *_LAST_MARKS.split()]


def load(folder: str, dtype: torch.dtype, asked: loading.Asked) -> tuple[Any, Any, Any]:
    """As `loading.load`. One class reads either layout, so `auto_cls` has nothing to choose."""
    if not hasattr(transformers, "Florence2ForConditionalGeneration"):
        raise ValueError(f"Transformers {transformers.__version__} has no Florence-2. Use hf@4.56.2 or later")
    stored = read_json(folder, "config.json")
    if not has_microsoft_layout(stored):
        return loading.load(folder, dtype, replace(asked, auto_cls=None))
    config, processor = native_config(stored), _processor(folder)
    if not asked.weights:
        return config, processor, None
    renamed = {rename(name, _RENAMES): value for name, value in read_weights(folder).items()}
    if lacking := [name for name in (PROJECTION, SHARED) if name not in renamed]:
        raise ValueError(f"the checkpoint has nothing for {lacking[0]}. Check that it is a whole Florence-2")
    renamed[PROJECTION] = renamed[PROJECTION].T.contiguous()
    for name in TIED:
        renamed.setdefault(name, renamed[SHARED])
    bias = renamed.pop("final_logits_bias", None)
    model_class = transformers.Florence2ForConditionalGeneration
    model = from_weights(model_class, config, renamed, dtype, asked.model_kwargs)
    if bias is not None and bias.any():
        # Microsoft's model adds it to the logits. Transformers' class has no place for it.
        model.lm_head.bias = torch.nn.Parameter(bias.flatten().to(model.lm_head.weight))
    tokens = token_ids(stored, read_json(folder, "generation_config.json"))
    model.generation_config = transformers.GenerationConfig(**tokens)
    return config, processor, model.to(loading.device()).eval()


def rename(name: str, rules: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def native_config(stored: dict[str, Any]) -> Any:
    vision, text = stored["vision_config"], stored["text_config"]
    if vision.get("image_feature_source", FEATURE_SOURCES) != FEATURE_SOURCES or text.get("scale_embedding"):
        raise ValueError(
            f"Transformers' Florence-2 matches Microsoft's only with image_feature_source {FEATURE_SOURCES} "
            "and no scale_embedding. Use a vLLM or a recording as the reference"
        )
    tokens = token_ids(stored, {})
    del tokens["forced_bos_token_id"]
    return transformers.Florence2Config(
        vision_config={
            **{key: value for key, value in vision.items() if _VISION_KEYS.fullmatch(key)},
            "embed_dim": vision["dim_embed"],
            "max_position_embeddings": vision["image_pos_embed"]["max_pos_embeddings"],
            "max_temporal_embeddings": vision["visual_temporal_embedding"]["max_temporal_embeddings"],
        },
        text_config={**{key: value for key, value in text.items() if _TEXT_KEYS.fullmatch(key)}, **tokens},
        # Microsoft's vocabulary has no placeholder, and a new row would change every logprob.
        image_token_id=tokens["pad_token_id"],
    )


def _processor(folder: str) -> Any:
    tokenizer = transformers.BartTokenizerFast.from_pretrained(folder)
    if "<loc_0>" not in tokenizer.get_vocab():
        tokenizer.add_tokens([f"<{mark}>" for mark in _MARKS], special_tokens=True)
    tokenizer.image_token, tokenizer.image_token_id = tokenizer.pad_token, tokenizer.pad_token_id
    # Microsoft's processor resizes with Pillow, which is no longer Transformers' default.
    with_pillow = transformers.CLIPImageProcessorPil if IS_VERSION_5 else transformers.CLIPImageProcessor
    return transformers.Florence2Processor(with_pillow.from_pretrained(folder), tokenizer)
