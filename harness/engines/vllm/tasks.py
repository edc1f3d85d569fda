"""What vLLM is told for a task. It is as little as can be, since how it reads a checkpoint is under test."""

from __future__ import annotations

from typing import Any

from harness.checkpoints.tasks import PoolingModel, engine_task
from harness.engines.base import Side


def for_task(side: Side, loading: dict[str, Any]) -> dict[str, Any]:
    """`loading` has the arguments of a worker that generates."""
    model, arguments = PoolingModel(side.checkpoint), dict(loading["arguments"])
    task, untold = (engine_task(side.checkpoint, asked, arguments) for asked in (side.task, "auto"))
    if (task == "generate") != (untold == "generate"):
        arguments["runner"] = "generate" if task == "generate" else "pooling"
    if task == "generate":
        return {**loading, "arguments": arguments}
    if task != untold and task != "embed":
        arguments["pooler_config"] = {
            **(arguments.get("pooler_config") or {}),
            "task": task.replace("-", "_"),
        }
    sized = dict(loading["sizing"]["arguments"])
    if sized.get("max_model_len", 0) >= (model.length_limit or float("inf")):
        del sized["max_model_len"]
    return {
        **loading,
        "module": "harness.engines.vllm.worker.pooling",
        "arguments": arguments,
        "sizing": {**loading["sizing"], "arguments": sized},
        "is_encoder": model.is_encoder,
    }
