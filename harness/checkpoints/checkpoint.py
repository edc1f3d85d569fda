"""A model's files and what they say about it, read without importing an engine."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from harness.checkpoints.model_files import WEIGHT_SUFFIXES, model_files
from harness.checkpoints.stamps import Stamps, model_stamps
from harness.core.errors import InputError
from harness.core.system.files import digest, remembered_digest

MISTRAL_WEIGHTS = "consolidated"
_FURTHER_TEMPLATES = "additional_chat_templates/*.jinja"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """As the user gave it."""
    folder: Path
    revision: str | None = None
    """The Hub commit, or None for a user's own folder."""
    adapters: tuple[Checkpoint, ...] = ()
    """The files of PEFT adapters that run on top of it. They are no part of its `identity`."""

    def read(self, filename: str) -> dict[str, Any]:
        """One of its JSON files, or nothing if it has none of that name."""
        path = self.folder / filename
        if not path.is_file():
            return {}
        try:
            data = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as JSON ({error}). Repair or replace it.") from None
        if not isinstance(data, dict):
            raise InputError(f"{path} does not hold a JSON object. Repair or replace it.")
        return data

    @cached_property
    def stamps(self) -> Stamps:
        """Of its files, from before its config was read or its `identity` taken."""
        return model_stamps(self.folder)

    @cached_property
    def config(self) -> dict[str, Any]:
        _ = self.stamps
        return self.read("config.json")

    @cached_property
    def text_config(self) -> dict[str, Any]:
        nested = self.config.get("text_config") or self.config.get("llm_config") or {}
        return {**self.config, **nested}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read("generation_config.json")

    @cached_property
    def image_processor_config(self) -> dict[str, Any]:
        nested = self.read("processor_config.json").get("image_processor")
        return nested or self.read("preprocessor_config.json")

    @cached_property
    def chat_templates(self) -> str:
        """The text of all that it has."""
        configs = ("chat_template.json", "tokenizer_config.json", "processor_config.json")
        stored = [self.read(name).get("chat_template") or "" for name in configs]
        paths = [*self.folder.glob("chat_template.jinja"), *sorted(self.folder.glob(_FURTHER_TEMPLATES))]
        files = [path.read_text(errors="replace") for path in paths]
        # A tokenizer may have a list of named templates.
        named = [one for entry in stored for one in (entry if isinstance(entry, list) else [entry])]
        return "".join(str(one.get("template") if isinstance(one, dict) else one) for one in [*named, *files])

    @cached_property
    def named_templates(self) -> dict[str, str]:
        """Those that Transformers would load, by name. One that stands alone is `default`."""
        found: Any = None
        for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
            found = self.read(name).get("chat_template") or found
        if isinstance(found, list):
            found = {one.get("name"): one.get("template") for one in found if isinstance(one, dict)}
        stored = {"default": found} if isinstance(found, str) else dict(found or {})
        files = {path.stem: path for path in self.folder.glob(_FURTHER_TEMPLATES)}
        if (default := self.folder / "chat_template.jinja").is_file():
            files["default"] = default
        return {name: path.read_text(errors="replace") for name, path in files.items()} or stored

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_templates)

    def clock(self) -> list[str]:
        """What its chat templates would read from the clock now. Nothing, if they do not look."""
        if "strftime_now" not in self.chat_templates:
            return []
        formats = re.findall(r"""strftime_now\(\s*\\?["'](.*?)\\?["']""", self.chat_templates)
        return [time.strftime(form) for form in ("%F", *formats)]

    @cached_property
    def tokenizer(self) -> Any:
        """For showing tokens and choosing some, never for an engine's input. None if it cannot be read."""
        with suppress(Exception):
            return _parse_tokenizer((self.folder / "tokenizer.json").read_bytes())
        return None

    @property
    def overrides_tokenizer(self) -> bool:
        """Whether its tokenizer_config.json itself asks for another pipeline than tokenizer.json has."""
        config = self.read("tokenizer_config.json")
        pipeline = str(self.tokenizer and self.tokenizer.normalizer)
        drops_prefix = config.get("legacy") is False or config.get("add_prefix_space") is False
        return bool(config.get("split_special_tokens") or (drops_prefix and "Prepend" in pipeline))

    def token_text(self, token: int) -> str:
        text = self.tokenizer.decode([token], skip_special_tokens=False) if self.tokenizer else ""
        return text or f"<{token}>"

    @property
    def takes_images(self) -> bool:
        keys = ("vision_config", "vq_config", "vision_backbone_id", "visual", "img_processor")
        return any(key in self.config for key in keys) or (
            "image_processor_type" in self.image_processor_config
        )

    @property
    def video_token_id(self) -> int | None:
        return self._first("video_token_id", "video_token_index")

    @property
    def takes_video(self) -> bool:
        has_processor = self.read("video_preprocessor_config.json") or any(
            key.startswith("video_")
            for key in (*self.read("processor_config.json"), *self.image_processor_config)
        )
        return self.takes_images and bool(
            self.video_token_id or has_processor or "video" in self.chat_templates
        )

    @property
    def dtype(self) -> str:
        for config in (self.config, self.text_config):
            found = config.get("dtype") or config.get("torch_dtype")
            if found in ("float32", "float16", "bfloat16"):
                return found
        return "float32"

    @property
    def quantisation(self) -> dict[str, Any]:
        return self.text_config.get("quantization_config") or self.config.get("compression_config") or {}

    @property
    def quantised(self) -> bool:
        return bool(self.quantisation)

    @property
    def has_packed_weights(self) -> bool:
        """Several to a word, as 4-bit ones are. vLLM's kernels for those compute only in 16 bits."""
        given = self.quantisation
        return given.get("format") == "pack-quantized" or given.get("quant_method") in ("awq", "gptq")

    @property
    def context(self) -> int | None:
        """The most tokens that its config allows. Some kinds of rope scaling stretch the stated number."""
        stated = self._first("max_position_embeddings", "n_positions", "max_target_positions", "seq_length")
        rope = rope_of(self.text_config)
        stretches = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
        is_stretched_already = "gemma3" in self.config.get("model_type", "")
        factor = (rope.get("factor") or 1) if stretches and not is_stretched_already else 1
        return stated and int(stated * factor)

    @property
    def long_rope_context(self) -> int | None:
        """For LongRoPE, the context that vLLM takes by default. Its choice of factors follows from that."""
        stated = self._first("original_max_position_embeddings")
        return (stated or self.context) if "long_factor" in rope_of(self.text_config) else None

    @property
    def has_experts(self) -> bool:
        names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
        return (self._first(*names) or 0) > 1

    @property
    def layers(self) -> int:
        return self._first("num_hidden_layers", "n_layer", "decoder_layers", "num_layers") or 32

    @property
    def kv_values(self) -> int:
        """How many numbers the KV cache keeps for a token, with Llama's defaults for what is not given."""
        heads = self._first("num_attention_heads", "n_head", "decoder_attention_heads") or 32
        kv_heads = self._first("num_key_value_heads") or heads
        return 2 * self.layers * kv_heads * (self._first("head_dim") or self.width // heads)

    @property
    def encoder_tokens(self) -> int:
        """How many an encoder adds to the KV cache for each sequence, whatever its prompt."""
        return (self._first("max_source_positions") or 0) if self.config.get("is_encoder_decoder") else 0

    @property
    def state_values(self) -> int:
        """About how many numbers its recurrent layers keep for each sequence. 0 if it has none."""
        size = self._first("mamba_d_state", "ssm_state_size", "state_size", "linear_key_head_dim")
        kinds = set(self.text_config.get("layer_types") or ()) & {"conv", "linear_attention"}
        if not (size or kinds):
            return 0
        return self.layers * (self._first("mamba_d_ssm") or 2 * self.width) * (size or 4)

    @property
    def lacks_float32_on_gpu(self) -> bool:
        """vLLM's GPU kernels for LoRA, latent attention and Gated DeltaNet take only 16 bits."""
        return bool(self.adapters or self._first("kv_lora_rank", "linear_key_head_dim"))

    @property
    def width(self) -> int:
        return self._first("hidden_size", "n_embd", "d_model") or 4096

    @property
    def mlp_width(self) -> int:
        return self._first("intermediate_size", "n_inner", "decoder_ffn_dim") or 4 * self.width

    @property
    def end_tokens(self) -> list[int]:
        found = self.generation_config.get("eos_token_id", self.text_config.get("eos_token_id"))
        return [found] if isinstance(found, int) else list(found or [])

    @property
    def tokenizer_end_tokens(self) -> list[int]:
        end = self.read("tokenizer_config.json").get("eos_token")
        text = end.get("content") if isinstance(end, dict) else end
        token = self.tokenizer.token_to_id(text) if self.tokenizer and isinstance(text, str) else None
        return [] if token is None else [token]

    @property
    def weight_bytes(self) -> int:
        """The size of its weights as stored, counting one format if it has several."""
        for suffix in WEIGHT_SUFFIXES:
            files = one_layout([path.name for path in self.folder.glob(f"*{suffix}")])
            if size := sum((self.folder / file).stat().st_size for file in files):
                return size
        return 0

    @cached_property
    def identity(self) -> str:
        """Changes with any of the weights, the configs, the processor's files, modules or remote code."""
        _ = self.stamps
        listing = [(str(f.relative_to(self.folder)), _file_digest(f)) for f in model_files(self.folder)]
        return digest(json.dumps(listing).encode())

    def _first(self, *keys: str) -> int | None:
        values = (self.text_config.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def one_layout(weight_files: list[str]) -> list[str]:
    """Mistral's checkpoints hold a second copy of the weights, in a layout of their own."""
    return [file for file in weight_files if not file.startswith(MISTRAL_WEIGHTS)] or weight_files


def _file_digest(path: Path) -> str:
    return digest(path.read_bytes()) if path.stat().st_size < 1 << 24 else remembered_digest([str(path)])


@lru_cache(maxsize=2)
def _parse_tokenizer(text: bytes) -> Any:
    """A model's tests come one after another, and each would spend a good part of a second on this."""
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer(text)
