"""A tiny Florence-2 in Microsoft's layout, less the Python code that Microsoft's checkpoints bring."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from harness.core.system.files import write_json
from harness.families.florence2.reference import FEATURE_SOURCES, PROJECTION, native_config, rename
from harness.tiny.shared.text import HEAD_SIZE, HIDDEN_SIZE
from harness.tiny.shared.tokenizer import BOS, EOS, UNK, write_tokenizer
from harness.tiny.shared.weights import SHARPNESS, normal, quieten, randomise, save_weights

SIDE = 160
STRIDE = 32
CONTEXT = 1024
PLACES = [f"<loc_{place}>" for place in range(48)]

_VISION = {
    "model_type": "davit",
    "depths": [1, 1, 2, 1],
    "dim_embed": [16, 32, 64, 128],
    "num_heads": [1, 2, 2, 4],
    "num_groups": [1, 2, 2, 4],
    "patch_size": [7, 3, 3, 3],
    "patch_stride": [4, 2, 2, 2],
    "patch_padding": [3, 1, 1, 1],
    "patch_prenorm": [False, True, True, True],
    # The last two stages are 10 and 5 cells wide, so their windows are padded.
    "window_size": 4,
    "drop_path_rate": 0.0,
    "projection_dim": HIDDEN_SIZE,
    "image_feature_source": FEATURE_SOURCES,
    "image_pos_embed": {"type": "learned_abs_2d", "max_pos_embeddings": 8},
    "visual_temporal_embedding": {"type": "COSINE", "max_temporal_embeddings": 4},
}
_HALF = {"layers": 2, "attention_heads": HIDDEN_SIZE // HEAD_SIZE, "ffn_dim": 2 * HIDDEN_SIZE}
_RENAMES = (
    (r"^model\.multi_modal_projector\.", ""),
    (r"^image_projection\.weight$", "image_projection"),
    (r"^image_position_embed\.", "image_pos_embed."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.vision_tower\.", "vision_tower."),
    (r"(\.convs\.\d+)\.conv\.", r"\1.proj."),
    (r"(_block\.conv[12])\.", r"\1.fn.dw."),
    (r"\.((window|channel)_attn)\.", r".\1.fn."),
    (r"\.ffn\.", ".ffn.fn.net."),
    (r"spatial_block\.norm1\.", "spatial_block.window_attn.norm."),
    (r"channel_block\.norm1\.", "channel_block.channel_attn.norm."),
    (r"_block\.norm2\.", "_block.ffn.norm."),
)


def write_florence2(folder: Path, seed: int) -> None:
    vocabulary = write_tokenizer(
        folder,
        special=PLACES,
        form=f"{BOS} $A {EOS}",
        tokenizer_class="BartTokenizer",
        mask_token=UNK,  # BART's class would otherwise add one beyond the vocabulary.
        model_max_length=CONTEXT,
    )
    pixels = {
        "processor_class": "Florence2Processor",
        "image_processor_type": "CLIPImageProcessor",
        "size": {"height": SIDE, "width": SIDE},
        "do_center_crop": False,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
        "image_seq_length": (SIDE // STRIDE) ** 2 + 1,
    }
    write_json(folder / "preprocessor_config.json", pixels)
    starts = {"decoder_start_token_id": vocabulary.eos_id, "forced_bos_token_id": vocabulary.bos_id}
    write_json(folder / "generation_config.json", {**vocabulary.token_config, **starts})
    common = {"vocab_size": len(vocabulary.ids), **vocabulary.token_config}
    config = {
        "model_type": "florence2",
        "architectures": ["Florence2ForConditionalGeneration"],
        "torch_dtype": "float32",
        "is_encoder_decoder": True,
        "projection_dim": HIDDEN_SIZE,
        "vision_config": _VISION,
        "text_config": {
            "d_model": HIDDEN_SIZE,
            "max_position_embeddings": CONTEXT,
            "activation_function": "gelu",
            **{f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in _HALF.items()},
            **common,
            **starts,
        },
        **common,
    }
    write_json(folder / "config.json", config)

    with torch.random.fork_rng(devices=[]):
        model = transformers.Florence2ForConditionalGeneration(native_config(config)).float()
    randomise(model, seed)
    _adjust(model, seed)
    # The places stay likely, since the output has to keep such special tokens.
    quieten(model.lm_head.weight, [i for i in vocabulary.special_ids if i < vocabulary.ids[PLACES[0]]])
    weights = {**model.state_dict(), PROJECTION: model.get_parameter(PROJECTION).detach().T}
    stored = {rename(name, _RENAMES): value.clone() for name, value in weights.items()}
    save_weights(folder, {**stored, "language_model.final_logits_bias": torch.zeros(1, len(vocabulary.ids))})


def _adjust(model: Any, seed: int) -> None:
    """The head is tied to the embeddings, and would repeat its input unless the last norm flips signs."""
    norm = model.model.language_model.decoder.layers[-1].final_layer_norm
    gain = SHARPNESS / HIDDEN_SIZE**0.5
    norm.weight.data *= gain * normal("signs", norm.weight.shape, seed).sign()
    norm.bias.data *= gain
