"""Starting vLLM and giving it requests. What 0.8.5 does in another way is in `old`."""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from harness.core.reported import CONFIG, Facts
from harness.engines.vllm.worker import confirm, model, old
from harness.engines.vllm.worker.rope import rope_rounding
from harness.engines.worker.configs import config_report, flat
from harness.engines.worker.settings import processor_settings
from harness.engines.worker.tensors import media_tensors
from harness.media import MEDIA

_ENCODER, _DECODER = old.PROMPT_KEYS if old.IN_USE else ("encoder_prompt", "decoder_prompt")


def known_arguments() -> set[str]:
    fields = {field.name for field in dataclasses.fields(EngineArgs)}
    return fields | set(inspect.signature(vllm.LLM.__init__).parameters)


def default_arguments(kv_bytes: int, memory_share: float, given: dict[str, Any]) -> dict[str, Any]:
    """What lets an engine start with no flags."""
    wanted: dict[str, Any] = {"generation_config": "vllm", "skip_mm_profiling": True}
    if on_cpu():
        wanted["enforce_eager"] = True
    if on_cpu() or "gpu_memory_utilization" not in given:
        # With the cache's size given, the share is only what vLLM wants to see free before it starts.
        wanted.update(kv_cache_memory_bytes=kv_bytes, gpu_memory_utilization=memory_share)
    return old.default_arguments(wanted, known_arguments(), kv_bytes, memory_share) if old.IN_USE else wanted


def on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def on_gpu() -> bool:
    return current_platform.is_cuda_alike() or "NVIDIA" in device_name()


def device_name() -> str:
    with suppress(NotImplementedError):  # A plugin's platform need not say.
        return "cpu" if on_cpu() else str(current_platform.get_device_name())
    return str(current_platform.device_name)


def start(arguments: dict[str, Any]) -> Any:
    if old.IS_0_8:
        old.prepare_for_florence2(arguments["model"])
    # vLLM leaves a file for its process group in the temporary folder, so it is given one that we remove.
    # Its sockets stay where they were, since their paths must be short.
    os.environ.setdefault("VLLM_RPC_BASE_PATH", tempfile.gettempdir())
    tempfile.tempdir = os.environ.get("VLLM_PARITY_SCRATCH") or tempfile.tempdir
    return vllm.LLM(**arguments)


def start_front_end(arguments: dict[str, Any]) -> Any:
    """An `LLM` that can only render prompts: it has no engine, reads no weights and needs no device."""
    if old.IN_USE:
        raise ValueError(
            f"vLLM {vllm.__version__} cannot prepare inputs without its engine: drop --inputs-only"
        )
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.renderers.registry import renderer_from_config

    template, config = (arguments.pop(name, None) for name in ("chat_template", "chat_template_config"))
    model_config = EngineArgs(**{**arguments, "mm_processor_cache_gb": 0}).create_model_config()
    llm, home = vllm.LLM.__new__(vllm.LLM), sys.modules[vllm.LLM.__module__]
    llm.model_config = model_config
    llm.renderer = renderer_from_config(VllmConfig(model_config, device_config=DeviceConfig("cpu")))
    if "chat_template_config" in known_arguments():
        resolve = home.ChatTemplateConfig.resolve_offline_chat_template_config
        llm.renderer.set_chat_template_config(resolve(config, legacy_chat_template=template))
    else:
        llm.chat_template = home.load_chat_template(template)
    return llm


def model_config(llm: Any) -> Any:
    return old.model_config(llm) if old.IN_USE else llm.model_config


def tokenizer(llm: Any) -> Any:
    return old.tokenizer(llm) if old.IN_USE else llm.renderer.tokenizer


def image_part(image: Any) -> dict[str, Any]:
    return old.image_part(image) if old.IS_0_8 else {"type": "image_pil", "image_pil": image}


