"""Whether the rotary tables of a loaded vLLM hold the very angles that Transformers computes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from harness.core import rope
from harness.engines.vllm.worker.model import model_of

POSITIONS = 1024
CLOSE = 4e-7
"""In radians. This is what reading an angle back from its cosine and sine loses."""


def rope_rounding(worker: Any) -> dict[str, str]:
    """Nothing for a model that keeps no float32 table."""
    config = worker.model_config.hf_text_config
    buffers = model_of(worker).named_buffers()
    tables = [b for name, b in buffers if name.endswith("cos_sin_cache") and b.dtype == torch.float32]
    if not tables:
        return {}
    given = getattr(config, "rope_parameters", None) or {}
    kinds = {kind: own for kind, own in given.items() if isinstance(own, dict)} or {None: given}
    alike = all(
        any(
            _holds(table[:count].cpu(), frequencies)
            for table in tables
            for count, frequencies in _expected(config, kind, own, table.shape[-1])
        )
        for kind, own in kinds.items()
        if kind is None or kind in (getattr(config, "layer_types", None) or kinds)
    )
    return {rope.ROUNDING: rope.ALIKE if alike else rope.OTHERWISE}


def _expected(config: Any, kind: str | None, own: dict[str, Any], width: int) -> Iterator[tuple[int, Any]]:
    """Transformers' frequencies for short texts, with how many positions they are sure to span."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    name = str(own.get("rope_type", "default")).removeprefix("deepseek_")
    if name == "default" and "rope_theta" in own:
        yield POSITIONS, 1.0 / own["rope_theta"] ** (torch.arange(0, width, 2, device="cpu").float() / width)
    elif name in ROPE_INIT_FUNCTIONS:
        count = own.get("original_max_position_embeddings", POSITIONS) if name == "longrope" else POSITIONS
        yield min(count, POSITIONS), ROPE_INIT_FUNCTIONS[name](config, "cpu", layer_type=kind)[0]


def _holds(table: Any, frequencies: Any) -> bool:
    if table.shape[1:] != (2 * len(frequencies),):
        return False
    angles = torch.outer(torch.arange(len(table), device="cpu").float(), frequencies).double()
    turned_back = torch.complex(*table.double().chunk(2, -1)) * torch.exp(-1j * angles)
    return bool(turned_back.angle().abs().max() < CLOSE)
