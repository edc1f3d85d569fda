"""What the workers report of an engine, and the names under which a result shows and stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

CONFIG = "config"
"""The whole config, as `harness.engines.worker.configs` describes it."""
PROCESSOR = "processors"
"""All settings of the processors of images, video and audio, each under a dotted path."""
PIXEL_SETTINGS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
"""Those of an image processor that change the values of its pixels, and not how many there are."""

KEYS_OF = {
    "vocabulary": ("vocab_size",),
    "rope theta": ("rope_theta",),
    "rope scaling": ("rope_scaling",),
    "norm epsilon": ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
    "window": ("sliding_window",),
    "activation": ("hidden_activation", "hidden_act", "activation_function"),
    "attention soft cap": ("attn_logit_softcapping",),
    "logit soft cap": ("final_logit_softcapping",),
    "vision activation": ("hidden_act",),
    "vision feature layer": ("vision_feature_layer",),
}
"""For each setting that has a name of ours, the keys that configs have for it."""


@dataclass(frozen=True)
class Facts:
    """Those of an engine's settings that a check acts on. None is for one that it does not report."""

    implementation: str | None = None
    """Whose code runs the model: `vllm`, `transformers` or `plugin`."""
    plugins: list[str] | None = None
    eager: bool | None = None
    compiled: bool | None = None
    cuda_graphs: bool | None = None
    splits_prefills: bool | None = None
    prefix_caching: bool | None = None
    speculates: bool | None = None
    batch_invariant: bool | None = None
    block_size: int | None = None
    kv_cache_dtype: str | None = None
    quantisation: str | None = None
    logprobs_mode: str | None = None
    rope_rounding: str | None = None
    end_tokens: list[int] | None = None
    sampling_defaults: dict[str, float] | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    vocabulary: int | None = None
    context: int | None = None

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Facts:
        return cls(**{name: settings.get(label) for name, label in _LABELS.items()})

    def shown(self) -> dict[str, Any]:
        return {_LABELS[name]: value for name, value in vars(self).items() if value is not None}


_LABELS = {item.name: item.name.replace("_", " ").replace("cuda", "CUDA") for item in fields(Facts)}
