"""An OpenVLA with a tiny Llama. Its towers have their real size, the only one that vLLM builds: 1.5 GB."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from harness.core.errors import InputError
from harness.core.system.files import write_json
from harness.families.openvla.family import CONTEXT
from harness.families.openvla.reference import own_config
from harness.tiny.shared.text import text_config
from harness.tiny.shared.tokenizer import write_tokenizer
from harness.tiny.shared.weights import normal, quieten, randomise, save_weights

TOWERS = ("vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224")
_MEANS = [[0.485, 0.456, 0.406], [0.5] * 3]
_STDS = [[0.229, 0.224, 0.225], [0.5] * 3]


def write_openvla(folder: Path, seed: int, towers: Sequence[str] = TOWERS, side: int = 224) -> None:
    """Other `towers`, or another `side`, give a checkpoint that only the built-in reference runs."""
    try:
        from harness.families.openvla.model import Prismatic, stored_name
    except ImportError as error:
        raise InputError(f"{error}.") from None

    vocabulary, count = write_tokenizer(folder, model_max_length=CONTEXT), len(towers)
    common = {"image_resize_strategy": "resize-naive", "use_fused_vision_backbone": count > 1}
    pixels = {
        **common,
        "processor_class": "PrismaticProcessor",
        "image_processor_type": "PrismaticImageProcessor",
        "input_sizes": [[3, side, side]] * count,
        "interpolations": ["bicubic"] * count,
        "means": _MEANS[:count],
        "stds": _STDS[:count],
        # As the authors' converter saves them.
        "tvf_normalize_params": [
            {"mean": _rounded(_MEANS[index]), "std": _rounded(_STDS[index]), "inplace": False}
            for index in range(count)
        ],
    }
    write_json(folder / "preprocessor_config.json", pixels)
    write_json(folder / "generation_config.json", vocabulary.token_config)
    config = {
        **common,
        "model_type": "openvla",
        "architectures": ["OpenVLAForActionPrediction"],
        "torch_dtype": "bfloat16",
        "vision_backbone_id": "dinosiglip-vit-so-224px",
        "llm_backbone_id": "llama2-7b-pure",
        "timm_model_ids": list(towers),
        "timm_override_act_layers": [None] * count,
        "image_sizes": [side] * count,
        "pad_token_id": vocabulary.pad_id,
        "image_token_index": vocabulary.pad_id,
        "text_config": text_config("llama", vocabulary, max_position_embeddings=CONTEXT),
    }
    write_json(folder / "config.json", config)

    built = own_config(config)
    with torch.random.fork_rng(devices=[]):
        model = Prismatic(built, transformers.LlamaForCausalLM(built.text_config))
    randomise(model, seed)
    for name, tower in model.vision_backbone.items():
        # Scaled as a matrix is, the positions would be too faint for a fault in them to show.
        tower.pos_embed.data = normal(f"{name} positions", tower.pos_embed.shape, seed)
    quieten(model.language_model.lm_head.weight, vocabulary.special_ids)
    save_weights(folder, {stored_name(name): value for name, value in model.bfloat16().state_dict().items()})


def _rounded(values: list[float]) -> list[float]:
    return torch.tensor(values, dtype=torch.bfloat16).tolist()
