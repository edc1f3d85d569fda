"""A tiny Chameleon, whose VQ-GAN turns 64 x 64 pixels into 8 x 8 tokens."""

from __future__ import annotations

from pathlib import Path

from harness.core.system.files import write_json
from harness.tiny.shared.text import text_config
from harness.tiny.shared.tokenizer import PLAIN_ADDED, write_tokenizer
from harness.tiny.shared.weights import as_saved, save_weights, start_model

SIDE = 64
CODES = 64
IMAGE, IMAGE_START, IMAGE_END, SEPARATOR = "<image>", "<racm3:break>", "<eoss>", "<reserved08706>"


def write_chameleon(folder: Path, seed: int) -> None:
    # A code's token spells its number with the letters A to J for digits.
    letters = str.maketrans("0123456789", "ABCDEFGHIJ")
    codes = [f"IMGIMG{str(code).translate(letters)}Z" for code in range(CODES)]
    special = [IMAGE, IMAGE_START, IMAGE_END, SEPARATOR]
    vocabulary = write_tokenizer(folder, special=special, added=[*PLAIN_ADDED, *codes], sep_token=SEPARATOR)
    processor = {"processor_class": "ChameleonProcessor"}
    write_json(folder / "processor_config.json", {**processor, "image_seq_length": (SIDE // 8) ** 2})
    pixels = {
        "image_processor_type": "ChameleonImageProcessor",
        "size": {"shortest_edge": SIDE},
        "crop_size": {"height": SIDE, "width": SIDE},
        # The authors' scale. Transformers' default, 0.0078, falls short of 1 at white.
        "rescale_factor": 2 / 255,
    }
    write_json(folder / "preprocessor_config.json", {**processor, **pixels})
    config = {
        **text_config("llama", vocabulary),
        "model_type": "chameleon",
        "architectures": ["ChameleonForConditionalGeneration"],
        "vocabulary_map": {token: vocabulary.ids[token] for token in [*special, *codes]},
        "vq_config": {
            "resolution": SIDE,
            "base_channels": 32,
            "channel_multiplier": [1, 1, 2, 2],
            "num_res_blocks": 1,
            "latent_channels": 32,
            "embed_dim": 8,
            "num_embeddings": CODES,
        },
    }
    model = start_model(folder, config, vocabulary, seed)
    # Among codes of unequal length, the shortest few would be nearest to almost every cell.
    codebook = model.model.vqmodel.quantize.embedding.weight.data
    codebook /= codebook.norm(dim=1, keepdim=True)
    # Its norms on queries and keys undo the gain on their projections, which would leave attention flat.
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 2
        layer.self_attn.k_norm.weight.data *= 2
    save_weights(folder, as_saved(model))
