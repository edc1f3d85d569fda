"""Loads a checkpoint with Transformers, choosing the model's class and device.

A family's `reference_loader` takes the place of `load`, with the same arguments and result. Its model is
called as `model(**inputs, use_cache=False).logits`, and its processor as `processor(text=, images=)`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from harness.core.errors import needs_trust
from harness.families.shared.buffers import refusing_unset

IS_VERSION_5 = int(transformers.__version__.split(".")[0]) >= 5
DTYPE_ARGUMENT = "dtype" if IS_VERSION_5 else "torch_dtype"

# In the order of preference: a vision model is often also listed as a language model, less its images.
AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForVision2Seq",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
)


@dataclass(frozen=True)
class Asked:
    trust_remote_code: bool
    weights: bool = True
    gpus: Sequence[int] = ()
    """Those that it may spread over."""
    auto_cls: Any = None
    model_kwargs: dict[str, Any] | None = None
    unused: tuple[str, ...] = ()
    """How the names of weights begin that the checkpoint need not have."""
    streamed: bool = False


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load(folder: str, dtype: torch.dtype, asked: Asked) -> tuple[Any, Any, Any]:
    """The config, the processor (a text model's is its tokenizer) and, if asked for, the model."""
    try:
        config, processor = _config_and_processor(folder, asked)
    except ValueError as error:
        if asked.trust_remote_code or "trust_remote_code=True" not in str(error):
            raise
        raise needs_trust(folder) from None
    return config, processor, _load_model(folder, config, dtype, asked) if asked.weights else None


def _config_and_processor(folder: str, asked: Asked) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=asked.trust_remote_code)
    has_processor = any(Path(folder).glob("*processor_config.json"))
    loader = transformers.AutoProcessor if has_processor else transformers.AutoTokenizer
    # Given a tekken.json, Transformers would hand over to mistral-common, which takes no template's text.
    own_code = {"mistral_format": False} if Path(folder, "tekken.json").is_file() else {}
    return config, loader.from_pretrained(folder, trust_remote_code=asked.trust_remote_code, **own_code)


def plain_kernels(config: Any) -> dict[str, Any]:
    """The arguments that have a model compute all of what its config says, with Transformers' own code."""
    arguments: dict[str, Any] = {}
    if getattr(getattr(config, "text_config", config), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # The default kernel leaves the soft cap out.
    if hasattr(transformers.PreTrainedModel, "set_use_kernels"):
        arguments["use_kernels"] = False  # The reference is Transformers' own code, and none from the Hub.
    return arguments


def _load_model(folder: str, config: Any, dtype: torch.dtype, asked: Asked) -> Any:
    arguments = {DTYPE_ARGUMENT: dtype, **plain_kernels(config)}
    loader = asked.auto_cls or model_class(config, asked.trust_remote_code)
    if asked.streamed:
        from harness.families.shared import streaming

        place = torch.cuda.current_device() if device() == "cuda" else "cpu"
        arguments.update(streaming.streaming_arguments(loader, config, place, asked.trust_remote_code))
    elif len(asked.gpus) > 1:
        arguments.update(spread_over(asked.gpus))
    arguments.update(asked.model_kwargs or {})
    with (
        streaming.holding_little() if asked.streamed else nullcontext(),
        refusing_unset() if asked.trust_remote_code else nullcontext(),
    ):
        model, report = loader.from_pretrained(
            folder, trust_remote_code=asked.trust_remote_code, output_loading_info=True, **arguments
        )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(asked.unused)):
        raise ValueError(
            f"the checkpoint lacks {len(missing)} weights that {type(model).__name__} needs, such as "
            f"{missing[0]}, and they would be random. Use a Transformers that reads its layout: hf@VERSION"
        )
    if asked.streamed:
        streaming.read_whole_layers(model)
    return (model if "device_map" in arguments else model.to(device())).eval()


def spread_over(gpus: Sequence[int]) -> dict[str, Any]:
    """The arguments that share a model out among these GPUs, with none of it left on the CPU."""
    if not transformers.utils.is_accelerate_available():
        raise ImportError(
            f"the reference needs {len(gpus)} GPUs, and Transformers spreads a model only with accelerate. "
            "Install it there: pip install accelerate"
        )
    return {"device_map": "auto", "max_memory": {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}}


def model_class(config: Any, trust_remote_code: bool) -> Any:
    brought = getattr(config, "auto_map", None) or {}
    remote = brought if trust_remote_code else {}
    for name in AUTO_CLASSES:
        auto = getattr(transformers, name, None)
        if auto is not None and (name in remote or type(config) in auto._model_mapping):
            return auto
    if "AutoModel" in remote:
        return transformers.AutoModel
    if not trust_remote_code and {"AutoModel", *AUTO_CLASSES} & set(brought):
        raise needs_trust(config.name_or_path)
    raise ValueError(
        f"Transformers {transformers.__version__} has no class that generates for {config.model_type!r}. "
        "Try another version (hf@VERSION), or --trust-remote-code if the checkpoint brings its own"
    )


def read_json(folder: str, name: str) -> dict[str, Any]:
    path = Path(folder, name)
    return json.loads(path.read_bytes()) if path.is_file() else {}


def read_weights(folder: str) -> dict[str, torch.Tensor]:
    parts = [load_file(path) for path in sorted(Path(folder).glob("model*.safetensors"))] or [
        torch.load(path, map_location="cpu", weights_only=True)
        for path in sorted(Path(folder).glob("pytorch_model*.bin"))
    ]
    return {name: value for part in parts for name, value in part.items()}


def from_weights(
    model_class: Any,
    config: Any,
    weights: dict[str, torch.Tensor],
    dtype: torch.dtype,
    model_kwargs: dict[str, Any] | None,
) -> Any:
    """Every weight must find its place: one that is dropped could be just what vLLM drops too."""
    arguments = {DTYPE_ARGUMENT: dtype, **(model_kwargs or {})}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, **arguments
    )
    for kind in ("missing", "unexpected"):
        if names := sorted(report[f"{kind}_keys"]):
            raise ValueError(
                f"the checkpoint does not fit {model_class.__name__}: {len(names)} weights are {kind}, "
                f"such as {names[0]}. Check that its config.json belongs to its weights"
            )
    return model
