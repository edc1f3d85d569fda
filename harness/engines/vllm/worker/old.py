"""All that vLLM 0.8.5 needs, which is the last release that is known to run Florence-2.

Until 0.16, vLLM had no renderer that turns a prompt into the engine's input in one call: the engine's own
preprocessor did it while a request was added. Each release before 0.16 comes this way, so this module asks
which names it has. The other modules call it only if `IN_USE`, and fail on a later vLLM that lacks a name.
"""

from __future__ import annotations

import base64
import io
import math
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import vllm

_SERIES = vllm.__version_tuple__[:2]
IN_USE = (0, 1) < _SERIES < (0, 16)
"""A checkout with no tags calls itself 0.0 or 0.1, and is taken to be recent."""
IS_0_8 = _SERIES == (0, 8)
PROMPT_KEYS = "encoder", "decoder"


def default_arguments(
    wanted: dict[str, Any], known: set[str], kv_bytes: int, memory_share: float
) -> dict[str, Any]:
    """Those of `wanted` that this vLLM knows, with its own way to size the cache."""
    if "kv_cache_memory_bytes" not in known:
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(math.ceil(kv_bytes / 2**30)))
        wanted = {**wanted, "swap_space": 0, "gpu_memory_utilization": max(memory_share, 0.3)}
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind":
            os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "all"
    return {name: value for name, value in wanted.items() if name in known}


def prepare_for_florence2(folder: str) -> None:
    from harness.families.florence2.family import has_microsoft_layout
    from harness.families.shared.loading import read_json

    config = read_json(folder, "config.json")
    if config.get("model_type") != "florence2" or config.get("auto_map"):
        return
    if not has_microsoft_layout(config):
        raise ValueError(
            f"vLLM {vllm.__version__} reads Florence-2 only in Microsoft's layout, and this checkpoint has "
            "that of Transformers. Check the one that it was converted from"
        )
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    from harness.families.florence2 import stand_ins

    stand_ins.install(_CONFIG_REGISTRY)


def model_config(llm: Any) -> Any:
    return llm.llm_engine.model_config


def tokenizer(llm: Any) -> Any:
    return llm.get_tokenizer()


def image_part(image: Any) -> dict[str, Any]:
    """0.8.5 takes no Pillow image in a chat."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, exif=image.getexif())
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def render(
    llm: Any, prompt: Any, messages: list[dict[str, Any]] | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The prompt as `LLM.generate` takes it, and what the preprocessor makes of that."""
    tokenizing = options.pop("tokenization_kwargs", None)
    if messages is not None:
        with (
            mock.patch.object(llm, "generate", lambda prompts, *_, **__: prompts),
            _template_arguments(options),
        ):
            [prompt] = llm.chat(messages, **options)
    elif options:
        prompt = {**prompt, **options}
    if tokenizing and "prompt" in prompt:
        prompt["prompt_token_ids"] = llm.get_tokenizer().encode(prompt.pop("prompt"), **tokenizing)
    elif tokenizing and tokenizing["add_special_tokens"] and messages is not None:
        raise ValueError(f"vLLM {vllm.__version__} cannot add special tokens to a chat")
    # 0.8.5's newer engine, which it uses on GPUs, asks for each image's hash.
    wants_hashes = getattr(getattr(llm.llm_engine, "processor", None), "use_hash", False)
    options = {"return_mm_hashes": True} if wants_hashes else {}
    return prompt, _preprocessor(llm).preprocess(prompt, **options)


def _template_arguments(options: dict[str, Any]) -> AbstractContextManager[Any]:
    """0.8.5's server hands these to the template, and its `LLM.chat` does not take them."""
    if not (IS_0_8 and "chat_template_kwargs" in options):
        return nullcontext()
    module = sys.modules["vllm.entrypoints.llm"]
    with_them = partial(module.apply_hf_chat_template, **options.pop("chat_template_kwargs"))
    return mock.patch.object(module, "apply_hf_chat_template", with_them)


def _preprocessor(llm: Any) -> Any:
    engine = llm.llm_engine
    owner: Any = getattr(engine, "input_processor", None) or getattr(engine, "processor", None)
    return getattr(engine, "input_preprocessor", None) or owner.input_preprocessor


def add_request(llm: Any, name: str, rendered: Any, parameters: Any, adapter: dict[str, Any]) -> None:
    with mock.patch.object(_preprocessor(llm), "preprocess", return_value=rendered.inputs):
        llm.llm_engine.add_request(name, rendered.prompt, parameters, **adapter)


def require_structured_outputs() -> None:
    if not hasattr(vllm.sampling_params, "StructuredOutputsParams"):
        raise ValueError(f"vLLM {vllm.__version__} has no structured_outputs")


def reset_media_caches(engine: Any) -> None:
    for name in ("reset_mm_cache", "reset_encoder_cache"):
        if hasattr(engine, name):
            getattr(engine, name)()
    if IS_0_8 and not hasattr(engine, "engine_core"):
        from vllm.multimodal import MULTIMODAL_REGISTRY

        # It has no call for this cache, which takes two images of the same bytes for one.
        MULTIMODAL_REGISTRY._processing_cache._cache.clear()


def shut_down(llm: Any) -> None:
    if core := getattr(llm.llm_engine, "engine_core", None):
        core.shutdown()


def scheduler(llm: Any) -> Any:
    core = getattr(getattr(llm.llm_engine, "engine_core", None), "engine_core", None)
    return getattr(core, "scheduler", None)


def logprobs_mode(model_config: Any) -> str:
    mode = getattr(model_config, "logprobs_mode", "raw_logprobs")
    return str(getattr(mode, "value", mode))


def captured_graphs(counter: Any) -> int:
    return getattr(counter, "num_cudagraph_captured", 0)


def shows_rows(runner: Any) -> bool:
    """Whether it tells which rows of a step belong to which request."""
    return hasattr(runner, "execute_model_state")


def media_connector() -> Any:
    from vllm.multimodal.utils import MediaConnector

    return MediaConnector
