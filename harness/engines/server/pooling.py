"""A pooling request, as a call to a vLLM server's route for its task."""

from __future__ import annotations

from typing import Any

import numpy as np

from harness.core.errors import EngineError
from harness.core.request import Request
from harness.core.trace import Pooled, Trace
from harness.engines.server.client import Client, Rejected

ROUTES = {
    "embed": ("/v1/embeddings", "embedding"),
    "classify": ("/classify", "probs"),
    "score": ("/score", "score"),
    "token-embed": ("/pooling", "data"),
    "token-classify": ("/pooling", "data"),
}
"""Each task's route, and the key of its answer."""
SENT = ("truncate_prompt_tokens", "truncation_side", "use_activation", "dimensions")


def pool_on_server(client: Client, model: str, request: Request, salt: str) -> Trace:
    task, text = request.pooling.task, (request.pooling.prefix or "") + (request.prompt or "")
    route, key = ROUTES[task]
    body: dict[str, Any] = request.pooling.given(*SENT)
    body.update(model=model, cache_salt=salt)
    if request.pooling.document is None:
        body["input"] = request.prompt_ids or text
    else:
        body.update(text_1=text, text_2=request.pooling.document)
    if route == "/pooling":
        body["task"] = task.replace("-", "_")
    if request.add_special_tokens is not None:
        body["add_special_tokens"] = request.add_special_tokens
    try:
        answer = client.call(route, body)
        [item] = answer["data"]
        values, tokens = np.array(item[key], dtype=np.float32), int(answer["usage"]["prompt_tokens"])
    except Rejected as error:
        if error.status in (400, 422) and "task" not in str(error):
            return Trace(refusal=str(error))
        raise EngineError(
            f"The server at {client.url} does not serve the task {task} at {route} ({error}). Start it "
            "with this model, and for a task by token with --pooler-config.task."
        ) from None
    except (LookupError, TypeError, ValueError) as error:
        raise EngineError(f"The server's answer at {route} is not in vLLM's form ({error!r}).") from None
    return Trace(pooled=Pooled.of(values, tokens))
