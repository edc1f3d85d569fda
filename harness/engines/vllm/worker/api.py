"""Starting vLLM and giving it requests. With the other `vllm_` modules, this is all
that depends on its version.

There are two generations. Releases with a renderer turn a prompt into the engine's input in one call.
Before them, as in 0.8.5, the engine's own preprocessor does it while a request is added.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from harness.core.reported import CONFIG
from harness.engines.vllm.worker import config as vllm_config
from harness.engines.vllm.worker.rope import rope_rounding
from harness.engines.worker.configs import config_report
from harness.engines.worker.settings import processor_settings
from harness.engines.worker.tensors import media_tensors
from harness.media import MEDIA

HAS_RENDERER = hasattr(vllm.LLM, "_preprocess_chat")
IS_VERSION_0_8 = vllm.__version__.startswith("0.8.")


def known_arguments() -> set[str]:
    fields = {field.name for field in dataclasses.fields(EngineArgs)}
    return fields | set(inspect.signature(vllm.LLM.__init__).parameters)


def default_arguments(kv_bytes: int, memory_share: float, given: dict[str, Any]) -> dict[str, Any]:
    """What lets an engine start with no flags. Those that this vLLM does not know are left out."""
    wanted: dict[str, Any] = {"generation_config": "vllm", "skip_mm_profiling": True}
    if on_cpu():
        wanted["enforce_eager"] = True
    if "kv_cache_memory_bytes" not in known_arguments():
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(math.ceil(kv_bytes / 2**30)))
        wanted.update(swap_space=0, gpu_memory_utilization=max(memory_share, 0.3))
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind":
            os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "all"
    elif on_cpu() or "gpu_memory_utilization" not in given:
        # With the cache's size given, the share is only what vLLM wants to see free before it starts.
        wanted.update(kv_cache_memory_bytes=kv_bytes, gpu_memory_utilization=memory_share)
    return {name: value for name, value in wanted.items() if name in known_arguments()}


def on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def on_gpu() -> bool:
    return current_platform.is_cuda_alike() or "NVIDIA" in device_name()


def device_name() -> str:
    with suppress(NotImplementedError):  # A plugin's platform need not say.
        return "cpu" if on_cpu() else str(current_platform.get_device_name())
    return str(current_platform.device_name)


def start(arguments: dict[str, Any]) -> Any:
    if IS_VERSION_0_8:
        _prepare_for_florence2(arguments["model"])
    # vLLM leaves a file for its process group in the temporary folder, so it is given one that we remove.
    # Its sockets stay where they were, since their paths must be short.
    os.environ.setdefault("VLLM_RPC_BASE_PATH", tempfile.gettempdir())
    tempfile.tempdir = os.environ.get("VLLM_PARITY_SCRATCH") or tempfile.tempdir
    return vllm.LLM(**arguments)


def _prepare_for_florence2(folder: str) -> None:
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


def start_front_end(arguments: dict[str, Any]) -> Any:
    """An `LLM` that can only render prompts: it has no engine, reads no weights and needs no device."""
    if not HAS_RENDERER:
        raise ValueError(
            f"vLLM {vllm.__version__} cannot prepare inputs without its engine: drop --inputs-only"
        )
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.renderers.registry import renderer_from_config

    template = arguments.pop("chat_template", None)
    model_config = EngineArgs(**{**arguments, "mm_processor_cache_gb": 0}).create_model_config()
    llm = vllm.LLM.__new__(vllm.LLM)
    llm.model_config, llm.chat_template = model_config, template
    llm.renderer = renderer_from_config(VllmConfig(model_config, device_config=DeviceConfig("cpu")))
    return llm


def model_config(llm: Any) -> Any:
    return getattr(llm, "model_config", None) or llm.llm_engine.model_config


def tokenizer(llm: Any) -> Any:
    return llm.renderer.tokenizer if HAS_RENDERER else llm.get_tokenizer()


def image_part(image: Any) -> dict[str, Any]:
    if not IS_VERSION_0_8:
        return {"type": "image_pil", "image_pil": image}
    import base64
    import io

    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, exif=image.getexif())
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


@dataclasses.dataclass
class Rendered:
    """A prompt as the engine will take it."""

    prompt: Any
    inputs: dict[str, Any]

    @property
    def decoder(self) -> dict[str, Any]:
        return self.inputs.get("decoder_prompt") or self.inputs.get("decoder") or self.inputs

    @property
    def encoder_ids(self) -> list[int] | None:
        encoder = self.inputs.get("encoder_prompt") or self.inputs.get("encoder")
        return list(encoder["prompt_token_ids"]) if encoder else None

    def media(self, model_type: str) -> list[tuple[str | None, list[Any] | None]]:
        """Each item's cache key and tensors. It has no tensors if vLLM takes them from its cache.

        They are in the order of Transformers: videos last, or for InternVL as in the prompt.
        """
        kwargs = self.decoder.get("mm_kwargs")
        if not kwargs:
            return []
        hashes = self.decoder.get("mm_hashes") or {}
        if not any(modality in kwargs for modality in MEDIA):
            return [(None, media_tensors(kwargs))]
        places = [(modality, at) for modality, items in kwargs.items() for at in range(len(items))]
        if model_type in ("internvl", "interns1"):
            places.sort(key=lambda place: self.decoder["mm_placeholders"][place[0]][place[1]].offset)
        else:
            places.sort(key=lambda place: place[0] == "video")
        found = ((hashes[modality][at], kwargs[modality][at]) for modality, at in places)
        return [(key, None if item is None else media_tensors(item.get_data())) for key, item in found]


def render(
    llm: Any, prompt: Any = None, messages: list[dict[str, Any]] | None = None, **options: Any
) -> Rendered:
    """`options` are those of `LLM.chat`, or of `LLM.generate` for a prompt."""
    if HAS_RENDERER:
        prepare, given = (
            (llm._preprocess_cmpl, prompt) if messages is None else (llm._preprocess_chat, messages)
        )
        [inputs] = prepare([given], **options)
        return Rendered(inputs, inputs)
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
    return Rendered(prompt, _preprocessor(llm).preprocess(prompt, **options))


def _template_arguments(options: dict[str, Any]) -> AbstractContextManager[Any]:
    """0.8.5's server hands these to the template, and its `LLM.chat` does not take them."""
    if not (IS_VERSION_0_8 and "chat_template_kwargs" in options):
        return nullcontext()
    module = sys.modules["vllm.entrypoints.llm"]
    with_them = partial(module.apply_hf_chat_template, **options.pop("chat_template_kwargs"))
    return mock.patch.object(module, "apply_hf_chat_template", with_them)


