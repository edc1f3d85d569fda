"""Prismatic's model as its authors publish it, from timm's towers and a Transformers language model."""

from __future__ import annotations

from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

from harness.families.shared import loading

try:
    import timm
except ImportError as error:
    raise ImportError("OpenVLA's towers come from timm. Install it with `pip install timm`") from error

LANGUAGE = "language_model."
TOWER_NAMES = ("featurizer", "fused_featurizer")


class Towers(nn.ModuleDict):
    """One or two, each reading its own three channels. Their features lie side by side."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        described = zip(
            config.timm_model_ids, config.image_sizes, config.timm_override_act_layers, strict=True
        )
        for index, (kind, size, activation) in enumerate(described):
            self[TOWER_NAMES[index]] = timm.create_model(
                kind, img_size=size, act_layer=activation, num_classes=0, weight_init="skip"
            )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # The patches as the last block but one leaves them: no final norm, class token or registers.
        features = [
            tower.get_intermediate_layers(view, n=[len(tower.blocks) - 2])[0]
            for tower, view in zip(self.values(), pixels.split(3, dim=1), strict=True)
        ]
        return torch.cat(features, dim=-1)


class Projector(nn.Sequential):
    def __init__(self, towers: Towers, text_width: int) -> None:
        super().__init__()
        width = sum(tower.embed_dim for tower in towers.values())
        widths = [width, *([4 * width] if len(towers) > 1 else []), text_width, text_width]
        for number, (into, out) in enumerate(pairwise(widths), start=1):
            if number > 1:
                self.add_module(f"gelu{number - 1}", nn.GELU())
            self.add_module(f"fc{number}", nn.Linear(into, out))


class Prismatic(nn.Module):
    def __init__(self, config: Any, language_model: Any) -> None:
        """The matrices of the towers and the projector are left unset: drawing them takes many seconds."""
        super().__init__()
        self.config, self.generation_config = config, language_model.generation_config
        with mock.patch.object(nn.Linear, "reset_parameters", return_value=None):
            self.vision_backbone = Towers(config)
            self.projector = Projector(self.vision_backbone, config.text_config.hidden_size)
        self.language_model = language_model

    @classmethod
    def from_weights(
        cls,
        config: Any,
        weights: dict[str, torch.Tensor],
        dtype: torch.dtype,
        model_kwargs: dict[str, Any] | None,
    ) -> Prismatic:
        text = {
            name.removeprefix(LANGUAGE): value for name, value in weights.items() if name.startswith(LANGUAGE)
        }
        language_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config.text_config)]
        model = cls(
            config, loading.from_weights(language_class, config.text_config, text, dtype, model_kwargs)
        )
        own_names = {stored_name(name): name for name in model.state_dict()}
        state = {
            own_names.get(k, k): value.to(dtype) for k, value in weights.items() if not k.startswith(LANGUAGE)
        }
        model.load_state_dict({**state, **model.language_model.state_dict(prefix=LANGUAGE)}, assign=True)
        return model

    def forward(
        self, input_ids: torch.Tensor, pixel_values: torch.Tensor | None = None, **options: Any
    ) -> Any:
        return self.language_model(inputs_embeds=self._embed(input_ids, pixel_values), **options)

    @torch.no_grad()
    def generate(
        self, input_ids: torch.Tensor, pixel_values: torch.Tensor | None = None, **options: Any
    ) -> Any:
        self.language_model.generation_config = self.generation_config
        embedded = self._embed(input_ids, pixel_values)
        return self.language_model.generate(input_ids=input_ids, inputs_embeds=embedded, **options)

    def _embed(self, ids: torch.Tensor, pixels: torch.Tensor | None) -> torch.Tensor:
        """The patches go by position, after the first token, whichever ids hold their place."""
        text = self.language_model.get_input_embeddings()(ids)
        if pixels is None:
            return text
        patches = self.projector(self.vision_backbone(pixels))
        return torch.cat([text[:, :1], patches, text[:, 1 + patches.shape[1] :]], dim=1)


def stored_name(name: str) -> str:
    """The authors rename timm's layer scales, since Transformers 4 rewrites any `gamma` that it loads."""
    return name.replace(".gamma", ".scale_factor")