@dataclasses.dataclass
class Rendered:
    """A prompt as the engine will take it."""

    prompt: Any
    inputs: dict[str, Any]

    @property
    def decoder(self) -> dict[str, Any]:
        return self.inputs.get(_DECODER) or self.inputs

    @property
    def encoder_ids(self) -> list[int] | None:
        return list(self.inputs[_ENCODER]["prompt_token_ids"]) if _DECODER in self.inputs else None

    def media(self, model_type: str) -> list[tuple[str | None, list[Any] | None]]:
        """Each item's cache key and tensors. It has no tensors if vLLM takes them from its cache.

        They are in the order of Transformers: videos last, or for InternVL as in the prompt.
        """
        kwargs = self.decoder["mm_kwargs"] if self.decoder.keys() & {"mm_kwargs", "mm_placeholders"} else None
        if not kwargs:
            return []
        hashes = self.decoder.get("mm_hashes") or {}
        if not any(modality in kwargs for modality in MEDIA):  # They are not listed by medium and item.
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
    if old.IN_USE:
        return Rendered(*old.render(llm, prompt, messages, options))
    prepare, given = (llm._preprocess_cmpl, prompt) if messages is None else (llm._preprocess_chat, messages)
    [inputs] = prepare([given], **options)
    return Rendered(inputs, inputs)


def add_request(llm: Any, name: str, rendered: Rendered, lora: Any = None, **sampling: Any) -> None:
    from vllm.sampling_params import RequestOutputKind

    if given := sampling.pop("response_format", None):
        sampling["structured_outputs"] = {**sampling.get("structured_outputs", {}), **_as_grammar(given)}
    if "structured_outputs" in sampling:
        if old.IN_USE:
            old.require_structured_outputs()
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
    if old.IN_USE:
        old.add_request(llm, name, rendered, parameters, adapter)
    else:
        llm.llm_engine.add_request(name, rendered.inputs, parameters, **adapter)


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
    if old.IN_USE:
        old.reset_media_caches(engine)
    else:
        engine.reset_mm_cache()
        engine.reset_encoder_cache()
        confirm.caches_are_empty(scheduler(llm))


def shut_down(llm: Any) -> None:
    if old.IN_USE:
        old.shut_down(llm)
    else:
        llm.llm_engine.engine_core.shutdown()


def engine_facts(llm: Any) -> Facts:
    config = llm.llm_engine.vllm_config
    mode = old.logprobs_mode(config.model_config) if old.IN_USE else config.model_config.logprobs_mode
    return Facts(
        logprobs_mode=mode,
        block_size=config.cache_config.block_size,
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        kv_cache_dtype=config.cache_config.cache_dtype,
        eager=bool(config.model_config.enforce_eager),
        quantisation=config.model_config.quantization,
        speculates=config.speculative_config is not None or None,
        batch_invariant=os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0" or None,
        splits_prefills=scheduler(llm) is not None and bool(config.scheduler_config.enable_chunked_prefill),
    )


def input_settings(llm: Any, hf_overrides: Any) -> dict[str, Any]:
    """Its end tokens, and the settings of its config and its processors. What it hides is left out."""
    config, code = model_config(llm), []
    with suppress(Exception):  # A front end has no workers.
        code = on_workers(llm, model.model_files)[0]
    folder, overrides = _config_folder(config), _overrides(config, hf_overrides)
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


def _config_folder(model_config: Any) -> str:
    return str(model_config.hf_config_path or model_config.model)


def _overrides(model_config: Any, given: Any) -> dict[str, Any]:
    """The `hf_overrides` that it was `given`. A function is tried on a fresh config, to see its effect."""
    if not callable(given):
        return dict(given or {})
    from vllm.transformers_utils.config import get_config

    try:
        fresh = get_config(_config_folder(model_config), model_config.trust_remote_code)
    except (ValueError, OSError):  # It is the function that makes this config readable.
        return {}
    before, after = flat(fresh), flat(given(fresh))
    return {path: after.get(path) for path in before | after if before.get(path) != after.get(path)}


def scheduler(llm: Any) -> Any:
    """None for an engine that keeps its own out of reach."""
    return old.scheduler(llm) if old.IN_USE else llm.llm_engine.engine_core.engine_core.scheduler


def on_workers(llm: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call `function(worker, *arguments)` on every rank."""
    return llm.collective_rpc(function, args=arguments)