def _preprocessor(llm: Any) -> Any:
    engine = llm.llm_engine
    owner: Any = getattr(engine, "input_processor", None) or getattr(engine, "processor", None)
    return getattr(engine, "input_preprocessor", None) or owner.input_preprocessor


def add_request(llm: Any, name: str, rendered: Rendered, lora: Any = None, **sampling: Any) -> None:
    from vllm.sampling_params import RequestOutputKind

    if given := sampling.pop("response_format", None):
        sampling["structured_outputs"] = {**sampling.get("structured_outputs", {}), **_as_grammar(given)}
    if "structured_outputs" in sampling:
        if not hasattr(vllm.sampling_params, "StructuredOutputsParams"):
            raise ValueError(f"vLLM {vllm.__version__} has no structured_outputs")
        sampling["structured_outputs"] = vllm.sampling_params.StructuredOutputsParams(
            **sampling["structured_outputs"]
        )
    if "logit_bias" in sampling:  # As its server does.
        sampling["logit_bias"] = {
            int(t): min(100.0, max(-100.0, b)) for t, b in sampling["logit_bias"].items()
        }
    if "vllm_xargs" in sampling:
        sampling["extra_args"] = sampling.pop("vllm_xargs")
    parameters = vllm.SamplingParams(
        **{"temperature": 0.0, "output_kind": RequestOutputKind.FINAL_ONLY, **sampling}
    )
    adapter = {"lora_request": lora} if lora else {}
    if HAS_RENDERER:
        llm.llm_engine.add_request(name, rendered.inputs, parameters, **adapter)
        return
    with mock.patch.object(_preprocessor(llm), "preprocess", return_value=rendered.inputs):
        llm.llm_engine.add_request(name, rendered.prompt, parameters, **adapter)


def _as_grammar(response_format: dict[str, Any]) -> dict[str, Any]:
    """The structured output that vLLM's server makes of it."""
    if response_format["type"] == "json_schema":
        return {"json": response_format["json_schema"]["schema"]}
    is_tag = response_format["type"] == "structural_tag"
    return {"structural_tag": json.dumps(response_format)} if is_tag else {"json_object": True}


def reset_caches(llm: Any) -> None:
    engine = llm.llm_engine
    if engine.vllm_config.cache_config.enable_prefix_caching and engine.reset_prefix_cache() is False:
        raise RuntimeError("vLLM could not reset its prefix cache")
    for name in ("reset_mm_cache", "reset_encoder_cache"):
        if hasattr(engine, name):
            getattr(engine, name)()
    if IS_VERSION_0_8 and not hasattr(engine, "engine_core"):
        from vllm.multimodal import MULTIMODAL_REGISTRY

        # It has no call for this cache, which takes two images of the same bytes for one.
        MULTIMODAL_REGISTRY._processing_cache._cache.clear()


def shut_down(llm: Any) -> None:
    if core := getattr(llm.llm_engine, "engine_core", None):
        core.shutdown()


def engine_settings(llm: Any) -> dict[str, Any]:
    config = llm.llm_engine.vllm_config
    mode = getattr(config.model_config, "logprobs_mode", "raw_logprobs")
    return {
        "logprobs mode": str(getattr(mode, "value", mode)),
        "block size": config.cache_config.block_size,
        "prefix caching": bool(config.cache_config.enable_prefix_caching),
        "kv cache dtype": config.cache_config.cache_dtype,
        "eager": bool(config.model_config.enforce_eager),
        "quantisation": config.model_config.quantization,
        "splits prefills": scheduler(llm) is not None
        and bool(config.scheduler_config.enable_chunked_prefill),
    }


def input_settings(llm: Any) -> dict[str, Any]:
    """Its end tokens, and the settings of its config and its processors. What it hides is left out."""
    config, code = model_config(llm), []
    with suppress(Exception):  # A front end has no workers.
        code = on_workers(llm, vllm_config.model_files)[0]
    folder, overrides = vllm_config.config_folder(config), vllm_config.overrides(config)
    found: dict[str, Any] = {CONFIG: config_report(config.hf_config, folder, overrides, code)}
    with suppress(Exception):
        listed = config.try_get_generation_config().get("eos_token_id")
        ends = {tokenizer(llm).eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        found["end tokens"] = sorted(ends - {None})
    with suppress(Exception):
        processor = llm.renderer.get_mm_processor().info.get_hf_processor()
        found |= processor_settings(processor, config.get_multimodal_config().mm_processor_kwargs or {})
    with suppress(Exception):
        found |= on_workers(llm, rope_rounding)[0]
    return found


def scheduler(llm: Any) -> Any:
    core = getattr(getattr(llm.llm_engine, "engine_core", None), "engine_core", None)
    return getattr(core, "scheduler", None)


def on_workers(llm: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call `function(worker, *arguments)` on every rank."""
    return llm.collective_rpc(function, args=arguments)
