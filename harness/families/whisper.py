"""Whisper: audio goes to the encoder, and the decoder's prompt says what to do with it."""

from __future__ import annotations

from collections.abc import Sequence

from harness.core.case import Turn
from harness.core.errors import InputError
from harness.families.base import Family

_SMALLEST_MULTILINGUAL_VOCABULARY = 51865


class Whisper(Family):
    name = "whisper"
    model_types = ("whisper",)
    default_prompt = ""
    max_images = 0
    needs_media = True
    takes_audio = True
    takes_conversations = False

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        return ""

    def decoder_prompt(self) -> list[int] | None:
        """Transcribe English with no timestamps. An English-only model is told no language and no task."""
        config = {**self.checkpoint.config, **self.checkpoint.generation_config}
        wanted = {"<|startoftranscript|>": config.get("decoder_start_token_id")}
        if config.get("is_multilingual", config.get("vocab_size", 0) >= _SMALLEST_MULTILINGUAL_VOCABULARY):
            wanted["<|en|>"] = (config.get("lang_to_id") or {}).get("<|en|>")
            wanted["<|transcribe|>"] = (config.get("task_to_id") or {}).get("transcribe")
        wanted["<|notimestamps|>"] = config.get("no_timestamps_token_id")
        return [self._from_tokenizer(token) if found is None else found for token, found in wanted.items()]

    def _from_tokenizer(self, token: str) -> int:
        """Fine-tuned checkpoints often lack the generation config's tables."""
        added = self.checkpoint.read("tokenizer.json").get("added_tokens", [])
        ids = {**self.checkpoint.read("added_tokens.json"), **{item["content"]: item["id"] for item in added}}
        if token not in ids:
            raise InputError(
                f"{self.checkpoint.name} gives no id for {token}. "
                "Copy generation_config.json from the Whisper checkpoint that it was made from."
            )
        return ids[token]
