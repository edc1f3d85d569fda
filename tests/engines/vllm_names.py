"""Run under a vLLM's own interpreter: prints each name or argument that the worker uses and it lacks,
and each that the worker assigns and is no longer a plain attribute.

Names that only the worker's module `old` uses are left out.
"""

import inspect
import pkgutil
import re

ENGINE_ARGUMENTS = """
    model tokenizer dtype trust_remote_code max_model_len max_logprobs max_num_seqs limit_mm_per_prompt
    mm_processor_kwargs mm_processor_cache_gb generation_config skip_mm_profiling enforce_eager
    kv_cache_memory_bytes gpu_memory_utilization enable_prefix_caching tensor_parallel_size
    pipeline_parallel_size distributed_executor_backend quantization chat_template logprobs_mode
    config_format load_format tokenizer_mode enable_lora max_lora_rank max_loras
"""
# For each class, its attributes, and in brackets the arguments that a method is given by name.
USED = {
    "vllm:LLM": "_preprocess_chat(chat_template) _preprocess_chat(chat_template_kwargs) "
    "_preprocess_chat(tools) _preprocess_chat(add_generation_prompt) "
    "_preprocess_chat(continue_final_message) "
    "_preprocess_chat(tokenization_kwargs) _preprocess_chat(mm_processor_kwargs) "
    "_preprocess_cmpl(tokenization_kwargs) _preprocess_cmpl(mm_processor_kwargs) "
    "collective_rpc(args) llm_engine",
    "vllm:SamplingParams": "temperature output_kind max_tokens logprobs prompt_logprobs stop stop_token_ids "
    "allowed_token_ids skip_special_tokens spaces_between_special_tokens top_p top_k min_p seed "
    "repetition_penalty presence_penalty frequency_penalty logit_bias min_tokens bad_words ignore_eos "
    "include_stop_str_in_output structured_outputs thinking_token_budget extra_args",
    "vllm.sampling_params:StructuredOutputsParams": "json json_object structural_tag",
    "vllm.sampling_params:RequestOutputKind": "FINAL_ONLY",
    "vllm.engine.arg_utils:EngineArgs": "create_model_config",
    "vllm.platforms.interface:Platform": "is_cpu is_cuda_alike get_device_name",
    "vllm.config:VllmConfig": "model_config cache_config scheduler_config device_config lora_config",
    "vllm.config:ModelConfig": "dtype hf_config max_model_len max_logprobs enforce_eager quantization "
    "logprobs_mode hf_config_path hf_overrides try_get_generation_config get_multimodal_config "
    "get_diff_sampling_param",
    "vllm.config:MultiModalConfig": "media_io_kwargs mm_processor_kwargs",
    "vllm.config:PoolerConfig": "seq_pooling_type",
    "vllm.model_executor.layers.attention:Attention": "impl attn_backend",
    "vllm.model_executor.models:transformers": "TransformersForCausalLM",
    "vllm.config:CacheConfig": "block_size enable_prefix_caching cache_dtype",
    "vllm.config:SchedulerConfig": "enable_chunked_prefill",
    "vllm.config:DeviceConfig": "device",
    "vllm.renderers:registry": "renderer_from_config",
    "vllm.renderers.base:BaseRenderer": "tokenizer mm_processor get_mm_processor",
    "vllm.multimodal.media:MediaConnector": "fetch_video",
    "vllm.v1.engine.llm_engine:LLMEngine": "add_request(lora_request) add_lora remove_lora step "
    "has_unfinished_requests reset_prefix_cache abort_request "
    "reset_mm_cache reset_encoder_cache vllm_config engine_core",
    "vllm.v1.engine.core_client:InprocClient": "engine_core shutdown",
    "vllm.v1.engine.core:EngineCore": "scheduler",
    "vllm.v1.core.sched.scheduler:Scheduler": "requests kv_cache_manager encoder_cache_manager",
    "vllm.v1.core.encoder_cache_manager:EncoderCacheManager": "num_free_slots cache_size",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool coordinator",
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers",
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": "block_size",
    "vllm.v1.core.block_pool:BlockPool": "get_new_blocks get_num_free_blocks free_blocks "
    "cached_block_hash_to_block",
    "vllm.entrypoints.cli:serve": "cmd_init",
    "vllm.engine:arg_utils": "AsyncEngineArgs FlexibleArgumentParser",
    "vllm.v1.request:Request": "num_computed_tokens num_output_tokens num_prompt_tokens num_preemptions "
    "spec_token_ids request_id",
    "vllm.compilation.counter:CompilationCounter": "num_cudagraph_captured num_models_seen "
    "num_gpu_runner_capture_triggers",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens",
    "vllm.v1.worker.gpu_worker:Worker": "get_model model_runner",
    "vllm.v1.worker.gpu.input_batch:InputBatch": "req_ids",
    "vllm.v1.worker.gpu.model_runner:ExecuteModelState": "input_batch",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "model_state execute_model execute_model_state",
    "vllm.v1.worker.gpu.model_states.default:DefaultModelState": "encoder_runner",
    "vllm.v1.worker.gpu.mm.encoder_runner:EncoderRunner": "prepare_mm_inputs",
    "vllm.model_executor.models.interfaces:SupportsMultiModal": "embed_multimodal",
    "vllm.multimodal.inputs:MultiModalKwargsItem": "get_data",
    "vllm.inputs.engine:MultiModalInput": "prompt_token_ids mm_kwargs mm_hashes mm_placeholders",
    "vllm.inputs.engine:EncoderDecoderInput": "encoder_prompt decoder_prompt",
    "vllm.outputs:RequestOutput": "request_id finished outputs prompt_token_ids prompt_logprobs "
    "num_cached_tokens",
    "vllm.outputs:CompletionOutput": "token_ids text logprobs finish_reason stop_reason",
    "vllm.logprobs:Logprob": "logprob decoded_token",
    "vllm:version": "__version_tuple__",
    "vllm:envs": "VLLM_NO_USAGE_STATS VLLM_HOST_IP VLLM_ENABLE_V1_MULTIPROCESSING VLLM_CPU_OMP_THREADS_BIND",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "return_token_ids cache_salt "
    "return_tokens_as_token_ids allowed_token_ids skip_special_tokens mm_processor_kwargs top_logprobs",
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "return_token_ids cache_salt "
    "return_tokens_as_token_ids allowed_token_ids skip_special_tokens prompt_logprobs",
}
ASSIGNED = {
    "vllm:LLM": "model_config renderer",
    "vllm.v1.core.sched.scheduler:Scheduler": "max_num_scheduled_tokens",
    "vllm.multimodal.media:MediaConnector": "media_io_kwargs",
}
"""Attributes that the worker sets."""


