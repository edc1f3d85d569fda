"""The model inside one of vLLM's ranks."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from vllm.compilation.counter import compilation_counter

from harness.engines.vllm.worker import confirm, old

TRANSFORMERS_BACK_END = "vllm.model_executor.models.transformers"


def how_it_runs(worker: Any) -> dict[str, Any]:
    """Read from the loaded model, since vLLM falls back from what it is asked for without failing."""
    model = model_of(worker)
    layers = [
        module.attn_backend for module in model.modules() if {"impl", "attn_backend"} <= {*vars(module)}
    ]
    back_ends = {back_end.get_name() for back_end in layers if hasattr(back_end, "get_name")}
    return {
        "implementation": _implementation(model),
        "model class": type(model).__name__,
        "attention back end": " and ".join(sorted(back_ends)) or None,
        "compiled": bool(_compiled(model)),
        "CUDA graphs": _has_graphs(),
    }


def _implementation(model: Any) -> str:
    """`transformers` also where only a part, such as a vision model's decoder, is that code."""
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    if any(home.startswith(TRANSFORMERS_BACK_END) for home in homes):
        return "transformers"
    if not importlib.util.find_spec(TRANSFORMERS_BACK_END):
        raise confirm.changed(f"it has no {TRANSFORMERS_BACK_END}")
    return "vllm" if type(model).__module__.startswith("vllm.") else "plugin"


def _compiled(model: Any) -> list[str]:
    return confirm.compiled_modules(model, compilation_counter.num_models_seen)


def _has_graphs() -> bool:
    """Not every kind of graph is counted, but every start of a capture is."""
    counter = compilation_counter
    if old.IN_USE:
        return bool(old.captured_graphs(counter))
    return bool(counter.num_cudagraph_captured or counter.num_gpu_runner_capture_triggers)


def frozen_modules(model: Any) -> dict[str, Any]:
    """By name, the modules whose Python no longer runs, because a compiled or captured form replaces it."""
    named, roots = dict(model.named_modules()), _compiled(model)
    if _has_graphs():
        roots += [name for name, module in named.items() if "do_not_compile" in vars(module)] or [""]
    starts = tuple(f"{root}.".lstrip(".") for root in roots)
    return {name: module for name, module in named.items() if f"{name}.".startswith(starts)}


def own_normalisation(model: Any) -> dict[str, Any] | None:
    """What the model multiplies each channel's bytes by, and adds to them, on its device."""
    norms = [module for module in model.modules() if type(module).__name__.endswith("InputNorm")]
    if found := next((norm for norm in norms if norm._buffers), None):
        return {key: getattr(found, key).ravel().tolist() for key in ("weight", "bias")}
    return {"weight": [1.0], "bias": [0.0]} if norms else None  # One with no figures hands the bytes on.


def model_of(worker: Any) -> Any:
    return worker.get_model()


def model_files(worker: Any) -> list[str]:
    """Those that define the loaded model's modules."""
    homes = {kind.__module__ for module in model_of(worker).modules() for kind in type(module).__mro__}
    files = (getattr(sys.modules.get(home), "__file__", None) for home in homes if home[:6] != "torch.")
    return [file for file in files if file]


def encoder_queue(worker: Any) -> tuple[Any, str] | None:
    """The object and method that list the items for the encoder's next run, as (keys, (modality, item))."""
    runner = worker.model_runner
    encoder = getattr(getattr(runner, "model_state", None), "encoder_runner", None)
    places = ((runner, "_batch_mm_inputs_from_scheduler"), (encoder, "prepare_mm_inputs"))
    found = next(((owner, name) for owner, name in places if hasattr(owner, name)), None)
    return found if hasattr(model_of(worker), "embed_multimodal") else None


@contextmanager
def watch_rows(worker: Any, tell: Callable[[dict[str, slice]], None]) -> Iterator[None]:
    """After each step, `tell` which of the step's rows belonged to each request, in their order."""
    runner = worker.model_runner
    if old.IN_USE and not old.shows_rows(runner):
        yield
        return
    execute = runner.execute_model

    def watched(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        output = execute(scheduled, *args, **kwargs)
        start, rows = 0, {}
        # The older runner keeps one batch, and the newer makes one for each step.
        owner = runner if hasattr(runner, "input_batch") else runner.execute_model_state
        for request in owner.input_batch.req_ids if owner is not None else ():
            count = scheduled.num_scheduled_tokens.get(request, 0)
            rows[request.split("-")[0]] = slice(start, start + count)  # vLLM adds a random suffix.
            start += count
        tell(rows)
        return output

    with mock.patch.object(runner, "execute_model", watched):
        yield
