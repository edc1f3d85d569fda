"""Which of a server's models and adapters a request goes to."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import EngineError, InputError
from harness.core.request import Request
from harness.engines.base import Side
from harness.engines.server.client import Client, Rejected

Served = dict[str, dict[str, Any]]


def served_context(client: Client) -> int | None:
    """Its `max_model_len`, if it says. A vLLM server has one for all of its names and adapters."""
    with suppress(Rejected, KeyError, TypeError, AttributeError):
        lengths = (model.get("max_model_len") for model in client.call("/v1/models")["data"])
        return max((length for length in lengths if isinstance(length, int)), default=None)
    return None


class ServedModels:
    def __init__(self, client: Client, side: Side) -> None:
        try:
            served = {model["id"]: model for model in client.call("/v1/models")["data"]}
        except (Rejected, KeyError, TypeError) as error:
            raise EngineError(f"{client.url} lists no models ({error}). Is it a vLLM server's?") from None
        loras = {name: model for name, model in served.items() if model.get("parent")}
        bases = {name: model for name, model in served.items() if name not in loras}
        name = side.served_name or side.checkpoint.name
        aliases = len({model.get("root", name) for name, model in bases.items()}) == 1
        only = next(iter(bases.values())) if aliases and not side.served_name else None
        if not (base := _named(served, name) or only):
            raise InputError(
                f"The server has no model {name}, only {', '.join(served)}. Give one of those as "
                "--candidate-model."
            )
        self.base, self.has_loras = base, bool(loras)
        adapters = () if side.served_name else side.checkpoint.adapters
        self._adapters = [_adapter(loras, adapter, len(adapters) == 1) for adapter in adapters]

    def name_for(self, request: Request) -> str:
        has_adapter = self._adapters and request.adapter is not None
        return self._adapters[request.adapter or 0] if has_adapter else self.base["id"]


def _named(served: Served, name: str) -> dict[str, Any] | None:
    roots = (name, str(Path(name).absolute()))
    return served.get(name) or next((model for model in served.values() if model.get("root") in roots), None)


def _adapter(loras: Served, adapter: Checkpoint, is_alone: bool) -> str:
    only = next(iter(loras.values())) if is_alone and len(loras) == 1 else None
    found = _named(loras, adapter.name) or loras.get(Path(adapter.name).name) or only
    if not found:
        raise InputError(
            f"The server has no adapter {adapter.name}, and lists {', '.join(loras) or 'none'}. Start it "
            "with --enable-lora and --lora-modules. Or give, as --candidate-model, the name under which it "
            "serves this adapter or the merged model."
        )
    return str(found["id"])
