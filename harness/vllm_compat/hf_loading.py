"""Loads the reference in the way that a test asks for: with its own class, or with sentence-transformers."""

from __future__ import annotations

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from harness.core.system.extras import require_extra
from harness.families.shared import loading


def load(
    name: str,
    folder: Path,
    dtype: str,
    *,
    source: dict[str, Any],
    wrapper: str | None,
    auto_cls: Any,
    gpus: list[int],
    model_kwargs: dict[str, Any],
    tokenizer_name: str | None,
    processor: Any,
    skip_tokenizer_init: bool,
) -> SimpleNamespace:
    """`source` has the revision and `trust_remote_code`. `wrapper` names a class of sentence-transformers."""
    config = transformers.AutoConfig.from_pretrained(name, **source)
    wanted = getattr(torch, dtype)
    spread = loading.spread_over(gpus) if len(gpus) > 1 else {}
    arguments = {loading.DTYPE_ARGUMENT: wanted, **spread, **model_kwargs}
    arguments.pop("revision", None)
    if wrapper:
        require_extra("pooling", f"A runner with a {wrapper}")
        import sentence_transformers

        make = getattr(sentence_transformers, wrapper)
        model = make(name, device=loading.device(), model_kwargs=arguments, **source)
    else:
        auto_cls = auto_cls or loading.model_class(config, source["trust_remote_code"])
        model = _model(name, config, auto_cls, source, arguments)
    # A processor that the checkpoint's own code brings need have no file of settings.
    has_processor = any(folder.glob("*processor_config.json")) or source["trust_remote_code"]
    if processor is None and has_processor:
        processor = transformers.AutoProcessor.from_pretrained(name, **source)
    if tokenizer_name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer_name, trust_remote_code=source["trust_remote_code"]
        )
    elif skip_tokenizer_init and processor is not None:
        tokenizer = getattr(processor, "tokenizer", processor)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    processor = tokenizer if processor is None else processor
    return SimpleNamespace(config=config, model=model, tokenizer=tokenizer, processor=processor, dtype=wanted)


def _model(name: str, config: Any, auto_cls: Any, source: dict[str, Any], arguments: dict[str, Any]) -> Any:
    own_class = (getattr(config, "auto_map", None) or {}).get(auto_cls.__name__)
    if own_class and source["trust_remote_code"] and loading.IS_VERSION_5:
        find_class = transformers.dynamic_module_utils.get_class_from_dynamic_module
        _name_tied_weights(find_class(own_class, name, revision=source["revision"]))
    arguments = {**loading.plain_kernels(config), **arguments}
    model, report = auto_cls.from_pretrained(name, output_loading_info=True, **source, **arguments)
    if missing := sorted(report["missing_keys"]):
        # A test may ask for a class with a part that it never uses, such as BERT's pooler.
        warnings.warn(
            f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}. "
            "They are random.",
            stacklevel=4,
        )
    dtype = arguments[loading.DTYPE_ARGUMENT]
    if own_class and isinstance(dtype, torch.dtype) and not getattr(model, "is_quantized", False):
        model.to(dtype)  # A checkpoint's own code may build some parts in a dtype of its choice.
    return (model if "device_map" in arguments else model.to(loading.device())).eval()


def _name_tied_weights(model_class: Any) -> None:
    """Code for Transformers 4 lists its tied weights. Version 5 also wants to know what each is tied to."""
    listed = getattr(model_class, "_tied_weights_keys", None)
    if isinstance(listed, list) and listed == ["lm_head.weight"]:
        model_class._tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
