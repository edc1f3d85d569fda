"""Random weights under which a fault shows. The default initialisation gives flat logits, which hide it."""

from __future__ import annotations

import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.core.system.files import write_json
from harness.tiny.shared.tokenizer import Vocabulary

SHARPNESS = 3.0
"""The gain on the head and on the text model's queries and keys, so that neither softmax is flat."""
QUIET = 0.1
"""The gain on the head's rows for special tokens, or the model would end at once or emit a placeholder."""

_SHARPENED = re.compile(r"^(?!.*(vision|visual)).*\.[qk]_proj\.weight$|lm_head\.weight$")


def normal(name: str, shape: Sequence[int], seed: int) -> torch.Tensor:
    """N(0, 1) values that depend on the name and the seed alone, whatever the order or torch's version."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return torch.from_numpy(generator.standard_normal(tuple(shape), dtype=np.float32))


def randomise(model: Any, seed: int) -> None:
    """Fill every parameter of a newly built torch module."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        noise = normal(name, parameter.shape, seed)
        if name.endswith("bias"):
            values = 0.1 * noise
        elif "norm" in type(owner).__name__.lower():
            # Gemma's norms store their scale less one, and so start at 0.
            values = parameter.detach() + 0.1 * noise
        elif isinstance(owner, torch.nn.Embedding) or parameter.ndim < 2:
            values = noise
        else:
            gain = SHARPNESS if _SHARPENED.search(name) else 1.0
            is_stacked = "experts" in name and parameter.ndim == 3
            values = noise * gain / (parameter.shape[-1] if is_stacked else parameter[0].numel()) ** 0.5
        parameter.data.copy_(values)


def quieten(head: torch.Tensor, token_ids: Sequence[int]) -> None:
    """Keep greedy decoding away from these tokens."""
    head.data[list(token_ids)] *= QUIET


def save_weights(folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
    path = folder / "model.safetensors"
    save_file({name: value.contiguous() for name, value in weights.items()}, path, {"format": "pt"})
    # safetensors writes a file that its owner alone can read.
    path.chmod(folder.stat().st_mode & 0o666)


def start_model(folder: Path, config: Mapping[str, Any], vocabulary: Vocabulary, seed: int) -> Any:
    """Write the configs. The model, of the class that `config["architectures"]` names, is left to save."""
    write_json(folder / "config.json", {"torch_dtype": "float32", **config})
    write_json(folder / "generation_config.json", vocabulary.token_config)
    with torch.random.fork_rng(devices=[]):
        model_class = getattr(transformers, config["architectures"][0])
        model = model_class(transformers.AutoConfig.from_pretrained(folder)).float()
    randomise(model, seed)
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        _break_echo(model, seed)
    quieten(head, vocabulary.special_ids)
    return model


def _break_echo(model: Any, seed: int) -> None:
    """A head tied to the embeddings repeats its input for ever, unless the last norm flips some signs."""
    head = model.get_output_embeddings().weight
    head.data /= head.shape[1] ** 0.5
    norm = model.get_decoder().norm.weight
    offset = 1 - norm.data.mean().round()
    # The gain goes on the norm, as large embeddings would drown the context.
    norm.data = (norm.data + offset) * SHARPNESS * normal("signs", norm.shape, seed).sign() - offset


def as_saved(model: Any) -> dict[str, torch.Tensor]:
    """The weights under their names on the Hub, which differ from the modules' names."""
    logging = transformers.utils.logging
    showed_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            model.save_pretrained(scratch)
            return {name: value.clone() for name, value in load_file(f"{scratch}/model.safetensors").items()}
    finally:
        if showed_bars:
            logging.enable_progress_bar()
