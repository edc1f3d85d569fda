"""The generic family, which every other one extends."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from harness.checkpoints.checkpoint import Checkpoint, one_layout
from harness.core.case import IMAGE_MARK, VIDEO_MARK, Turn

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

HF_FORMAT = {"config_format": "hf", "load_format": "hf", "tokenizer_mode": "hf"}


@dataclass(frozen=True)
class Prepared:
    """One image as a model's authors prepare it. This is the third opinion when the engines disagree."""

    pixels: np.ndarray
    """float32, in the order in which the model takes its values."""
    placeholders: int | None = None
    """How many placeholder tokens stand for it in the prompt."""


class Family:
    """What is special about one kind of model. Subclass it and pass the class to `register_family`.

    `name`, `model_types`, `default_prompt`, `max_images`, `engine_args`, `prompt` and `sanitize` are
    public. The rest serves the built-in families and may change.
    """

    name: ClassVar[str] = "generic"
    model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `model_type` in config.json that select this family."""
    default_prompt: ClassVar[str] = "Describe this image in detail."
    """Asked about an image that comes with no prompt."""
    max_images: ClassVar[int | None] = None
    """The most images in one prompt, if the model has a limit."""
    engine_args: ClassVar[Mapping[str, Any]] = {}
    """What vLLM needs to run the model at all. A user's own arguments win."""

    needs_media: ClassVar[bool] = False
    """It cannot run on text alone."""
    takes_audio: ClassVar[bool] = False
    vllm_lacks_video: ClassVar[bool] = False
    """Its checkpoints may take video, and vLLM's implementation takes only images."""
    batches_videos: ClassVar[bool] = True
    """False if vLLM crashes on a batch whose videos have different numbers of frames."""
    takes_conversations: ClassVar[bool] = True
    """False where a prompt is one task or instruction, so that suites leave out turns and free text."""
    skip_special_tokens: ClassVar[bool] = True
    last_vllm: ClassVar[str | None] = None
    """The last vLLM that runs it, if later ones have dropped it."""
    needs_remote_code: ClassVar[bool] = False
    """Where a checkpoint brings its own code, no engine runs without it."""
    recipe_takes_several: ClassVar[bool] = True
    """False if an image is prepared otherwise when it shares its prompt."""
    text_skips_processor: ClassVar[bool] = False
    """A prompt with no image goes to Transformers' tokenizer alone, as it goes to vLLM's."""
    text_only_note: ClassVar[str | None] = None
    """What a result says when it has such prompts."""
    reference_loader: ClassVar[str] = "harness.families.shared.loading:load"
    """The function that loads the model for Transformers. It is named, not imported, as it needs torch."""
    tiny_writer: ClassVar[str] = ""
    """The function that writes a tiny checkpoint, named in the same way. It takes a folder and a seed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        """The text that both engines get, or None to let each apply the model's chat template.

        Each turn has a `role` and a `text`, in which `<image>` marks the place of each image.
        """
        if self.checkpoint.has_chat_template:
            return None
        return "\n".join(turn.text for turn in turns)

    def sanitize(self, text: str) -> str:
        """Remove what the engines print differently by convention. It is applied to both sides' text."""
        return text

    def format_args(self, given: Mapping[str, Any]) -> dict[str, str]:
        """Has vLLM read the files that Transformers reads, where it would prefer Mistral's own."""
        if any(given.get(name) == "mistral" for name in HF_FORMAT):
            return {}
        files = [path.name for path in self.checkpoint.folder.glob("*.safetensors")]
        return dict(HF_FORMAT) if one_layout(files) != files else {}

    def has_vllm_plugin(self) -> bool:
        """Whether a plugin is installed that lets a vLLM after `last_vllm` run it."""
        return False

    def decoder_prompt(self) -> list[int] | None:
        """The tokens that an encoder-decoder model's output starts from."""
        return None

    def align_encoder_ids(self, ids: list[int]) -> list[int]:
        """Spell the encoder's placeholders one way, where the engines fill them with different ids."""
        return ids

    def quick_processor_args(self) -> dict[str, Any]:
        """Processor arguments that keep the quick suite quick on a CPU. The result says when they apply."""
        return {}

    def placeholder_id(self) -> int | None:
        """The token that stands for a piece of an image in the expanded prompt."""
        config = self.checkpoint.config
        return config.get("image_token_id", config.get("image_token_index"))

    def video_placeholder(self) -> str:
        """What stands for a video in a prompt that goes through no template. Empty if that is not known."""
        checkpoint = self.checkpoint
        if checkpoint.video_token_id is None:
            token = checkpoint.read("tokenizer_config.json").get("video_token")
            return token if isinstance(token, str) else ""
        start, end = (checkpoint.config.get(f"vision_{side}_token_id") for side in ("start", "end"))
        return "".join(
            checkpoint.token_text(token) for token in (start, checkpoint.video_token_id, end) if token
        )

    def has_place_for_video(self, template: str = "") -> bool:
        """A template that reads the types of parts must know this one. `template` replaces its own."""
        if not (template := template or self.checkpoint.chat_templates):
            return bool(self.video_placeholder())
        return "video" in template or not re.search(r"""["'.]type\b""", template)

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        """What the model's authors make of one image, or None if that is not known."""
        return None

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        """Image sizes (width, height) on either side of each change of grid or rounding."""
        return []

    @classmethod
    def write_tiny(cls, folder: Path, seed: int) -> None:
        """Write a small random checkpoint of the real architecture into the empty `folder`."""
        pkgutil.resolve_name(cls.tiny_writer)(folder, seed)


def chat_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """Turns as messages whose content is a list of text, image and video parts."""
    messages = []
    for turn in turns:
        parts: list[dict[str, str]] = []
        for text in turn.pieces or [turn.text]:
            for piece in re.split(f"({IMAGE_MARK}|{VIDEO_MARK})", text):
                if piece in (IMAGE_MARK, VIDEO_MARK):
                    parts.append({"type": "image" if piece == IMAGE_MARK else "video"})
                elif piece or (turn.pieces and not text):
                    parts.append({"type": "text", "text": piece})
        messages.append({"role": turn.role, "content": parts, **turn.fields})
    return messages
