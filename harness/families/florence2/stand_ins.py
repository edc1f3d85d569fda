"""The config and processor that vLLM 0.8.5 expects a Florence-2 checkpoint to bring as code.

They serve checkpoints that bring none, such as the tiny one. vLLM's own model and input handling still run.
"""

from __future__ import annotations

from typing import Any

import transformers
from transformers.models import florence2


class Config(transformers.PretrainedConfig):
    model_type = "florence2"

    def __init__(
        self,
        text_config: dict[str, Any] | None = None,
        vision_config: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        self.text_config = transformers.BartConfig(**(text_config or {}))
        self.vision_config = transformers.PretrainedConfig(**{**(vision_config or {}), "model_type": "davit"})
        super().__init__(**others)


class Processor(florence2.Florence2Processor):
    """Transformers' processor less its placeholders, which vLLM inserts itself."""

    def __init__(self, image_processor: Any, tokenizer: Any) -> None:
        tokenizer.image_token, tokenizer.image_token_id = tokenizer.pad_token, tokenizer.pad_token_id
        super().__init__(image_processor, tokenizer)

    def __call__(self, text: str, images: Any, return_tensors: str, **image_args: Any) -> Any:
        pixels = self.image_processor(images, return_tensors=return_tensors, **image_args)
        tokens = self.tokenizer(self._construct_prompts(text), return_tensors=return_tensors)
        return transformers.BatchFeature({**tokens, **pixels})


def install(config_classes: dict[str, Any]) -> None:
    """`config_classes` is vLLM's table by model type. It finds a processor by its name in Transformers."""
    config_classes[Config.model_type] = Config
    florence2.Florence2Processor = Processor