def is_plain(owner, name):
    """Not a property, which may be read-only or hand the value on, nor a field of a frozen class."""
    is_frozen = getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
    kept = inspect.getattr_static(owner, name, None)
    return not is_frozen and (inspect.ismemberdescriptor(kept) or not inspect.isdatadescriptor(kept))


def has(owner, name):
    """An instance's own attributes are found where its class assigns them."""
    if hasattr(owner, name):
        return True
    classes = [base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("vllm")]
    pattern = re.compile(rf"self\.{name}\s*[:=]|^    {name}:", re.MULTILINE)
    return any(pattern.search(inspect.getsource(base)) for base in classes)


def missing():
    from harness.engines.vllm.worker import api

    if "chat_template_config" in api.known_arguments():
        USED["vllm.renderers.base:BaseRenderer"] += " set_chat_template_config"
        USED["vllm.entrypoints.llm:ChatTemplateConfig"] = (
            "resolve_offline_chat_template_config(legacy_chat_template)"
        )
    else:
        USED["vllm.entrypoints:llm"] = "load_chat_template"
        ASSIGNED["vllm:LLM"] += " chat_template"
    yield from sorted(set(ENGINE_ARGUMENTS.split()) - api.known_arguments())
    for path, names in USED.items():
        owner = pkgutil.resolve_name(path.replace(":", "."))
        for name, argument in re.findall(r"(\w+)(?:\((\w+)\))?", names):
            if not has(owner, name) or (
                argument and argument not in inspect.signature(getattr(owner, name)).parameters
            ):
                yield f"{path}.{name}"
    for path, names in ASSIGNED.items():
        owner = pkgutil.resolve_name(path.replace(":", "."))
        for name in names.split():
            if not (has(owner, name) and is_plain(owner, name)):
                yield f"{path}.{name}, to assign"


if __name__ == "__main__":
    print("MISSING:", list(missing()))
