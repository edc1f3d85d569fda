"""Calls a Transformers model's own processor and `generate`, for tests that patch them or give keywords."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.core.errors import InputError
from harness.media import MEDIA
from harness.vllm_compat.prompts import Input, listed

_NEUTRAL = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}
"""The sampling defaults of a checkpoint that would change a greedy output, each where it does nothing."""


def processed(processor: Any, one: Input, dtype: Any, keywords: Mapping[str, Any]) -> Any:
    """One prompt as the model's inputs. A processor that a test brings gets the media just as they came."""
    import torch
    import transformers

    media = one.get("multi_modal_data", {})
    if one.keys() - {"prompt", "multi_modal_data"}:
        if one.keys() != {"prompt_token_ids"}:
            raise InputError(
                "With keywords or a patched runner, a prompt must be text with its media, or token ids alone."
            )
        return {"input_ids": torch.tensor([one["prompt_token_ids"]])}
    arguments = {**keywords, "text": one["prompt"], "return_tensors": "pt"}
    if "image" in media:
        arguments["images"] = media["image"]
    if "video" in media:
        videos = listed("video", media["video"])
        has_metadata = isinstance(processor, transformers.ProcessorMixin) and all(
            type(v) is tuple for v in videos
        )
        arguments |= MEDIA["video"].processor_inputs(videos) if has_metadata else {"videos": media["video"]}
    if "audio" in media:
        arguments |= _audio_arguments(media["audio"])
    made = processor(**arguments)
    return made.to(dtype=dtype) if isinstance(made, transformers.BatchFeature) else made


def generated(model: Any, inputs: Mapping[str, Any], tokenizer: Any, keywords: Mapping[str, Any]) -> Any:
    own = getattr(model, "generation_config", None)
    neutral = {name: idle for name, idle in _NEUTRAL.items() if getattr(own, name, None) not in (None, idle)}
    return model.generate(**inputs, **{"use_cache": True, "tokenizer": tokenizer, **neutral, **keywords})


def with_logprobs(
    model: Any, inputs: Mapping[str, Any], tokenizer: Any, keywords: Mapping[str, Any]
) -> tuple[list[int], list[Any]]:
    """The tokens of a greedy output, and for each the logprobs of the whole vocabulary."""
    asked = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    # A `generate` that a test has written for vLLM's runner may give only hidden states.
    asked |= {"output_hidden_states": True} if "generate" in vars(model) else {}
    output = generated(model, inputs, tokenizer, {**asked, **keywords})
    logits = getattr(output, "logits", None)
    if logits is None:
        head = model.get_output_embeddings()
        states = (
            getattr(output, "hidden_states", None) or getattr(output, "decoder_hidden_states", None) or ()
        )
        logits = [head(layers[-1][:, -1].to(head.weight)) for layers in states]
    rows = [step[0].detach().float().log_softmax(-1).cpu() for step in logits]
    tokens = output.sequences[0].tolist()
    return tokens[len(tokens) - len(rows) :], rows


def best(row: Any, count: int) -> dict[int, float]:
    values, tokens = row.topk(min(count, len(row)))
    return dict(zip(tokens.tolist(), values.tolist(), strict=True))


def _audio_arguments(entry: Any) -> dict[str, Any]:
    if isinstance(entry, tuple):
        return {"audio": entry[0], "sampling_rate": entry[1]}
    if isinstance(entry, list) and entry and all(isinstance(clip, tuple) for clip in entry):
        if len({rate for _, rate in entry}) > 1:
            raise InputError("One prompt's clips have several sample rates. Resample them to one.")
        return MEDIA["audio"].processor_inputs(entry)
    return {"audio": entry}
