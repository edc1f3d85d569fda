"""Ways to break a running vLLM. Each is given to `apply_model`, and so runs in the engine's process.

Each finds its place in vLLM's own models and on Transformers' code, where rows have a batch of one before
them. One that finds no place raises, and `unused` names those that found one and were never called.
"""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

Patch = Callable[[Any], None]


def _waiting() -> set[str]:
    """Each patch crosses to the engine with a copy of this module, so a variable here would not be shared."""
    return vars(sys).setdefault("parity_unused_hooks", set())


def counted(place: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def called(*args: Any, **kwargs: Any) -> Any:
        _waiting().discard(place)
        return function(*args, **kwargs)

    _waiting().add(place)
    return called


def unused(_model: Any) -> list[str]:
    return sorted(_waiting())


def by_runner(older: Patch, newer: Patch) -> Patch:
    """vLLM 0.35.0 deleted the model runner that 0.32.0 has on a CPU, and its sampler."""
    return lambda model: (older if importlib.util.find_spec("vllm.v1.worker.gpu_model_runner") else newer)(
        model
    )


def is_of_transformers(module: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def modules(model: Any, ending: str, *, vision: bool = False) -> list[Any]:
    named = model.named_modules()
    found = [m for n, m in named if f".{n}".endswith(f".{ending}") and ("vis" in n) == vision]
    assert found, f"no module's name ends in {ending}"
    return found


def set_on(ending: str, name: str, value: Any, *, vision: bool = False) -> Patch:
    def patch(model: Any) -> None:
        for module in modules(model, ending, vision=vision):
            assert hasattr(module, name), f"{ending} has no {name}"
            setattr(module, name, value)

    return patch


def change_output(ending: str, change: Callable[[Any], Any], *, vision: bool = False) -> Patch:
    def hook(_module: Any, _inputs: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    def patch(model: Any) -> None:
        for module in modules(model, ending, vision=vision):
            module.register_forward_hook(counted(ending, hook))

    return patch


def change_inputs(ending: str, change: Callable[..., Any], *, vision: bool = False) -> Patch:
    def patch(model: Any) -> None:
        for module in modules(model, ending, vision=vision):
            module.register_forward_pre_hook(counted(ending, lambda _module, inputs: change(*inputs)))

    return patch


def scale_output(
    ending: str, factor: float, when: Callable[[], bool] = lambda: True, *, vision: bool = False
) -> Patch:
    return change_output(ending, lambda values: values * factor if when() else values, vision=vision)


def _step() -> Any:
    from vllm.forward_context import get_forward_context

    return next(iter(get_forward_context().attn_metadata.values()))


def decoding() -> bool:
    return _step().max_query_len == 1


def batched() -> bool:
    return len(_step().seq_lens) > 1


def rows_of(output: Any) -> Any:
    """A view of an attention block's output, with a row for each token."""
    return output[0][0] if isinstance(output, tuple) else output


def scale_past(layer: int, length: int, factor: float) -> Patch:
    def hook(module: Any, _args: Any, kwargs: Any, output: Any) -> Any:
        positions = kwargs["position_ids"][0] if is_of_transformers(module) else kwargs["positions"]
        rows_of(output)[positions >= length] *= factor

    def patch(model: Any) -> None:
        place = f"layers.{layer}.self_attn"
        modules(model, place)[0].register_forward_hook(counted(place, hook), with_kwargs=True)

    return patch


def norm_epsilon(model: Any) -> None:
    norms = [module for module in model.modules() if hasattr(module, "variance_epsilon")]
    assert norms, "no module has a variance_epsilon"
    for norm in norms:
        norm.variance_epsilon = 1e-6


def attention_scale(model: Any) -> None:
    for attention in modules(model, "self_attn.attn"):
        attention.impl.scale *= 1.05


def dead_head(heads: Any) -> Any:
    heads[..., 64:128] = 0
    return heads


def through_fp8(query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    import torch

    return query, *(tensor.to(torch.float8_e4m3fn).to(tensor.dtype) for tensor in (key, value))


def keys_and_values_in_fp8(model: Any) -> None:
    if not is_of_transformers(modules(model, "self_attn")[0]):
        change_inputs("self_attn.attn", through_fp8)(model)
        return
    for kernel in modules(model, "self_attn.attn"):  # Its `forward` is called past any hook.
        kernel.forward = counted("attn", lambda *given, own=kernel.forward: own(*through_fp8(*given)))


def rope_theta(factor: float) -> Patch:
    def patch(model: Any) -> None:
        for rope in set(modules(model, "rotary_emb")):
            if is_of_transformers(rope):
                count = len(rope.inv_freq)
                rope.inv_freq *= rope.inv_freq.new_tensor([factor ** (-at / count) for at in range(count)])
            else:
                rope.base *= factor
                rope.cos_sin_cache = rope._compute_cos_sin_cache().to(rope.cos_sin_cache.dtype)

    return patch


def interleaved_rope(model: Any) -> None:
    import torch

    if not is_of_transformers(rope := modules(model, "rotary_emb")[0]):
        set_on("rotary_emb", "is_neox_style", False)(model)
        return

    def in_pairs(_module: Any, _inputs: Any, tables: Any) -> Any:
        return tuple(table.chunk(2, -1)[0].repeat_interleave(2, -1) for table in tables)

    def turned(_original: Any, values: Any) -> Any:
        return torch.stack((-values[..., 1::2], values[..., ::2]), -1).flatten(-2)

    rope.register_forward_hook(counted("rotary_emb", in_pairs))
    wrap(f"{type(rope).__module__}.rotate_half", turned)(model)


def late_positions(model: Any) -> None:
    if not is_of_transformers(rope := modules(model, "rotary_emb")[0]):
        change_inputs("rotary_emb", lambda positions, *rest: (positions + int(decoding()), *rest))(model)
        return
    own = rope.forward
    rope.forward = counted("rotary_emb", lambda rows, position_ids: own(rows, position_ids + int(decoding())))


def exact_gelu(*, vision: bool) -> Patch:
    def patch(model: Any) -> None:
        from torch.nn.functional import gelu

        def gated(values: Any, *_: Any) -> Any:
            return gelu(values.chunk(2, -1)[0]) * values.chunk(2, -1)[1]

        for activation in modules(model, place := "activation_fn" if vision else "act_fn", vision=vision):
            activation.forward = counted(place, gelu if vision else gated)

    return patch


def layer_norm(values: Any) -> Any:
    import torch

    return torch.nn.functional.layer_norm(values, values.shape[-1:])


def wrap(path: str, around: Callable[..., Any]) -> Patch:
    """Replace a method of vLLM's, named as `module:Class.method`, by `around(original, *arguments)`."""

    def patch(_model: Any) -> None:
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, name)
        setattr(owner, name, counted(path, lambda *args, **kwargs: around(original, *args, **kwargs)))

    return patch


def change_prompt(change: Callable[[list[int]], list[int]]) -> Patch:
    def around(original: Any, renderer: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        prompt["prompt_token_ids"] = change(list(prompt["prompt_token_ids"]))
        return original(renderer, prompt, *args, **kwargs)

    return wrap("vllm.renderers.base:BaseRenderer.process_for_engine", around)


def change_sampling(**changes: Any) -> Patch:
    def around(original: Any, engine: Any, name: str, prompt: Any, parameters: Any, **more: Any) -> Any:
        for key, value in changes.items():
            before = getattr(parameters, key)
            setattr(parameters, key, value(before) if callable(value) else value)
        return original(engine, name, prompt, parameters, **more)

    return wrap("vllm.v1.engine.llm_engine:LLMEngine.add_request", around)


def change_text(change: Callable[[str], str]) -> Patch:
    path = "vllm.v1.engine.detokenizer:FastIncrementalDetokenizer.decode_next"
    return wrap(path, lambda original, *args: change(original(*args)))


def change_media(change: Callable[[Any], Any], key: str = "pixel_values") -> Patch:
    """Between the engine's processor and its encoder."""

    def patch(model: Any) -> None:
        embed = model.embed_multimodal

        def changed(**inputs: Any) -> Any:
            given = inputs[key]
            return embed(
                **{**inputs, key: [*map(change, given)] if isinstance(given, list) else change(given)}
            )

        model.embed_multimodal = counted("embed_multimodal", changed)

    return patch


def one_placeholder_fewer(model: Any) -> None:
    path = "vllm.model_executor.models.llava:BaseLlavaProcessingInfo.get_num_image_tokens"
    wrap(path, lambda original, *args, **kwargs: original(*args, **kwargs) - 1)(model)
    embed = model.embed_multimodal
    model.embed_multimodal = lambda **inputs: [rows[:-1] for rows in embed(**inputs)]


def image_key(of: Callable[[Any], Any]) -> Patch:
    """Have the image cache tell images apart by `of(image)` alone."""

    def around(original: Any, algorithm: Any, **items: Any) -> str:
        image = items.get("image")
        return original(
            algorithm, **(items if image is None else {"image": of(getattr(image, "media", image))})
        )

    return wrap("vllm.multimodal.hasher:MultiModalHasher.hash_kwargs", around)


def _runner_up(logits: Any) -> Any:
    """When the best two are close, as a sampler with a little temperature left in it would."""
    top = logits.topk(2, dim=-1)
    return top.indices[:, 1].where(top.values[:, 0] - top.values[:, 1] < 0.3, top.indices[:, 0])


second_best = by_runner(
    wrap("vllm.v1.sample.sampler:Sampler.greedy_sample", lambda _own, _self, logits: _runner_up(logits)),
    wrap(
        "vllm.v1.worker.gpu.sample.sampler:Sampler._sample_random",
        lambda _own, _self, logits, *_: (_runner_up(logits), logits),
    ),
)


def change_prompt_logprobs(change: Callable[[Any], Any]) -> Patch:
    """`change` gets a row for each position, with the prompt's own token first."""

    def around(original: Any, processor: Any, tensors: Any) -> Any:
        return original(processor, tensors._replace(logprobs=change(tensors.logprobs.clone())))

    return wrap("vllm.v1.engine.logprobs:LogprobsProcessor._update_prompt_logprobs", around)


def zeros_when_cached(model: Any) -> None:
    """Prompt logprobs from a request that reads the prefix cache, which leaves the cached rows unset."""
    change_sampling(skip_reading_prefix_cache=False)(model)
    empty = "vllm.v1.outputs:LogprobsTensors.empty_cpu"

    def zeroed(original: Any, *shape: int) -> Any:
        tensors = original(*shape)
        for tensor in tensors[:3]:
            tensor.zero_()
        return tensors

    by_runner(wrap(empty, zeroed), lambda _model: None)(model)  # The newer one leaves those rows out.
